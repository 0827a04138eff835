package client

import (
	"context"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// MovePartition hands a partition to the broker at an address, and returns once
// that broker serves it. No message is copied. After ErrUnavailable or
// cancellation the move may still happen.
func (c *Client) MovePartition(ctx context.Context, topic string, partition int, broker string) error {
	route, err := c.route(ctx, c.callCurrent, topic)
	if err != nil {
		return err
	}
	// A partition that has been removed still has an owner.
	found := topicFrom(route.Topic)
	found.Partitions = len(route.Owners)
	if err := found.checkPartition(partition); err != nil {
		return err
	}
	return c.change(ctx, func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) error {
		return a.MovePartition(ctx, topic, found.ID, int32(partition), broker, call)
	})
}

// Backup returns the contents of a file for "quire serve metastore --restore":
// the cluster's metadata, and none of its messages. If stale is true the broker
// could not reach the metastore, and gave what it last knew.
func (c *Client) Backup(ctx context.Context) (data []byte, stale bool, err error) {
	err = c.call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) error {
		backup, err := b.Backup(ctx)
		if err == nil {
			data, stale = backup.Data, backup.OutOfTouch
		}
		return err
	})
	return data, stale, err
}
