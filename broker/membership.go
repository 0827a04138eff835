package broker

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
)

const (
	// Shutting down waits this long to be heard, and then this long to hand over.
	noticeTime   = 2 * time.Second
	handoverTime = 10 * time.Second

	probeInterval = time.Second
)

// takePart keeps the broker in the cluster until ctx ends or the cluster refuses it.
func (s *Server) takePart(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		s.watchIsolation(ctx)
		return nil
	})
	group.Go(func() error {
		// From here on, every call names the cluster, so the broker can join no other.
		if _, err := s.metastore.ClusterInfo(ctx, ""); err != nil {
			return err
		}
		group.Go(func() error { return s.beat(ctx) })
		group.Go(func() error {
			s.handler.KeepLease(ctx)
			return nil
		})
		group.Go(func() error {
			s.guard.KeepAdmin(ctx)
			return nil
		})
		group.Go(func() error {
			s.guard.FollowBookies(ctx, s.pool)
			return nil
		})
		group.Go(func() error {
			s.queues.StartOnTime(ctx)
			return nil
		})
		return s.mirror.Run(ctx, func(state *meta.State, update *metaapi.Update) {
			s.partitions.Observe(ctx, state, update)
			s.groups.Observe(ctx, state, update)
			s.queues.Observe(ctx, state, update)
		})
	})
	err := group.Wait()
	if refusal, ok := errors.AsType[*metaapi.MetaError](err); ok {
		return fmt.Errorf("the metastore refuses this broker: %s", refusal.Message)
	}
	return err
}

func (s *Server) beat(ctx context.Context) error {
	// Writes wait for the cluster time, so heartbeats come sooner until one has brought it.
	var pause backoff.Backoff
	for {
		var sent time.Time
		orders, err := s.metastore.Heartbeat(ctx, func() *metaapi.Heartbeat {
			sent = time.Now()
			return s.report()
		})
		if err != nil {
			return err
		}
		s.clock.Observe(orders.Time, time.Since(sent))
		s.registered.Store(true)
		if s.clock.IsReady() {
			backoff.Sleep(ctx, backoff.UntilTick(meta.HeartbeatInterval))
		} else {
			pause.Wait(ctx)
		}
	}
}

func (s *Server) report() *metaapi.Heartbeat {
	// A metastore that is short of this version has gone back in time. A restore that is under way may yet be given up.
	var seen int64
	s.mirror.View(func(state *meta.State) {
		if !state.Cluster().Restoring {
			seen = state.Version()
		}
	})
	reading := s.env.ReadClock()
	if s.clock.IsReady() {
		reading.ClusterMillis = new(s.clock.Now().UnixMilli())
	}
	return &metaapi.Heartbeat{Clock: reading, Applied: seen, Stalls: s.partitions.Stalls(), Node: &metaapi.Node{
		ID:      s.id,
		Role:    metaapi.Role_BROKER,
		Address: s.addr,
		Version: node.Version(),
		Format:  node.Format,
		Leaving: s.leaving.Load(),
	}}
}

// watchIsolation probes the open ledgers while the metastore is out of reach,
// since that is when a broker can be deposed without hearing of it.
func (s *Server) watchIsolation(ctx context.Context) {
	warned := false
	// The first beat may come before the metastore has had time to answer.
	backoff.Sleep(ctx, probeInterval)
	for backoff.Sleep(ctx, backoff.UntilTick(probeInterval)) {
		switch isolated := !s.mirror.Connected(); {
		case isolated && !warned:
			s.logger.Warn("waiting for the metastore", "error", s.metastore.LastError(), "partitions_still_served", s.partitions.Len())
			warned = true
		case isolated:
			s.ledgers.Probe(ctx)
		case warned:
			s.logger.Info("reached the metastore")
			warned = false
		}
	}
}

// handOver passes the broker's partitions on, each once its writes are settled.
// If it cannot, their next owners recover them as they would after a crash.
func (s *Server) handOver() {
	s.leaving.Store(true)
	if !s.mirror.Connected() {
		return
	}
	// The controller must know first, or it would hand them straight back.
	if !s.awaitState(noticeTime, func(state *meta.State) bool { return state.Node(s.id) == nil || state.Node(s.id).Leaving }) {
		return
	}
	s.partitions.Leave()
	s.awaitState(handoverTime, func(*meta.State) bool { return s.partitions.Len() == 0 })
}

func (s *Server) awaitState(timeout time.Duration, ready func(*meta.State) bool) bool {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return s.mirror.Await(ctx, ready) == nil
}
