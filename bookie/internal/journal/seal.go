package journal

import "github.com/quire-mq/quire/internal/disk"

// sealBacklog is how many full segments may wait for the sealer before the writer
// does. It bounds the indexes in memory, and what recovery has to replay.
const sealBacklog = 4

// A sealing is a segment that has ended, and the table as it then stood.
type sealing struct {
	segment    *segment
	checkpoint []byte
}

func (j *Journal) seal() {
	for first := range j.full {
		// When it is behind, one checkpoint does for all that wait.
		batch := []sealing{first}
		for range len(j.full) {
			batch = append(batch, <-j.full)
		}
		if j.ReadOnly() != nil || !j.check(j.sealAll(batch)) {
			return
		}
		signal(j.sweep)
	}
}

func (j *Journal) sealAll(batch []sealing) error {
	for _, s := range batch {
		if err := j.saveIndex(s.segment, s.segment.memory); err != nil {
			return err
		}
	}
	last := batch[len(batch)-1]
	return j.saveCheckpoint(last.checkpoint, last.segment.Number)
}

// saveCheckpoint saves the manifest first. Recovery does not read the segments
// that a checkpoint covers, so their ends and any doubt must be on record by then.
func (j *Journal) saveCheckpoint(checkpoint []byte, covered int64) error {
	if err := j.saveManifest(); err != nil {
		return err
	}
	if err := disk.Replace(j.FS, j.path(checkpointFile), checkpointFormat.Seal(checkpoint)); err != nil {
		return err
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.covered = covered
	return nil
}
