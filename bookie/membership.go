package bookie

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/quire-mq/quire/bookie/internal/journal"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
)

const (
	// patience is how long the metastore may be silent before that is logged.
	patience = 5 * time.Second
	// hungTime is when a disk is reported as taking no writes, so that new ledgers
	// and repairs go elsewhere until it does. By then its writers have dropped it.
	hungTime = 10 * time.Second
	// leaveTime bounds the last heartbeat.
	leaveTime = 500 * time.Millisecond
	// damagedSample is how many damaged ledgers one heartbeat names.
	damagedSample = 256
)

var errJoining = errors.New("the bookie is waiting for the metastore")

// attend joins the cluster and sends heartbeats. It returns a fatal error, or nil
// once ctx has ended.
func (s *Server) attend(ctx context.Context, graveyard *graveyard) error {
	var auditing sync.WaitGroup
	defer auditing.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	audit, err := s.join(ctx)
	if err == nil {
		auditing.Go(func() { audit.finish(ctx) })
	}
	for err == nil {
		last := s.offline() != nil
		if err = s.heartbeat(ctx, graveyard); err == nil && last {
			// It stays up to say why, since a restart by a supervisor would hide that.
			<-ctx.Done()
		}
		if err == nil && !backoff.Sleep(ctx, backoff.UntilTick(meta.HeartbeatInterval)) {
			return nil
		}
	}
	if errors.Is(err, context.Canceled) || errors.Is(err, meta.ErrUnreachable) {
		return nil
	}
	return s.dirError(err)
}

// insist repeats a call until the metastore answers it or will have nothing to
// do with this bookie.
func insist[T any](ctx context.Context, s *Server, call func(context.Context) (*T, error)) (*T, error) {
	for warned := false; ; warned = true {
		attempt, cancel := context.WithTimeout(ctx, patience)
		result, err := call(attempt)
		cancel()
		if err == nil {
			if warned {
				s.cfg.Logger.Info("the metastore answers")
			}
			return result, nil
		}
		if refusal, ok := errors.AsType[*metaapi.MetaError](err); ok {
			if refusal.Code == metaapi.Code_WRONG_CLUSTER {
				return nil, fmt.Errorf("belongs to another cluster: %s", refusal.Message)
			}
			if refusal.Code == metaapi.Code_REJECTED {
				return nil, fmt.Errorf("the metastore rejects this bookie: %s", refusal.Message)
			}
		}
		if !warned && ctx.Err() == nil {
			s.cfg.Logger.Warn("waiting for the metastore", "error", err)
		}
		if !backoff.Sleep(ctx, meta.HeartbeatInterval) {
			return nil, ctx.Err()
		}
	}
}

// join binds the disk to the cluster and takes a run. It returns the audit that it has begun.
func (s *Server) join(ctx context.Context) (*audit, error) {
	standing, err := s.awaitSoleUse(ctx)
	if err != nil {
		return nil, err
	}
	audit, err := s.newAudit(ctx, standing)
	if err != nil {
		return nil, err
	}
	run, err := s.beginRun(standing)
	if err != nil {
		return nil, err
	}
	audit.begin(run) //mutant:audit-at-start
	// A write set may name the run before the heartbeat that records it is answered.
	s.run.Store(run)
	return audit, nil
}

func (s *Server) beginRun(standing *metaapi.ClusterInfo) (int64, error) {
	if identity := s.dir.Identity; identity.Cluster == "" {
		identity.Cluster = standing.Cluster
		if err := s.dir.Save(identity); err != nil {
			return 0, err
		}
	}
	var recorded int64
	if last := standing.Node; last != nil {
		if recorded = last.Run; last.ReadOnly != "" || last.Offline != "" {
			s.journal.DoubtBuffered()
		}
	}
	if err := s.journal.EnterEra(meta.Era(standing.Version)); err != nil {
		return 0, err
	}
	return s.journal.BeginRun(recorded)
}

func (s *Server) heartbeat(ctx context.Context, graveyard *graveyard) error {
	buried := graveyard.buried()
	orders, err := insist(ctx, s, func(ctx context.Context) (*metaapi.HeartbeatResponse, error) {
		return s.meta.Heartbeat(ctx, func() *metaapi.Heartbeat { return s.report(buried) })
	})
	if err != nil {
		return err
	}
	// A journal that cannot save the era says so itself, and keeps to it all the same.
	_ = s.journal.EnterEra(orders.Era)
	if !orders.Probing {
		// Either the bookie has been reached, or the leader is of format 1 and will never call.
		s.reached.Store(true)
	}
	s.known.Store(true)
	// A metastore of an earlier era does not know what has been written since. It may
	// be one that has been restored, and needs these heartbeats to choose its next.
	if orders.Era >= s.journal.Era() {
		graveyard.order(orders.Tombstones)
	}
	for _, ids := range orders.Abandoned {
		s.journal.StopReporting(ids.First, ids.Limit)
	}
	return nil
}

// leave lets the controller steer around the bookie before it notices by itself.
func (s *Server) leave(ctx context.Context, graveyard *graveyard) {
	if s.run.Load() == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), leaveTime)
	defer cancel()
	last := s.report(graveyard.buried())
	last.Node.Leaving = true
	_, _ = s.meta.Heartbeat(ctx, func() *metaapi.Heartbeat { return last })
}

// report touches no disk, so a slow one does not make the bookie look dead.
func (s *Server) report(buried []*metaapi.Tombstone) *metaapi.Heartbeat {
	self := &metaapi.Node{
		ID:           s.id,
		Role:         metaapi.Role_BOOKIE,
		Address:      s.addr,
		Version:      node.Version(),
		Format:       node.Format,
		Rack:         s.cfg.Rack,
		Run:          s.run.Load(),
		SegmentBytes: s.cfg.SegmentSize,
		SureSince:    s.journal.SureSince(),
	}
	if err := s.readOnly(); err != nil {
		self.ReadOnly = strings.TrimPrefix(err.Error(), journal.ErrReadOnly.Error()+": ")
	} else if s.journal.Hung(hungTime) {
		self.ReadOnly = fmt.Sprintf("its disk has not finished a write in %v", hungTime)
	}
	if err := s.journal.Offline(); err != nil {
		self.Offline = err.Error()
	}
	usage := s.journal.Usage()
	return &metaapi.Heartbeat{
		Node:       self,
		Clock:      s.cfg.Env.ReadClock(),
		UsedBytes:  usage.Bytes,
		FreeBytes:  usage.Free,
		Deleted:    buried,
		Damaged:    s.journal.Damaged(damagedSample),
		Era:        s.journal.Era(),
		LastLedger: s.journal.LastLedger(),
		Unreached:  !s.reached.Load(),
	}
}

// readOnly says why the bookie takes no appends.
func (s *Server) readOnly() error { return cmp.Or(s.journal.ReadOnly(), s.journal.Shortage()) }

// offline says why the bookie answers nothing.
func (s *Server) offline() error {
	if err := s.journal.Offline(); err != nil {
		return fmt.Errorf("the bookie is offline: %w", err)
	}
	return nil
}
