package admin

import (
	"context"
	"fmt"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	alteredTopic   = "admin-altered"
	resizedTopic   = "admin-resized"
	transientTopic = "admin-passing"
	transientQueue = "admin-queue"
	soughtGroup    = "admin-group"

	// messages is how many alteredTopic holds, for the group to seek among.
	messages      = 16
	maxPartitions = 3
	absent        = "absent"
)

// An object is one thing that the operator changes. Its state is a text.
type object struct {
	name string
	// read finds its state in the metadata.
	read func(*meta.State) string
	// next returns a change from a state to another. No two changes have the same serial number.
	next func(state string, serial int) change
}

// A change is one call of the client, which makes the Thrift call of that method.
type change struct {
	method, state string
	do            func(context.Context) error
}

func objects(c *client.Client) []object {
	return []object{retention(c), partitions(c), cursor(c), topic(c), queue(c)}
}

// retentionOf gives each change a retention of its own, and none that expires anything.
func retentionOf(serial int) time.Duration { return time.Duration(1000+serial) * time.Hour }

func readRetention(name string) func(*meta.State) string {
	return func(s *meta.State) string {
		if t := s.TopicNamed(name); t != nil {
			return fmt.Sprint(time.Duration(t.RetentionMs) * time.Millisecond)
		}
		return absent
	}
}

func retention(c *client.Client) object {
	return object{"the retention of " + alteredTopic, readRetention(alteredTopic), func(_ string, serial int) change {
		return change{"alterTopic", fmt.Sprint(retentionOf(serial)), func(ctx context.Context) error {
			_, err := c.AlterTopic(ctx, alteredTopic, client.TopicSettings{Retention: retentionOf(serial)})
			return err
		}}
	}}
}

func partitions(c *client.Client) object {
	read := func(s *meta.State) string {
		if t := s.TopicNamed(resizedTopic); t != nil {
			return fmt.Sprint(t.Partitions)
		}
		return absent
	}
	return object{"the partitions of " + resizedTopic, read, func(state string, serial int) change {
		count := 1 + serial%maxPartitions
		if fmt.Sprint(count) == state {
			count = 1 + count%maxPartitions
		}
		return change{"resizeTopic", fmt.Sprint(count), func(ctx context.Context) error {
			_, err := c.ResizeTopic(ctx, resizedTopic, count)
			return err
		}}
	}}
}

func cursor(c *client.Client) object {
	read := func(s *meta.State) string {
		g, t := s.GroupNamed(soughtGroup), s.TopicNamed(alteredTopic)
		if g == nil || t == nil {
			return absent
		}
		if cursor := s.Cursor(g.ID, meta.PartitionKey{Topic: t.ID}); cursor != nil {
			return fmt.Sprint(cursor.Offset)
		}
		// A seek that was cut short may have made the group, and no cursor.
		return absent
	}
	return object{"the cursor of " + soughtGroup, read, func(state string, serial int) change {
		if state != absent && serial%3 == 0 {
			return change{"deleteGroup", absent, func(ctx context.Context) error { return c.DeleteGroup(ctx, soughtGroup) }}
		}
		offset := int64(serial % messages)
		return change{"seekGroup", fmt.Sprint(offset), func(ctx context.Context) error {
			_, err := c.SeekGroup(ctx, soughtGroup, alteredTopic, client.AtOffset(offset))
			return err
		}}
	}}
}

func topic(c *client.Client) object {
	return object{"the topic " + transientTopic, readRetention(transientTopic), func(state string, serial int) change {
		if state != absent {
			return change{"deleteTopic", absent, func(ctx context.Context) error { return c.DeleteTopic(ctx, transientTopic) }}
		}
		return change{"createTopic", fmt.Sprint(retentionOf(serial)), func(ctx context.Context) error {
			_, err := c.CreateTopic(ctx, transientTopic, client.TopicSettings{Retention: retentionOf(serial)})
			return err
		}}
	}}
}

func queue(c *client.Client) object {
	read := func(s *meta.State) string {
		if q := s.QueueNamed(transientQueue); q != nil {
			return fmt.Sprint(time.Duration(q.LeaseMs) * time.Millisecond)
		}
		return absent
	}
	return object{"the queue " + transientQueue, read, func(state string, serial int) change {
		if state != absent {
			return change{"deleteQueue", absent, func(ctx context.Context) error { return c.DeleteQueue(ctx, transientQueue) }}
		}
		lease := time.Minute + time.Duration(serial)*time.Millisecond
		return change{"createQueue", fmt.Sprint(lease), func(ctx context.Context) error {
			_, err := c.CreateQueue(ctx, transientQueue, client.QueueSettings{Topic: alteredTopic, Lease: lease})
			return err
		}}
	}}
}

// prepare makes the topics that last through a trial.
func prepare(ctx context.Context, c *client.Client) error {
	for _, name := range []string{alteredTopic, resizedTopic} {
		if _, err := c.CreateTopic(ctx, name, client.TopicSettings{}); err != nil {
			return err
		}
	}
	producer, err := c.NewProducer(ctx, alteredTopic, client.ProducerConfig{})
	if err != nil {
		return err
	}
	for range messages {
		if err := producer.SendAsync(ctx, client.Message{}, nil); err != nil {
			return err
		}
	}
	return producer.Close(ctx)
}
