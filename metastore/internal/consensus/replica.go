package consensus

import (
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/hashicorp/raft"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

// A replica is the state machine as Raft drives it and others read it.
type replica struct {
	fail func(error)

	mu      sync.RWMutex
	machine *machine.Machine
	changed chan struct{}
	// err is set by the first entry or snapshot that cannot be read. Nothing is
	// applied after it, and no snapshot is taken that would hide it.
	err error
}

func newReplica(fail func(error)) *replica {
	return &replica{fail: fail, machine: machine.New(), changed: make(chan struct{})}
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
		r.announce()
	}
	return outcomes
}

// StoreConfiguration implements raft.ConfigurationStore. Without it, Raft takes
// no snapshot while its latest entry is a change of members.
func (*replica) StoreConfiguration(uint64, raft.Configuration) {}

// Snapshot implements raft.FSM.
func (r *replica) Snapshot() (raft.FSMSnapshot, error) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	if r.err != nil {
		return nil, r.err
	}
	return export{r.machine.State().Export()}, nil
}

// Restore implements raft.FSM.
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
	r.announce()
	return nil
}

func (r *replica) announce() {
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

func (r *replica) read(f func(*meta.State)) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	f(r.machine.State())
}

func (r *replica) version() (int64, <-chan struct{}) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.machine.State().Version(), r.changed
}

func (r *replica) since(version int64) *metaapi.Update {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.machine.Since(version)
}

// An export can be written out while entries are applied, since records never change.
type export struct{ update *metaapi.Update }

func (e export) Persist(sink raft.SnapshotSink) error {
	data, err := machine.EncodeSnapshot(e.update)
	if err == nil {
		_, err = sink.Write(data)
	}
	if err != nil {
		return errors.Join(err, sink.Cancel())
	}
	return sink.Close()
}

func (export) Release() {}
