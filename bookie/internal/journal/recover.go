package journal

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/versioned"
)

// A recovery takes a journal from whatever the last run left to where every segment is sealed and covered by the
// checkpoint. It destroys nothing until its conclusions are durable, so it may be interrupted at any point and begun
// again. It runs before any other goroutine has the journal, and so needs no lock.
type recovery struct {
	*Journal
	// names lists the directory as the recovery found it.
	names []string
	// checkIndexes is true if a segment may lack entries that the table places in it.
	checkIndexes bool
	// cacheSurvived is true if the machine has kept all that the last run wrote, synced or not.
	cacheSurvived bool
	// manifestLost is true if the segments were listed from their headers, so that none is known to be sealed.
	manifestLost bool
}

func (j *Journal) recover() error {
	names, err := j.dir.fs.List(j.dir.root)
	if err != nil {
		return err
	}
	j.space.reserve.load(names)
	r := recovery{Journal: j, names: names}
	steps := []func() error{r.load, r.replayAll, r.removeUnindexed, r.finish, r.cleanUp, j.space.measure}
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// load reads the manifest and the checkpoint, and makes do without either if it is missing or damaged.
func (r *recovery) load() error {
	payload, err := r.readPayload(manifestFile, manifestFormat)
	if err != nil {
		return err
	}
	var m manifest
	haveManifest := json.Unmarshal(payload, &m) == nil
	if payload, err = r.readPayload(checkpointFile, checkpointFormat); err != nil {
		return err
	}
	table, covered, err := decodeCheckpoint(payload)
	haveCheckpoint := err == nil
	if haveCheckpoint {
		r.table, r.checkpointed = table, covered
	}
	if !haveManifest || m.LastSegment < r.checkpointed {
		r.manifestLost = true
		if m, err = r.rebuildManifest(); err != nil {
			return err
		}
	}
	r.history = m.History
	r.detectCrash()
	for _, info := range m.Segments {
		r.segments = append(r.segments, &segment{segmentInfo: info})
	}
	for _, name := range r.names {
		if number, ok := numberOf(name, segmentSuffix); ok {
			r.history.LastSegment = max(r.history.LastSegment, number)
		}
	}
	if !haveCheckpoint && m.Run > 0 {
		// The segments give back every entry, but only the checkpoint had the tombstones and losses of freed segments.
		r.becomeUnsure("the checkpoint is missing or damaged, so every segment is read")
	}
	return nil
}

// readPayload returns nil, which no decoder accepts, for a file that is missing or damaged.
func (r *recovery) readPayload(name string, format versioned.Format) ([]byte, error) {
	data, err := disk.ReadFile(r.dir.fs, r.dir.path(name))
	if err == nil {
		data, err = format.Unwrap(data)
	}
	if isMissing(err) || errors.Is(err, versioned.ErrDamaged) {
		return nil, nil
	}
	return data, err
}

// rebuildManifest lists the segments by their headers. The result has no run, so Runs.Begin will be unsure of every
// run that the metastore knows of.
func (r *recovery) rebuildManifest() (manifest, error) {
	m := manifest{History: History{LastSegment: r.checkpointed}}
	for _, name := range r.names {
		number, ok := numberOf(name, segmentSuffix)
		if !ok {
			continue
		}
		header := make([]byte, segmentHeaderSize)
		err := r.dir.withFile(r.dir.path(name), func(file disk.File) error {
			_, err := file.ReadAt(header, 0)
			return err
		})
		if err != nil && !errors.Is(err, io.EOF) {
			return m, err
		}
		id, err := parseSegmentHeader(header)
		if errors.Is(err, versioned.ErrNewer) {
			return m, fmt.Errorf("segment %d: %w", number, err)
		}
		if err == nil && id.Number == number {
			m.Segments = append(m.Segments, segmentInfo{segmentID: id})
		}
	}
	if r.checkpointed > 0 || len(m.Segments) > 0 {
		r.checkIndexes = true
		r.logger.Warn("the manifest is missing or damaged, so every segment is read")
	}
	return m, nil
}

// detectCrash works out whether the last run crashed, and whether its buffered entries survived that. What it left in
// the cache is synced before the manifest is next saved.
func (r *recovery) detectCrash() {
	bootID := r.history.BootID
	if bootID == nil {
		return
	}
	r.history.BootID = nil
	r.history.Crashed = true
	r.cacheSurvived = *bootID != "" && *bootID == r.dir.fs.BootID()
	if !r.cacheSurvived {
		r.history.BufferedUnsureThrough = r.history.Run
	}
}

func (r *recovery) becomeUnsure(reason string, args ...any) {
	r.history.UnsureThrough = r.history.Run
	r.checkIndexes = true
	r.logger.Warn(reason+"; unsure of all earlier runs", args...)
}

// replayAll replays the segments that the checkpoint does not cover, and checks the sizes of the others.
func (r *recovery) replayAll() error {
	// The record of a segment's last sync lies in the next segment, so all are scanned before any is replayed.
	synced, lastGroup := make(map[int64]int64), make(map[int64]int64)
	for _, s := range r.segments {
		if s.sealed() {
			continue
		}
		err := r.store.withScanner(s.segmentID, func(scan *scanner) (err error) {
			lastGroup[s.Number], err = scan.collectSyncs(synced)
			return err
		})
		if err != nil {
			return err
		}
	}
	for _, s := range r.segments {
		durable := max(synced[s.Number], firstGroup)
		var err error
		switch {
		case r.manifestLost:
			// The segment that recorded the last sync may have been freed. An erased record would then pass for a torn
			// write, and the live entries beside it would be cut off.
			err = r.replay(s, max(durable, lastGroup[s.Number]+1), durable)
		case !s.sealed() && r.cacheSurvived:
			// The death of a process can tear only its last write.
			err = r.replay(s, max(durable, lastGroup[s.Number]), durable)
		case !s.sealed():
			err = r.replay(s, durable, durable)
		case s.Number > r.checkpointed:
			err = r.replay(s, s.End, s.End)
		default:
			err = r.checkSize(s)
		}
		if err != nil {
			return err
		}
	}
	r.unlistSegments(func(s *segment) bool { return s.End == firstGroup })
	return nil
}

// replay reads a segment into the table, seals it and saves its index. No write before the offset untorn can have
// been torn, and those before synced are durable.
func (r *recovery) replay(s *segment, untorn, synced int64) error {
	x := make(memoryIndex)
	sealed := s.sealed()
	err := r.store.withScanner(s.segmentID, func(scan *scanner) error {
		result, err := scan.replay(untorn, sealed, func(rec record, at slot) {
			x.apply(rec, at)
			if s.Number > r.checkpointed {
				r.table.apply(rec, s.Number)
			}
		})
		if err == nil && (result.unknownLoss || !sealed && scan.size < s.Size) {
			r.becomeUnsure("a segment is missing, short or damaged", "segment", s.Number)
		}
		s.End, s.Size = result.end, scan.size
		s.Unerased = 0 // The manifest may have been saved before the last entries were written.
		return err
	})
	if err == nil && s.End > synced {
		err = r.rewriteTail(s, synced)
	}
	if err != nil || s.End == firstGroup {
		return err
	}
	return r.store.saveIndex(s, x)
}

// rewriteTail makes a segment durable from an offset to its end. A sync alone would not do: after a failed sync, the
// cache may hold pages that it will never write.
func (r *recovery) rewriteTail(s *segment, from int64) error {
	return r.dir.withSegment(s.Number, func(file disk.File) error {
		if _, err := io.Copy(io.NewOffsetWriter(file, from), io.NewSectionReader(file, from, s.End-from)); err != nil {
			return err
		}
		return file.Sync()
	})
}

// checkSize rebuilds the index of a checkpointed segment if its file is short or missing.
func (r *recovery) checkSize(s *segment) (err error) {
	if s.Size, err = r.dir.sizeOf(r.dir.pathOf(s.Number, segmentSuffix)); err != nil {
		return err
	}
	if s.Size < s.End {
		r.logger.Warn("a segment is missing or short", "segment", s.Number)
		r.checkIndexes = true
		return r.store.rebuildIndex(s)
	}
	size, err := r.dir.sizeOf(r.dir.pathOf(s.Number, indexSuffix))
	s.indexSize.Store(size)
	return err
}

// removeUnindexed records as damaged every entry that the table has and no index does. The table thus tells exactly
// what was lost, and the journal stays sure of the other ledgers.
func (r *recovery) removeUnindexed() error {
	if !r.checkIndexes {
		return nil
	}
	unindexed, err := r.store.findUnindexed(func(int64) error { return nil })
	for id, set := range unindexed {
		for _, entries := range set {
			r.table.ledgers[id].remove(entries)
		}
	}
	return err
}

// finish takes from the table the damage to report and any era that the manifest had not yet saved. It then makes the
// recovery's conclusions durable.
func (r *recovery) finish() error {
	for id, l := range r.table.ledgers {
		r.history.observeEra(l.stamp)
		if l.needsRepair() {
			r.Damage.enqueue(id)
		}
	}
	for _, stamp := range r.table.tombstones {
		r.history.observeEra(stamp)
	}
	return r.stateFiles.saveCheckpoint(encodeCheckpoint(r.table, r.history.LastSegment), r.history.LastSegment)
}

// cleanUp gives back the space of torn or unused tails, and of files that were left half made or half freed.
func (r *recovery) cleanUp() error {
	for _, s := range r.segments {
		if err := r.store.truncateTail(s); err != nil {
			return err
		}
	}
	unlisted := func(name, suffix string) bool {
		number, ok := numberOf(name, suffix)
		return ok && !r.segments.has(number)
	}
	for _, name := range r.names {
		var err error
		if unlisted(name, segmentSuffix) {
			err = r.space.reserve.recycle(r.dir.path(name))
		} else if unlisted(name, indexSuffix) || strings.HasSuffix(name, indexSuffix+disk.TempSuffix) {
			err = r.dir.remove(r.dir.path(name))
		}
		if err != nil {
			return err
		}
	}
	return nil
}
