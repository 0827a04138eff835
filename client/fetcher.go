package client

import (
	"context"
	"iter"
	"slices"
	"time"

	"github.com/quire-mq/quire/client/internal/group"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/rpc"
)

// lookout is how often a fetcher that watches its topics asks for their routes
// unprompted. It sees no sign of a resize that comes while it has no fetch out.
const lookout = 5 * time.Second

// A fetcher keeps a reader or consumer supplied with batches. It has no goroutine:
// fetches are answered in the background, and it takes stock between batches.
type fetcher struct {
	client  *Client
	pool    *rpc.Pool
	events  *mailbox[func()]
	routers []*router
	limit   int
	notices *notices
	// watch, if set, is called whenever the routers may have learned something.
	watch func()

	// A source is in one poll, or idle, or has finished. Idle ones are in the
	// order in which they deserve to be served.
	polls []*poll
	idle  []*source

	head head
	// ready holds the sources that have chunks, in the order of their turns.
	ready    []*source
	buffered int
	// lastRound is when idle sources last had the chance to be fetched.
	lastRound time.Time

	// clock leaves out the caller's long absences, when nothing is retried and
	// so nothing should time out. It was last advanced at lastStep.
	clock, lastStep time.Time
	// due is when polls must next be checked, failing any event.
	due time.Time
	// rerouted is when every router was last asked to refresh.
	rerouted time.Time
	// mismatch is an ErrTLS that the caller has yet to be told of.
	mismatch error
}

// A source is a fetcher's state for one partition.
type source struct {
	course
	router *router
	// It fetches from offset up to, not including, end.
	offset, end int64
	// A consumer's source reads under a claim, and no later layout than that allows.
	claim  *group.Claim
	layout int32
	// poll is the one whose answer counts.
	poll *poll
	idle bool
	// chunks holds what has been fetched and has yet to reach the head.
	chunks []chunk

	// owedSince is when, by the fetcher's clock, a good answer fell due; zero
	// if none has been asked for.
	owedSince time.Time
	// cause is why the last fetch failed, and failingSince when the first of the run did.
	cause        error
	failingSince time.Time
	pause        backoff.Backoff
	retryAt      time.Time
}

// A chunk is a batch, a gap or a fault, in its place among a source's others.
type chunk struct {
	source *source
	batch  record.Batch
	// from is the first offset wanted of the batch.
	from       int64
	appendTime int64
	gap        *Gap
	fault      error
}

func newFetcher(c *Client, limit int, onWait func(error)) *fetcher {
	now := time.Now()
	return &fetcher{
		client: c, pool: c.newPool(), events: newMailbox[func()](), limit: limit, notices: newNotices(c.orLog(onWait)),
		clock: now, lastStep: now, rerouted: now,
	}
}

// finished reports whether no source has more to fetch.
func (f *fetcher) finished() bool { return len(f.polls) == 0 && len(f.idle) == 0 }

// wait returns when it is time to take stock again, or life has ended.
func (f *fetcher) wait(ctx, life context.Context) error {
	select {
	case <-f.events.wake:
	case <-time.After(max(time.Until(f.due), time.Millisecond)):
	case <-life.Done():
	case <-ctx.Done():
		return ctx.Err()
	}
	return nil
}

// enqueue adds a chunk behind its source's others.
func (f *fetcher) enqueue(c chunk) {
	s := c.source
	if len(s.chunks) == 0 {
		f.ready = append(f.ready, s)
	}
	s.chunks = append(s.chunks, c)
	f.buffered += len(c.batch)
}

// dequeue takes one chunk of the source whose turn it is, unless that is a fault.
func (f *fetcher) dequeue() (chunk, error) {
	s := f.ready[0]
	c := s.chunks[0]
	if c.fault != nil {
		return chunk{}, c.fault
	}
	s.chunks[0], s.chunks = chunk{}, s.chunks[1:]
	f.ready = f.ready[1:]
	if len(s.chunks) > 0 {
		f.ready = append(f.ready, s)
	}
	wasFull := f.full()
	if f.buffered -= len(c.batch); wasFull && !f.full() {
		f.due = time.Time{}
	}
	return c, nil
}

// full says that no more should be asked for a source that has chunks. The other
// half of the limit is for what is on its way, and for the sources that have none.
func (f *fetcher) full() bool { return f.buffered > f.limit/2 }

// step takes in answers and starts the fetches that are due. It returns an error
// if a source has timed out, or has found no broker to trust.
func (f *fetcher) step() error {
	now := time.Now()
	if !f.full() {
		f.clock = f.clock.Add(min(now.Sub(f.lastStep), longestStep))
	}
	f.lastStep = now
	events := f.events.take()
	for _, handle := range events {
		handle()
	}
	if len(events) == 0 && now.Before(f.due) {
		return nil
	}
	if f.watch != nil {
		f.watch()
		f.reroute(now, lookout)
	}
	f.due = now.Add(tick)
	f.checkPolls(now)
	f.startPolls(now)
	for _, r := range f.routers {
		f.wakeBy(r.refresh(now))
	}
	f.reportWaits(now)
	if err := f.mismatch; err != nil {
		f.mismatch = nil
		return err
	}
	return f.checkTimeouts()
}

// reportWaits tells the user of the sources that keep failing.
func (f *fetcher) reportWaits(now time.Time) {
	var reasons []error
	for s := range f.overdue(0) {
		if s.cause != nil && now.Sub(s.failingSince) > noticeDelay {
			reasons = append(reasons, s.cause)
		}
	}
	if reasons != nil {
		f.notices.waiting(now, reasons...)
	}
}

// reroute has every router refresh, unless that was done within the given time.
func (f *fetcher) reroute(now time.Time, within time.Duration) {
	if now.Sub(f.rerouted) > within {
		f.rerouted = now
		for _, r := range f.routers {
			r.doubt()
		}
	}
}

func (f *fetcher) wakeBy(t time.Time) {
	if t.Before(f.due) {
		f.due = t
	}
}

// checkTimeouts reports a source that has waited too long. All that are waiting
// then start afresh, so that an outage is reported once for each timeout.
func (f *fetcher) checkTimeouts() error {
	for late := range f.overdue(f.client.timeout) {
		cause := late.cause
		if cause == nil && late.poll == nil {
			continue // it has just left a silent broker for another
		}
		if cause == nil {
			cause = noAnswer(late.poll.via.addr)
		}
		for s := range f.overdue(0) {
			s.owedSince = f.clock
		}
		return timedOut(f.client.timeout, cause)
	}
	return nil
}

// overdue yields the sources that have been owed an answer for longer than d.
func (f *fetcher) overdue(d time.Duration) iter.Seq[*source] {
	late := func(s *source) bool { return !s.owedSince.IsZero() && f.clock.Sub(s.owedSince) > d }
	return func(yield func(*source) bool) {
		for _, s := range f.idle {
			if late(s) && !yield(s) {
				return
			}
		}
		for _, p := range f.polls {
			for _, s := range p.live() {
				if late(s) && !yield(s) {
					return
				}
			}
		}
	}
}

// release takes a source out of its poll, if any, and makes it idle.
func (f *fetcher) release(s *source) {
	s.poll = nil
	if !s.idle && s.offset < s.end {
		s.idle, f.idle = true, append(f.idle, s)
	}
}

// seek starts a source afresh at an offset.
func (f *fetcher) seek(s *source, offset int64) {
	f.discard(s)
	s.offset = offset
	s.recovered()
	f.release(s)
}

// halt stops a source at once, with a fault in place of what it had fetched.
func (f *fetcher) halt(s *source, fault error) {
	f.discard(s)
	s.chunks, f.ready = []chunk{{source: s, fault: fault}}, slices.Insert(f.ready, 0, s)
}

// discard forgets a source's chunks and stops fetching for it.
func (f *fetcher) discard(s *source) {
	if f.head.source == s {
		f.head.reset()
	}
	for _, c := range s.chunks {
		f.buffered -= len(c.batch)
	}
	if len(s.chunks) > 0 {
		s.chunks, f.ready = nil, slices.DeleteFunc(f.ready, func(other *source) bool { return other == s })
	}
	if s.idle {
		f.idle = slices.DeleteFunc(f.idle, func(other *source) bool { return other == s })
	}
	s.poll, s.idle, f.due = nil, false, time.Time{}
}

func (s *source) recovered() {
	s.owedSince, s.cause, s.pause, s.retryAt = time.Time{}, nil, backoff.Backoff{}, time.Time{}
}

func (s *source) faultAt(sentinel error, offset int64, problem string) error {
	return errorf(sentinel, "topic %q partition %d at offset %d: %s", s.router.topic.Name, s.partition, offset, problem)
}
