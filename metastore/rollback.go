package metastore

import (
	"context"
	"fmt"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

// checkWitness stops this node if a broker or a bookie has seen more than the metastore
// holds. That takes an old copy of its only node's directory, or of most of its nodes'.
func (s service) checkWitness(ctx context.Context, beat *metaapi.Heartbeat) error {
	var evidence string
	look := func(state *meta.State) { evidence = witnessed(state, beat) }
	if s.raft.Read(look); evidence == "" {
		return nil
	}
	// A leader that has been deposed is behind too.
	if err := s.raft.Barrier(ctx); err != nil {
		return s.notLeader(err)
	}
	if s.raft.Read(look); evidence == "" {
		return nil
	}
	s.raft.HaltOnLoss(evidence)
	return &metaapi.MetaError{Code: metaapi.Code_NOT_LEADER, Message: "the metastore has gone back in time: " + evidence}
}

// witnessed says what a node has seen that the metadata lacks, if anything. A restore
// goes back on purpose, and numbers of different eras cannot be compared.
func witnessed(s *meta.State, beat *metaapi.Heartbeat) string {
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

// compareLogs gives Raft one round of answers to check this node's log against. It
// returns an error if an older process is running on a copy of this node's directory.
func (s *Server) compareLogs(self *metaapi.Greeting, answers map[string]*metaapi.Greeting) error {
	var peers []*metaapi.Greeting
	for _, peer := range answers {
		// A directory may have been copied before it knew its cluster.
		knowsThis := slices.ContainsFunc(peer.Progress, func(p *metaapi.DiskProgress) bool { return p.Node == self.ID })
		if peer.HasLog && peer.ID != self.ID && (peer.Cluster == self.Cluster || self.Cluster == "" && knowsThis) {
			peers = append(peers, peer)
		}
		if peer.ID == self.ID && peer.Process != self.Process && peer.UptimeMs >= self.UptimeMs {
			return fmt.Errorf("is a copy of the directory that the node at %s runs on; give an empty one", peer.Address)
		}
	}
	s.raft.ComparePeers(peers)
	return nil
}
