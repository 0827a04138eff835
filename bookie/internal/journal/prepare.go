package journal

import (
	"cmp"
	"crypto/rand"
	"syscall"
	"time"

	"github.com/quire-mq/quire/internal/disk"
)

// A prepared segment is allocated and listed, and its file is open. The zero value
// says that there is no room for one.
type prepared struct {
	segment *segment
	file    disk.File
}

// The preparer keeps one segment ready, so that the writer rolls without waiting.
// It also fills the reserve and keeps track of the room.
type preparer struct {
	*Journal
	next prepared
	// listed says that the saved manifest has the next segment.
	listed bool
}

func (p *preparer) run() {
	defer p.withdraw()
	tick := time.NewTicker(spaceInterval)
	defer tick.Stop()
	for p.ReadOnly() == nil && p.tolerate(p.prepare()) && p.tolerate(p.restock()) {
		var offer prepared
		if p.listed {
			offer = p.next
		}
		select {
		case p.prepared <- offer:
			if p.listed {
				p.next, p.listed = prepared{}, false
			}
		case <-p.freed:
		case <-tick.C:
		case <-p.written:
			return
		}
	}
}

// withdraw unlists the next segment, which spares recovery a search of its file.
func (p *preparer) withdraw() {
	if p.next.segment == nil {
		return
	}
	_ = p.next.file.Close()
	p.mu.Lock()
	p.unlist(func(s *segment) bool { return s == p.next.segment })
	p.mu.Unlock()
	_ = p.saveManifest() // It says so itself if the disk has failed.
}

func (p *preparer) prepare() (err error) {
	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.space.unprepared = err != nil
	}()
	if p.next.segment == nil {
		if p.next, err = p.newSegment(); err != nil {
			return err
		}
	}
	if !p.listed {
		err = p.saveManifest()
		p.listed = err == nil
	}
	return err
}

func (p *preparer) restock() error {
	if p.Shortage() != nil {
		if err := p.reserve.trim(minSpares); err != nil {
			return err
		}
	}
	// If the disk gives no figures, the last ones stand.
	if p.assess() != nil {
		return nil
	}
	before := p.reserve.bytes.Load()
	err := p.reserve.fill(p.Usage().Free - p.slack())
	if p.reserve.bytes.Load() != before {
		_ = p.assess()
	}
	return err
}

// newSegment makes a smaller one rather than take the last of the disk.
func (j *Journal) newSegment() (prepared, error) {
	size := j.SegmentSize
	if free, err := j.FS.Free(j.Dir); err == nil {
		size = min(size, free+j.reserve.bytes.Load()-j.compactionFloor())
	}
	if size < j.SegmentSize/4 {
		return prepared{}, syscall.ENOSPC
	}
	var mark [8]byte
	_, _ = rand.Read(mark[:]) // It never fails.
	s := &segment{memory: make(memoryIndex)}
	j.mu.Lock()
	j.history.Last++
	s.listing, s.written = listing{label: label{j.history.Last, be.Uint64(mark[:])}, Size: size}, firstGroup
	j.mu.Unlock()

	path := j.pathOf(s.Number, segmentSuffix)
	file, err := j.reserve.take(path)
	if err != nil {
		return prepared{}, err
	}
	if err := j.format(file, s.listing); err != nil {
		_ = file.Close()
		if disk.IsFull(err) {
			err = cmp.Or(j.reserve.keep(path), err)
		}
		return prepared{}, err
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.segments = append(j.segments, s)
	return prepared{s, file}, nil
}

// format makes a file an empty segment, durably: once it is listed, recovery
// takes a short or missing file for damage.
func (j *Journal) format(file disk.File, l listing) error {
	// The file is out of the reserve and not yet in the list, so none of it is counted.
	if err := j.makeWay(l.Size); err != nil {
		return err
	}
	// A spare that a crash caught growing may have its size and not its blocks.
	if err := j.claim(0, func() error { return file.Allocate(l.Size) }); err != nil {
		return err
	}
	if err := file.Truncate(l.Size); err != nil {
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
