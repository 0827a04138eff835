package fetch

import (
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/quire-mq/quire/client/internal/conn"
	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/rpc"
)

const (
	// pollWait is how long a poll with nothing to return waits, before the broker answers it or says that it is holding
	// it. Until then, a frozen broker looks merely quiet.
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
	// stallsAt is when the answer, or the next keepalive, is so late that other brokers are consulted.
	stallsAt time.Time
	result   brokerapi.BrokerFetchResult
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

// checkPolls takes a stream out of its poll if its partition has moved, its router has failed, or the poll has stalled
// and there is another path. It drops the polls that no stream waits for.
func (f *Fetcher) checkPolls(now time.Time) {
	f.polls = slices.DeleteFunc(f.polls, func(p *poll) bool {
		stalled := now.After(p.stallsAt)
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
		// Streams with nothing buffered are still polled, so that they need not wait behind the others' backlog. These polls
		// are small and infrequent, so that a backlog is still fetched in bulk.
		if f.buffered > f.limit || now.Sub(f.polledAt) < conn.CheckInterval {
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
			f.start(&poll{pollKey: key, streams: streams, sentAt: now}, min(max(share, 1), limits.FetchBytes))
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
	// A restore has removed this partition. Its offsets are reported as a gap, up to the offset at which it will begin if
	// a resize adds it again.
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
	// A stream whose answerDue is set still awaits an answer, because its last poll failed or was dropped. The broker
	// is then asked to answer at once, since another long poll would count towards that stream's timeout.
	wait := pollWait
	if slices.ContainsFunc(p.streams, func(s *Stream) bool { return !s.answerDue.IsZero() }) {
		wait = 0
	}
	p.stallsAt = p.sentAt.Add(wait + conn.StallTimeout)
	req := &brokerapi.FetchRequest{MaxBytes: int32(maxBytes), WaitMs: int32(wait.Milliseconds()), Direct: p.via.Direct}
	for _, s := range p.streams {
		s.poll = p
		if s.answerDue.IsZero() {
			s.answerDue = f.clock.Add(wait)
		}
		topic := &s.Router.Topic
		req.Positions = append(req.Positions, &brokerapi.Position{
			Topic: topic.Name, TopicID: topic.ID, Partition: int32(s.Partition), Offset: s.offset, Layout: s.Layout,
		})
	}
	f.polls = append(f.polls, p)
	f.mayHaveMissedResize = true
	args := &brokerapi.BrokerFetchArgs{Request: req}
	held := func() { f.handleKeepalive(p) }
	f.Loop.Poll(p.via.Addr, "fetch", args, &p.result, held, func(err error) { f.handleReply(p, err) })
}

// handleKeepalive counts as an empty reply and a new poll would.
func (f *Fetcher) handleKeepalive(p *poll) {
	p.stallsAt = time.Now().Add(conn.KeepaliveTimeout)
	for _, s := range p.waiting() {
		s.answerDue = f.clock.Add(rpc.KeepaliveInterval)
	}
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
		f.refreshRoutes(now, conn.StallTimeout)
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

// accept queues what was fetched for a stream. No checksum covers a base offset, so accept checks that each batch or
// gap holds the stream's next offset.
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
		if len(b) < record.HeaderSize || b.BaseOffset()-stored.RemovedBefore > s.offset || b.End() <= s.offset {
			return s.corruptAt(s.offset, "the broker sent a batch that does not hold it")
		}
		f.enqueue(s, chunk{batch: b, from: s.offset, appendTime: stored.AppendTime})
		s.offset = b.End()
	}
	return nil
}

// skip moves a stream forward over a gap.
func (f *Fetcher) skip(s *Stream, next int64, reason brokerapi.GapReason) {
	f.enqueue(s, chunk{gap: &brokerapi.Gap{FirstOffset: s.offset, NextOffset: next, Reason: reason}})
	s.offset = next
}
