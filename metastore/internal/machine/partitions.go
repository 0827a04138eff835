package machine

import (
	"fmt"
	"slices"
	"strings"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

type claimer interface{ GetClaim() *metaapi.Claim }

// withClaim checks that a command's claim names the partition's current epoch, which fences a deposed owner. It then
// calls the command's rule with a copy of the partition.
func withClaim[C claimer](d *decision, c C, rule func(*metaapi.Partition, C) refusal) refusal {
	claim := c.GetClaim()
	if claim == nil {
		return invalid("the command names no partition")
	}
	p := d.state.Partition(meta.PartitionKey{Topic: claim.Topic, Partition: claim.Partition})
	if p == nil {
		return refuse(metaapi.Code_STALE_EPOCH, "partition %d of topic %d does not exist", claim.Partition, claim.Topic)
	}
	if p.Epoch != claim.Epoch {
		return refuse(metaapi.Code_STALE_EPOCH, "partition %d of topic %q is at epoch %d, not %d",
			p.ID, d.state.Topic(p.Topic).Name, p.Epoch, claim.Epoch)
	}
	return rule(new(*p), c)
}

// putPartition records a partition, if it differs from its record.
func (d *decision) putPartition(p *metaapi.Partition) {
	if !p.Equals(d.state.Partition(meta.KeyOf(p))) {
		d.change(metaapi.Change{Partition: p})
	}
}

func (d *decision) assign(p *metaapi.Partition, c *metaapi.Assign) refusal {
	owner := ""
	if meta.TakesPartitions(d.state.Node(c.Owner)) {
		owner = c.Owner
	}
	d.startEpoch(*p, owner)
	return nil
}

func (d *decision) move(p *metaapi.Partition, c *metaapi.Move) refusal {
	switch n := d.state.Node(c.NextOwner); {
	case n == nil || n.Role != metaapi.Role_BROKER:
		return invalid("%q is not a broker", c.NextOwner)
	case !meta.TakesPartitions(n):
		return invalid("the broker at %s %s, so it takes no partitions", n.Address, whyUnavailable(n))
	case p.Owner == "":
		d.startEpoch(*p, c.NextOwner)
	case p.Owner != c.NextOwner || p.NextOwner != "":
		// An owner that has seen a next owner named has already stopped, so even to stay it must be named in turn.
		p.NextOwner = c.NextOwner
		d.putPartition(p)
	}
	return nil
}

// startEpoch ends every claim to a partition. The old owner may have written more than anyone knows, so its ledgers
// must be recovered.
func (d *decision) startEpoch(p metaapi.Partition, owner string) {
	p.Owner, p.NextOwner = owner, ""
	p.Epoch = d.issue()
	d.putPartition(&p)
	d.removeOutput(&p) //mutant:abandoned-output
	for _, l := range d.state.Unclosed(meta.KeyOf(&p)) {
		if l.State == metaapi.LedgerState_OPEN {
			recovering := *l
			recovering.State = metaapi.LedgerState_RECOVERING
			d.change(metaapi.Change{Ledger: &recovering})
		}
	}
}

func (d *decision) openLedger(p *metaapi.Partition, c *metaapi.OpenLedger) refusal {
	last := &p.LastLedger
	if c.Output {
		last = &editCleaning(p).LastOutput
	}
	// A repeat succeeds whatever has become of the bookies since.
	if *last != c.After {
		d.result = *last
		return nil
	}
	if c.OffsetLimit < 1 {
		return invalid("a ledger's offset limit cannot be %d", c.OffsetLimit)
	}
	topic := d.state.Topic(p.Topic)
	// The leader chose the write set before the command entered the log, and bookies may have gone since.
	members := slices.DeleteFunc(slices.Clone(c.WriteSet), func(m *metaapi.Member) bool {
		n := d.state.Node(m.Bookie)
		return n == nil || n.Draining
	})
	members = members[:min(len(members), int(topic.Replicas))]
	if refusal := d.checkWriteSet(topic, members); refusal != nil {
		return refusal
	}
	if c.Output {
		d.removeOutput(p)
	}

	ledger := &metaapi.Ledger{
		ID:          d.issue(),
		Topic:       p.Topic,
		Partition:   p.ID,
		State:       metaapi.LedgerState_OPEN,
		WriteSet:    members,
		Quorum:      topic.Quorum,
		Buffered:    topic.Buffered && !c.Output,
		Rewritten:   c.Output,
		Layout:      p.Layout,
		OffsetLimit: c.OffsetLimit,
	}
	for _, member := range members {
		ledger.Copies = append(ledger.Copies, &metaapi.Copy{Bookie: member.Bookie, Stamp: ledger.ID})
	}
	d.change(metaapi.Change{Ledger: ledger})
	*last = ledger.ID
	d.putPartition(p)
	d.result = ledger.ID
	return nil
}

func (d *decision) checkWriteSet(topic *metaapi.Topic, members []*metaapi.Member) refusal {
	if len(members) < int(topic.Quorum) {
		return refuse(metaapi.Code_NOT_ENOUGH_BOOKIES,
			"too few bookies can take writes for topic %q: it needs %d and has %d%s",
			topic.Name, topic.Quorum, len(members), describeUnwritable(d.state.Nodes(metaapi.Role_BOOKIE)))
	}
	for i, member := range members {
		if !d.isBookie(member.Bookie) {
			return invalid("%q is not a bookie", member.Bookie)
		}
		if slices.ContainsFunc(members[:i], func(m *metaapi.Member) bool { return m.Bookie == member.Bookie }) {
			return invalid("bookie %s is in the write set twice", member.Bookie)
		}
	}
	return nil
}

// describeUnwritable says why bookies take no writes, as the end of a sentence.
func describeUnwritable(bookies []*metaapi.Node) string {
	const maxReasons = 5
	var reasons []string
	for _, b := range bookies {
		if why := whyUnavailable(b); why != "" {
			reasons = append(reasons, b.Address+" "+why)
		}
	}
	if len(reasons) == 0 {
		return ""
	}
	return " (" + Abridge(reasons, maxReasons, "; ") + ")"
}

// Abridge joins at most limit of some items for a message, and says how many more there are.
func Abridge(items []string, limit int, separator string) string {
	if len(items) > limit {
		items = append(items[:limit:limit], fmt.Sprintf("and %d more", len(items)-limit))
	}
	return strings.Join(items, separator)
}

func (d *decision) isBookie(id string) bool {
	n := d.state.Node(id)
	return n != nil && n.Role == metaapi.Role_BOOKIE
}

// ledgerOf returns a copy of one of a partition's ledgers, or nil if it may have been trimmed.
func (d *decision) ledgerOf(p *metaapi.Partition, id int64) (*metaapi.Ledger, refusal) {
	switch l := d.state.Ledger(id); {
	case l == nil && id <= max(p.LastLedger, meta.CleaningOf(p).LastOutput):
		return nil, nil
	case l == nil || l.Topic != p.Topic || l.Partition != p.ID:
		return nil, invalid("ledger %d is not of partition %d of topic %d", id, p.ID, p.Topic)
	default:
		return new(*l), nil
	}
}

func (d *decision) addCopy(p *metaapi.Partition, c *metaapi.AddCopy) refusal {
	l, refusal := d.ledgerOf(p, c.Ledger)
	switch {
	case refusal != nil:
		return refusal
	case l == nil:
		return invalid("ledger %d has been trimmed", c.Ledger)
	case d.state.Node(c.Bookie) == nil:
		return refuse(metaapi.Code_NOT_ENOUGH_BOOKIES, "bookie %s is no longer in the cluster", c.Bookie)
	case !d.isBookie(c.Bookie):
		return invalid("%q is not a bookie", c.Bookie)
	}
	d.recordTarget(l, c.Bookie)
	return nil
}

func (d *decision) closeLedger(p *metaapi.Partition, c *metaapi.CloseLedger) refusal {
	l, refusal := d.ledgerOf(p, c.Ledger)
	if l == nil || l.State == metaapi.LedgerState_CLOSED {
		return refusal
	}
	if l.Rewritten {
		return invalid("ledger %d is an output, which is closed by replacing others", l.ID)
	}
	if refusal := d.checkClose(l, c.Extent, c.Holders); refusal != nil {
		return refusal
	}
	d.close(l, c.Extent, c.Holders)

	p.NextOffset = max(p.NextOffset, c.Extent.EndOffset)
	if c.Extent.Doubtful {
		p.NextOffset = max(p.NextOffset, l.OffsetLimit) //mutant:offset-limit
	}
	d.putPartition(p)
	return nil
}

// close records a ledger as closed, and returns how many of its copies are whole.
func (d *decision) close(l *metaapi.Ledger, extent *metaapi.Extent, holders []string) (whole int32) {
	copies := make([]*metaapi.Copy, len(l.Copies))
	for i, old := range l.Copies {
		copies[i] = new(*old)
		copies[i].Whole = extent.Length == 0 || slices.Contains(holders, old.Bookie) && d.isSure(l, old.Bookie)
		if copies[i].Whole {
			whole++
		}
	}
	l.State, l.Extent, l.Roll = metaapi.LedgerState_CLOSED, extent, false
	d.setCopies(l, copies)
	return whole
}

// isSure reports whether a bookie can have lost nothing that it was given of an unclosed ledger. The run of a spare,
// which is not in the write set, is not recorded, so a spare is sure only if it has never lost data.
func (d *decision) isSure(l *metaapi.Ledger, bookie string) bool {
	var run int64
	for _, m := range l.WriteSet {
		if m.Bookie == bookie {
			run = m.Run
		}
	}
	n := d.state.Node(bookie)
	return n != nil && run >= n.SureSince
}

func (d *decision) checkClose(l *metaapi.Ledger, e *metaapi.Extent, holders []string) refusal {
	switch {
	case e == nil:
		return invalid("closing ledger %d needs its extent", l.ID)
	case e.Length < 0 || e.Bytes < 0 || e.FirstOffset < 0 || e.EndOffset < e.FirstOffset:
		return invalid("ledger %d cannot hold %d entries of %d bytes with offsets from %d to %d",
			l.ID, e.Length, e.Bytes, e.FirstOffset, e.EndOffset)
	case e.EndOffset > max(l.OffsetLimit, e.FirstOffset):
		return invalid("ledger %d cannot end at offset %d, past its limit of %d", l.ID, e.EndOffset, l.OffsetLimit)
	}
	for _, holder := range holders {
		if meta.CopyOn(l, holder) == nil && d.state.Node(holder) != nil {
			return invalid("ledger %d has no copy recorded on bookie %q", l.ID, holder)
		}
	}
	return nil
}

func (d *decision) trim(p *metaapi.Partition, c *metaapi.Trim) refusal {
	var ledgers []*metaapi.Ledger
	for _, id := range slices.Compact(slices.Sorted(slices.Values(c.Ledgers))) {
		switch l, refusal := d.ledgerOf(p, id); {
		case refusal != nil:
			return refusal
		case l == nil:
		case l.State != metaapi.LedgerState_CLOSED && !l.Rewritten:
			return invalid("ledger %d is not closed, so it cannot be trimmed", id)
		default:
			ledgers = append(ledgers, l)
		}
	}
	d.removeLedgers(ledgers)
	p.StartOffset = max(p.StartOffset, c.StartOffset)
	dropCuts(p)
	d.putPartition(p)
	return nil
}

// removeLedgers leaves a tombstone for every copy, whole or not.
func (d *decision) removeLedgers(ledgers []*metaapi.Ledger) {
	if len(ledgers) == 0 {
		return
	}
	stamp := d.issue()
	for _, l := range ledgers {
		for _, c := range l.Copies {
			d.change(metaapi.Change{Tombstone: &metaapi.Tombstone{Bookie: c.Bookie, Ledger: l.ID, Stamp: stamp}})
		}
		d.change(metaapi.Change{RemovedLedger: new(l.ID)})
	}
}
