package journal

import (
	"errors"
	"slices"
)

const (
	// A read that meets damage looks for its end, in so many reads of so many bytes.
	maxProbes  = 64
	probeBytes = 1 << 20
)

// A DamageError matches ErrDamaged.
type DamageError struct {
	// Next is the next entry that the journal may be able to supply, or 0 if none.
	Next int64
}

func (*DamageError) Error() string { return ErrDamaged.Error() }
func (*DamageError) Unwrap() error { return ErrDamaged }

// probe moves Next past any further damage that nobody has met yet.
func (j *Journal) probe(ledger int64, damage *DamageError) {
	for i := 0; i < maxProbes && damage.Next > 0; i++ {
		_, err := j.read(ledger, interval{damage.Next, damage.Next + maxReadEntries}, probeBytes)
		more, ok := errors.AsType[*DamageError](err)
		if !ok {
			return
		}
		damage.Next = more.Next
	}
}

// current reports whether a copy is the ledger's, and will still be when a record
// admitted now is synced. The caller holds the lock.
func (j *Journal) current(ledger int64, l *ledger) bool {
	g := j.gates[ledger]
	return l != nil && j.table.ledgers[ledger] == l && (g == nil || g.dropping == 0)
}

// lose remembers that entries are damaged, unless the ledger has changed since
// they were looked up: then they may have been replaced, or their segment freed.
func (j *Journal) lose(ledger int64, l *ledger, revision int, lost entrySet) {
	j.mu.Lock()
	if j.table.ledgers[ledger] != l || l.revision != revision {
		j.mu.Unlock()
		return
	}
	// Behind a drop, the record would be taken to mean a later copy.
	record := j.writable() == nil && j.current(ledger, l)
	for _, entries := range lost {
		j.vacate(l, entries)
		l.cut(entries)
		j.Counts.Damaged.Add(entries.limit - entries.first)
		if record {
			j.enqueue(lossRecord(ledger, entries), nil)
		}
	}
	j.suspects.add(ledger)
	j.mu.Unlock()
	j.Logger.Warn("entries are damaged", "ledger", ledger, "first", lost[0].first, "last", lost[len(lost)-1].limit-1)
}

// distrust has a ledger reported because the disk failed to read an entry. That
// may pass, so the entry is not given up; a repair will replace it if it does not.
func (j *Journal) distrust(ledger, entry int64) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if l := j.table.ledgers[ledger]; l != nil && !l.excused.covers(only(entry)) {
		l.unchecked = true
		j.suspects.add(ledger)
	}
}

// distrustAll has every ledger reported, once records may have gone without trace.
// Some may have been tombstones, and only the metastore can tell which ledgers are
// back from the dead. It would never answer for those of an earlier era that it does
// not know. The caller holds the lock.
func (j *Journal) distrustAll() {
	for id, l := range j.table.ledgers {
		if !j.outdated(id) {
			l.unchecked = true
			j.suspects.add(id)
		}
	}
}

// suspects is a queue of the ledgers that may be damaged, each of them once.
type suspects struct {
	queue  []int64
	queued map[int64]bool
}

func (s *suspects) add(ledger int64) {
	if !s.queued[ledger] {
		s.queue, s.queued[ledger] = append(s.queue, ledger), true
	}
}

// Damaged returns up to n ledgers that have damage which is not excused. Each call
// goes on from the last, so that all have their turn. It does not wait for the disk.
func (j *Journal) Damaged(n int) (ledgers []int64) {
	j.mu.Lock()
	defer j.mu.Unlock()
	s := &j.suspects
	for ; len(s.queue) > 0 && len(ledgers) < n; s.queue = s.queue[1:] {
		if id := s.queue[0]; j.table.ledgers[id].damaged() {
			ledgers = append(ledgers, id)
		} else {
			delete(s.queued, id)
		}
	}
	s.queue = append(s.queue, ledgers...)
	return ledgers
}

// StopReporting drops the reports of damage to the ledgers from first up to limit, which nobody will repair.
func (j *Journal) StopReporting(first, limit int64) {
	j.mu.Lock()
	defer j.mu.Unlock()
	s := &j.suspects
	s.queue = slices.DeleteFunc(s.queue, func(id int64) bool {
		if id < first || id >= limit {
			return false
		}
		delete(s.queued, id)
		return true
	})
}

// unindexed returns the entries that the table has and no index does. If the
// journal is in use, some of them may only have moved meanwhile.
func (j *Journal) unindexed(pace func(bytes int64) error) (map[int64][]span, error) {
	j.mu.Lock()
	segments := j.segments
	placed, seen := make(map[int64]*ledger, len(j.table.ledgers)), make(map[int64]entrySet)
	for id, l := range j.table.ledgers {
		placed[id] = &ledger{spans: slices.Clone(l.spans)}
	}
	j.mu.Unlock()
	for _, s := range segments {
		var rows int64
		err := j.withIndex(s, func(x index) error {
			return x.walk(func(r row) error {
				rows++
				for _, span := range placed[r.ledger].overlapping(r.interval) {
					seen[r.ledger] = seen[r.ledger].with(span.claims(s.Number, r.interval))
				}
				return nil
			})
		})
		if err == nil {
			err = pace(rows * rowSize)
		}
		if err != nil {
			return nil, err
		}
	}
	unseen := make(map[int64][]span)
	for id, l := range placed {
		for _, entries := range seen[id] {
			l.cut(entries)
		}
		if len(l.spans) > 0 {
			unseen[id] = l.spans
		}
	}
	return unseen, nil
}
