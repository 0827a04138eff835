package broker

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
)

const (
	// leaveTimeout is how long a shutdown waits for the controller to record that the broker is leaving.
	leaveTimeout = 2 * time.Second
	// handOverTimeout is how long it then waits for the partitions to be handed over.
	handOverTimeout = 10 * time.Second
	// probeInterval is how often a disconnected broker checks its open ledgers for fences.
	probeInterval = time.Second
)

// stayInCluster runs the broker's background work until ctx ends or the metastore refuses the broker.
func (s *Server) stayInCluster(ctx context.Context) error {
	tasks, ctx := errgroup.WithContext(ctx)
	start := func(task func(context.Context)) {
		tasks.Go(func() error {
			task(ctx)
			return nil
		})
	}
	start(s.probeWhileDisconnected)
	tasks.Go(func() error {
		// After this first call every call names the cluster, so the broker can join no other.
		if _, err := s.metastore.ClusterInfo(ctx, ""); err != nil {
			return err
		}
		tasks.Go(func() error { return s.sendHeartbeats(ctx) })
		start(s.services.Messages.LeaseProducerIDs)
		start(s.services.Queues.StartWhenClockReady)
		start(s.auth.SeedAdmin)
		if s.env.Trust != nil {
			start(func(ctx context.Context) { s.revocations.Poll(ctx, s.pool) })
		}
		first := true
		return s.mirror.Run(ctx, func(state *meta.State, update *metaapi.Update) {
			s.partitions.Observe(ctx, state, update)
			s.services.Topics.Observe(state, update)
			s.services.Groups.Observe(ctx, state, update)
			s.services.Queues.Observe(ctx, state, update)
			// A long poll's token is checked again only when the poll ends. No token is accepted before the first update.
			if !first && (update.Full || slices.ContainsFunc(update.Changes, revokesToken)) {
				s.thrift.EndHolds()
			}
			first = false
		})
	})
	err := tasks.Wait()
	if refusal, ok := errors.AsType[*metaapi.MetaError](err); ok {
		return fmt.Errorf("the metastore refuses this broker: %s", refusal.Message)
	}
	return err
}

func revokesToken(change *metaapi.Change) bool { return change.Token != nil && change.Token.Revoked }

// sendHeartbeats runs until ctx ends or the metastore refuses the broker.
func (s *Server) sendHeartbeats(ctx context.Context) error {
	// The first heartbeat invites work, and a broker that was still loading the metadata would only hold that work up.
	if err := s.mirror.Await(ctx, func(state *meta.State) bool { return state.Version() > 0 }); err != nil {
		return err
	}
	var pause backoff.Backoff
	for {
		var sent time.Time
		response, err := s.metastore.Heartbeat(ctx, func() *metaapi.Heartbeat {
			sent = time.Now()
			return s.heartbeat()
		})
		if err != nil {
			return err
		}
		s.clock.Observe(response.Time, time.Since(sent))
		s.registered.Store(true)
		if s.clock.IsReady() {
			backoff.Sleep(ctx, backoff.UntilTick(meta.HeartbeatInterval))
		} else {
			// Writes wait for the cluster time, so heartbeats come sooner until one has brought it.
			pause.Wait(ctx)
		}
	}
}

func (s *Server) heartbeat() *metaapi.Heartbeat {
	// A metastore that is behind the version reported here knows that it has lost changes.
	// None is reported from an unfinished restore, which may yet be given up.
	var applied int64
	s.mirror.View(func(state *meta.State) {
		if !state.Cluster().Restoring {
			applied = state.Version()
		}
	})
	reading := s.env.ReadClock()
	if s.clock.IsReady() {
		reading.ClusterMillis = new(s.clock.Now().UnixMilli())
	}
	return &metaapi.Heartbeat{Clock: reading, Applied: applied, Stalls: s.partitions.Stalls(), Node: &metaapi.Node{
		ID:      s.id,
		Role:    metaapi.Role_BROKER,
		Address: s.addr,
		Version: node.Version(),
		Format:  node.Format,
		Leaving: s.leaving.Load(),

		KafkaAddress: s.kafkaAddr,
	}}
}

// probeWhileDisconnected checks the open ledgers for fences while the broker is disconnected
// from the metastore, since that is when it can be deposed without hearing of it. It also ends the long polls that are
// held, whose replies then tell their clients to ask other brokers.
func (s *Server) probeWhileDisconnected(ctx context.Context) {
	warned := false
	// The first tick may come before the metastore has had time to answer.
	backoff.Sleep(ctx, probeInterval)
	for backoff.Sleep(ctx, backoff.UntilTick(probeInterval)) {
		disconnected := !s.mirror.Connected()
		if disconnected {
			s.thrift.EndHolds()
		}
		switch {
		case disconnected && !warned:
			s.logger.Warn("waiting for the metastore",
				"error", s.metastore.LastError(), "partitions_still_served", s.partitions.Len())
			warned = true
		case disconnected:
			s.ledgers.Probe(ctx)
		case warned:
			s.logger.Info("reached the metastore")
			warned = false
		}
	}
}

// handOver passes the broker's partitions on, each once its writes are acknowledged.
// If it cannot, their next owners recover them as they would after a crash.
func (s *Server) handOver() {
	s.leaving.Store(true)
	if !s.mirror.Connected() {
		return
	}
	// The controller must know first, or it would hand them straight back.
	recorded := func(state *meta.State) bool { return state.Node(s.id) == nil || state.Node(s.id).Leaving }
	if !s.awaitState(leaveTimeout, recorded) {
		return
	}
	s.partitions.Leave()
	s.awaitState(handOverTimeout, func(*meta.State) bool { return s.partitions.Len() == 0 })
}

func (s *Server) awaitState(timeout time.Duration, ready func(*meta.State) bool) bool {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return s.mirror.Await(ctx, ready) == nil
}
