package metastore

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
)

// callTime bounds a heartbeat or a greeting.
func (s *Server) callTime() time.Duration {
	return s.control.Speedup.Shorten(1500*time.Millisecond) + s.raft.Slack()
}

// heartbeats tells the leader that this node lives and how far it has got, as
// every other node does. That is also how a node that is not a member asks to be one.
func (s *Server) heartbeats(ctx context.Context) {
	var retry backoff.Backoff
	for {
		if err := s.adoptCluster(); err != nil && !disk.IsExhausted(err) {
			s.fail(err)
			return
		}
		orders := s.heartbeat(ctx)
		s.orders.Store(orders)
		if orders != nil {
			s.raft.NoteProgress(orders.Progress...)
			if err := s.addresses.set(orders.Metastore); err != nil {
				s.logger.Debug("cannot save the metastore's addresses", "error", err)
			}
		}
		if err := s.clock.save(); err != nil {
			s.logger.Debug("cannot save the time", "error", err)
		}
		pause := backoff.UntilTick(meta.HeartbeatInterval)
		if orders == nil || orders.Behind {
			pause = retry.Next()
		} else {
			retry = backoff.Backoff{}
		}
		if !backoff.Sleep(ctx, pause) {
			return
		}
	}
}

// heartbeat sends one, and returns nil if it is not answered.
func (s *Server) heartbeat(ctx context.Context) *metaapi.HeartbeatResponse {
	self := s.directory.Self()
	applied, _ := s.raft.Version()
	beat := &metaapi.Heartbeat{Applied: applied, Node: &metaapi.Node{
		ID: self.ID, Role: metaapi.Role_METASTORE, Name: self.Name, Address: self.Address,
		Version: node.Version(), Format: node.Format,
	}}
	beat.Clock = s.clock.read()
	beat.Progress = s.raft.DiskProgress()[0]
	call, cancel := context.WithTimeout(ctx, s.callTime())
	defer cancel()

	var orders *metaapi.HeartbeatResponse
	var err error
	addr := s.leaderAddr()
	if referral := s.referral.Load(); referral == nil {
		// Until it has greeted its peers, this process may be running on a copy of another's directory.
		addr = ""
	} else if addr == "" {
		addr = *referral
	}
	if c := s.controller.Load(); c != nil {
		orders, err = c.Heartbeat(call, ctx, beat)
	} else if addr != "" && addr != s.addr {
		orders, err = metaapi.NewMetastoreClient(s.pool.Conn(addr)).Heartbeat(call, self.Cluster, beat)
	}
	if refusal, ok := errors.AsType[*metaapi.MetaError](err); ok && refusal.Code == metaapi.Code_REJECTED {
		s.fail(fmt.Errorf("the metastore rejects this node: %s", refusal.Message))
	}
	if err != nil {
		s.logger.Debug("the leader did not take a heartbeat", "leader", addr, "error", err)
		return nil
	}
	if s.dir.Identity.Cluster == "" && orders != nil {
		// A node is not ready until its directory says which cluster it is of.
		orders.Behind = true
	}
	return orders
}

// leaderAddr returns where the leader is, or "" if Raft knows of none.
func (s *Server) leaderAddr() string {
	id := s.raft.Leader()
	if id == s.id {
		return s.addr
	}
	if addrs := s.directory.Locate(id, s.raft.Record(id)); id != "" && len(addrs) > 0 {
		return addrs[0]
	}
	return ""
}

// groupOf names a cluster as its metastore nodes know it. A restore makes a new
// Raft group, whose log must never meet that of the old one.
func groupOf(cluster *metaapi.Cluster) string {
	if cluster.RestoreID == "" {
		return cluster.ID
	}
	return cluster.ID + "/" + cluster.RestoreID
}

// adoptCluster saves the cluster's id in the node's identity, once the log has brought it.
func (s *Server) adoptCluster() error {
	var cluster string
	s.raft.Read(func(state *meta.State) { cluster = groupOf(state.Cluster()) })
	identity := s.dir.Identity
	switch {
	case cluster == "" || cluster == identity.Cluster:
		return nil
	case identity.Cluster != "":
		return fmt.Errorf("belongs to cluster %s, but holds the log of cluster %s", identity.Cluster, cluster)
	}
	identity.Cluster = cluster
	s.directory.SetCluster(cluster)
	return s.dir.Save(identity)
}
