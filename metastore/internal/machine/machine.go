// Package machine is the metastore's state machine: the rules by which commands
// change the metadata. It does no I/O, reads no clock and draws no random
// numbers, so the same entries make the same state on every node.
//
// A command is decided against the state, which gives its outcome and a list of
// changes, and those are merged before the next command is decided. A refused
// command changes nothing, though a client's call may leave a receipt that says so.
// Records are copied and never modified, because watchers and snapshots share them.
package machine

import (
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// historyChanges bounds the changes kept for watchers. It has room for a few
// moves of every partition of the largest topic.
const historyChanges = 1 << 16

// A Machine is the metadata and its recent history. It is not safe for
// concurrent use.
type Machine struct {
	state *meta.State
	// history holds the updates that made the latest versions, oldest first,
	// and kept counts their changes.
	history []*metaapi.Update
	kept    int
}

// New returns the machine of a cluster that has not begun.
func New() *Machine { return &Machine{state: meta.NewState()} }

// State returns the metadata, to be read only.
func (m *Machine) State() *meta.State { return m.state }

// Apply carries out the commands of one entry, in order. The version goes up by
// one if any of them changed something.
func (m *Machine) Apply(commands []*metaapi.Command) *metaapi.Outcomes {
	update := &metaapi.Update{Version: m.state.Version() + 1}
	outcomes := make([]*metaapi.Outcome, len(commands))
	for i, command := range commands {
		d := decision{state: m.state}
		if refusal := d.decideInFormat(command); refusal != nil {
			outcomes[i] = &metaapi.Outcome{Refusal: refusal}
			continue
		}
		outcomes[i] = &metaapi.Outcome{Value: d.result, Refusal: d.refusal}
		if len(d.changes) > 0 {
			m.state.Merge(&metaapi.Update{Version: update.Version, Changes: d.changes})
			update.Changes = append(update.Changes, d.changes...)
		}
	}
	if era := meta.Era(m.state.Cluster().Sequence); era > meta.Era(update.Version) {
		// A watcher's version may be of any earlier era's making, so each starts afresh.
		m.state.Merge(&metaapi.Update{Version: era << meta.EraShift})
		m.history, m.kept = nil, 0
	} else if len(update.Changes) > 0 {
		m.remember(update)
	}
	return &metaapi.Outcomes{Version: m.state.Version(), Outcomes: outcomes}
}

func (m *Machine) remember(update *metaapi.Update) {
	// Most commands draw a number, and only the last record of that matters.
	update.Changes = slices.DeleteFunc(update.Changes, func(c *metaapi.Change) bool {
		return c.Cluster != nil && c.Cluster != m.state.Cluster()
	})
	m.history = append(m.history, update)
	m.kept += weight(update)
	for m.kept > historyChanges {
		m.kept -= weight(m.history[0])
		m.history[0] = nil
		m.history = m.history[1:]
	}
}

// weight counts an update's changes, and more for those that have many spans or receipts.
func weight(update *metaapi.Update) int {
	spans := 0
	for _, c := range update.Changes {
		if c.QueueCursor != nil {
			spans += len(c.QueueCursor.Spans)
		}
		if c.QueueReceipts != nil {
			spans += len(c.QueueReceipts.Packed) / meta.QueueReceiptBytes
		}
	}
	return len(update.Changes) + spans/4
}

// Since returns the update that brings a copy at the given version up to date.
// It is a full one for version 0, and for any that the history does not reach.
func (m *Machine) Since(version int64) *metaapi.Update {
	now := m.state.Version()
	// A copy at the backup's version is not what a restore begins with.
	restoring := m.state.Cluster().Restoring && version != now
	if restoring || version <= 0 || version > now || now-version > int64(len(m.history)) {
		return m.state.Export()
	}
	update := &metaapi.Update{Version: now}
	for _, past := range m.history[len(m.history)-int(now-version):] {
		update.Changes = append(update.Changes, past.Changes...)
	}
	return update
}

// Restore replaces the metadata with a snapshot's.
func (m *Machine) Restore(snapshot *metaapi.Update) {
	*m = *New()
	m.state.Merge(snapshot)
}
