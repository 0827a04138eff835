// Package machine is the metastore's state machine: the rules by which commands change the metadata. It does no I/O,
// reads no clock and uses no random numbers, so the same entries make the same state on every node. That includes the
// text of a refusal, which a receipt may store.
//
// Apply decides each command against the state, which gives an outcome and a list of changes. It merges the changes
// before it decides the next command. A refused command changes nothing, though a client's call may leave a receipt
// that says so. Records are copied and never modified, because watchers and snapshots share them.
package machine

import (
	"fmt"
	"iter"
	"math"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/versioned"
)

// maxHistoryWeight bounds the changes kept for watchers. It has room for a few moves of every partition of the largest
// topic.
const maxHistoryWeight = 1 << 16

// A Machine is the metadata and its recent history. It is not safe for concurrent use.
type Machine struct {
	// Capacity may be changed before the first entry is applied.
	Capacity limits.Capacity

	state *meta.State
	// history holds the updates that made the latest versions, oldest first, and weight is the sum of their weights.
	history []*metaapi.Update
	weight  int
}

// New returns a machine with empty metadata.
func New() *Machine { return &Machine{Capacity: limits.Cluster, state: meta.NewState()} }

// State returns the metadata, to be read only.
func (m *Machine) State() *meta.State { return m.state }

// Apply carries out the commands of one entry, in order. The version goes up by one if any of them changed something.
func (m *Machine) Apply(commands []*metaapi.Command) *metaapi.Outcomes {
	update := &metaapi.Update{Version: m.state.Version() + 1}
	outcomes := make([]*metaapi.Outcome, len(commands))
	for i, command := range commands {
		d := decision{state: m.state, capacity: m.Capacity}
		if refusal := d.decideInFormat(command); refusal != nil {
			outcomes[i] = &metaapi.Outcome{Refusal: refusal}
			continue
		}
		outcomes[i] = &metaapi.Outcome{Value: d.result, Refusal: d.recordedRefusal}
		if len(d.changes) > 0 {
			m.state.Merge(&metaapi.Update{Version: update.Version, Changes: d.changes})
			update.Changes = append(update.Changes, d.changes...)
		}
	}
	if era := meta.Era(m.state.Cluster().Sequence); era > meta.Era(update.Version) {
		// A watcher may hold a version from any earlier era, so every watcher must start again from a full update.
		m.state.Merge(&metaapi.Update{Version: era << meta.EraShift})
		m.history, m.weight = nil, 0
	} else if len(update.Changes) > 0 {
		m.addToHistory(update)
	}
	return &metaapi.Outcomes{Version: m.state.Version(), Outcomes: outcomes}
}

func (m *Machine) addToHistory(update *metaapi.Update) {
	// Most commands issue a number and so replace the cluster's record, and watchers need only its last copy.
	update.Changes = slices.DeleteFunc(update.Changes, func(c *metaapi.Change) bool {
		return c.Cluster != nil && c.Cluster != m.state.Cluster()
	})
	m.history = append(m.history, update)
	m.weight += weightOf(update)
	for m.weight > maxHistoryWeight {
		m.weight -= weightOf(m.history[0])
		m.history[0] = nil
		m.history = m.history[1:]
	}
}

func weightOf(update *metaapi.Update) (weight int) {
	for _, c := range update.Changes {
		weight += meta.Weight(c)
	}
	return weight
}

// Since returns the update that brings a copy at the given version up to date. It returns nil for version 0, and for
// any that the history does not reach. Such a copy must start again from a snapshot.
func (m *Machine) Since(version int64) *metaapi.Update {
	now := m.state.Version()
	// A restore changes the backup's records but not its version, so during one only a snapshot is safe.
	restoring := m.state.Cluster().Restoring && version != now
	if restoring || version <= 0 || version > now || now-version > int64(len(m.history)) {
		return nil
	}
	update := &metaapi.Update{Version: now}
	for _, past := range m.history[len(m.history)-int(now-version):] {
		update.Changes = append(update.Changes, past.Changes...)
	}
	return update
}

// Updates is Since, but gives the pages of a snapshot where that gives nil. They may be read at any later time.
func (m *Machine) Updates(version int64) iter.Seq[*metaapi.Update] {
	if update := m.Since(version); update != nil {
		return slices.Values([]*metaapi.Update{update})
	}
	return m.state.Snapshot().Pages()
}

// Restore replaces the metadata.
func (m *Machine) Restore(state *meta.State) { *m = Machine{Capacity: m.Capacity, state: state} }

// Thrift ignores fields that it does not know, so entries and snapshots are marked with the cluster's format, and an
// older node stops rather than misread them.
var (
	entryFormat    = versioned.Format{Name: "Raft entry", Magic: [4]byte{'Q', 'C', 'M', 'D'}, Version: node.Format}
	snapshotFormat = versioned.Format{
		Name: "metadata snapshot", Magic: [4]byte{'Q', 'M', 'E', 'T'}, Version: node.Format,
	}
)

// EncodeEntry makes a Raft entry of commands, for a cluster of the given format.
func EncodeEntry(commands []*metaapi.Command, format int32) ([]byte, error) {
	for _, c := range commands {
		if format < node.Format && meta.CommandFormat(c) > format {
			return nil, invalid("a command is not one that a cluster of format %d knows", format)
		}
	}
	return meta.Encode(entryFormat.At(format), &metaapi.Entry{Commands: commands})
}

// DecodeEntry returns an entry's commands. A node that cannot read an entry must stop, since to skip it would leave its
// state different from the others'.
func DecodeEntry(data []byte) ([]*metaapi.Command, error) {
	var entry metaapi.Entry
	if err := meta.Decode(entryFormat, data, &entry); err != nil {
		return nil, err
	}
	for _, c := range entry.Commands {
		if !IsKnown(c) {
			return nil, fmt.Errorf("%s %w: it has a command that this release does not know",
				entryFormat.Name, versioned.ErrNewer)
		}
	}
	return entry.Commands, nil
}

// EncodeSnapshot returns what Raft stores of a snapshot.
func EncodeSnapshot(snapshot *meta.Snapshot) ([]byte, error) { return snapshot.Encode(snapshotFormat) }

// DecodeSnapshot returns the state that EncodeSnapshot was given.
func DecodeSnapshot(data []byte) (*meta.State, error) { return meta.DecodeState(snapshotFormat, data) }

// Restored returns the metadata that a restore from a backup begins with. It keeps what cannot have been undone since,
// and trusts nothing else:
//
//   - Brokers, metastore nodes and groups' members will introduce themselves again.
//   - A tombstone may be for a copy that has since been made again.
//   - A copy may have been dropped, so each is to be verified.
//   - An open transaction may have ended either way, and later epochs may have been used.
//
// Nothing may be issued from its sequences until BeginEra, because the cluster may have gone on to use any number of
// the backup's era.
func Restored(backup *meta.State, restoreID string) *meta.State {
	restored := meta.NewState()
	for c := range backup.Snapshot().Changes() {
		switch {
		case c.Cluster != nil:
			c.Cluster = new(*c.Cluster)
			c.Cluster.Restoring, c.Cluster.RestoreID = true, restoreID
		case c.Node != nil && c.Node.Role == metaapi.Role_BOOKIE:
			c.Node = new(*c.Node)
			c.Node.Live = false
		case c.Node != nil, c.Tombstone != nil, c.Transactor != nil,
			c.Participant != nil && c.Participant.State == metaapi.TransactionState_OPEN:
			continue
		case c.Partition != nil:
			c.Partition = new(*c.Partition)
			c.Partition.Owner, c.Partition.NextOwner = "", ""
		case c.Group != nil:
			c.Group = &metaapi.Group{ID: c.Group.ID, Name: c.Group.Name, LastTopics: meta.Subscriptions(c.Group)}
		case c.Cursor != nil:
			c.Cursor = new(*c.Cursor)
			c.Cursor.PlannedMember, c.Cursor.Holder, c.Cursor.Grant = "", "", 0
		case c.Ledger != nil:
			c.Ledger = unverified(c.Ledger)
		}
		restored.Merge(&metaapi.Update{Changes: []*metaapi.Change{c}, More: true})
	}
	restored.Merge(&metaapi.Update{Version: backup.Version()})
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

// beginEra moves everything that must never be reused past all that an earlier era can have issued, and ends every
// claim.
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
	for _, l := range d.state.LedgersPlaced(func(l *metaapi.Ledger) bool { return l.Extent == nil }) {
		// An output may have replaced its inputs since the backup. It is left on the bookies, for its owner to adopt.
		if l.Rewritten {
			cluster.Abandoned = append(cluster.Abandoned, &metaapi.Range{First: l.ID, Limit: l.ID + 1})
		}
	}
	cluster.Restoring = false
	cluster.Sequence, cluster.Producers = base, base
	d.change(metaapi.Change{Cluster: &cluster})
	for c := range d.state.Snapshot().Changes() {
		switch {
		case c.Partition != nil:
			p := *c.Partition
			p.Epoch, p.NextOffset = base, base //mutant:era-offsets
			d.putPartition(&p)
		case c.Ledger != nil && c.Ledger.Rewritten && c.Ledger.Extent == nil:
			d.change(metaapi.Change{RemovedLedger: &c.Ledger.ID})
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
