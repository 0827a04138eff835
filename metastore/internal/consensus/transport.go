package consensus

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/quire-mq/quire/internal/backoff"
)

// A transport is Raft's own, except that it keeps trying to reach a follower.
// Told of each failure, Raft would pause for up to ten seconds, and a follower
// that had just returned would count for nothing meanwhile.
type transport struct {
	*raft.NetworkTransport
	open context.Context
	raft atomic.Pointer[raft.Raft]
}

func newTransport(s *stream, logger hclog.Logger) *transport {
	return &transport{open: s.open, NetworkTransport: raft.NewNetworkTransportWithConfig(&raft.NetworkTransportConfig{
		Stream:  s,
		Logger:  logger,
		MaxPool: 3,
		Timeout: patience,
		// With more, one write error can deadlock replication and shutdown.
		MaxRPCsInFlight:         1,
		MsgpackUseNewTimeFormat: true,
	})}
}

// AppendEntries implements raft.Transport. To Raft, a repeat is a message that
// the network delayed.
func (t *transport) AppendEntries(id raft.ServerID, target raft.ServerAddress,
	request *raft.AppendEntriesRequest, response *raft.AppendEntriesResponse,
) error {
	var pause backoff.Backoff
	for {
		err := t.NetworkTransport.AppendEntries(id, target, request, response)
		if err == nil || !pause.Wait(t.open) || !t.leads(id, request.Term) {
			return err
		}
	}
}

// leads reports whether this node still leads a follower in the given term.
func (t *transport) leads(id raft.ServerID, term uint64) bool {
	r := t.raft.Load()
	return r != nil && r.State() == raft.Leader && r.CurrentTerm() == term &&
		slices.ContainsFunc(r.GetConfiguration().Configuration().Servers, func(s raft.Server) bool { return s.ID == id })
}
