package rpc

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
)

const (
	// patrolTime is how often a session looks at itself. Its limits count these and not
	// the clock, so that a pause of the server is not blamed on the client.
	patrolTime = 500 * time.Millisecond

	strangerTime = 10 * time.Second
	idleTime     = 5 * time.Minute
	// A frame that is on its way, in or out, must move by a stride in each stallTime, or
	// in each pressedTime while others wait for what it holds.
	stride      = 256 << 10
	stallTime   = 30 * time.Second
	pressedTime = 2 * time.Second
)

// A dismissal is why a server closed a connection.
type dismissal string

const (
	crowded    dismissal = "crowded"
	refused    dismissal = "refused"
	unadmitted dismissal = "unauthenticated"
	idle       dismissal = "idle"
	stalled    dismissal = "stalled"
	oversized  dismissal = "oversized"
)

// Dismissals lists the reasons that ServerConfig.Dismissed may be told.
func Dismissals() []string {
	return []string{
		string(crowded), string(refused), string(unadmitted), string(idle), string(stalled), string(oversized),
	}
}

func (d dismissal) Error() string { return "the connection is " + string(d) }

// A progress tells how long something has been waited for without moving.
type progress struct {
	awaited, moved atomic.Bool
	still          time.Duration
}

func (p *progress) begin() { p.move(); p.awaited.Store(true) }
func (p *progress) move()  { p.moved.Store(true) }
func (p *progress) end()   { p.awaited.Store(false) }

// look is called once in each patrolTime.
func (p *progress) look() time.Duration {
	if p.still += patrolTime; p.moved.Swap(false) || !p.awaited.Load() {
		p.still = 0
	}
	return p.still
}

// patrol shows signs of life, and dismisses a client that holds what it does not use.
// It returns when ctx ends.
func (s *session) patrol(ctx context.Context) {
	// One sign at a time, so that they do not pile up for a client that reads nothing.
	var queued atomic.Bool
	var age, quiet time.Duration
	var filled int64
	// A refused client is given one whole period in which to read why.
	var wasRefused bool
	for active := int64(0); backoff.Sleep(ctx, backoff.UntilTick(patrolTime)); age += patrolTime {
		if s.pinged.Load() && s.busy.Load() && !queued.Swap(true) {
			frame, _ := pong(unasked).frame()
			s.out.put(frame, func() { queued.Store(false) })
		}
		if quiet += patrolTime; s.held.Load() > 0 || s.arrival.awaited.Load() || s.active.Load() != active {
			quiet, active = 0, s.active.Load()
		}
		// A frame that waits for room is as good as moving while those ahead of it are.
		if now := s.server.filled.Load(); now != filled && s.busy.Load() {
			filled = now
			s.arrival.move()
		}
		budgets := s.server.budgets
		arriving, leaving := s.arrival.look(), s.departure.look()
		switch {
		case wasRefused:
			s.dismiss(refused)
		case s.peer.Load():
		case s.stranger() && age >= strangerTime:
			s.dismiss(unadmitted)
		case quiet >= idleTime:
			s.dismiss(idle)
		case max(arriving, leaving) >= stallTime,
			arriving >= pressedTime && s.borrowing.Load() && budgets.bytes.pressed(),
			leaving >= pressedTime && (budgets.bytes.pressed() || budgets.calls.pressed() || budgets.replies.pressed()):
			s.dismiss(stalled)
		}
		wasRefused = s.refused.Load()
	}
}
