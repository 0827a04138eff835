package client

import (
	"context"
	"io"
	"time"

	"github.com/quire-mq/quire/client/internal/group"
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
		route, err := c.client.route(ctx, topic)
		if err != nil {
			return err
		}
		sub.topic.layout = topicFrom(route.Topic).layout
	}
	c.topics[topic], c.fetcher.routers = sub, append(c.fetcher.routers, router)
	return nil
}

// end is where UntilEnd stops. A partition that was added later had nothing.
func (s *subscription) end(partition int) int64 {
	if partition >= len(s.spans) {
		return 0
	}
	return s.spans[partition].end
}

// checkTopics fails the consumer if a topic has gone, even one of which it holds
// no partition.
func (c *Consumer) checkTopics() {
	for _, r := range c.fetcher.routers {
		if r.gone != nil {
			c.member.Fail(r.gone)
		}
	}
}

// checkEnds returns io.EOF if the group has reached the consumer's ends. Having
// read its own partitions is not enough: others may be on their way to it, from
// a plan that is being made or a member that has died.
func (c *Consumer) checkEnds(ctx context.Context, now time.Time) error {
	others := make(map[group.Key]bool)
	for topic, sub := range c.topics {
		for partition := range sub.spans {
			others[group.Key{Topic: topic, Partition: partition}] = true
		}
	}
	for _, v := range c.member.Placed() {
		if v.Next < c.topics[v.Topic].end(v.Partition) {
			return nil
		}
		delete(others, v.Key)
	}
	if len(others) == 0 {
		return io.EOF
	}
	if now.Before(c.nextSurvey) {
		return nil
	}
	ctx, cancel := c.whileReading(ctx)
	defer cancel()
	d, err := c.client.DescribeGroup(ctx, c.cfg.Group)
	if err != nil {
		return err
	}
	if !c.reached(others, d.Partitions) {
		c.nextSurvey = time.Now().Add(surveyPause)
		return nil
	}
	return io.EOF
}

// reached reports whether the group is done with the given partitions.
func (c *Consumer) reached(keys map[group.Key]bool, partitions []GroupPartition) bool {
	described := make(map[group.Key]GroupPartition, len(partitions))
	for _, p := range partitions {
		described[group.Key{Topic: p.Topic, Partition: p.Partition}] = p
	}
	for key := range keys {
		sub := c.topics[key.Topic]
		p, listed := described[key]
		// An empty partition that is or will be this member's still needs its start committed.
		notOurs := key.Partition >= sub.router.topic.Partitions || p.Member != "" && p.Member != c.session.id
		if committed := listed && p.Committed >= sub.end(key.Partition); !committed && (p.Lag != 0 || !notOurs) {
			return false
		}
	}
	return true
}
