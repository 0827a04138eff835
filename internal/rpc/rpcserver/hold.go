package rpcserver

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/rpc/wire"
)

// maxHold bounds a hold, so that a client which has frozen is in the end found idle.
const maxHold = 45 * time.Second

// Hold lets a long poll that has nothing to return stay unanswered after its wait. The client is sent keepalives
// instead, which cost far less than a reply and a new call. The handler calls it once, from its own goroutine, and must
// return when the channel is closed. The channel is nil if the call may not be held.
//
// A call is held only if its client allows that, and only while it is its connection's latest. So a client ends a hold
// by making any call, and the polls that it has abandoned do not pile up.
func Hold(ctx context.Context) (ended <-chan struct{}) {
	rd, ok := ctx.Value(readerKey{}).(*reader)
	if !ok {
		return nil
	}
	return rd.session.holder.begin(rd, rd.session.out)
}

// EndHolds ends every hold within monitorInterval, and keeps the calls then in progress from being held. It is for a
// change that their handlers do not watch for. It does not block.
func (s *Server) EndHolds() { s.endHolds.Store(true) }

// A holder knows which of a session's calls may be held, and sends that call's keepalives. It is safe for concurrent
// use.
type holder struct {
	mu sync.Mutex
	// latest is running the call that may be held, whose sequence id is seq. It is nil if none may be.
	latest *reader
	seq    int32
	// ended is nil unless that call is held.
	ended     chan struct{}
	heldFor   time.Duration
	keepalive net.Buffers
}

// setLatest ends any hold, and names the call that may be held next. rd is nil if none may be.
func (h *holder) setLatest(rd *reader, seq int32) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.end()
	h.latest, h.seq = rd, seq
}

// answered notes that a reader's call has returned.
func (h *holder) answered(rd *reader) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.latest == rd {
		h.end()
	}
}

func (h *holder) begin(rd *reader, out *wire.WriteQueue) <-chan struct{} {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.latest != rd {
		return nil
	}
	h.ended = make(chan struct{})
	h.keepalive, _, _ = wire.Encode("", wire.Keepalive, h.seq, wire.Empty{})
	out.Put(h.keepalive, nil)
	return h.ended
}

// tick is called once in each monitorInterval.
func (h *holder) tick(out *wire.WriteQueue, endNow bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.ended != nil {
		h.heldFor += monitorInterval
	}
	switch {
	case endNow || h.heldFor >= maxHold:
		h.end()
	case h.ended != nil && h.heldFor%wire.KeepaliveInterval == 0:
		out.Put(h.keepalive, nil)
	}
}

// end needs h.mu.
func (h *holder) end() {
	if h.ended != nil {
		close(h.ended)
	}
	h.latest, h.ended, h.heldFor, h.keepalive = nil, nil, 0, nil
}
