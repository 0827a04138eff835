// Package fetch reads partitions, for readers and consumers alike, and finds the offsets at which they start.
//
// A [Fetcher] has no goroutine. Its long polls are answered in the background, and its caller's goroutine handles the
// replies between batches.
//
// The invariants: a partition's messages come in order of offset, and no offset is passed over without a gap; a batch
// is checked whole before any of it is returned; and partitions take turns, so that no backlog starves another.
package fetch

import (
	"iter"
	"slices"
	"time"

	"github.com/quire-mq/quire/client/internal/conn"
	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/client/internal/group"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/record"
)

// resizeCheckInterval is how often, at most, a fetcher that watches for resizes refreshes its routes unprompted. A
// resize fails the polls that are out, but the fetcher sees no sign of one that comes between two polls.
const resizeCheckInterval = 5 * time.Second

// Config is what the configurations of readers and consumers have in common.
type Config struct {
	Topics      []string
	From        Position
	UntilEnd    bool
	BufferBytes int
	OnWait      func(reason error)
}

// An Item is a message or a gap. It stays valid whatever the fetcher does next. It is large, so callers pass one
// in to be filled.
type Item struct {
	Topic      string
	Partition  int
	Record     record.Record
	AppendTime int64
	Gap        *brokerapi.Gap
}

// IsCompacted reports whether the item stands for offsets that compaction has removed, of which the user is not told.
func (item *Item) IsCompacted() bool { return isCompacted(item.Gap) }

func isCompacted(gap *brokerapi.Gap) bool {
	return gap != nil && gap.Reason == brokerapi.GapReason_COMPACTED
}

// A Fetcher keeps streams supplied with batches. It is for one goroutine at a time.
type Fetcher struct {
	// Client has the timeout that applies to reading.
	Client *conn.Client
	Loop   *conn.Loop
	Waits  *conn.WaitReporter
	// onRoutes, if set, is called whenever the routers may have learned of a resize.
	onRoutes func()

	// A stream is in one poll, or idle, or finished. Idle streams are polled in the order of the list.
	polls []*poll
	idle  []*Stream
	// ready holds the streams that have chunks, in the order of their turns.
	ready           []*Stream
	buffered, limit int
	current         current

	// clock is the time by which streams time out. It stands still during long intervals between the caller's calls,
	// because nothing is retried then. It was last advanced at lastStep.
	clock, lastStep time.Time
	// polledAt is when idle streams last had the chance to be polled, and refreshedAt is when all routes were refreshed.
	polledAt, refreshedAt time.Time
	// mayHaveMissedResize is true if a poll has been started since refreshedAt.
	mayHaveMissedResize bool
	// tlsMismatch is an error that the caller has yet to be given.
	tlsMismatch error
}

// A Stream is a fetcher's state for one partition.
type Stream struct {
	conn.PartitionRoute
	// End is the offset at which the stream finishes.
	End int64
	// Holding and Layout are set only for a consumer's stream. They are the grant that it reads under, and the latest
	// layout that the grant lets it read.
	Holding *group.Holding
	Layout  int32

	// offset is the next to fetch. poll is the call that is fetching it, and answers to earlier polls are ignored.
	offset int64
	poll   *poll
	idle   bool
	chunks []chunk
	// answerDue is when the stream should have had a successful reply, by the fetcher's clock. It is zero if no reply is
	// awaited.
	answerDue time.Time
	// failingSince is when the present run of failures began.
	failingSince time.Time
}

// A chunk is a batch, a gap or an error that has been fetched.
type chunk struct {
	batch record.Batch
	// from is the first offset wanted of the batch.
	from, appendTime int64
	gap              *brokerapi.Gap
	err              error
}

// current is the chunk that is being returned. What is left of it is gap, or else records[next:].
type current struct {
	stream     *Stream
	appendTime int64
	gap        *brokerapi.Gap
	records    []record.Record
	next       int
}

func (c *current) empty() bool { return c.gap == nil && c.next == len(c.records) }

func (c *current) reset() {
	clear(c.records)
	*c = current{records: c.records[:0]}
}

// New returns a fetcher that has no streams.
func New(c *conn.Client, cfg Config) *Fetcher {
	if !cfg.UntilEnd {
		c = c.LongRunning()
	}
	now := time.Now()
	return &Fetcher{
		Client: c, Loop: c.NewLoop(), Waits: c.NewWaitReporter(cfg.OnWait), limit: cfg.BufferBytes,
		clock: now, lastStep: now, refreshedAt: now,
	}
}

// Buffered reports whether there is something for the user without waiting.
func (f *Fetcher) Buffered() bool {
	return !f.current.empty() && !isCompacted(f.current.gap) || slices.ContainsFunc(f.ready, func(s *Stream) bool {
		return slices.ContainsFunc(s.chunks, func(c chunk) bool { return !isCompacted(c.gap) })
	})
}

// Load handles replies, starts polls and decodes the next batch. It reports whether there is something to Pop, and does
// not wait. If there is not, wait on the Loop.
func (f *Fetcher) Load() (bool, error) {
	if err := f.step(); err != nil {
		return false, err
	}
	for f.current.empty() && len(f.ready) > 0 {
		s := f.ready[0]
		if err := s.chunks[0].err; err != nil {
			return false, err
		}
		f.decode(s, f.dequeue())
	}
	return !f.current.empty(), nil
}

// Peek says which stream's item Pop would return, if any, and the offset after that item.
func (f *Fetcher) Peek() (from *Stream, next int64, gap bool) {
	switch c := &f.current; {
	case c.empty():
		return nil, 0, false
	case c.gap != nil:
		return c.stream, c.gap.NextOffset, true
	default:
		return c.stream, c.records[c.next].Offset + 1, false
	}
}

// AtGap reports whether Pop would return a gap that the user is told of.
func (f *Fetcher) AtGap() bool { return f.current.gap != nil && !isCompacted(f.current.gap) }

// Pop fills in the next item, once Load or Peek has said that there is one.
func (f *Fetcher) Pop(item *Item) {
	c := &f.current
	item.Topic, item.Partition = c.stream.Router.Topic.Name, c.stream.Partition
	item.AppendTime = c.appendTime
	item.Gap = c.gap
	if c.gap == nil {
		item.Record = c.records[c.next]
		c.next++
	}
	c.gap = nil
}

// Seek starts a stream afresh at an offset.
func (f *Fetcher) Seek(s *Stream, offset int64) {
	f.Discard(s)
	s.offset = offset
	s.clearFailures()
	f.makeIdle(s)
}

// Discard forgets what a stream has fetched, and stops fetching for it.
func (f *Fetcher) Discard(s *Stream) {
	if f.current.stream == s {
		f.current.reset()
	}
	for _, c := range s.chunks {
		f.buffered -= len(c.batch)
	}
	isThis := func(other *Stream) bool { return other == s }
	if len(s.chunks) > 0 {
		f.ready = slices.DeleteFunc(f.ready, isThis)
	}
	if s.idle {
		f.idle = slices.DeleteFunc(f.idle, isThis)
	}
	s.chunks, s.poll, s.idle = nil, nil, false
	f.Loop.Due = time.Time{}
}

// decode makes a chunk the current one. If its batch is corrupt, an error replaces all of the stream's chunks.
func (f *Fetcher) decode(s *Stream, fetched chunk) {
	c := &f.current
	c.reset()
	c.stream, c.appendTime, c.gap = s, fetched.appendTime, fetched.gap
	if fetched.gap != nil {
		return
	}
	for r, err := range fetched.batch.Records() {
		if err != nil {
			f.Discard(s)
			s.chunks = []chunk{{err: s.corruptAt(fetched.from, err.Error())}}
			f.ready = slices.Insert(f.ready, 0, s)
			return
		}
		if fetched.from <= r.Offset && r.Offset < s.End {
			c.records = append(c.records, r)
		}
	}
	// Compaction may have removed the last messages before the stream's end. A consumer must still get to that end.
	from := fetched.from
	if n := len(c.records); n > 0 {
		from = c.records[n-1].Offset + 1
	}
	if from < s.End && fetched.batch.End() > s.End {
		f.enqueue(s, chunk{gap: &brokerapi.Gap{FirstOffset: from, NextOffset: s.End, Reason: brokerapi.GapReason_COMPACTED}})
	}
}

func (f *Fetcher) enqueue(s *Stream, c chunk) {
	if len(s.chunks) == 0 {
		f.ready = append(f.ready, s)
	}
	s.chunks = append(s.chunks, c)
	f.buffered += len(c.batch)
}

// dequeue takes one chunk of the stream whose turn it is.
func (f *Fetcher) dequeue() chunk {
	s := f.ready[0]
	f.ready = f.ready[1:]
	c := s.chunks[0]
	s.chunks[0] = chunk{}
	s.chunks = s.chunks[1:]
	if len(s.chunks) > 0 {
		f.ready = append(f.ready, s)
	}
	wasFull := f.full()
	f.buffered -= len(c.batch)
	if wasFull && !f.full() {
		f.Loop.Due = time.Time{}
	}
	return c
}

// full reports whether no more should be fetched for a stream that has chunks. The other half of the limit is for polls
// in flight, and for streams that have no chunks.
func (f *Fetcher) full() bool { return f.buffered > f.limit/2 }

// step handles replies and starts the polls that are due. It fails if a stream has timed out or can trust no broker.
func (f *Fetcher) step() error {
	now := time.Now()
	if !f.full() {
		f.clock = f.clock.Add(min(now.Sub(f.lastStep), conn.MaxStep))
	}
	f.lastStep = now
	if hadEvents := f.Loop.HandleEvents(); !hadEvents && now.Before(f.Loop.Due) {
		return nil
	}
	if f.onRoutes != nil {
		f.onRoutes()
		if f.mayHaveMissedResize || len(f.idle) > 0 {
			f.refreshRoutes(now, resizeCheckInterval)
		}
	}
	f.Loop.Due = now.Add(conn.CheckInterval)
	f.checkPolls(now)
	f.startPolls(now)
	for _, r := range f.Loop.Routers {
		r.Refresh(now)
	}
	f.reportWaits(now)
	if err := f.tlsMismatch; err != nil {
		f.tlsMismatch = nil
		return err
	}
	return f.checkTimeouts()
}

// refreshRoutes marks every route as stale, unless that was done within the interval.
func (f *Fetcher) refreshRoutes(now time.Time, interval time.Duration) {
	if now.Sub(f.refreshedAt) > interval {
		f.refreshedAt, f.mayHaveMissedResize = now, false
		for _, r := range f.Loop.Routers {
			r.MarkStale()
		}
	}
}

// reportWaits tells the user of the streams that keep failing.
func (f *Fetcher) reportWaits(now time.Time) {
	var reasons []error
	for s := range f.overdue(0) {
		if s.Cause != nil && f.Waits.Due(s.failingSince, now) {
			reasons = append(reasons, s.Cause)
		}
	}
	if reasons != nil {
		f.Waits.Report(now, reasons...)
	}
}

// checkTimeouts fails if a stream has waited too long. Every overdue stream's timeout then starts afresh, so that an
// outage is reported once for each timeout.
func (f *Fetcher) checkTimeouts() error {
	for late := range f.overdue(f.Client.Timeout) {
		cause := late.Cause
		if cause == nil && late.poll == nil {
			continue // it has just left a silent broker for another
		}
		if cause == nil {
			cause = errs.NoAnswer(late.poll.via.Addr)
		}
		for s := range f.overdue(0) {
			s.answerDue = f.clock
		}
		return errs.TimedOut(f.Client.Timeout, cause)
	}
	return nil
}

// overdue yields the streams whose answers are more than d late.
func (f *Fetcher) overdue(d time.Duration) iter.Seq[*Stream] {
	late := func(s *Stream) bool { return !s.answerDue.IsZero() && f.clock.Sub(s.answerDue) > d }
	return func(yield func(*Stream) bool) {
		for _, s := range f.idle {
			if late(s) && !yield(s) {
				return
			}
		}
		for _, p := range f.polls {
			for _, s := range p.streams {
				if s.poll == p && late(s) && !yield(s) {
					return
				}
			}
		}
	}
}

// makeIdle takes a stream out of its poll, if it has one, and queues it for the next unless it has finished.
func (f *Fetcher) makeIdle(s *Stream) {
	s.poll = nil
	if !s.idle && s.offset < s.End {
		s.idle = true
		f.idle = append(f.idle, s)
	}
}

func (s *Stream) clearFailures() {
	s.ResetRetries()
	s.answerDue = time.Time{}
}

func (s *Stream) corruptAt(offset int64, problem string) error {
	return errs.New(errs.Corrupt, "topic %q partition %d at offset %d: %s",
		s.Router.Topic.Name, s.Partition, offset, problem)
}
