package machine

import (
	"math"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// Restored returns the metadata that a restore from a backup begins with. It
// keeps what cannot have been undone since, and trusts nothing else:
//
//   - Brokers, metastore nodes and groups' members will introduce themselves again.
//   - A tombstone may be for a copy that has since been made again.
//   - A copy may have been dropped, so each is to be verified.
//
// Nothing may be issued from its sequences until BeginEra, because the cluster
// may have gone on to use any number of the backup's era.
func Restored(backup *meta.State, restoreID string) *metaapi.Update {
	restored := &metaapi.Update{Version: backup.Version(), Full: true}
	for _, c := range backup.Export().Changes {
		switch {
		case c.Cluster != nil:
			c.Cluster = new(*c.Cluster)
			c.Cluster.Restoring, c.Cluster.RestoreID = true, restoreID
		case c.Node != nil && c.Node.Role == metaapi.Role_BOOKIE:
			c.Node = withLive(c.Node, false)
		case c.Node != nil, c.Tombstone != nil:
			continue
		case c.Partition != nil:
			c.Partition = new(*c.Partition)
			c.Partition.Owner, c.Partition.NextOwner = "", ""
		case c.Group != nil:
			c.Group = &metaapi.Group{ID: c.Group.ID, Name: c.Group.Name, LastTopics: meta.Subscriptions(c.Group)}
		case c.Cursor != nil:
			c.Cursor = new(*c.Cursor)
			c.Cursor.Planned, c.Cursor.Holder, c.Cursor.Grant = "", "", 0
		case c.Ledger != nil:
			c.Ledger = unverified(c.Ledger)
		}
		restored.Changes = append(restored.Changes, c)
	}
	return restored
}

func unverified(l *metaapi.Ledger) *metaapi.Ledger {
	l = new(*l)
	l.Copies = slices.Clone(l.Copies)
	for i, c := range l.Copies {
		l.Copies[i] = &metaapi.Copy{Bookie: c.Bookie, Stamp: c.Stamp}
	}
	return l
}

// beginEra moves everything that must never be reused past all that an earlier
// era can have issued, and ends every claim.
func (d *decision) beginEra(era int64) refusal {
	cluster := *d.state.Cluster()
	if !cluster.Restoring {
		return nil
	}
	if era <= meta.Era(cluster.Sequence) || era > meta.Era(math.MaxInt64) {
		return invalid("era %d cannot follow era %d", era, meta.Era(cluster.Sequence))
	}
	base := era << meta.EraShift
	cluster.Abandoned = append(slices.Clip(cluster.Abandoned), &metaapi.Range{First: cluster.Sequence + 1, Limit: base})
	cluster.Restoring = false
	cluster.Sequence, cluster.Producers = base, base
	d.change(metaapi.Change{Cluster: &cluster})
	for _, c := range d.state.Export().Changes {
		switch {
		case c.Partition != nil:
			p := *c.Partition
			p.Epoch, p.NextOffset = base, base //mutant:era-offsets
			d.putPartition(&p)
		case c.Ledger != nil:
			// A bookie refuses a copy that is older than a tombstone it has carried out.
			l := unverified(c.Ledger)
			for _, held := range l.Copies {
				held.Stamp = base
			}
			if l.State == metaapi.LedgerState_OPEN {
				l.State = metaapi.LedgerState_RECOVERING
			}
			d.change(metaapi.Change{Ledger: l})
		}
	}
	return nil
}
