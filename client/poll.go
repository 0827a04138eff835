package client

import (
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/record"
)

const (
	// pollWait is how long a broker holds a fetch that has nothing to return. A
	// frozen broker looks like a quiet one until then.
	pollWait = 2 * time.Second
	// pollSources keeps a fetch within the frame limits.
	pollSources = 2 * limits.Partitions
	// parked is the age at which a poll is taken to have nothing to return.
	parked = pollWait / 4
)

// A pollKey is what the sources of one poll have in common. Those that are failing
// go apart: a broker reads positions in turn, and may be slow to give up on each.
type pollKey struct {
	via     path
	failing bool
}

// A poll is one fetch call.
type poll struct {
	pollKey
	sources []*source
	sent    time.Time
	wait    time.Duration
	result  brokerapi.BrokerFetchResult
}

// live yields the sources that still await the poll, with their places in it.
func (p *poll) live() iter.Seq2[int, *source] {
	return func(yield func(int, *source) bool) {
		for i, s := range p.sources {
			if s.poll == p && !yield(i, s) {
				return
			}
		}
	}
}

// checkPolls releases the sources that would do better elsewhere, and drops the
// polls that none awaits.
func (f *fetcher) checkPolls(now time.Time) {
	f.polls = slices.DeleteFunc(f.polls, func(p *poll) bool {
		stalled := now.Sub(p.sent) > p.wait+stall
		if stalled {
			f.client.brokers.suspect(p.via.addr, now)
		}
		awaited := false
		for _, s := range p.live() {
			leave := s.router.moved(&s.course) || s.router.gone != nil
			if stalled && !leave {
				s.router.doubt()
				via, known := s.router.path(&s.course, now)
				leave = known && via.addr != p.via.addr
			}
			if leave {
				f.release(s)
			}
			awaited = awaited || !leave
		}
		return !awaited
	})
}

// startPolls fetches for the idle sources, in one call for each key.
func (f *fetcher) startPolls(now time.Time) {
	room, full := f.limit/2, f.full()
	if full {
		// A source with nothing buffered must not wait until the others' backlog is handled.
		// Such fetches are small and few, so that a backlog is still fetched in bulk.
		if f.buffered > f.limit || now.Sub(f.lastRound) < tick {
			return
		}
		room = (f.limit - f.buffered) / 4
	}
	f.lastRound = now
	groups := make(map[pollKey][]*source)
	f.idle = slices.DeleteFunc(f.idle, func(s *source) bool {
		if full && len(s.chunks) > 0 {
			return false
		}
		if s.router.gone != nil {
			f.enqueue(chunk{source: s, fault: s.router.gone})
		} else if s.claim == nil && s.partition >= s.router.width {
			if f.awaitPartition(s, now); s.offset < s.end {
				return false
			}
		} else if via, ok := f.steer(s, now); ok {
			key := pollKey{via, s.cause != nil}
			groups[key] = append(groups[key], s)
		} else {
			return false
		}
		s.idle = false
		return true
	})
	// Moves, seeks and retries split a broker's sources among several polls.
	// Taking over those that are parked brings them together again.
	f.polls = slices.DeleteFunc(f.polls, func(p *poll) bool {
		if groups[p.pollKey] == nil || now.Sub(p.sent) < parked || len(groups[p.pollKey])+len(p.sources) > pollSources {
			return false
		}
		for _, s := range p.live() {
			groups[p.pollKey] = append(groups[p.pollKey], s)
		}
		return true
	})
	share := room / max(len(f.polls)+len(groups), 1)
	for key, sources := range groups {
		for sources := range slices.Chunk(sources, pollSources) {
			f.start(&poll{pollKey: key, sources: sources, sent: now, wait: pollWait}, min(max(share, 1), limits.FetchBytes))
		}
	}
}

// awaitPartition is for a reader's partition that a restore has undone. What it held is a
// gap, up to the offset at which it will begin if a resize adds it again.
func (f *fetcher) awaitPartition(s *source, now time.Time) {
	name := s.router.topic.Name
	if next := min(s.router.era<<limits.EraShift, s.end); s.offset < next {
		gap := &Gap{Topic: name, Partition: s.partition, First: s.offset, Next: next, Reason: GapRestored}
		f.enqueue(chunk{source: s, gap: gap})
		s.offset = next
	}
	s.recovered()
	if f.watch == nil && s.offset < s.end {
		f.reroute(now, lookout)
		f.notices.waiting(now, fmt.Errorf("topic %q has had no partition %d since it was restored", name, s.partition))
	}
}

// steer returns an idle source's path, if it may be fetched now.
func (f *fetcher) steer(s *source, now time.Time) (path, bool) {
	if s.partition >= s.router.width {
		// A grant can tell of a new partition before a route does, or outlast one that a restore has undone.
		s.router.doubt()
		return path{}, false
	}
	if s.router.moved(&s.course) {
		s.pause, s.retryAt = backoff.Backoff{}, now
	}
	if s.cause != nil {
		s.router.doubt()
	}
	if now.Before(s.retryAt) {
		f.wakeBy(s.retryAt)
		return path{}, false
	}
	via, known := s.router.path(&s.course, now)
	if !known {
		f.wakeBy(now)
	}
	return via, known
}

func (f *fetcher) start(p *poll, maxBytes int) {
	// A source that is already owed an answer must not mistake quiet for failure.
	if slices.ContainsFunc(p.sources, func(s *source) bool { return !s.owedSince.IsZero() }) {
		p.wait = 0
	}
	request := &brokerapi.FetchRequest{MaxBytes: int32(maxBytes), WaitMs: int32(p.wait.Milliseconds()), Direct: p.via.direct}
	for _, s := range p.sources {
		if s.poll = p; s.owedSince.IsZero() {
			s.owedSince = f.clock.Add(p.wait)
		}
		topic := &s.router.topic
		request.Positions = append(request.Positions, &brokerapi.Position{Topic: topic.Name, TopicID: topic.ID, Partition: int32(s.partition), Offset: s.offset, Layout: s.layout})
	}
	f.polls = append(f.polls, p)
	f.pool.Conn(p.via.addr).Go("fetch", &brokerapi.BrokerFetchArgs{Request: request}, &p.result, func(err error) {
		f.client.brokers.report(p.via.addr, err)
		f.events.post(func() { f.answered(p, err) })
	})
}

func (f *fetcher) answered(p *poll, err error) {
	response := p.result.Success
	switch {
	case err != nil:
	case p.result.Error != nil:
		err = p.result.Error
	case response == nil:
		err = noAnswer(p.via.addr)
	}
	now := time.Now()
	if err != nil {
		for _, s := range p.live() {
			f.failed(s, p.via, err, now)
		}
		return
	}
	if response.OutOfTouch {
		f.reroute(now, stall)
	}
	results := make([]*brokerapi.Fetched, len(p.sources))
	for _, result := range response.Results {
		if i := int(result.Position); 0 <= i && i < len(results) {
			results[i] = result
		}
	}
	// A broker serves positions in order, so those that got nothing go first next time.
	for i, s := range p.live() {
		if results[i] == nil {
			f.succeeded(s, p.via, now)
		}
	}
	for i, s := range p.live() {
		if results[i].Error != nil {
			f.failed(s, p.via, results[i].Error, now)
		} else if fault := f.accept(s, results[i]); fault != nil {
			f.stop(s, fault)
		} else {
			f.succeeded(s, p.via, now)
		}
	}
}

func (f *fetcher) succeeded(s *source, via path, now time.Time) {
	s.router.report(&s.course, via, nil, now)
	s.recovered()
	f.release(s)
}

func (f *fetcher) failed(s *source, via path, err error, now time.Time) {
	if s.router.hopeless(s.partition, err) {
		f.stop(s, public(err))
		return
	}
	if f.client.brokers.mismatched(err) {
		f.mismatch = public(err)
	}
	s.router.report(&s.course, via, err, now)
	if s.cause == nil {
		s.failingSince = now
	}
	s.cause, s.retryAt = public(err), now.Add(s.pause.Next())
	if f.clock.Before(s.owedSince) {
		s.owedSince = f.clock
	}
	f.release(s)
}

// stop ends a source with a fault, after what it has fetched.
func (f *fetcher) stop(s *source, fault error) {
	s.poll = nil
	f.enqueue(chunk{source: s, fault: fault})
}

// accept queues what was fetched for a source. No checksum covers a base offset,
// so each must be seen to follow on from the last.
func (f *fetcher) accept(s *source, fetched *brokerapi.Fetched) error {
	if g := fetched.Gap; g != nil {
		if g.FirstOffset > s.offset || g.NextOffset <= s.offset {
			return s.faultAt(ErrCorrupt, s.offset, "the broker reported a gap that lies elsewhere")
		}
		gap := &Gap{Topic: s.router.topic.Name, Partition: s.partition, First: s.offset, Next: min(g.NextOffset, s.end), Reason: GapLost}
		switch g.Reason {
		case brokerapi.GapReason_EXPIRED:
			gap.Reason = GapExpired
		case brokerapi.GapReason_RESTORED:
			gap.Reason = GapRestored
		}
		f.enqueue(chunk{source: s, gap: gap})
		s.offset = gap.Next
		return nil
	}
	for _, stored := range fetched.Batches {
		if s.offset >= s.end {
			break
		}
		if stored.Layout > s.router.topic.layout {
			s.router.doubt()
		}
		b := record.Batch(stored.Batch)
		if len(b) < record.HeaderSize || b.BaseOffset() > s.offset || b.BaseOffset()+int64(b.Count()) <= s.offset {
			return s.faultAt(ErrCorrupt, s.offset, "the broker sent a batch that does not hold it")
		}
		f.enqueue(chunk{source: s, batch: b, from: s.offset, appendTime: stored.AppendTime})
		s.offset = b.BaseOffset() + int64(b.Count())
	}
	return nil
}
