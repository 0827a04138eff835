package access

// This file has the rules for topics. An id beside a topic's name can only make a call fail, so the name is all that is
// checked.

import (
	"context"

	"github.com/quire-mq/quire/broker/internal/topics"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// CreateTopic needs admin on the topic.
func (g *Guard) CreateTopic(ctx context.Context, request *brokerapi.CreateTopicRequest) (*brokerapi.Topic, error) {
	if _, err := g.allow(ctx, admin.onTopic(orZero(request).Name)); err != nil {
		return nil, err
	}
	return g.next.Topics.Create(ctx, request)
}

// AlterTopic needs admin on the topic.
func (g *Guard) AlterTopic(ctx context.Context, request *brokerapi.AlterTopicRequest) (*brokerapi.Topic, error) {
	if _, err := g.allow(ctx, admin.onTopic(orZero(request).Topic)); err != nil {
		return nil, err
	}
	return g.next.Topics.Alter(ctx, request)
}

// These say when ResizeTopic may remove partitions.
const (
	ShrinkUnlessUsedByKafka = topics.ShrinkUnlessUsedByKafka
	ShrinkAlways            = topics.ShrinkAlways
	ShrinkNever             = topics.ShrinkNever
)

// ResizeTopic needs admin on the topic.
func (g *Guard) ResizeTopic(
	ctx context.Context, topic string, id int64, partitions int32, shrinking topics.Shrinking,
) (*brokerapi.Topic, error) {
	if _, err := g.allow(ctx, admin.onTopic(topic)); err != nil {
		return nil, err
	}
	return g.next.Topics.Resize(ctx, topic, id, partitions, shrinking)
}

// DeleteTopic needs admin on the topic.
func (g *Guard) DeleteTopic(ctx context.Context, topic string, id int64) error {
	if _, err := g.allow(ctx, admin.onTopic(topic)); err != nil {
		return err
	}
	return g.next.Topics.Delete(ctx, topic, id)
}

// TruncateTopic needs admin on the topic.
func (g *Guard) TruncateTopic(
	ctx context.Context, topic string, id int64, before []*brokerapi.PartitionOffset,
) ([]*brokerapi.PartitionOffset, error) {
	if _, err := g.allow(ctx, admin.onTopic(topic)); err != nil {
		return nil, err
	}
	return g.next.Topics.Truncate(ctx, topic, id, before)
}

// CompactTopic needs admin on the topic.
func (g *Guard) CompactTopic(
	ctx context.Context, topic string, id int64, before []*brokerapi.PartitionOffset,
) (bool, error) {
	if _, err := g.allow(ctx, admin.onTopic(topic)); err != nil {
		return false, err
	}
	return g.next.Topics.Compact(ctx, topic, id, before)
}

// ListTopics lists the topics that the token has any right on.
func (g *Guard) ListTopics(ctx context.Context, page *brokerapi.ListPage) ([]*brokerapi.Topic, error) {
	t, err := g.allow(ctx)
	if err != nil {
		return nil, err
	}
	return g.next.Topics.List(ctx, selection(t, see, page))
}

// DescribeTopic needs any right on the topic.
func (g *Guard) DescribeTopic(ctx context.Context, topic string) (*brokerapi.TopicDescription, error) {
	if _, err := g.allow(ctx, see.onTopic(topic)); err != nil {
		return nil, err
	}
	return g.next.Topics.Describe(ctx, topic)
}

// Route needs any right on the topic. Its reply tells the client the token's rate.
func (g *Guard) Route(ctx context.Context, topic string, id int64) (*brokerapi.Route, error) {
	t, err := g.allow(ctx, see.onTopic(topic))
	if err != nil {
		return nil, err
	}
	reply, err := g.next.Topics.Route(ctx, topic, id)
	if err == nil {
		reply.ProduceRate = t.ProduceRate
	}
	return reply, err
}
