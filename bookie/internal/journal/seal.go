package journal

import "time"

// sealBacklog is how many full segments may wait for the sealer before the writer
// does. It bounds the indexes in memory, and what recovery has to replay.
const sealBacklog = 4

// A sealing is a segment that has ended, and the table as it then stood.
type sealing struct {
	segment    *segment
	checkpoint []byte
}

func (j *Journal) seal() {
	var last sealing
	var retry <-chan time.Time
	for {
		select {
		case first, ok := <-j.full:
			if !ok {
				return
			}
			// When it is behind, one checkpoint does for all that wait.
			batch := []sealing{first}
			for range len(j.full) {
				batch = append(batch, <-j.full)
			}
			for _, last = range batch {
				if j.ReadOnly() != nil || !j.check(j.saveIndex(last.segment, last.segment.memory)) {
					return
				}
			}
		case <-retry:
		}
		err := j.saveCheckpoint(last.checkpoint, last.segment.Number)
		if retry = nil; j.ranOut(err) {
			retry = time.After(spaceInterval)
		} else if !j.check(err) {
			return
		}
		signal(j.sweep)
	}
}

// saveCheckpoint saves the manifest first. Recovery does not read the segments
// that a checkpoint covers, so their ends and any doubt must be on record by then.
func (j *Journal) saveCheckpoint(checkpoint []byte, covered int64) error {
	if err := j.saveManifest(); err != nil {
		return err
	}
	j.checkpoint.mu.Lock()
	defer j.checkpoint.mu.Unlock()
	if err := j.save(&j.checkpoint, checkpointFormat.Wrap(checkpoint)); err != nil {
		return err
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.covered = covered
	return nil
}
