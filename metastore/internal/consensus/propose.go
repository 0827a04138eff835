package consensus

import (
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"sync"

	"github.com/hashicorp/raft"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

// MaxEntryCommands bounds the commands that the leader's own jobs put in one entry.
const MaxEntryCommands = 2048

// Propose applies commands as one entry. Raft stores the entry in a quorum's logs (logStore.StoreLogs) and then gives
// it to each node's replica.Apply, which wakes the watchers. The outcomes are those of this node's replica.
//
// A *metaapi.MetaError refuses all the commands. After any other error they may or may not have been applied.
func (n *Node) Propose(ctx context.Context, commands []*metaapi.Command) (*metaapi.Outcomes, error) {
	var format int32
	n.Read(func(s *meta.State) { format = s.Format() })
	entry, err := machine.EncodeEntry(commands, format)
	if err != nil {
		return nil, err
	}
	var future raft.ApplyFuture
	err = n.await(ctx, func() raft.Future {
		future = n.raft.Apply(entry, raftTimeout)
		return future
	})
	if err != nil {
		return nil, err
	}
	outcomes, ok := future.Response().(*metaapi.Outcomes)
	if !ok {
		return nil, n.replica.failure()
	}
	return outcomes, nil
}

// Barrier succeeds only on the leader, whose metadata then reflects every entry committed before the call. Callers that
// arrive during one barrier share the next.
func (n *Node) Barrier(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 2*raftTimeout)
	defer cancel()
	begunBefore := n.barriersBegun.Load()
	select {
	case n.barrierTurn <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	// The barrier ignores its caller's deadline, since that caller has waited longest and has little time left. Otherwise
	// each caller in turn would begin a barrier just before its deadline, and on a slow disk none would pass.
	passed := make(chan error, 1)
	n.futures.Go(func() {
		defer func() { <-n.barrierTurn }()
		passed <- n.passBarrier(context.WithoutCancel(ctx), begunBefore)
	})
	select {
	case err := <-passed:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// passBarrier begins a barrier and waits for it, unless one that began after the caller arrived has already passed.
// Barriers are numbered in order, and begunBefore is how many had begun when the caller arrived.
func (n *Node) passBarrier(ctx context.Context, begunBefore uint64) error {
	if n.barrierPassed <= begunBefore {
		number := n.barriersBegun.Add(1)
		if err := n.await(ctx, func() raft.Future { return n.raft.Barrier(raftTimeout) }); err != nil {
			return err
		}
		n.barrierPassed = number
	}
	// A replica that has failed lets barriers through, but has stopped applying.
	return n.replica.failure()
}

// await begins an operation and waits for it, for a bounded time. Raft's own timeouts cover only its enqueuing.
func (n *Node) await(ctx context.Context, begin func() raft.Future) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, raftTimeout)
	defer cancel()
	done := make(chan error, 1)
	n.futures.Go(func() { done <- begin().Error() })
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// A replica is this node's state machine, which Raft drives as a raft.FSM and others read.
type replica struct {
	fail func(error)

	mu      sync.RWMutex
	machine *machine.Machine
	changed chan struct{}
	// err is set by the first entry or snapshot that cannot be read. Nothing is applied after it, and no snapshot is taken
	// that would hide it.
	err error
}

func newReplica(capacity limits.Capacity, fail func(error)) *replica {
	r := &replica{fail: fail, machine: machine.New(), changed: make(chan struct{})}
	r.machine.Capacity = capacity
	return r
}

// Apply implements raft.FSM. It returns the outcomes, or nil if the replica has failed.
func (r *replica) Apply(entry *raft.Log) any {
	commands, err := machine.DecodeEntry(entry.Data)
	if err != nil {
		r.halt(fmt.Errorf("at index %d: %w", entry.Index, err))
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.err != nil {
		return nil
	}
	before := r.machine.State().Version()
	outcomes := r.machine.Apply(commands)
	if outcomes.Version != before {
		r.wakeWatchers()
	}
	return outcomes
}

// StoreConfiguration implements raft.ConfigurationStore. Without it, Raft takes no snapshot while its latest entry is a
// change of members.
func (*replica) StoreConfiguration(uint64, raft.Configuration) {}

func (r *replica) Snapshot() (raft.FSMSnapshot, error) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	if r.err != nil {
		return nil, r.err
	}
	return fsmSnapshot{r.machine.State().Snapshot()}, nil
}

func (r *replica) Restore(source io.ReadCloser) error {
	data, err := io.ReadAll(source)
	if err != nil {
		return err
	}
	snapshot, err := machine.DecodeSnapshot(data)
	if err != nil {
		r.halt(err)
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.machine.Restore(snapshot)
	r.wakeWatchers()
	return nil
}

func (r *replica) wakeWatchers() {
	close(r.changed)
	r.changed = make(chan struct{})
}

func (r *replica) halt(err error) {
	r.mu.Lock()
	if r.err == nil {
		r.err = err
	}
	r.mu.Unlock()
	r.fail(err)
}

func (r *replica) failure() error {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.err
}

// An fsmSnapshot is written while entries go on being applied.
type fsmSnapshot struct{ *meta.Snapshot }

func (s fsmSnapshot) Persist(sink raft.SnapshotSink) error {
	data, err := machine.EncodeSnapshot(s.Snapshot)
	if err == nil {
		_, err = sink.Write(data)
	}
	if err != nil {
		return errors.Join(err, sink.Cancel())
	}
	return sink.Close()
}

func (fsmSnapshot) Release() {}

// Read calls f with this node's copy of the metadata, which does not change until f returns.
func (n *Node) Read(f func(*meta.State)) {
	n.replica.mu.RLock()
	defer n.replica.mu.RUnlock()
	f(n.replica.machine.State())
}

// Record returns a node's record, or nil.
func (n *Node) Record(id string) (record *metaapi.Node) {
	n.Read(func(s *meta.State) { record = s.Node(id) })
	return record
}

// Version returns the version of the metadata, and a channel that is closed when there is a later one.
func (n *Node) Version() (version int64, changed <-chan struct{}) {
	n.Read(func(s *meta.State) { version, changed = s.Version(), n.replica.changed })
	return version, changed
}

// Since returns the update that brings a copy at the given version up to date, or nil if that is too far back.
func (n *Node) Since(version int64) (update *metaapi.Update) {
	n.Read(func(*meta.State) { update = n.replica.machine.Since(version) })
	return update
}

// Updates is Since, but gives the pages of a snapshot where that gives nil. It holds no lock while they are read.
func (n *Node) Updates(version int64) (updates iter.Seq[*metaapi.Update]) {
	n.Read(func(*meta.State) { updates = n.replica.machine.Updates(version) })
	return updates
}
