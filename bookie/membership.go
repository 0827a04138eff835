package bookie

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/bookie/internal/journal"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
)

const (
	// metastoreTimeout bounds one attempt to call the metastore. The first attempt that fails is logged.
	metastoreTimeout = 5 * time.Second
	// hungTime is how long a write may take before the bookie reports itself read-only, so that new ledgers and repairs go
	// elsewhere until it ends. By then the brokers that write to the bookie have dropped it.
	hungTime = 10 * time.Second
	// leaveTime bounds the last heartbeat.
	leaveTime = 500 * time.Millisecond
	// damagedPerHeartbeat is how many damaged ledgers one heartbeat names.
	damagedPerHeartbeat = 256
)

var errJoining = errors.New("the bookie is waiting for the metastore")

// membership is the bookie's side of its dealings with the metastore. One goroutine joins the cluster and then sends
// heartbeats. Others use only the atomics.
type membership struct {
	*Server
	deleter deleter

	// run is zero until a run has been taken, durably.
	run atomic.Int64
	// recorded is true once the metastore has recorded the run.
	recorded atomic.Bool
	// reached is true once a call meant for this bookie has arrived, which shows that its advertised address works.
	reached atomic.Bool
	// duplicate is set while the start waits to learn whether another process has this bookie's id.
	duplicate atomic.Pointer[error]
}

// maintain joins the cluster and sends heartbeats. It returns a fatal error, or nil once ctx has ended.
func (m *membership) maintain(ctx context.Context) error {
	var checking sync.WaitGroup
	defer checking.Wait()
	defer m.deleter.running.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	check, err := m.join(ctx)
	if err == nil {
		checking.Go(func() { check.finish(ctx) })
	}
	for err == nil {
		offline := m.offline() != nil
		if err = m.heartbeat(ctx); err == nil && offline {
			// The bookie stays up to say why it is offline, since a restart by a supervisor would hide that.
			<-ctx.Done()
		}
		if err == nil && !backoff.Sleep(ctx, backoff.UntilTick(meta.HeartbeatInterval)) {
			return nil
		}
	}
	if errors.Is(err, context.Canceled) || errors.Is(err, meta.ErrUnreachable) {
		return nil
	}
	return m.dirError(err)
}

func (m *membership) heartbeat(ctx context.Context) error {
	deleted := m.deleter.takeDone()
	response, err := callUntilAnswered(ctx, m, func(ctx context.Context) (*metaapi.HeartbeatResponse, error) {
		return m.meta.Heartbeat(ctx, func() *metaapi.Heartbeat { return m.status(deleted) })
	})
	if err != nil {
		return err
	}
	_ = m.journal.Runs.EnterEra(response.Era) // The journal logs a failure, and keeps to the era all the same.
	if !response.Probing {
		// Either the bookie has been reached, or the leader is of format 1 and will never call it.
		m.reached.Store(true)
	}
	m.recorded.Store(true)
	// A metastore of an earlier era does not know what has been written since, so its tombstones are ignored. It may have
	// been restored from a backup, and it then needs these heartbeats to choose its next era.
	if response.Era >= m.journal.History().Era {
		m.deleter.offer(ctx, response.Tombstones)
	}
	for _, ids := range response.Abandoned {
		m.journal.Damage.StopReporting(ids.First, ids.Limit)
	}
	return nil
}

// status builds a heartbeat. It does no I/O, so a slow disk does not make the bookie look dead.
func (m *membership) status(deleted []*metaapi.Tombstone) *metaapi.Heartbeat {
	history := m.journal.History()
	self := &metaapi.Node{
		ID:           m.id,
		Role:         metaapi.Role_BOOKIE,
		Address:      m.addr,
		Version:      node.Version(),
		Format:       node.Format,
		Rack:         m.cfg.Rack,
		Run:          m.run.Load(),
		SegmentBytes: m.cfg.SegmentSize,
		SureSince:    history.SureSince(),
	}
	if err := m.readOnly(); err != nil {
		self.ReadOnly = strings.TrimPrefix(err.Error(), journal.ErrReadOnly.Error()+": ")
	} else if limit := m.cfg.Env.Speedup.ShortenInTests(hungTime); m.journal.Hung(limit) {
		self.ReadOnly = fmt.Sprintf("its disk has not finished a write in %v", limit)
	}
	if err := m.journal.Offline(); err != nil {
		self.Offline = err.Error()
	}
	usage := m.journal.Usage()
	return &metaapi.Heartbeat{
		Node:       self,
		Clock:      m.cfg.Env.ReadClock(),
		UsedBytes:  usage.Bytes,
		FreeBytes:  usage.Free,
		Deleted:    deleted,
		Damaged:    m.journal.Damage.Next(damagedPerHeartbeat),
		Era:        history.Era,
		LastLedger: usage.LastLedger,
		Unreached:  !m.reached.Load(),
	}
}

// leave sends a last heartbeat, so that the controller stops using the bookie without waiting for a timeout.
func (m *membership) leave(ctx context.Context) {
	if m.run.Load() == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), leaveTime)
	defer cancel()
	last := m.status(m.deleter.takeDone())
	last.Node.Leaving = true
	_, _ = m.meta.Heartbeat(ctx, func() *metaapi.Heartbeat { return last })
}

// callUntilAnswered repeats a call until the metastore answers it, or rejects this bookie for good.
func callUntilAnswered[T any](ctx context.Context, m *membership, call func(context.Context) (*T, error)) (*T, error) {
	for warned := false; ; warned = true {
		attempt, cancel := context.WithTimeout(ctx, metastoreTimeout)
		result, err := call(attempt)
		cancel()
		if err == nil {
			if warned {
				m.cfg.Logger.Info("the metastore answers")
			}
			return result, nil
		}
		switch refusal, refused := errors.AsType[*metaapi.MetaError](err); {
		case refused && refusal.Code == metaapi.Code_WRONG_CLUSTER:
			return nil, fmt.Errorf("belongs to another cluster: %s", refusal.Message)
		case refused && refusal.Code == metaapi.Code_REJECTED:
			return nil, fmt.Errorf("the metastore rejects this bookie: %s", refusal.Message)
		case !warned && ctx.Err() == nil:
			m.cfg.Logger.Warn("waiting for the metastore", "error", err)
		}
		if !backoff.Sleep(ctx, meta.HeartbeatInterval) {
			return nil, ctx.Err()
		}
	}
}

// A deleter applies tombstones in the background, so that heartbeats do not wait for the disk. It works on one list at
// a time and ignores those offered meanwhile, since the metastore repeats each tombstone until it is reported done. Its
// methods never wait, and belong to the goroutine that sends heartbeats.
type deleter struct {
	journal *journal.Journal
	running sync.WaitGroup
	// done receives the list that is being applied once it is durable, or nil if that fails. It is nil while idle.
	done chan []*metaapi.Tombstone
}

func (d *deleter) offer(ctx context.Context, list []*metaapi.Tombstone) {
	if len(list) == 0 || d.done != nil {
		return
	}
	tombstones := make([]journal.Tombstone, len(list))
	for i, t := range list {
		tombstones[i] = journal.Tombstone{Ledger: t.Ledger, Stamp: t.Stamp}
	}
	d.done = make(chan []*metaapi.Tombstone, 1)
	d.running.Go(func() {
		if d.journal.Delete(ctx, tombstones) != nil {
			list = nil // The journal logs its own failure.
		}
		d.done <- list
	})
}

// takeDone returns the tombstones that have been durably applied since the last call.
func (d *deleter) takeDone() []*metaapi.Tombstone {
	select {
	case list := <-d.done:
		d.done = nil
		return list
	default:
		return nil
	}
}
