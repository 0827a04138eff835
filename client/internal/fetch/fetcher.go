// Package fetch reads partitions, for readers and consumers alike, and finds the offsets at which they start.
//
// A [Fetcher] has no goroutine. Its long polls are answered in the background, and its caller's goroutine handles the
// replies between batches.
//
// The invariants: a partition's messages come in order of offset, and no offset is passed over without a gap; a batch
// is checked whole before any of it is returned; and partitions take turns, so that no backlog starves another.
package fetch

import (
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/quire-mq/quire/client/internal/conn"
	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/client/internal/group"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/record"
)

// resizeCheckInterval is how often a fetcher that watches for resizes refreshes its routes unprompted. It sees no sign
// of a resize that comes while it has no poll out.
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

	// offset is the next to fetch, and poll is the one call whose answer counts.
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

// Buffered reports whether there is something to return without waiting.
func (f *Fetcher) Buffered() bool { return !f.current.empty() || len(f.ready) > 0 }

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

// decode makes a chunk the current one. If its batch is corrupt, an error takes the place of all that the stream has.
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

// full reports whether no more should be fetched for a stream that has chunks. The other half of the limit is for what
// is on its way, and for the streams that have none.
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
		f.refreshRoutes(now, resizeCheckInterval)
	}
	f.Loop.Due = now.Add(conn.Tick)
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
		f.refreshedAt = now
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

// checkTimeouts fails if a stream has waited too long. All that are waiting then start afresh, so that an outage is
// reported once for each timeout.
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

const (
	// pollWait is how long a broker holds a poll with nothing to return. Until then, a frozen broker looks merely quiet.
	pollWait = 2 * time.Second
	// quietAge is the age at which a poll is taken to have nothing to return.
	quietAge = pollWait / 4
	// maxPollStreams keeps a poll within the limits on a frame.
	maxPollStreams = 2 * limits.Partitions
)

// A poll is one fetch call.
type poll struct {
	pollKey
	streams []*Stream
	sentAt  time.Time
	wait    time.Duration
	result  brokerapi.BrokerFetchResult
}

// A pollKey is what the streams of one poll share. Failing streams get a poll of their own, because a broker reads
// positions in turn and may be slow to give up on each.
type pollKey struct {
	via     conn.Path
	failing bool
}

// waiting yields the streams that still wait for the poll, with their indexes in it.
func (p *poll) waiting() iter.Seq2[int, *Stream] {
	return func(yield func(int, *Stream) bool) {
		for i, s := range p.streams {
			if s.poll == p && !yield(i, s) {
				return
			}
		}
	}
}

// checkPolls frees the streams that would do better elsewhere, and drops the polls that none waits for.
func (f *Fetcher) checkPolls(now time.Time) {
	f.polls = slices.DeleteFunc(f.polls, func(p *poll) bool {
		stalled := now.Sub(p.sentAt) > p.wait+conn.Stall
		if stalled {
			f.Client.Probe(p.via.Addr, now)
		}
		awaited := false
		for _, s := range p.waiting() {
			leave := s.ResetIfMoved() || s.Router.Err != nil
			if stalled && !leave {
				s.Router.MarkStale()
				via, known := s.Path(now)
				leave = known && via.Addr != p.via.Addr
			}
			if leave {
				f.makeIdle(s)
			}
			awaited = awaited || !leave
		}
		return !awaited
	})
}

// startPolls fetches for the idle streams, in one call for each key.
func (f *Fetcher) startPolls(now time.Time) {
	room := f.limit / 2
	full := f.full()
	if full {
		// A stream with nothing buffered must not wait until the others' backlog is handled. Such polls are small and few, so
		// that a backlog is still fetched in bulk.
		if f.buffered > f.limit || now.Sub(f.polledAt) < conn.Tick {
			return
		}
		room = (f.limit - f.buffered) / 4
	}
	f.polledAt = now
	toPoll := make(map[pollKey][]*Stream)
	f.idle = slices.DeleteFunc(f.idle, func(s *Stream) bool {
		switch {
		case full && len(s.chunks) > 0:
		case s.Router.Err != nil:
			f.enqueue(s, chunk{err: s.Router.Err})
			s.idle = false
		case s.Partition >= s.Router.Existing:
			f.awaitPartition(s, now)
		default:
			s.ResetIfMoved()
			if via, ready := s.Ready(now); ready {
				key := pollKey{via, s.Cause != nil}
				toPoll[key] = append(toPoll[key], s)
				s.idle = false
			}
		}
		return !s.idle
	})
	// Moves, seeks and retries split a broker's streams among several polls. To join them again, a poll that has been
	// quiet is dropped, and its streams go into the new poll that has the same key.
	f.polls = slices.DeleteFunc(f.polls, func(p *poll) bool {
		starting := toPoll[p.pollKey]
		if starting == nil || now.Sub(p.sentAt) < quietAge || len(starting)+len(p.streams) > maxPollStreams {
			return false
		}
		for _, s := range p.waiting() {
			toPoll[p.pollKey] = append(toPoll[p.pollKey], s)
		}
		return true
	})
	share := room / max(len(f.polls)+len(toPoll), 1)
	for key, starting := range toPoll {
		for streams := range slices.Chunk(starting, maxPollStreams) {
			f.start(&poll{pollKey: key, streams: streams, sentAt: now, wait: pollWait}, min(max(share, 1), limits.FetchBytes))
		}
	}
}

// awaitPartition is for an idle stream of a partition that the route does not have.
func (f *Fetcher) awaitPartition(s *Stream, now time.Time) {
	if s.Holding != nil {
		// A grant can tell of a new partition before a route does, or outlast one that a restore has undone.
		s.Router.MarkStale()
		return
	}
	// A restore has undone a reader's partition. What that held is a gap, up to the offset at which it will begin if a
	// resize adds it again.
	if next := min(s.Router.Era<<limits.EraShift, s.End); s.offset < next {
		f.skip(s, next, brokerapi.GapReason_RESTORED)
	}
	s.clearFailures()
	s.idle = s.offset < s.End
	if s.idle && f.onRoutes == nil {
		f.refreshRoutes(now, resizeCheckInterval)
		f.Waits.Report(now,
			fmt.Errorf("topic %q has had no partition %d since it was restored", s.Router.Topic.Name, s.Partition))
	}
}

func (f *Fetcher) start(p *poll, maxBytes int) {
	// If a stream is already late, the broker is asked to answer at once. Otherwise a long poll of a quiet partition
	// would count towards the stream's timeout.
	if slices.ContainsFunc(p.streams, func(s *Stream) bool { return !s.answerDue.IsZero() }) {
		p.wait = 0
	}
	req := &brokerapi.FetchRequest{MaxBytes: int32(maxBytes), WaitMs: int32(p.wait.Milliseconds()), Direct: p.via.Direct}
	for _, s := range p.streams {
		s.poll = p
		if s.answerDue.IsZero() {
			s.answerDue = f.clock.Add(p.wait)
		}
		topic := &s.Router.Topic
		req.Positions = append(req.Positions, &brokerapi.Position{
			Topic: topic.Name, TopicID: topic.ID, Partition: int32(s.Partition), Offset: s.offset, Layout: s.Layout,
		})
	}
	f.polls = append(f.polls, p)
	args := &brokerapi.BrokerFetchArgs{Request: req}
	f.Loop.Go(p.via.Addr, "fetch", args, &p.result, nil, func(err error) { f.handleReply(p, err) })
}

func (f *Fetcher) handleReply(p *poll, err error) {
	response := p.result.Success
	switch {
	case err != nil:
	case p.result.Error != nil:
		err = p.result.Error
	case response == nil:
		err = errs.NoAnswer(p.via.Addr)
	}
	now := time.Now()
	if err != nil {
		for _, s := range p.waiting() {
			f.handleFailure(s, err, now)
		}
		return
	}
	if response.OutOfTouch {
		f.refreshRoutes(now, conn.Stall)
	}
	results := make([]*brokerapi.Fetched, len(p.streams))
	for _, result := range response.Results {
		if i := int(result.Position); 0 <= i && i < len(results) {
			results[i] = result
		}
	}
	// A broker serves positions in order, so the streams that got nothing are made idle first, to lead the next poll.
	// That takes them out of this poll, so the second loop meets only streams that have a result.
	for i, s := range p.waiting() {
		if results[i] == nil {
			f.handleSuccess(s, now)
		}
	}
	for i, s := range p.waiting() {
		if results[i].Error != nil {
			f.handleFailure(s, results[i].Error, now)
		} else if err := f.accept(s, results[i]); err != nil {
			f.endWith(s, err)
		} else {
			f.handleSuccess(s, now)
		}
	}
}

func (f *Fetcher) handleSuccess(s *Stream, now time.Time) {
	s.Report(s.poll.via, nil, now)
	s.clearFailures()
	f.makeIdle(s)
}

func (f *Fetcher) handleFailure(s *Stream, err error, now time.Time) {
	cause := errs.Translate(err)
	if s.Permanent(err) {
		f.endWith(s, cause)
		return
	}
	if f.Client.TLSMismatch(err) {
		f.tlsMismatch = cause
	}
	s.Report(s.poll.via, err, now)
	if s.Cause == nil {
		s.failingSince = now
	}
	s.Cause, s.RetryAt = cause, now.Add(s.Backoff.Next())
	if f.clock.Before(s.answerDue) {
		s.answerDue = f.clock
	}
	f.makeIdle(s)
}

// endWith ends a stream with an error, which comes after what it has fetched.
func (f *Fetcher) endWith(s *Stream, err error) {
	s.poll = nil
	f.enqueue(s, chunk{err: err})
}

// accept queues what was fetched for a stream. No checksum covers a base offset, so each must follow on from the last.
func (f *Fetcher) accept(s *Stream, fetched *brokerapi.Fetched) error {
	if g := fetched.Gap; g != nil {
		if g.FirstOffset > s.offset || g.NextOffset <= s.offset {
			return s.corruptAt(s.offset, "the broker reported a gap that lies elsewhere")
		}
		f.skip(s, min(g.NextOffset, s.End), g.Reason)
		return nil
	}
	for _, stored := range fetched.Batches {
		if s.offset >= s.End {
			break
		}
		if stored.Layout > s.Router.Topic.Layout {
			s.Router.MarkStale()
		}
		b := record.Batch(stored.Batch)
		if len(b) < record.HeaderSize || b.BaseOffset() > s.offset || b.BaseOffset()+int64(b.Count()) <= s.offset {
			return s.corruptAt(s.offset, "the broker sent a batch that does not hold it")
		}
		f.enqueue(s, chunk{batch: b, from: s.offset, appendTime: stored.AppendTime})
		s.offset = b.BaseOffset() + int64(b.Count())
	}
	return nil
}

// skip moves a stream forward over a gap.
func (f *Fetcher) skip(s *Stream, next int64, reason brokerapi.GapReason) {
	f.enqueue(s, chunk{gap: &brokerapi.Gap{FirstOffset: s.offset, NextOffset: next, Reason: reason}})
	s.offset = next
}
