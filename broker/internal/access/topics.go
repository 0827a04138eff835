package access

import (
	"context"
	"slices"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// An id beside a topic's name can only make the call fail, so the name is all that is checked.

// CreateTopic takes admin on the topic.
func (g *Guard) CreateTopic(ctx context.Context, request *brokerapi.CreateTopicRequest) (*brokerapi.Topic, error) {
	if _, err := g.allow(ctx, admin, "topic", orZero(request).Name); err != nil {
		return nil, err
	}
	return g.next.CreateTopic(ctx, request)
}

// AlterTopic takes admin on the topic.
func (g *Guard) AlterTopic(ctx context.Context, request *brokerapi.AlterTopicRequest) (*brokerapi.Topic, error) {
	if _, err := g.allow(ctx, admin, "topic", orZero(request).Topic); err != nil {
		return nil, err
	}
	return g.next.AlterTopic(ctx, request)
}

// ResizeTopic takes admin on the topic.
func (g *Guard) ResizeTopic(ctx context.Context, topic string, id int64, partitions int32) (*brokerapi.Topic, error) {
	if _, err := g.allow(ctx, admin, "topic", topic); err != nil {
		return nil, err
	}
	return g.next.ResizeTopic(ctx, topic, id, partitions)
}

// DeleteTopic takes admin on the topic.
func (g *Guard) DeleteTopic(ctx context.Context, topic string, id int64) error {
	if _, err := g.allow(ctx, admin, "topic", topic); err != nil {
		return err
	}
	return g.next.DeleteTopic(ctx, topic, id)
}

// ListTopics lists those that the token has any right on.
func (g *Guard) ListTopics(ctx context.Context) ([]*brokerapi.Topic, error) {
	t, err := g.identify(ctx)
	if err != nil {
		return nil, err
	}
	topics, err := g.next.ListTopics(ctx)
	return slices.DeleteFunc(topics, func(topic *brokerapi.Topic) bool { return !has(t, see, topic.Name) }), err
}

// DescribeTopic takes any right on the topic.
func (g *Guard) DescribeTopic(ctx context.Context, topic string) (*brokerapi.TopicDescription, error) {
	if _, err := g.allow(ctx, see, "topic", topic); err != nil {
		return nil, err
	}
	return g.next.DescribeTopic(ctx, topic)
}

// Route takes any right on the topic.
func (g *Guard) Route(ctx context.Context, topic string, id int64) (*brokerapi.Route, error) {
	t, err := g.allow(ctx, see, "topic", topic)
	if err != nil {
		return nil, err
	}
	route, err := g.next.Route(ctx, topic, id)
	if err == nil {
		route.ProduceRate = t.ProduceRate
	}
	return route, err
}

// Seek takes any right on every topic named.
func (g *Guard) Seek(ctx context.Context, request *brokerapi.SeekRequest) ([]*brokerapi.Offsets, error) {
	if _, err := allowTopics(ctx, g, see, orZero(request).Queries); err != nil {
		return nil, err
	}
	return g.next.Seek(ctx, request)
}
