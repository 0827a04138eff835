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

// Propose checks a broker's commands, chooses write sets for any new ledgers, and gives Raft the batch as one entry.
func (s service) Propose(ctx context.Context, cluster string, commands []*metaapi.Command) (*metaapi.Outcomes, error) {
	c, err := s.controllerIfLeader(cluster)
	if err != nil {
		return nil, err
	}
	if c.Restoring() {
		return nil, meta.Refuse(metaapi.Code_NOT_LEADER, "the metastore is being restored")
	}
	for _, command := range commands {
		if !machine.IsKnown(command) {
			return nil, meta.Invalid("a command is not one that this release of the metastore knows")
		}
		if machine.IsReserved(command) {
			return nil, meta.Invalid("a command is one that only the controller may give")
		}
	}
	c.Place(commands)
	began := time.Now()
	outcomes, err := s.raft.Propose(ctx, commands)
	if err != nil {
		return nil, s.asRefusal(err)
	}
	s.metrics.proposed(outcomes, time.Since(began))
	return outcomes, nil
}

// Watch is the long poll by which a mirror follows the metadata.
func (s service) Watch(ctx context.Context, cluster string, after int64, waitMs int32) (*metaapi.Update, error) {
	c, err := s.controllerIfLeader(cluster)
	if err != nil {
		return nil, err
	}
	switch version, changed := s.raft.Version(); {
	case after > version:
		// The caller is ahead, most likely because this leader has been deposed and does not know yet. The barrier finds that
		// out, before a full update takes the caller back in time.
		if _, err := s.controllerAfterBarrier(ctx, cluster); err != nil {
			return nil, err
		}
	case after == version:
		timer := time.NewTimer(time.Duration(waitMs) * time.Millisecond)
		defer timer.Stop()
		select {
		case <-changed:
		case <-timer.C:
		case <-c.Done():
			return nil, s.notLeader(nil)
		case <-ctx.Done():
			return nil, s.notLeader(nil)
		}
	}
	page, token := s.pages.Begin(s.raft.Updates(after))
	page.Token = token
	return page, nil
}

// NextPage goes on with a full update, even if this node no longer leads.
func (s service) NextPage(_ context.Context, token int64) (*metaapi.Update, error) {
	page, next, ok := s.pages.Next(token)
	if !ok {
		return nil, meta.Refuse(metaapi.Code_NOT_LEADER, "the next page of the metadata was asked for too late")
	}
	page.Token = next
	return page, nil
}

// Standing answers meta.Client.ClusterInfo, with a consistent read of the cluster's id and version and of one node's
// record.
func (s service) Standing(ctx context.Context, cluster, node string) (info *metaapi.ClusterInfo, err error) {
	if _, err := s.controllerAfterBarrier(ctx, cluster); err != nil {
		return nil, err
	}
	s.raft.Read(func(state *meta.State) {
		info = &metaapi.ClusterInfo{Cluster: state.Cluster().ID, Version: state.Version(), Node: state.Node(node)}
	})
	return info, nil
}

func (s service) Heartbeat(
	ctx context.Context, cluster string, beat *metaapi.Heartbeat,
) (*metaapi.HeartbeatResponse, error) {
	// A metastore node sends its raftGroupID as the cluster, which shows whether its log is from before a restore.
	if beat != nil && beat.Node != nil && beat.Node.Role == metaapi.Role_METASTORE && cluster != "" {
		var ours *metaapi.Cluster
		s.raft.Read(func(state *meta.State) { ours = state.Cluster() })
		if cluster == raftGroupID(ours) {
			cluster = ours.ID
		} else if cluster == ours.ID {
			return nil, meta.Refuse(metaapi.Code_WRONG_CLUSTER, "the node's log is from before the metastore was restored")
		}
	}
	c, err := s.controllerIfLeader(cluster)
	if err != nil {
		return nil, err
	}
	if beat == nil {
		return nil, meta.Invalid("the heartbeat is missing")
	}
	if cluster != "" {
		if err := s.checkRollback(ctx, beat); err != nil {
			return nil, err
		}
	}
	// The second context tells the controller when the node's connection closes, which is when a handler's context ends.
	response, err := c.Heartbeat(ctx, ctx, beat)
	if err == nil && beat.Progress != nil {
		s.raft.NoteProgress(beat.Progress)
		response.Progress = s.raft.DiskProgress()
	}
	return response, s.asRefusal(err)
}

func (s service) Health(ctx context.Context, cluster string) (*metaapi.Health, error) {
	c, err := s.controllerAfterBarrier(ctx, cluster)
	if err != nil {
		return nil, err
	}
	return &c.Report().Health, nil
}

func (s service) Drain(
	ctx context.Context, cluster, node string, cancel bool, call *metaapi.Call,
) (*metaapi.DrainStatus, error) {
	c, err := s.controllerAfterBarrier(ctx, cluster)
	if err != nil {
		return nil, err
	}
	status, err := c.Operator.Drain(ctx, node, cancel, call)
	return status, s.asRefusal(err)
}

func (s service) Forget(
	ctx context.Context, cluster, node string, confirm bool, call *metaapi.Call,
) (*metaapi.ForgetResponse, error) {
	c, err := s.controllerAfterBarrier(ctx, cluster)
	if err != nil {
		return nil, err
	}
	response, err := c.Operator.Forget(ctx, node, confirm, call)
	return response, s.asRefusal(err)
}

func (s service) Hello(_ context.Context, caller *metaapi.Greeting) (*metaapi.Greeting, error) {
	s.directory.NotePeer(caller)
	return s.greeting(), nil
}

// controllerIfLeader returns the controller, if this node leads the caller's cluster.
func (s service) controllerIfLeader(cluster string) (*control.Controller, error) {
	c := s.controller.Load()
	if c == nil {
		return nil, s.notLeader(nil)
	}
	if cluster == "" || cluster == c.Cluster() {
		return c, nil
	}
	message := fmt.Sprintf("the metastore at %s is that of cluster %s, not %s", s.addr, c.Cluster(), cluster)
	if !s.discovery.confirmed.Load() {
		// It may be this node that is in the wrong cluster, so the caller should try the others and not stop.
		return nil, meta.Refuse(metaapi.Code_NOT_LEADER, "%s", message)
	}
	return nil, meta.Refuse(metaapi.Code_WRONG_CLUSTER, "%s", message)
}

// controllerAfterBarrier is controllerIfLeader, for a call that must see every command that was answered before it.
func (s service) controllerAfterBarrier(ctx context.Context, cluster string) (*control.Controller, error) {
	c, err := s.controllerIfLeader(cluster)
	if err != nil {
		return nil, err
	}
	if err := s.raft.Barrier(ctx); err != nil {
		return nil, s.notLeader(err)
	}
	return c, nil
}

// notLeader returns the refusal that makes the caller try another node. cause is Raft's error, or nil.
func (s service) notLeader(cause error) error {
	refusal := meta.Refuse(metaapi.Code_NOT_LEADER, "%s",
		s.discovery.withMismatch("this metastore node knows of no leader"))
	if addr := s.leaderAddr(); addr != "" && addr != s.addr {
		refusal.Leader, refusal.Message = addr, "the metastore's leader is at "+addr
	} else if cause != nil {
		refusal.Message = "this metastore node could not act as leader: " + cause.Error()
	}
	return refusal
}

// asRefusal passes on a refusal, and turns any other error, which must be Raft's, into NOT_LEADER.
func (s service) asRefusal(err error) error {
	if _, refused := errors.AsType[*metaapi.MetaError](err); err != nil && !refused {
		return s.notLeader(err)
	}
	return err
}

// checkRollback stops this node if a broker or a bookie has seen more than the metastore holds. That happens when the
// metastore's only node, or most of its nodes, were started on old copies of their directories.
func (s service) checkRollback(ctx context.Context, beat *metaapi.Heartbeat) error {
	var evidence string
	look := func(state *meta.State) { evidence = rollbackEvidence(state, beat) }
	s.raft.Read(look)
	if evidence == "" {
		return nil
	}
	// A leader that has been deposed is behind too, so first make sure that this node still leads.
	if err := s.raft.Barrier(ctx); err != nil {
		return s.notLeader(err)
	}
	s.raft.Read(look)
	if evidence == "" {
		return nil
	}
	s.raft.HaltOnLoss(evidence)
	return meta.Refuse(metaapi.Code_NOT_LEADER, "the metastore has gone back in time: %s", evidence)
}

// rollbackEvidence says what a node has seen that the metadata lacks, if anything. A restore goes back on purpose, and
// numbers of different eras cannot be compared.
func rollbackEvidence(s *meta.State, beat *metaapi.Heartbeat) string {
	cluster := s.Cluster()
	past := func(seen, held int64) bool { return seen > held && meta.Era(seen) == meta.Era(held) }
	switch n := beat.Node; {
	case cluster.Restoring || machine.CheckNode(s, n) != nil:
	case n.Role == metaapi.Role_BROKER && past(beat.Applied, s.Version()):
		return fmt.Sprintf("broker %s has seen version %d of the metadata, which is at %d",
			n.Address, beat.Applied, s.Version())
	case n.Role == metaapi.Role_BOOKIE && past(beat.LastLedger, cluster.Sequence):
		return fmt.Sprintf("bookie %s holds ledger %d, which the metadata has yet to issue", n.Address, beat.LastLedger)
	}
	return ""
}
