package queue

import (
	"context"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	// Partitions with a backlog are read one to a fetch, and so many at a time.
	backlogFetches = 3
	fetchBytes     = 2 << 20
	// Those without share long polls. The polls all end on the beat, and then become one.
	polls    = 8
	pollBeat = time.Second
	// readTime bounds a fetch, so that a frozen broker keeps no partition for long.
	readTime = 10 * time.Second
)

// A feed is the reading of one partition, or of the dead letters. It has at most one
// fetch of new messages under way, and one of bodies that are wanted again.
type feed struct {
	partition          int32
	reading, rereading bool
	// backlog says that the last fetch did not reach the end.
	backlog bool
	// The faults are why the last fetch of each kind failed, while one is still wanted.
	readFault, rereadFault *fault.Error
	pause                  backoff.Backoff
	retryAt                time.Time
}

type feeds struct {
	all []*feed
	// turn is where the search for a backlog begins, so that each gets its share.
	turn           int
	fetches, polls int
}

// A read is one fetch.
type read struct {
	feeds   []*feed
	request brokerapi.FetchRequest
	// fresh says that it is of new messages.
	fresh bool
}

// feed starts the reads that the board wants, and reports whether any waits to be retried.
func (c *Coordinator) feed(ctx context.Context, now time.Time) (resting bool) {
	layout, fs := c.follow(), &c.feeds
	poll := &read{fresh: true, request: brokerapi.FetchRequest{WaitMs: int32(backoff.UntilTick(pollBeat).Milliseconds()) + 1}}
	hungry, turn := c.dispatcher.WantsMessages(), fs.turn
	for i := range fs.all {
		f := fs.all[(turn+i)%len(fs.all)]
		if now.Before(f.retryAt) {
			resting = true
			continue
		}
		if offset, ok := c.dispatcher.NextReread(f.partition); !ok {
			f.rereadFault = nil
		} else if !f.rereading && fs.fetches <= backlogFetches {
			c.start(ctx, c.include(new(read), f, offset, 0), &fs.fetches)
		}
		switch offset, ok := c.dispatcher.NextRead(f.partition); {
		case !ok || !hungry:
			f.readFault = nil
		case f.reading:
		case !f.backlog:
			c.include(poll, f, offset, layout)
		case fs.fetches < backlogFetches:
			c.start(ctx, c.include(&read{fresh: true}, f, offset, layout), &fs.fetches)
			fs.turn = turn + i + 1
		}
	}
	if len(poll.feeds) > 0 && fs.polls < polls {
		c.start(ctx, poll, &fs.polls)
	}
	return resting
}

// follow gives the board any news of its queue, and returns the latest layout that
// may be read, or 0 for any.
func (c *Coordinator) follow() (layout int32) {
	c.host.Mirror.View(func(s *meta.State) {
		q, topic := s.Queue(c.queue.ID), s.Topic(c.topic.ID)
		if layout = c.topic.Layout; q == nil {
			return
		}
		var added []*metaapi.QueueCursor
		for id := c.dispatcher.Partitions(); id < topic.Width; id++ {
			added = append(added, s.QueueCursor(q.ID, id))
		}
		c.dispatcher.Update(q, added)
		// A key may have gone from any partition to any other. All that is below Next is
		// done or in its key's line, so a stuck key holds up no cut.
		layout = topic.Layout
		for id := int32(0); id < topic.Width && topic.Layout > 1; id++ {
			next, _ := c.dispatcher.NextRead(id)
			layout = min(layout, meta.LayoutReached(s.Partition(meta.PartitionKey{Topic: topic.ID, Partition: id}), next))
		}
	})
	for id := int32(len(c.feeds.all)) + meta.DeadLetters; id < c.dispatcher.Partitions(); id++ {
		c.feeds.all = append(c.feeds.all, &feed{partition: id})
	}
	if !c.queue.Ordered {
		return 0
	}
	return layout
}

func (c *Coordinator) position(f *feed, offset int64, layout int32) *brokerapi.Position {
	if f.partition == meta.DeadLetters {
		return &brokerapi.Position{Topic: c.deadLetter.Name, TopicID: c.deadLetter.ID, Offset: offset}
	}
	return &brokerapi.Position{
		Topic: c.topic.Name, TopicID: c.topic.ID, Partition: f.partition, Offset: offset, Layout: layout,
	}
}

func (c *Coordinator) include(r *read, f *feed, offset int64, layout int32) *read {
	r.feeds, r.request.Positions = append(r.feeds, f), append(r.request.Positions, c.position(f, offset, layout))
	return r
}

// start makes a read, and counts it while it lasts.
func (c *Coordinator) start(ctx context.Context, r *read, count *int) {
	mark := func(busy bool) {
		for _, f := range r.feeds {
			if r.fresh {
				f.reading = busy
			} else {
				f.rereading = busy
			}
		}
	}
	if r.request.MaxBytes = fetchBytes; !r.fresh {
		r.request.MaxBytes /= 8
	}
	mark(true)
	*count++
	c.chores.Go(func() {
		ctx, cancel := context.WithTimeout(ctx, readTime)
		defer cancel()
		response, err := c.host.Topics.Fetch(ctx, &r.request)
		c.update(func() {
			mark(false)
			*count--
			c.take(r, response, err)
		})
	})
}

// take gives the board what a read has brought.
func (c *Coordinator) take(r *read, response *brokerapi.FetchResponse, err error) {
	results := make([]*brokerapi.Fetched, len(r.feeds))
	if err == nil {
		for _, result := range response.Results {
			results[result.Position] = result
		}
	}
	for i, f := range r.feeds {
		var trouble *fault.Error
		switch result := results[i]; {
		case err != nil:
			trouble = fault.New(fault.Unavailable, "%v", err)
		case result == nil && !r.fresh:
			trouble = fault.New(fault.NotOwner, "the partition is changing hands")
		case result == nil:
		case result.Error != nil:
			trouble = result.Error
		case result.Gap != nil:
			c.pass(r.request.Positions[i], c.dispatcher.AddGap(f.partition, result.Gap, r.fresh), result.Gap.Reason)
		default:
			if err := c.dispatcher.AddBatches(f.partition, result.Batches, r.fresh); err != nil {
				trouble = fault.New(fault.CorruptBatch, "%v", err)
			}
		}
		if next, _ := c.dispatcher.NextRead(f.partition); r.fresh {
			f.backlog = results[i] != nil && next < results[i].EndOffset
		}
		if r.fresh {
			f.readFault = trouble
		} else {
			f.rereadFault = trouble
		}
		if trouble != nil {
			f.retryAt = time.Now().Add(f.pause.Next())
		} else {
			f.pause = backoff.Backoff{}
		}
	}
}

func (c *Coordinator) pass(at *brokerapi.Position, skipped int64, reason brokerapi.GapReason) {
	if skipped > 0 {
		c.host.Logger.Warn("a queue has passed over a gap", "queue", c.queue.Name,
			"topic", at.Topic, "partition", at.Partition, "offset", at.Offset, "offsets", skipped, "reason", reason)
	}
}
