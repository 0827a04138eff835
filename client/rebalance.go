package client

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/quire-mq/quire/client/internal/group"
)

// replenish does the next thing that a consumer with nothing to hand out should:
// act on the group's news, decode a batch, or wait.
func (c *Consumer) replenish(ctx context.Context) error {
	if c.reading.Err() != nil {
		return errConsumerClosed()
	}
	now := time.Now()
	status := c.member.Poll(now)
	if status.News {
		if err := c.rebalance(ctx); err != nil {
			c.member.Remind()
			return c.orClosed(err)
		}
	}
	if status.Err != nil || status.News {
		return status.Err
	}
	if err := c.checkOutage(status.Outage, now); err != nil {
		return err
	}
	loaded, err := c.fetcher.load()
	if err != nil || loaded && !status.Lapsed {
		return err
	}
	if c.cfg.UntilEnd && !loaded {
		if err := c.checkEnds(ctx, now); err != nil {
			return c.orClosed(err)
		}
	}
	return c.fetcher.wait(ctx, c.reading)
}

// checkOutage says why the coordinator is out of reach, and returns an error once for each timeout.
func (c *Consumer) checkOutage(o group.Outage, now time.Time) error {
	if o.Cause == nil {
		return nil
	}
	if now.Sub(o.Since) > noticeDelay {
		c.fetcher.notices.waiting(now, o.Cause)
	}
	if !o.Since.Equal(c.outageSince) {
		c.outage, c.outageSince = stopwatch{}, o.Since
	}
	timeout := c.fetcher.client.timeout
	if c.outage.read(now) <= timeout {
		return nil
	}
	c.outage = stopwatch{}
	return timedOut(timeout, o.Cause)
}

// rebalance tells the user what has changed, and then the fetcher.
func (c *Consumer) rebalance(ctx context.Context) error {
	ctx, cancel := c.whileReading(ctx)
	defer cancel()
	for _, step := range []func(context.Context) error{c.depart, c.arrive, c.place} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	c.feed()
	return nil
}

func (c *Consumer) depart(ctx context.Context) (first error) {
	for _, clean := range []bool{false, true} {
		lost := c.member.Departing(clean)
		if len(lost) > 0 && c.cfg.OnLost != nil {
			if err := c.cfg.OnLost(ctx, convert(lost, cursorOf), clean); first == nil {
				first = err
			}
		}
		c.member.Dismiss(lost)
	}
	return first
}

func (c *Consumer) arrive(ctx context.Context) error {
	gained := c.member.Arriving()
	for _, v := range gained {
		if sub := c.topics[v.Topic]; sub == nil || sub.topic.ID != v.TopicID {
			err := errorf(ErrTopicNotFound, "topic %q has been deleted", v.Topic)
			c.member.Fail(err)
			return err
		}
	}
	cursors := convert(gained, cursorOf)
	if len(gained) > 0 && c.cfg.OnGained != nil {
		if err := c.cfg.OnGained(ctx, cursors); err != nil {
			return err
		}
	}
	// OnGained may have sorted them.
	offsets := make(map[group.Key]int64, len(cursors))
	for _, cursor := range cursors {
		offsets[group.Key{Topic: cursor.Topic, Partition: cursor.Partition}] = cursor.Offset
	}
	for _, v := range gained {
		offset, ok := offsets[v.Key]
		if !ok {
			offset = v.Next
		}
		c.member.Introduce(v.Claim, offset)
	}
	return nil
}

// place finds the start of each partition that has no cursor, and checks those
// that the user chose, since a cursor committed past the end would stay there.
func (c *Consumer) place(ctx context.Context) error {
	ctx = c.fetcher.notices.attach(ctx)
	byTopic := make(map[string][]group.View)
	for _, v := range c.member.Unplaced() {
		byTopic[v.Topic] = append(byTopic[v.Topic], v)
	}
	for topic, views := range byTopic {
		sub := c.topics[topic]
		spans, err := c.bounds(ctx, sub.topic, views)
		if err != nil {
			return err
		}
		for i, v := range views {
			s := spans[i]
			if v.Next != group.None {
				s.from = v.Next
			} else if c.cfg.From != Earliest() && v.Partition < len(sub.spans) {
				s.from = sub.spans[v.Partition].from
			}
			if err := s.check(topic, v.Partition); err != nil {
				return err
			}
			// Commits only go forward, so a start below the cursor takes a seek.
			if c.member.Behind(v.Claim, s.from) {
				err := c.session.seek(ctx, c.fetcher.client, v.Key, s.from)
				if err != nil && !errors.Is(err, ErrNotHeld) {
					return err
				}
			}
			c.member.Place(v.Claim, s.from)
		}
	}
	return nil
}

// bounds returns the offsets that claims may start between. It waits for the
// partitions' ends only if there is a start to check against them.
func (c *Consumer) bounds(ctx context.Context, topic Topic, views []group.View) ([]span, error) {
	partitions := convert(views, func(v group.View) int { return v.Partition })
	if c.cfg.From == Earliest() && !slices.ContainsFunc(views, func(v group.View) bool { return v.Next != group.None }) {
		return c.fetcher.client.starts(ctx, topic, partitions)
	}
	return c.fetcher.client.spans(ctx, topic, partitions, Earliest())
}

// feed gives the fetcher a source for each readable claim, and no others. Those
// that have not changed keep what they have fetched.
func (c *Consumer) feed() {
	old := c.sources
	c.sources = make(map[*group.Claim]*source, len(old))
	for _, v := range c.member.Readable() {
		if s := old[v.Claim]; s != nil && s.layout == v.Layout {
			c.sources[v.Claim] = s
			delete(old, v.Claim)
			continue
		}
		sub := c.topics[v.Topic]
		s := &source{course: course{partition: v.Partition}, router: sub.router, claim: v.Claim, layout: v.Layout, end: math.MaxInt64}
		// An earlier layout is read to its cut. If that was still to come when the
		// ends were taken, stopping short of it would hold up the other partitions.
		if c.cfg.UntilEnd && v.Layout >= sub.topic.layout {
			s.end = sub.end(v.Partition)
		}
		c.sources[v.Claim] = s
		c.fetcher.seek(s, v.Next)
	}
	for _, s := range old {
		c.fetcher.discard(s)
	}
}

// putBack has the message or gap in hand fetched again.
func (c *Consumer) putBack() {
	claim := c.member.PutBack()
	if s := c.sources[claim]; s != nil {
		c.fetcher.discard(s)
		delete(c.sources, claim)
	}
}

func cursorOf(v group.View) Cursor { return Cursor{v.Topic, v.Partition, v.Next} }
