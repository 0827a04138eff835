package client

import (
	"context"
	"fmt"
	"io"
	"time"

	"github.com/quire-mq/quire/client/internal/group"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// surveyPause spaces the questions of a consumer that waits for other members.
const surveyPause = 2 * tick

// A subscription is one of a consumer's topics, as it was when that was made.
type subscription struct {
	topic  Topic
	router *router
	// spans holds each partition's From and end, if either is needed.
	spans []span
}

func (c *Consumer) subscribe(ctx context.Context, topic string) error {
	ctx = c.fetcher.notices.attach(ctx)
	router, err := c.client.newRouter(ctx, topic, c.fetcher.events)
	if err != nil {
		return err
	}
	sub := &subscription{topic: router.topic, router: router}
	if c.cfg.UntilEnd || c.cfg.From != Earliest() {
		if sub.spans, err = c.client.spans(ctx, sub.topic, upTo(len(router.owners)), c.cfg.From); err != nil {
			return err
		}
	}
	if c.cfg.UntilEnd {
		// No message below the ends may be of a later layout than the one noted.
		route, err := c.client.route(ctx, c.client.call, topic)
		if err != nil {
			return err
		}
		sub.topic.layout = topicFrom(route.Topic).layout
	}
	c.topics[topic], c.fetcher.routers = sub, append(c.fetcher.routers, router)
	return nil
}

// recordStarts gives the group its cursors where it has none, before joining.
// Left until they are read, partitions could pass to a member whose From lies later.
func (c *Consumer) recordStarts(ctx context.Context) error {
	if c.cfg.From == Earliest() {
		return nil
	}
	for topic, sub := range c.topics {
		var moves []*brokerapi.CursorMove
		for partition, s := range sub.spans {
			// A start that is out of range is an error only if it comes to be used.
			if s.check(topic, partition) == nil {
				moves = append(moves, &brokerapi.CursorMove{Partition: int32(partition), Offset: s.from, Initial: true})
			}
		}
		err := c.client.change(ctx, func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) error {
			return a.SeekGroup(ctx, c.cfg.Group, topic, sub.topic.ID, moves, call)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// end is where UntilEnd stops. A partition that was added later had nothing.
func (s *subscription) end(partition int) int64 {
	if partition >= len(s.spans) {
		return 0
	}
	return s.spans[partition].end
}

// checkEnds returns io.EOF if the group has reached the consumer's ends. Having
// read its own share is not enough: the rest may be held by a member that has
// died, such as an earlier run of the same program, and come to it in time.
func (c *Consumer) checkEnds(ctx context.Context, now time.Time) error {
	share, whole := c.member.Share()
	read := make(map[group.Key]bool)
	for _, v := range share {
		if sub := c.topics[v.Topic]; sub == nil || v.Next < sub.end(v.Partition) {
			c.idleSince = time.Time{}
			return nil
		}
		read[v.Key] = true
	}
	switch {
	case !whole:
		c.idle(now, "group %q has yet to give this member its partitions; another may have to hand them over or expire", c.cfg.Group)
		return nil
	case now.Before(c.nextSurvey):
		return nil
	case c.covers(read):
		return io.EOF
	}
	ctx, cancel := c.whileReading(ctx)
	defer cancel()
	d, err := c.client.DescribeGroup(ctx, c.cfg.Group)
	if err != nil {
		return err
	}
	for _, p := range d.Partitions {
		sub := c.topics[p.Topic]
		if sub != nil && !read[group.Key{Topic: p.Topic, Partition: p.Partition}] && p.Lag != 0 && max(p.Committed, 0) < sub.end(p.Partition) {
			c.nextSurvey = time.Now().Add(surveyPause)
			c.idle(now, "other members of group %q have yet to commit their partitions of topic %q to the end", c.cfg.Group, p.Topic)
			return nil
		}
	}
	return io.EOF
}

// idle tells the user why a consumer that has nothing to read has not ended, once that has lasted.
func (c *Consumer) idle(now time.Time, format string, args ...any) {
	if c.idleSince.IsZero() {
		c.idleSince = now
	}
	if now.Sub(c.idleSince) > noticeDelay {
		c.fetcher.notices.waiting(now, fmt.Errorf(format, args...))
	}
}

// covers reports whether a set has every partition that ever held a message
// before the consumer was made.
func (c *Consumer) covers(set map[group.Key]bool) bool {
	for topic, sub := range c.topics {
		for partition, s := range sub.spans {
			if s.end > 0 && !set[group.Key{Topic: topic, Partition: partition}] {
				return false
			}
		}
	}
	return true
}
