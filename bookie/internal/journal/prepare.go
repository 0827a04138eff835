package journal

import (
	"crypto/rand"

	"github.com/quire-mq/quire/internal/disk"
)

// A prepared segment is allocated and listed, and its file is open.
type prepared struct {
	segment *segment
	file    disk.File
}

// prepare keeps one segment ready, so that the writer rolls without waiting.
func (j *Journal) prepare() {
	for {
		next, err := j.newSegment()
		if !j.check(err) {
			return
		}
		select {
		case j.prepared <- next:
		case <-j.written:
			// Unlisted, it spares the next recovery a search of the whole file.
			_ = next.file.Close()
			j.mu.Lock()
			j.unlist(func(s *segment) bool { return s == next.segment })
			j.mu.Unlock()
			j.check(j.saveManifest())
			return
		}
	}
}

func (j *Journal) newSegment() (prepared, error) {
	var mark [8]byte
	_, _ = rand.Read(mark[:]) // It never fails.
	s := &segment{memory: make(memoryIndex)}

	j.mu.Lock()
	j.history.Last++
	s.listing = listing{label: label{j.history.Last, be.Uint64(mark[:])}, Size: j.SegmentSize}
	failure := j.failure
	j.mu.Unlock()
	if failure != nil {
		return prepared{}, failure
	}

	file, err := j.obtainFile(j.pathOf(s.Number, segmentSuffix))
	if err != nil {
		return prepared{}, err
	}
	if err = j.format(file, s.label); err == nil {
		j.mu.Lock()
		j.segments = append(j.segments, s)
		j.mu.Unlock()
		err = j.saveManifest()
	}
	if err != nil {
		_ = file.Close()
		return prepared{}, err
	}
	return prepared{s, file}, nil
}

// obtainFile prefers a spare. Its blocks have been written before, so a sync has
// no change of the file system's own to wait for.
func (j *Journal) obtainFile(path string) (disk.File, error) {
	j.mu.Lock()
	if len(j.spares) == 0 {
		j.mu.Unlock()
		return j.FS.Create(path)
	}
	spare := j.spares[0]
	j.spares = j.spares[1:]
	j.mu.Unlock()
	err := j.FS.Rename(j.pathOf(spare.Number, segmentSuffix), path)
	if isMissing(err) {
		return j.FS.Create(path)
	}
	if err != nil {
		return nil, err
	}
	return j.FS.Open(path)
}

// format makes a file an empty segment, durably: once it is listed, recovery
// takes a short or missing file for damage.
func (j *Journal) format(file disk.File, l label) error {
	if err := file.Allocate(j.SegmentSize); err != nil {
		return err
	}
	if err := file.Truncate(j.SegmentSize); err != nil {
		return err
	}
	if _, err := file.WriteAt(l.header(), 0); err != nil {
		return err
	}
	if err := file.Sync(); err != nil {
		return err
	}
	return j.FS.SyncDir(j.Dir)
}
