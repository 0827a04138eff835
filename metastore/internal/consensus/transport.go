package consensus

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/quire-mq/quire/internal/backoff"
)

// A transport is Raft's own, except that it keeps trying to reach a follower.
// Told of each failure, Raft would pause for up to ten seconds, and a follower
// that had just returned would count for nothing meanwhile. It also times the
// calls, and holds back those that a node which has just started must not make or answer.
type transport struct {
	*raft.NetworkTransport
	open   context.Context
	raft   atomic.Pointer[raft.Raft]
	timing *timing
	// admit says whether a request may pass, and admitted carries those that may to Raft.
	admit    func(request any) error
	admitted chan raft.RPC
}

func newTransport(s *stream, timing *timing, admit func(any) error, logger hclog.Logger) *transport {
	network := raft.NewNetworkTransportWithConfig(&raft.NetworkTransportConfig{
		Stream:  s,
		Logger:  logger,
		MaxPool: 3,
		Timeout: patience,
		// With more, one write error can deadlock replication and shutdown.
		MaxRPCsInFlight:         1,
		MsgpackUseNewTimeFormat: true,
	})
	t := &transport{
		NetworkTransport: network, open: s.open, timing: timing,
		admit: admit, admitted: make(chan raft.RPC),
	}
	go t.screen()
	return t
}

// Consumer implements raft.Transport.
func (t *transport) Consumer() <-chan raft.RPC { return t.admitted }

// screen passes on the calls that are not refused, until the transport is closed.
func (t *transport) screen() {
	for {
		select {
		case call := <-t.NetworkTransport.Consumer():
			if t.refuse(call) {
				continue
			}
			select {
			case t.admitted <- call:
			case <-t.open.Done():
			}
		case <-t.open.Done():
			return
		}
	}
}

// refuse answers a call that is not admitted, and reports whether it did.
func (t *transport) refuse(call raft.RPC) bool {
	err := t.admit(call.Command)
	term, deposed := errors.AsType[laterTermError](err)
	switch {
	case err == nil:
		return false
	case call.Reader != nil:
		// A snapshot follows its request on the connection.
		_, _ = io.Copy(io.Discard, call.Reader)
		call.Respond(nil, err)
	case deposed:
		call.Respond(&raft.AppendEntriesResponse{Term: uint64(term)}, nil)
	default:
		call.Respond(nil, err)
	}
	return true
}

// timed makes a call, and notes how long it took if it was answered.
func (t *transport) timed(call func() error) error {
	began := time.Now()
	err := call()
	if err == nil {
		t.timing.answered(began)
	}
	return err
}

// RequestPreVote implements raft.WithPreVote.
func (t *transport) RequestPreVote(id raft.ServerID, target raft.ServerAddress,
	request *raft.RequestPreVoteRequest, response *raft.RequestPreVoteResponse,
) error {
	if err := t.admit(request); err != nil {
		return err
	}
	return t.timed(func() error { return t.NetworkTransport.RequestPreVote(id, target, request, response) })
}

// RequestVote implements raft.Transport.
func (t *transport) RequestVote(id raft.ServerID, target raft.ServerAddress,
	request *raft.RequestVoteRequest, response *raft.RequestVoteResponse,
) error {
	if err := t.admit(request); err != nil {
		return err
	}
	return t.timed(func() error { return t.NetworkTransport.RequestVote(id, target, request, response) })
}

// SetHeartbeatHandler implements raft.Transport.
func (t *transport) SetHeartbeatHandler(handle func(raft.RPC)) {
	t.NetworkTransport.SetHeartbeatHandler(func(call raft.RPC) {
		if t.refuse(call) {
			return
		}
		handle(call)
		if request, ok := call.Command.(*raft.AppendEntriesRequest); ok {
			t.timing.heard(request.Term)
		}
	})
}

// AppendEntries implements raft.Transport. To Raft, a repeat is a message that
// the network delayed.
func (t *transport) AppendEntries(id raft.ServerID, target raft.ServerAddress,
	request *raft.AppendEntriesRequest, response *raft.AppendEntriesResponse,
) error {
	var pause backoff.Backoff
	for {
		err := t.timed(func() error { return t.NetworkTransport.AppendEntries(id, target, request, response) })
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
