package machine

import (
	"cmp"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// CopyOn returns a ledger's copy on a bookie, or nil.
func CopyOn(l *metaapi.Ledger, bookie string) *metaapi.Copy {
	for _, c := range l.Copies {
		if c.Bookie == bookie {
			return c
		}
	}
	return nil
}

// Hollow reports whether a closed ledger has no entry to hold: it is empty, or wholly lost.
func Hollow(l *metaapi.Ledger) bool {
	return l.Extent.Length == 0 || len(l.Lost) == 1 && l.Lost[0].First == 0 && l.Lost[0].Limit == l.Extent.Length
}

func without(copies []*metaapi.Copy, bookie string) []*metaapi.Copy {
	return slices.DeleteFunc(slices.Clone(copies), func(c *metaapi.Copy) bool { return c.Bookie == bookie })
}

// heldBy returns the ledgers that have a copy on a bookie, in order.
func (d *decision) heldBy(bookie string) []*metaapi.Ledger {
	var held []*metaapi.Ledger
	for l := range d.state.Ledgers() {
		if CopyOn(l, bookie) != nil {
			held = append(held, l)
		}
	}
	slices.SortFunc(held, func(a, b *metaapi.Ledger) int { return cmp.Compare(a.ID, b.ID) })
	return held
}

func (d *decision) tombstonesOf(bookie string) []*metaapi.Tombstone {
	return slices.SortedFunc(d.state.Tombstones(bookie), func(a, b *metaapi.Tombstone) int { return cmp.Compare(a.Ledger, b.Ledger) })
}

// putCopies records a ledger with other copies. A closed one left with none is wholly lost.
func (d *decision) putCopies(old *metaapi.Ledger, copies []*metaapi.Copy) {
	l := *old
	l.Copies = copies
	// A backup does not know where a ledger has moved since, so repair has to ask.
	if l.State == metaapi.LedgerState_CLOSED && len(copies) == 0 && l.Extent.Length > 0 && !d.state.Cluster().Restoring {
		l.Lost = []*metaapi.Range{{Limit: l.Extent.Length}}
	}
	d.change(metaapi.Change{Ledger: &l})
}

// putCopy replaces the copy that a ledger has on the same bookie.
func (d *decision) putCopy(l *metaapi.Ledger, c metaapi.Copy) {
	copies := slices.Clone(l.Copies)
	copies[slices.Index(copies, CopyOn(l, c.Bookie))] = &c
	d.putCopies(l, copies)
}

// recordTarget gives a ledger a copy on a bookie, unless it has one. Its stamp is the result.
func (d *decision) recordTarget(l *metaapi.Ledger, bookie string) {
	target := CopyOn(l, bookie)
	if target == nil {
		target = &metaapi.Copy{Bookie: bookie, Stamp: d.draw()}
		d.putCopies(l, append(slices.Clip(l.Copies), target))
	}
	d.result = target.Stamp
}

func (d *decision) closedLedger(id int64) (*metaapi.Ledger, refusal) {
	l := d.state.Ledger(id)
	if l == nil || l.State != metaapi.LedgerState_CLOSED {
		return nil, invalid("there is no closed ledger %d", id)
	}
	return l, nil
}

func (d *decision) orderCopy(c *metaapi.BeginCopy) refusal {
	l, refusal := d.closedLedger(c.Ledger)
	if refusal != nil {
		return refusal
	}
	if !d.isBookie(c.Bookie) || !meta.TakesWrites(d.state.Node(c.Bookie)) {
		return invalid("%q is not a bookie that takes writes", c.Bookie)
	}
	d.recordTarget(l, c.Bookie)
	return nil
}

func (d *decision) confirmCopy(c *metaapi.ConfirmCopy) refusal {
	l, refusal := d.closedLedger(c.Ledger)
	if refusal != nil {
		return refusal
	}
	switch held, n := CopyOn(l, c.Bookie), d.state.Node(c.Bookie); {
	case held == nil || n == nil || held.Stamp != c.Stamp:
		return invalid("ledger %d has no copy with stamp %d on bookie %s", l.ID, c.Stamp, c.Bookie)
	case c.Run < n.SureSince:
		return invalid("bookie %s may have lost what it was given in run %d", c.Bookie, c.Run)
	case !held.Whole:
		d.putCopy(l, metaapi.Copy{Bookie: c.Bookie, Stamp: c.Stamp, Whole: true})
	}
	return nil
}

func (d *decision) dropCopy(c *metaapi.DropCopy) refusal {
	l, refusal := d.closedLedger(c.Ledger)
	if refusal != nil {
		return refusal
	}
	if held := CopyOn(l, c.Bookie); held == nil || held.Stamp != c.Stamp {
		return nil
	}
	rest := without(l.Copies, c.Bookie)
	var whole int32
	for _, other := range rest {
		if n := d.state.Node(other.Bookie); other.Whole && n != nil && n.Live && !n.Draining {
			whole++
		}
	}
	if replicas := d.state.Topic(l.Topic).Replicas; whole < replicas && !Hollow(l) {
		return refuse(metaapi.Code_NOT_ENOUGH_BOOKIES, "ledger %d would be left with %d of its %d replicas", l.ID, whole, replicas)
	}
	d.putCopies(l, rest)
	d.change(metaapi.Change{Tombstone: &metaapi.Tombstone{Bookie: c.Bookie, Ledger: l.ID, Stamp: d.draw()}})
	return nil
}

// markDamaged draws a stamp, so that a confirmation from before the damage cannot undo it.
func (d *decision) markDamaged(c *metaapi.MarkDamaged) {
	switch l := d.state.Ledger(c.Ledger); {
	case !Unaware(d.state, c.Ledger, c.Bookie):
	case l == nil:
		d.change(metaapi.Change{Tombstone: &metaapi.Tombstone{Bookie: c.Bookie, Ledger: c.Ledger, Stamp: d.draw()}})
	case CopyOn(l, c.Bookie) == nil:
		// On record, it is mended if it is needed and dropped if it is not.
		d.putCopies(l, append(slices.Clip(l.Copies), &metaapi.Copy{Bookie: c.Bookie, Stamp: d.draw()}))
	case l.State == metaapi.LedgerState_OPEN:
		rolling := *l
		rolling.Roll = true
		d.change(metaapi.Change{Ledger: &rolling})
	default:
		d.putCopy(l, metaapi.Copy{Bookie: c.Bookie, Stamp: d.draw()})
	}
}

// Unaware reports whether a damaged copy on a bookie would be news. It may be that
// there is a copy at all: the damage can have taken its tombstone.
func Unaware(state *meta.State, ledger int64, bookie string) bool {
	l := state.Ledger(ledger)
	if l != nil {
		if held := CopyOn(l, bookie); held != nil {
			return held.Whole || l.State == metaapi.LedgerState_OPEN && !l.Roll
		}
	}
	if state.Node(bookie) == nil || state.Tombstone(bookie, ledger) != nil || state.Cluster().Restoring {
		return false
	}
	if l != nil {
		return l.State == metaapi.LedgerState_CLOSED
	}
	// A ledger that was opened after a backup is for the operator.
	return meta.Issued(state.Cluster(), ledger)
}

// doubtCopies has every copy on a bookie checked again.
func (d *decision) doubtCopies(bookie string) {
	for _, l := range d.heldBy(bookie) {
		if held := CopyOn(l, bookie); held.Whole && !Hollow(l) {
			d.putCopy(l, metaapi.Copy{Bookie: bookie, Stamp: held.Stamp})
		}
	}
}

func (d *decision) declareLost(c *metaapi.DeclareLost) refusal {
	old, refusal := d.closedLedger(c.Ledger)
	if refusal != nil {
		return refusal
	}
	if r := c.Entries; r == nil || r.First < 0 || r.Limit <= r.First || r.Limit > old.Extent.Length {
		return invalid("the entries are not among the %d of ledger %d", old.Extent.Length, old.ID)
	}
	if !slices.EqualFunc(old.Copies, c.Copies, (*metaapi.Copy).Equals) {
		return invalid("the copies of ledger %d have changed", old.ID)
	}
	l := *old
	if l.Lost = join(old.Lost, *c.Entries); !l.Equals(old) {
		d.change(metaapi.Change{Ledger: &l})
	}
	return nil
}

// join adds a range to some that are in order and do not touch, and keeps them so.
func join(ranges []*metaapi.Range, added metaapi.Range) []*metaapi.Range {
	var before, after []*metaapi.Range
	for _, r := range ranges {
		switch {
		case r.Limit < added.First:
			before = append(before, r)
		case r.First > added.Limit:
			after = append(after, r)
		default:
			added.First, added.Limit = min(added.First, r.First), max(added.Limit, r.Limit)
		}
	}
	return slices.Concat(before, []*metaapi.Range{&added}, after)
}
