package metastore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/tlsconn"
)

// graceTime is how long a node is without a leader before that is worth a log line.
const graceTime = 2 * time.Second

// firstGreetingTime bounds the first round of greetings, which a node waits for before it takes
// part in Raft. It outlasts a silent connection, so that every peer that is up is heard.
const firstGreetingTime = 4 * time.Second

func (s *Server) greeting() *metaapi.Greeting {
	self := s.directory.Self()
	self.HasLog, self.Leader = s.raft.HasLog(), s.leaderAddr()
	s.raft.Describe(self)
	return self
}

// meetPeers greets the configured peers whenever this node is without a leader,
// and at first until most of them agree on its cluster and its log is proven. From their
// answers it learns where they are, and whether to begin a cluster, join one or stop.
func (s *Server) meetPeers(ctx context.Context) {
	var (
		pause backoff.Backoff
		led   = time.Now()
		said  string
		// blamed is whether what was said had a mismatch, whose text may hold the time.
		blamed bool
	)
	for {
		if s.orders.Load() != nil {
			led, said = time.Now(), ""
		}
		wait := backoff.UntilTick(meta.HeartbeatInterval)
		if !s.raft.Verified() || !s.confirmed.Load() || s.orders.Load() == nil {
			v := s.lookAround(ctx)
			if v.err != nil {
				s.fail(v.err)
				return
			}
			s.referral.Store(&v.leader)
			s.confirmed.CompareAndSwap(false, v.confirmed)
			wait = pause.Next()
			if v.founders != nil {
				if err := s.raft.Bootstrap(ctx, v.founders); err != nil {
					v.waiting = "to begin a new cluster: " + err.Error()
				}
			}
			mismatch := s.mismatch.Load() != nil
			if (v.waiting != said || mismatch && !blamed) && time.Since(led) > graceTime && s.orders.Load() == nil && ctx.Err() == nil {
				said, blamed = v.waiting, mismatch
				s.logger.Warn("the metastore has no leader", "waiting", s.withMismatch(said))
			}
		}
		if !backoff.Sleep(ctx, wait) {
			return
		}
	}
}

// lookAround greets the nodes in this one's settings, and those that it remembers.
func (s *Server) lookAround(ctx context.Context) finding {
	self := s.greeting()
	answers := s.greet(ctx, self, slices.Concat(slices.Collect(maps.Values(s.peers)), s.join, s.addresses.get()))
	if err := s.compareLogs(self, answers); err != nil {
		return finding{err: err}
	}
	maps.DeleteFunc(answers, func(_ string, peer *metaapi.Greeting) bool { return peer.ID == self.ID })
	f := surveyJoin(self, s.join, answers)
	if len(s.join) > 0 {
		return f
	}
	named := make(map[string]*metaapi.Greeting)
	for name, addr := range s.peers {
		if name != self.Name && answers[addr] != nil {
			named[name] = answers[addr]
		}
	}
	found := survey(self, named)
	found.leader = cmp.Or(found.leader, f.leader)
	return found
}

// withMismatch adds to a complaint the disagreement over TLS that may be its cause.
func (s *Server) withMismatch(complaint string) string {
	if mismatch := s.mismatch.Load(); mismatch != nil {
		return complaint + ": " + *mismatch
	}
	return complaint
}

// greet returns the answers of the nodes at other addresses, and notes a mismatch with any.
func (s *Server) greet(ctx context.Context, self *metaapi.Greeting, addrs []string) map[string]*metaapi.Greeting {
	limit := s.callTime()
	if s.referral.Load() == nil {
		limit = firstGreetingTime
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	answers := make(map[string]*metaapi.Greeting)
	var mismatches []string
	var mu sync.Mutex
	var wg sync.WaitGroup
	for _, addr := range slices.Compact(slices.Sorted(slices.Values(addrs))) {
		if addr == self.Address {
			continue
		}
		wg.Go(func() {
			answer, err := metaapi.NewPeerClient(s.pool.Conn(addr)).Hello(ctx, self)
			mu.Lock()
			defer mu.Unlock()
			switch {
			case errors.Is(err, rpc.ErrNeedsTLS):
				mismatches = append(mismatches, err.Error())
			case errors.Is(err, tlsconn.ErrUntrusted):
				mismatches = append(mismatches, err.Error()+"; every node needs the same cluster's --tls-dir")
			case err == nil && answer != nil:
				s.directory.NotePeer(answer)
				answers[addr] = answer
			}
		})
	}
	wg.Wait()
	if len(mismatches) == 0 {
		s.mismatch.Store(nil)
	} else {
		s.mismatch.Store(new(slices.Min(mismatches)))
	}
	return answers
}

// A finding is what a node makes of its peers' answers.
type finding struct {
	// err is why the node must stop.
	err error
	// confirmed means that most of the nodes are of this one's cluster.
	confirmed bool
	// founders are the ids that this node is to begin a cluster with.
	founders []string
	// leader is the address of the leader that this node should turn to.
	leader string
	// waiting says what the node waits for, should it have no leader.
	waiting string
}

// survey weighs one round of answers. Only a majority can tell a node that it is
// in the wrong cluster, so a stray node never stops the others.
func survey(self *metaapi.Greeting, answers map[string]*metaapi.Greeting) finding {
	var silent []string
	begun := self.HasLog
	clusters := make(map[string]int)
	for _, name := range self.Peers {
		peer := answers[name]
		if name == self.Name {
			peer = self
		}
		if peer == nil {
			silent = append(silent, name)
			continue
		}
		begun = begun || peer.HasLog
		if peer.Cluster != "" {
			clusters[peer.Cluster]++
		}
	}

	f := finding{waiting: "for an election"}
	if len(silent) > 0 {
		f.waiting = fmt.Sprintf("for peers %v to answer", silent)
	}
	cluster := self.Cluster
	for id, count := range clusters {
		switch majority := count > len(self.Peers)/2; {
		case majority && self.Cluster != "" && id != self.Cluster:
			return finding{err: fmt.Errorf("belongs to cluster %s, but this node's peers are of cluster %s", self.Cluster, id)}
		case majority || len(silent) == 0 && len(clusters) == 1:
			cluster, f.confirmed = id, majority
		}
	}
	for _, name := range slices.Sorted(maps.Keys(answers)) {
		switch peer := answers[name]; {
		case peer.Cluster != "" && peer.Cluster == cluster && peer.Leader != "":
			f.leader = peer.Leader
		case peer.Cluster != "" && cluster != "" && peer.Cluster != cluster:
			f.waiting = fmt.Sprintf("for peer %s, which is of another cluster", name)
		case !begun && (peer.Name != name || !slices.Equal(peer.Peers, self.Peers)):
			// Nodes that disagree on who they all are could begin two clusters.
			f.waiting = fmt.Sprintf("for peer %s, which calls itself %s of %v, to be %s of %v", name, peer.Name, peer.Peers, name, self.Peers)
			return f
		}
	}
	if !begun && len(silent) == 0 && self.Name == self.Peers[0] {
		f.founders = []string{self.ID}
		for _, name := range self.Peers[1:] {
			f.founders = append(f.founders, answers[name].ID)
		}
	}
	return f
}

// surveyJoin weighs the answers for a node that joins a cluster and never begins
// one. It is in the wrong cluster only if all that it was told to join say so.
func surveyJoin(self *metaapi.Greeting, join []string, answers map[string]*metaapi.Greeting) finding {
	f := finding{waiting: fmt.Sprintf("for a leader among the nodes at %v", join)}
	strangers, other := 0, ""
	for _, addr := range slices.Sorted(maps.Keys(answers)) {
		switch peer := answers[addr]; {
		case peer.Cluster == "":
		case peer.Cluster == self.Cluster || self.Cluster == "" && slices.Contains(join, addr):
			f.confirmed, f.leader = true, cmp.Or(f.leader, peer.Leader)
		case slices.Contains(join, addr):
			strangers, other = strangers+1, peer.Cluster
		}
	}
	if !f.confirmed && strangers > 0 && strangers == len(join) {
		f.err = fmt.Errorf("belongs to cluster %s, but the nodes to join are of cluster %s; give an empty directory", self.Cluster, other)
	}
	return f
}
