package metastore

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/control"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

// service answers the calls of metastore.thrift.
type service struct{ *Server }

// leading returns the controller, if this node leads the caller's cluster.
func (s service) leading(cluster string) (*control.Controller, error) {
	c := s.controller.Load()
	if c == nil {
		return nil, s.notLeader(nil)
	}
	if cluster == "" || cluster == c.Cluster() {
		return c, nil
	}
	refusal := &metaapi.MetaError{
		Code:    metaapi.Code_WRONG_CLUSTER,
		Message: fmt.Sprintf("the metastore at %s is that of cluster %s, not %s", s.addr, c.Cluster(), cluster),
	}
	if !s.confirmed.Load() {
		// The stray may be this node, so the caller is to try the others, not stop.
		refusal.Code = metaapi.Code_NOT_LEADER
	}
	return nil, refusal
}

// current is leading, for a call that must see every command answered before it.
func (s service) current(ctx context.Context, cluster string) (*control.Controller, error) {
	c, err := s.leading(cluster)
	if err != nil {
		return nil, err
	}
	if err := s.raft.Barrier(ctx); err != nil {
		return nil, s.notLeader(err)
	}
	return c, nil
}

// notLeader sends the caller elsewhere. cause is why Raft failed it, if it did.
func (s service) notLeader(cause error) error {
	refusal := &metaapi.MetaError{Code: metaapi.Code_NOT_LEADER, Message: s.withMismatch("this metastore node knows of no leader")}
	if addr := s.leaderAddr(); addr != "" && addr != s.addr {
		refusal.Leader, refusal.Message = addr, "the metastore's leader is at "+addr
	} else if cause != nil {
		refusal.Message = "this metastore node could not act as leader: " + cause.Error()
	}
	return refusal
}

func invalid(message string) error {
	return &metaapi.MetaError{Code: metaapi.Code_INVALID, Message: message}
}

func (s service) Propose(ctx context.Context, cluster string, commands []*metaapi.Command) (*metaapi.Outcomes, error) {
	c, err := s.leading(cluster)
	if err != nil {
		return nil, err
	}
	if c.Restoring() {
		return nil, &metaapi.MetaError{Code: metaapi.Code_NOT_LEADER, Message: "the metastore is being restored"}
	}
	for _, command := range commands {
		if !machine.IsKnown(command) {
			return nil, invalid("a command is not one that this release of the metastore knows")
		}
		if machine.IsReserved(command) {
			return nil, invalid("a command is one that only the controller may give")
		}
	}
	c.Place(commands)
	began := time.Now()
	outcomes, err := s.raft.Propose(ctx, commands)
	if err != nil {
		return nil, s.refusal(err)
	}
	s.metrics.proposed(outcomes, time.Since(began))
	return outcomes, nil
}

func (s service) Watch(ctx context.Context, cluster string, after int64, waitMs int32) (*metaapi.Update, error) {
	c, err := s.leading(cluster)
	if err != nil {
		return nil, err
	}
	switch version, changed := s.raft.Version(); {
	case after > version:
		// Most likely this leader has been deposed and does not know yet. Its
		// full update would take the caller back in time.
		if _, err := s.current(ctx, cluster); err != nil {
			return nil, err
		}
	case after == version:
		timer := time.NewTimer(time.Duration(waitMs) * time.Millisecond)
		defer timer.Stop()
		select {
		case <-changed:
		case <-timer.C:
		case <-c.Over():
			return nil, s.notLeader(nil)
		case <-ctx.Done():
			return nil, s.notLeader(nil)
		}
	}
	return s.raft.Since(after), nil
}

func (s service) Standing(ctx context.Context, cluster, node string) (standing *metaapi.ClusterInfo, err error) {
	if _, err := s.current(ctx, cluster); err != nil {
		return nil, err
	}
	s.raft.Read(func(state *meta.State) {
		standing = &metaapi.ClusterInfo{Cluster: state.Cluster().ID, Version: state.Version(), Node: state.Node(node)}
	})
	return standing, nil
}

func (s service) Heartbeat(ctx context.Context, cluster string, beat *metaapi.Heartbeat) (*metaapi.HeartbeatResponse, error) {
	if beat != nil && beat.Node != nil && beat.Node.Role == metaapi.Role_METASTORE && cluster != "" {
		var ours *metaapi.Cluster
		s.raft.Read(func(state *meta.State) { ours = state.Cluster() })
		if cluster == groupOf(ours) {
			cluster = ours.ID
		} else if cluster == ours.ID {
			return nil, &metaapi.MetaError{Code: metaapi.Code_WRONG_CLUSTER, Message: "the node's log is from before the metastore was restored"}
		}
	}
	c, err := s.leading(cluster)
	if err != nil {
		return nil, err
	}
	if beat == nil {
		return nil, invalid("the heartbeat is missing")
	}
	if cluster != "" {
		if err := s.checkWitness(ctx, beat); err != nil {
			return nil, err
		}
	}
	// A handler's context ends when its connection closes.
	orders, err := c.Heartbeat(ctx, ctx, beat)
	if err == nil && beat.Progress != nil {
		s.raft.NoteProgress(beat.Progress)
		orders.Progress = s.raft.DiskProgress()
	}
	return orders, s.refusal(err)
}

// refusal passes on the controller's refusals. Its other errors are Raft's.
func (s service) refusal(err error) error {
	if _, refused := errors.AsType[*metaapi.MetaError](err); err != nil && !refused {
		return s.notLeader(err)
	}
	return err
}

func (s service) Health(ctx context.Context, cluster string) (*metaapi.Health, error) {
	c, err := s.current(ctx, cluster)
	if err != nil {
		return nil, err
	}
	return &c.Report().Health, nil
}

func (s service) Drain(
	ctx context.Context, cluster, node string, cancel bool, call *metaapi.Call,
) (*metaapi.DrainStatus, error) {
	c, err := s.current(ctx, cluster)
	if err != nil {
		return nil, err
	}
	draining, err := c.Drain(ctx, node, cancel, call)
	return draining, s.refusal(err)
}

func (s service) Forget(
	ctx context.Context, cluster, node string, confirm bool, call *metaapi.Call,
) (*metaapi.ForgetResponse, error) {
	c, err := s.current(ctx, cluster)
	if err != nil {
		return nil, err
	}
	forgetting, err := c.Forget(ctx, node, confirm, call)
	return forgetting, s.refusal(err)
}

func (s service) Hello(_ context.Context, caller *metaapi.Greeting) (*metaapi.Greeting, error) {
	s.directory.NotePeer(caller)
	return s.greeting(), nil
}
