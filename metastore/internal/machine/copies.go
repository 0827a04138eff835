package machine

import (
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

func withoutCopyOn(copies []*metaapi.Copy, bookie string) []*metaapi.Copy {
	return slices.DeleteFunc(slices.Clone(copies), func(c *metaapi.Copy) bool { return c.Bookie == bookie })
}

// ledgersOn returns the ledgers that have a copy on a bookie, in order.
func (d *decision) ledgersOn(bookie string) []*metaapi.Ledger {
	return d.state.LedgersPlaced(func(l *metaapi.Ledger) bool { return meta.CopyOn(l, bookie) != nil })
}

// setCopies replaces a ledger's copies. A closed ledger that is left with none is wholly lost.
func (d *decision) setCopies(old *metaapi.Ledger, copies []*metaapi.Copy) {
	l := *old
	l.Copies = copies
	// A backup does not know where a ledger has moved since, so during a restore repair has to ask the bookies.
	if l.State == metaapi.LedgerState_CLOSED && len(copies) == 0 && l.Extent.Length > 0 && !d.state.Cluster().Restoring {
		l.Lost = []*metaapi.Range{{Limit: l.Extent.Length}}
	}
	d.change(metaapi.Change{Ledger: &l})
}

// putCopy replaces the copy that a ledger has on the same bookie.
func (d *decision) putCopy(l *metaapi.Ledger, c metaapi.Copy) {
	copies := slices.Clone(l.Copies)
	copies[slices.Index(copies, meta.CopyOn(l, c.Bookie))] = &c
	d.setCopies(l, copies)
}

// recordTarget gives a ledger a copy on a bookie, unless it has one. Its stamp is the result.
func (d *decision) recordTarget(l *metaapi.Ledger, bookie string) {
	target := meta.CopyOn(l, bookie)
	if target == nil {
		target = &metaapi.Copy{Bookie: bookie, Stamp: d.issue()}
		d.setCopies(l, append(slices.Clip(l.Copies), target))
	}
	d.result = target.Stamp
}

// withClosed decides one of repair's commands, which apply only to a closed ledger.
func withClosed[C interface{ GetLedger() int64 }](d *decision, c C, rule func(*metaapi.Ledger, C) refusal) refusal {
	l := d.state.Ledger(c.GetLedger())
	if l == nil || l.State != metaapi.LedgerState_CLOSED {
		return invalid("there is no closed ledger %d", c.GetLedger())
	}
	return rule(l, c)
}

func (d *decision) beginCopy(l *metaapi.Ledger, c *metaapi.BeginCopy) refusal {
	if !d.isBookie(c.Bookie) || !meta.TakesWrites(d.state.Node(c.Bookie)) {
		return invalid("%q is not a bookie that takes writes", c.Bookie)
	}
	d.recordTarget(l, c.Bookie)
	return nil
}

func (d *decision) confirmCopy(l *metaapi.Ledger, c *metaapi.ConfirmCopy) refusal {
	switch held, n := meta.CopyOn(l, c.Bookie), d.state.Node(c.Bookie); {
	case held == nil || n == nil || held.Stamp != c.Stamp:
		return invalid("ledger %d has no copy with stamp %d on bookie %s", l.ID, c.Stamp, c.Bookie)
	case c.Run < n.SureSince:
		return invalid("bookie %s may have lost what it was given in run %d", c.Bookie, c.Run)
	case !held.Whole:
		d.putCopy(l, metaapi.Copy{Bookie: c.Bookie, Stamp: c.Stamp, Whole: true})
	}
	return nil
}

func (d *decision) dropCopy(l *metaapi.Ledger, c *metaapi.DropCopy) refusal {
	if held := meta.CopyOn(l, c.Bookie); held == nil || held.Stamp != c.Stamp {
		return nil
	}
	rest := withoutCopyOn(l.Copies, c.Bookie)
	var whole int32
	for _, other := range rest {
		if n := d.state.Node(other.Bookie); other.Whole && n != nil && n.Live && !n.Draining {
			whole++
		}
	}
	if replicas := d.state.Topic(l.Topic).Replicas; whole < replicas && !meta.HoldsNothing(l) {
		return refuse(metaapi.Code_NOT_ENOUGH_BOOKIES, "ledger %d would be left with %d of its %d replicas",
			l.ID, whole, replicas)
	}
	d.setCopies(l, rest)
	d.change(metaapi.Change{Tombstone: &metaapi.Tombstone{Bookie: c.Bookie, Ledger: l.ID, Stamp: d.issue()}})
	return nil
}

// markDamaged issues a new stamp, so that a confirmation from before the damage cannot undo it.
func (d *decision) markDamaged(c *metaapi.MarkDamaged) {
	switch l := d.state.Ledger(c.Ledger); {
	case !IsNewDamage(d.state, c.Ledger, c.Bookie):
	case l == nil:
		d.change(metaapi.Change{Tombstone: &metaapi.Tombstone{Bookie: c.Bookie, Ledger: c.Ledger, Stamp: d.issue()}})
	case meta.CopyOn(l, c.Bookie) == nil:
		// Once the copy is on record, repair makes it whole if it is needed and drops it if it is not.
		d.setCopies(l, append(slices.Clip(l.Copies), &metaapi.Copy{Bookie: c.Bookie, Stamp: d.issue()}))
	case l.State == metaapi.LedgerState_OPEN:
		rolling := *l
		rolling.Roll = true
		d.change(metaapi.Change{Ledger: &rolling})
	default:
		d.putCopy(l, metaapi.Copy{Bookie: c.Bookie, Stamp: d.issue()})
	}
}

// IsNewDamage reports whether a bookie's report of a damaged copy would change the metadata. The copy need not be on
// record: the damage may have erased the bookie's note that it was deleted.
func IsNewDamage(state *meta.State, ledger int64, bookie string) bool {
	l := state.Ledger(ledger)
	if l != nil {
		if held := meta.CopyOn(l, bookie); held != nil {
			return held.Whole || l.State == metaapi.LedgerState_OPEN && !l.Roll
		}
	}
	if state.Node(bookie) == nil || state.Tombstone(bookie, ledger) != nil || state.Cluster().Restoring {
		return false
	}
	if l != nil {
		return l.State == metaapi.LedgerState_CLOSED
	}
	// A ledger that was opened after the backup is left for the operator to deal with.
	return meta.Issued(state.Cluster(), ledger)
}

// unconfirmCopies marks every copy on a bookie as not whole, so that repair checks each again.
func (d *decision) unconfirmCopies(bookie string) {
	for _, l := range d.ledgersOn(bookie) {
		if held := meta.CopyOn(l, bookie); held.Whole && !meta.HoldsNothing(l) {
			d.putCopy(l, metaapi.Copy{Bookie: bookie, Stamp: held.Stamp})
		}
	}
}

func (d *decision) declareLost(old *metaapi.Ledger, c *metaapi.DeclareLost) refusal {
	if r := c.Entries; r == nil || r.First < 0 || r.Limit <= r.First || r.Limit > old.Extent.Length {
		return invalid("the entries are not among the %d of ledger %d", old.Extent.Length, old.ID)
	}
	if !slices.EqualFunc(old.Copies, c.Copies, (*metaapi.Copy).Equals) {
		return invalid("the copies of ledger %d have changed", old.ID)
	}
	l := *old
	l.Lost = addRange(old.Lost, *c.Entries)
	if !l.Equals(old) {
		d.change(metaapi.Change{Ledger: &l})
	}
	return nil
}

// addRange adds a range to some that are in order and do not adjoin, and keeps them so.
func addRange(ranges []*metaapi.Range, added metaapi.Range) []*metaapi.Range {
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

func (d *decision) removeTombstones(tombstones []*metaapi.Tombstone) {
	for _, t := range tombstones {
		if t.Equals(d.state.Tombstone(t.Bookie, t.Ledger)) {
			d.change(metaapi.Change{RemovedTombstone: t})
		}
	}
}
