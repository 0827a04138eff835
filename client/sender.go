package client

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/client/internal/sequence"
	"github.com/quire-mq/quire/client/internal/steer"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/record"
)

// lastChance is how long an attempt in flight may delay a timeout. Its answer
// can turn an unknown outcome into a certain one.
const lastChance = 250 * time.Millisecond

// A sender moves one producer's batches from its buffer to the brokers. All of
// its state belongs to the goroutine in run.
type sender struct {
	client  *Client
	router  *router
	buffer  *buffer
	linger  time.Duration
	events  *mailbox[func()]
	settled *mailbox[*batch]
	out     *requests
	wg      sync.WaitGroup

	lanes []*lane
	// active holds the lanes that have anything to do, and due is when the
	// first of them must next be looked at.
	active []*lane
	due    time.Time
	// lastStep is when the lanes were last looked at.
	lastStep time.Time

	// id is the newest producer id. Lanes that need another share it, as each
	// partition counts sequences apart.
	id       int64
	renewing bool
	// issued is when the sender got it.
	issued time.Time

	// era is the router's, as of the last time that it had the layout being sent by.
	era int64
	// acknowledged says that a batch of that layout has been.
	acknowledged bool
	// caughtUp holds channels to close once the sender has the router's layout.
	caughtUp []chan<- struct{}

	health     steer.Table
	risks      riskList
	probeBatch record.Batch
}

// A lane is a sender's state for one partition.
type lane struct {
	course
	window *sequence.Window[*batch]
	active bool
	// lastSettled is the number of the latest message that has left the window and may be stored.
	lastSettled uint64
	// via is the path of the attempts in flight.
	via path
	// progress is when the window last began to wait for an acknowledgement, and
	// heard when it last began to wait for any answer.
	progress, heard time.Time

	// cause is why the oldest batch last failed; nil if it has not.
	cause   error
	pause   backoff.Backoff
	retryAt time.Time

	// heldSince is when its messages began to be kept back; zero if they are not.
	heldSince time.Time
	// probing is the path of a probe that has yet to be answered.
	probing path
}

func newSender(c *Client, cfg ProducerConfig, router *router, buffer *buffer, id, probeID int64) *sender {
	s := &sender{
		client:  c,
		router:  router,
		buffer:  buffer,
		linger:  cfg.Linger,
		events:  router.events,
		settled: newMailbox[*batch](),
		lanes:   make([]*lane, router.topic.Partitions),
		id:      id,
		issued:  time.Now(),
		era:     router.era,

		health:     steer.Table{Patience: movePatience(cfg)},
		probeBatch: newProbeBatch(probeID),
	}
	s.out = newRequests(c.newPool(), router.topic, cfg.Acks, func(r *request, err error) {
		c.brokers.report(r.via.addr, err)
		s.events.post(func() { s.answered(r, err) })
	})
	s.routeHealth()
	return s
}

// run sends until ctx ends, and returns once every batch has been finished.
func (s *sender) run(ctx context.Context) {
	// Callbacks have their own goroutine, so that a slow one delays no retry.
	drained := make(chan struct{})
	s.wg.Go(func() { s.runCallbacks(drained) })

	timer := time.NewTimer(tick)
	defer timer.Stop()
	for ctx.Err() == nil {
		select {
		case <-s.buffer.news.wake:
		case <-s.events.wake:
		case <-timer.C:
		case <-ctx.Done():
			continue
		}
		if s.step(ctx); len(s.active) > 0 || s.router.wanted && s.router.gone == nil {
			timer.Reset(max(time.Until(s.due), time.Millisecond))
		}
	}

	closed := errProducerClosed()
	s.buffer.refuse(closed)
	s.out.pool.Close()
	s.handleEvents()
	for partition := range s.lanes {
		s.giveUp(s.lane(partition), closed)
	}
	close(drained)
	s.wg.Wait()
}

func (s *sender) runCallbacks(drained <-chan struct{}) {
	for last := false; !last; {
		select {
		case <-s.settled.wake:
		case <-drained:
			last = true
		}
		for _, b := range s.settled.take() {
			s.buffer.finish(b)
		}
	}
}

func (s *sender) handleEvents() bool {
	events := s.events.take()
	for _, handle := range events {
		handle()
	}
	return len(events) > 0
}

// step does all that can be done now. New messages concern only their own lanes,
// which keeps their cost the same however many partitions there are.
func (s *sender) step(ctx context.Context) {
	s.skipSuspension(time.Now())
	sweep := s.handleEvents()
	now := time.Now()
	sweep = sweep || !now.Before(s.due) || s.resizing()
	if s.router.gone != nil {
		s.buffer.refuse(s.router.gone)
	}
	s.risks = riskList{}
	if s.keepsReserve() {
		s.risks.accepted = s.buffer.lastAccepted()
	}
	news := s.buffer.news.take()
	for _, partition := range news {
		if l := s.lane(partition); !l.active {
			l.active, s.active = true, append(s.active, l)
		}
	}
	if sweep {
		s.due = now.Add(tick)
		for _, l := range s.active {
			l.active = s.advance(ctx, l, now)
		}
		s.active = slices.DeleteFunc(s.active, func(l *lane) bool { return !l.active })
		s.followTopic()
	} else {
		for _, partition := range news {
			s.advance(ctx, s.lanes[partition], now)
		}
	}
	s.out.flush()
	s.review(now)
	s.wakeBy(s.router.refresh(now))
}

// skipSuspension keeps a long interval between steps from counting towards any lane's timeout.
func (s *sender) skipSuspension(now time.Time) {
	if away := now.Sub(s.lastStep) - longestStep; away > 0 {
		for _, l := range s.active {
			l.progress, l.heard = l.progress.Add(away), l.heard.Add(away)
			if !l.heldSince.IsZero() {
				l.heldSince = l.heldSince.Add(away)
			}
		}
	}
	s.lastStep = now
}

func (s *sender) lane(partition int) *lane {
	if s.lanes[partition] == nil {
		l := &lane{course: course{partition: partition}, progress: s.issued}
		l.window = sequence.NewWindow(s.id, s.settle)
		s.lanes[partition] = l
	}
	return s.lanes[partition]
}

func (s *sender) wakeBy(t time.Time) {
	if t.Before(s.due) {
		s.due = t
	}
}

// advance sends what a lane may send now, and reports whether it has more to do.
func (s *sender) advance(ctx context.Context, l *lane, now time.Time) bool {
	if s.router.gone != nil {
		// The answer to an attempt in flight makes its outcome certain.
		if l.window.InFlight() && now.Sub(l.heard) < stall {
			return true
		}
		s.giveUp(l, s.router.gone)
		return false
	}
	if s.resizing() && s.recall(l) {
		return false
	}
	s.excuse(l, now)
	if !l.window.Empty() && now.Sub(l.progress) > s.client.timeout {
		if l.window.InFlight() && now.Sub(l.heard) < lastChance {
			return true
		}
		if l.cause == nil {
			l.cause = noAnswer(l.via.addr)
		}
		s.giveUp(l, timedOut(s.client.timeout, l.cause))
		return false
	}
	ready := s.choosePath(l, now)
	held := s.evacuate(l, now)
	if !ready {
		return true
	}
	// The partition may have forgotten the id so long ago that it could not say what became
	// of a batch whose answer was lost. A new id puts nothing in that doubt.
	if l.window.Empty() && now.Sub(l.progress) > s.client.producerIdle {
		l.window.Restart()
	}
	waiting := held || !s.resizing() && s.fill(l, now)
	if l.heldSince = cmp.Or(l.heldSince, now); !held {
		l.heldSince = time.Time{}
	}
	if floor, needed := l.window.NeedsID(); needed {
		if s.id <= floor || now.Sub(s.issued) > s.client.producerIdle {
			s.renew(ctx, max(floor, s.id))
			return true
		}
		l.window.SetID(s.id)
	}
	if !l.window.InFlight() {
		l.heard = now
	}
	for attempt, ok := l.window.Next(); ok; attempt, ok = l.window.Next() {
		s.out.add(l, attempt)
	}
	return waiting || !l.window.Empty()
}

// excuse stops a lane's clocks while it may be waiting for its token's rate, which
// can take any time. A broker that answers probes will answer the lane too, if only
// to refuse it, and a run of refusals times out as ever.
func (s *sender) excuse(l *lane, now time.Time) {
	if !s.router.paced || !l.window.InFlight() || now.Sub(l.heard) < tick {
		return
	}
	s.client.brokers.suspect(l.via.addr, now)
	if s.client.brokers.reach(l.via.addr, now) == reachable {
		if l.heard = now; l.cause == nil {
			l.progress = now
		}
	}
}

// choosePath chooses a lane's path, and reports whether it may send along it now.
func (s *sender) choosePath(l *lane, now time.Time) bool {
	if s.router.moved(&l.course) {
		l.window.Abandon()
		l.pause, l.retryAt = backoff.Backoff{}, now
	}
	stalled := l.window.InFlight() && now.Sub(l.heard) > stall
	if stalled {
		s.client.brokers.suspect(l.via.addr, now)
	}
	if stalled || l.cause != nil {
		s.router.doubt()
		s.health.Failed(l.partition, now)
	}
	if now.Before(l.retryAt) {
		s.wakeBy(l.retryAt)
		return false
	}
	via, known := s.router.path(&l.course, now)
	if !known {
		s.wakeBy(now)
		return false
	}
	if !via.direct {
		s.health.Unreachable(l.partition, now)
	}
	if l.window.InFlight() && via != l.via {
		// Batches on two paths would overtake each other.
		if !stalled || via.addr == l.via.addr {
			return false
		}
		l.window.Abandon()
	}
	l.via = via
	return true
}

// fill moves batches from the buffer to a lane's window, and reports whether it
// may have left any behind.
func (s *sender) fill(l *lane, now time.Time) bool {
	for full := true; full && !l.window.Full(); {
		b, opened := s.buffer.takeFull(l.partition)
		if full = b != nil; !full {
			if opened.IsZero() {
				return false
			}
			ripe := s.out.busyUntil(l.via.addr)
			if lingered := opened.Add(s.linger); s.linger > 0 && lingered.After(ripe) {
				ripe = lingered
			}
			if now.Before(ripe) {
				s.wakeBy(ripe)
				return true
			}
			b = s.buffer.take(l.partition)
			b.early = true
		}
		if s.mustYield(b, now) {
			s.buffer.putBack(b)
			return true
		}
		if l.window.Empty() && l.cause == nil { // or else it has only been withdrawn
			l.progress = cmp.Or(l.heldSince, now)
		}
		l.window.Add(s.buffer.build(b), b)
	}
	return true
}

// renew fetches a producer id above floor, unless one is on its way.
func (s *sender) renew(ctx context.Context, floor int64) {
	if s.renewing {
		return
	}
	s.renewing = true
	s.wg.Go(func() {
		id, err := s.client.newProducerID(ctx, floor)
		if ctx.Err() != nil {
			return
		}
		s.events.post(func() {
			s.renewing = false
			if err == nil {
				s.id, s.issued = id, time.Now()
			}
			for _, l := range s.active {
				if _, needed := l.window.NeedsID(); needed && err != nil {
					s.giveUp(l, err)
				}
			}
		})
	})
}
