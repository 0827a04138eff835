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

// A recovery brings a journal from whatever the last run left to where every
// segment is sealed and covered by the checkpoint. It destroys nothing until its
// conclusions are durable, so it may be cut short at any point and begun again.
type recovery struct {
	*Journal
	names []string
	// unsound says that a segment may lack entries that the table places in it.
	unsound bool
	// cached says that the machine has kept all that the last run wrote, synced or not.
	cached bool
}

func (j *Journal) recover() (err error) {
	r := recovery{Journal: j}
	if r.names, err = j.FS.List(j.Dir); err != nil {
		return err
	}
	j.reserve.load(r.names)
	for _, step := range []func() error{r.load, r.replayAll, r.audit, r.review, r.conclude, r.tidy, j.assess} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// doubt gives up vouching for any run so far.
func (r *recovery) doubt(reason string, args ...any) {
	r.history.Doubted, r.unsound = r.history.Run, true
	r.Logger.Warn(reason+"; unsure of all earlier runs", args...)
}

// readSealed decodes a file, and reports false if it is missing or damaged.
func (r *recovery) readSealed(name string, format versioned.Format, decode func([]byte) error) (bool, error) {
	data, err := disk.ReadFile(r.FS, r.path(name))
	if err == nil {
		data, err = format.Unwrap(data)
	}
	if isMissing(err) || errors.Is(err, versioned.ErrDamaged) {
		return false, nil
	}
	return err == nil && decode(data) == nil, err
}

func (r *recovery) load() error {
	var m manifest
	listed, err := r.readSealed(manifestFile, manifestFormat, func(b []byte) error { return json.Unmarshal(b, &m) })
	if err != nil {
		return err
	}
	checkpointed, err := r.readSealed(checkpointFile, checkpointFormat, func(b []byte) error {
		table, covered, err := decodeCheckpoint(b)
		if err == nil {
			r.table, r.covered = table, covered
		}
		return err
	})
	if err != nil {
		return err
	}
	if !listed || m.Last < r.covered {
		if m, err = r.remakeManifest(); err != nil {
			return err
		}
	}
	r.history = m.history
	r.reviewEnd()
	for _, l := range m.Segments {
		r.segments = append(r.segments, &segment{listing: l})
	}
	for _, name := range r.names {
		if number, ok := numberOf(name, segmentSuffix); ok {
			r.history.Last = max(r.history.Last, number)
		}
	}
	if !checkpointed && m.Run > 0 {
		// The segments give back every entry, but what the freed ones said of
		// tombstones and damage was kept only in the checkpoint.
		r.doubt("the checkpoint is missing or damaged, so every segment is read")
	}
	return nil
}

// reviewEnd works out what the end of the last run may have cost. What it left in
// the cache is synced before the manifest is next saved.
func (r *recovery) reviewEnd() {
	boot := r.history.Boot
	if boot == nil {
		return
	}
	r.history.Boot, r.history.Crashed = nil, true
	if r.cached = *boot != "" && *boot == r.FS.BootID(); !r.cached {
		r.history.Rebooted = r.history.Run
	}
}

// remakeManifest lists the segments by their headers. It knows of no run, so
// BeginRun will doubt all that the metastore knows of.
func (r *recovery) remakeManifest() (manifest, error) {
	m := manifest{history: history{Last: r.covered}}
	for _, name := range r.names {
		number, ok := numberOf(name, segmentSuffix)
		if !ok {
			continue
		}
		header := make([]byte, segmentHeaderSize)
		err := r.withFile(r.path(name), func(file disk.File) error {
			_, err := file.ReadAt(header, 0)
			return err
		})
		if err != nil && !errors.Is(err, io.EOF) {
			return m, err
		}
		l, err := parseSegmentHeader(header)
		if errors.Is(err, versioned.ErrNewer) {
			return m, fmt.Errorf("segment %d: %w", number, err)
		}
		if err == nil && l.Number == number {
			m.Segments = append(m.Segments, listing{label: l})
		}
	}
	if r.unsound = r.covered > 0 || len(m.Segments) > 0; r.unsound {
		r.Logger.Warn("the manifest is missing or damaged, so every segment is read")
	}
	return m, nil
}

func (r *recovery) replayAll() error {
	// What vouches for the end of one segment lies in the next.
	synced, last := make(map[int64]int64), make(map[int64]int64)
	for _, s := range r.segments {
		if s.sealed() {
			continue
		}
		err := r.withScanner(s.label, func(scan *scanner) (err error) {
			last[s.Number], err = scan.survey(synced)
			return err
		})
		if err != nil {
			return err
		}
	}
	for _, s := range r.segments {
		var err error
		switch durable := max(synced[s.Number], firstGroup); {
		case !s.sealed() && r.cached:
			// The death of a process tears no write but its last.
			err = r.replay(s, max(durable, last[s.Number]), durable)
		case !s.sealed():
			err = r.replay(s, durable, durable)
		case s.Number > r.covered:
			err = r.replay(s, s.End, s.End)
		default:
			err = r.inspect(s)
		}
		if err != nil {
			return err
		}
	}
	r.unlist(func(s *segment) bool { return s.End == firstGroup })
	return nil
}

// replay reads a segment into the table, seals it and saves its index. No write
// before whole can have been torn, and those before synced are durable.
func (r *recovery) replay(s *segment, whole, synced int64) error {
	memory, sealed := make(memoryIndex), s.sealed()
	err := r.withScanner(s.label, func(scan *scanner) error {
		outcome, err := scan.replay(whole, sealed, func(rec record, at slot) {
			memory.apply(rec, at)
			if s.Number > r.covered {
				r.table.apply(rec, s.Number)
			}
		})
		if err == nil && (outcome.blind || !sealed && scan.size < s.Size) {
			r.doubt("a segment is missing, short or damaged", "segment", s.Number)
		}
		s.End, s.Size = outcome.end, scan.size
		return err
	})
	if err == nil && s.End > synced {
		err = r.rewrite(s, synced)
	}
	if err != nil || s.End == firstGroup {
		return err
	}
	return r.saveIndex(s, memory)
}

// rewrite makes a segment durable from an offset to its end. A sync alone would
// not do: after one has failed, the cache may hold pages that it will never write.
func (r *recovery) rewrite(s *segment, from int64) error {
	return r.withFile(r.pathOf(s.Number, segmentSuffix), func(file disk.File) error {
		if _, err := io.Copy(io.NewOffsetWriter(file, from), io.NewSectionReader(file, from, s.End-from)); err != nil {
			return err
		}
		return file.Sync()
	})
}

// inspect checks the size of a segment that the checkpoint covers.
func (r *recovery) inspect(s *segment) (err error) {
	if s.Size, err = r.sizeOf(r.pathOf(s.Number, segmentSuffix)); err != nil {
		return err
	}
	if s.Size < s.End {
		r.Logger.Warn("a segment is missing or short", "segment", s.Number)
		r.unsound = true
		return r.reindex(s)
	}
	size, err := r.sizeOf(r.pathOf(s.Number, indexSuffix))
	s.indexSize.Store(size)
	return err
}

// audit marks as damaged every entry that the table has and no index does. The
// table thus tells exactly what was lost, and other ledgers stay sure.
func (r *recovery) audit() error {
	if !r.unsound {
		return nil
	}
	unseen, err := r.unindexed(func(int64) error { return nil })
	for id, spans := range unseen {
		for _, span := range spans {
			r.table.ledgers[id].cut(span.interval)
		}
	}
	return err
}

// review takes from the table what the manifest does not say, or may not yet.
func (r *recovery) review() error {
	for id, l := range r.table.ledgers {
		if r.witness(l.stamp); l.damaged() {
			r.suspects.add(id)
		}
	}
	for _, stamp := range r.table.graves {
		r.witness(stamp)
	}
	return nil
}

func (r *recovery) conclude() error {
	return r.saveCheckpoint(encodeCheckpoint(r.table, r.history.Last), r.history.Last)
}

// tidy gives back the space of torn or unused tails, and of files left half made
// or half freed.
func (r *recovery) tidy() error {
	for _, s := range r.segments {
		if s.Size <= s.End {
			continue
		}
		s.Size = s.End
		if err := r.withFile(r.pathOf(s.Number, segmentSuffix), func(f disk.File) error { return f.Truncate(s.End) }); err != nil {
			return err
		}
	}
	unlisted := func(name, suffix string) bool {
		number, ok := numberOf(name, suffix)
		return ok && len(r.between(number, number)) == 0
	}
	for _, name := range r.names {
		var err error
		if unlisted(name, segmentSuffix) {
			err = r.reserve.keep(r.path(name))
		} else if unlisted(name, indexSuffix) || strings.HasSuffix(name, indexSuffix+disk.TempSuffix) {
			err = r.remove(r.path(name))
		}
		if err != nil {
			return err
		}
	}
	return nil
}
