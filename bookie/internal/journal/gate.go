package journal

import (
	"context"
	"fmt"
	"time"
)

// A gate is a ledger as it will be once its admitted records are committed. It
// decides what is admitted next, and lasts no longer than the run: a write set
// names its run, so a restart fences everything.
type gate struct {
	next, stamp int64
	fenced      bool
	// appended says that the ledger's writer began it here, in this run.
	appended bool
	// buffered says that it has had entries whose commit did not wait for a sync.
	buffered bool
	// dropping is the stamp of a tombstone that is not yet synced, or zero.
	dropping int64
	// last is the commit of the ledger's latest record.
	last *Commit
}

// shut returns a ledger's gate, fenced. The caller holds the lock.
func (j *Journal) shut(ledger int64) *gate {
	g := j.gates[ledger]
	if g == nil {
		g = new(gate)
		if l := j.table.ledgers[ledger]; l != nil {
			g.next, g.stamp = l.length, l.stamp
		}
		j.gates[ledger] = g
	}
	g.fenced = true
	return g
}

// rewind puts a gate back to what is committed, once the records that it admitted
// have been given up. A fence stays. The caller holds the lock.
func (j *Journal) rewind(ledger int64) {
	g := j.gates[ledger]
	if g == nil {
		return
	}
	*g = gate{fenced: g.fenced, appended: g.appended, buffered: g.buffered}
	if l := j.table.ledgers[ledger]; l != nil {
		g.next, g.stamp = l.length, l.stamp
	}
}

// An Entry is one to append.
type Entry struct {
	Ledger, ID int64
	Data       []byte
	// SyncWithin, if above zero, makes the entry buffered.
	SyncWithin time.Duration
}

// A Refusal says why the entry at an index of an Append was not admitted.
type Refusal struct {
	Index int
	Err   error
}

// Append admits entries, waiting only if the queue is full, and keeps none of
// their bytes. The commit is that of those which it does not refuse. With an
// error, it has admitted none.
func (j *Journal) Append(ctx context.Context, entries []Entry) (commit *Commit, refusals []Refusal, err error) {
	var size int64
	for _, e := range entries {
		size += cost(e.Data)
	}
	err = j.admit(ctx, func() error {
		if err := j.afford(size, false); err != nil {
			return err
		}
		for i, e := range entries {
			g, err := j.pass(e)
			if err != nil {
				refusals = append(refusals, Refusal{i, fmt.Errorf("entry %d of ledger %d: %w", e.ID, e.Ledger, err)})
				continue
			}
			commit = j.enqueueWithin(record{kindEntry, e.Ledger, e.ID, e.Ledger}, e.Data, e.SyncWithin)
			g.next, g.last, g.buffered = e.ID+1, commit, g.buffered || e.SyncWithin > 0
		}
		return nil
	})
	return commit, refusals, err
}

// pass returns the gate that lets an entry through, or why none does.
func (j *Journal) pass(e Entry) (*gate, error) {
	if err := checkSize(e.Data); err != nil {
		return nil, err
	}
	g := j.gates[e.Ledger]
	switch {
	case g != nil && g.fenced:
		return nil, ErrFenced
	case j.outdated(e.Ledger):
		return nil, fmt.Errorf("%w: the cluster has since been restored from a backup", ErrBelowFloor)
	case g != nil && e.ID != g.next:
		return nil, fmt.Errorf("%w, which is %d", ErrOutOfOrder, g.next)
	case g != nil:
		return g, nil
	case j.table.ledgers[e.Ledger] != nil, e.ID != 0 && j.table.dropped(e.Ledger):
		return nil, ErrFenced
	case e.ID != 0:
		return nil, fmt.Errorf("%w, which is 0", ErrOutOfOrder)
	case e.Ledger <= j.floor || j.table.dropped(e.Ledger): //mutant:floor
		return nil, ErrBelowFloor
	}
	g = &gate{stamp: e.Ledger, appended: true}
	j.gates[e.Ledger] = g
	j.witness(e.Ledger)
	return g, nil
}

func checkSize(data []byte) error {
	if len(data) > MaxEntry {
		return fmt.Errorf("%w: an entry has %d bytes; the limit is %d", ErrInvalid, len(data), MaxEntry)
	}
	return nil
}

// Fence refuses every later append to a ledger, and returns a commit that waits
// for the earlier ones to be synced. It writes nothing and never waits.
func (j *Journal) Fence(ledger int64) *Commit {
	j.mu.Lock()
	defer j.mu.Unlock()
	// A ledger that has been dropped is refused already, and no second tombstone
	// would come to take its gate away.
	if j.gates[ledger] == nil && j.table.dropped(ledger) {
		return nil
	}
	return j.flush(j.shut(ledger)) //mutant:sync-at-fence
}

// Fenced returns those of the ledgers that have been fenced in this run, or
// lately dropped, or are of an earlier era.
func (j *Journal) Fenced(ledgers []int64) []int64 {
	j.mu.Lock()
	defer j.mu.Unlock()
	fenced := []int64{}
	for _, ledger := range ledgers {
		if g := j.gates[ledger]; g != nil && g.fenced || j.table.dropped(ledger) || j.outdated(ledger) {
			fenced = append(fenced, ledger)
		}
	}
	return fenced
}

// Length returns how many of a ledger's entries are held, up to the first that is
// known to be damaged. It is sure if the given run synced none beyond them.
func (j *Journal) Length(ledger, run int64) (length int64, sure bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	sure = j.history.Doubted < run && run <= j.history.Run && !j.table.dropped(ledger)
	l := j.table.ledgers[ledger]
	if l == nil {
		return 0, sure
	}
	length = l.lacks(0).first
	return length, sure && length == l.length
}
