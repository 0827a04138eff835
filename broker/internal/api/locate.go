package api

import (
	"context"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/partition"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
)

// A locator finds the topics and partitions of one request.
type locator struct {
	*Handler
	// direct forbids forwarding.
	direct bool
	// A request consults the metastore at most once, however much it gets wrong.
	tried, synced bool
	// index is the change index that stands in for a client's, once one has been needed.
	index int64
}

// A target is where a partition is served: here, or at an address.
type target struct {
	topic *metaapi.Topic
	local *partition.Partition
	addr  string
}

// fresh reports whether the mirror is known to have been up to date since the
// request arrived.
func (l *locator) fresh(ctx context.Context) bool {
	if !l.tried {
		l.tried, l.synced = true, l.sync(ctx)
	}
	return l.synced
}

// topic finds a topic by name and, unless it is 0, by id. A topic may have been
// made through another broker a moment ago, so it is missing only once a
// consistent reading says so.
func (l *locator) topic(ctx context.Context, name string, id int64) (*metaapi.Topic, *fault.Error) {
	topic, deleted := l.lookUp(name, id)
	if topic != nil {
		return topic, nil
	}
	if err := limits.CheckName("topic", name); err != nil {
		return nil, fault.New(fault.Invalid, "%v", err)
	}
	if !deleted && !l.fresh(ctx) {
		return nil, fault.New(fault.Unavailable, "the broker does not know topic %q, and cannot reach the metastore", name)
	}
	switch topic, deleted = l.lookUp(name, id); {
	case topic != nil:
		return topic, nil
	case deleted:
		return nil, fault.New(fault.TopicNotFound, "topic %q has been deleted", name)
	}
	return nil, fault.New(fault.TopicNotFound, "topic %q does not exist", name)
}

func (l *locator) lookUp(name string, id int64) (topic *metaapi.Topic, deleted bool) {
	l.Mirror.View(func(s *meta.State) {
		if topic = s.TopicNamed(name); topic != nil && id != 0 && topic.ID != id {
			topic = nil
		}
		deleted = id > 0 && id <= s.Cluster().Sequence && s.Topic(id) == nil
	})
	return topic, deleted
}

func (l *locator) partition(ctx context.Context, name string, topicID int64, id int32) (target, *fault.Error) {
	topic, err := l.topic(ctx, name, topicID)
	if err != nil {
		return target{}, err
	}
	// The topic may have grown a moment ago.
	if id >= topic.Width {
		if !l.fresh(ctx) {
			return target{}, fault.New(fault.Unavailable, "the broker does not know partition %d of %s, and cannot reach the metastore", id, name)
		}
		if topic, err = l.topic(ctx, name, topic.ID); err != nil {
			return target{}, err
		}
	}
	if id < 0 || id >= topic.Width {
		return target{}, fault.New(fault.Invalid, "topic %q has partitions 0 to %d, and no partition %d", name, topic.Partitions-1, id)
	}
	t := target{topic: topic}
	key := meta.PartitionKey{Topic: topic.ID, Partition: id}
	l.Mirror.View(func(s *meta.State) {
		if t.local = l.Partitions.Get(key); t.local == nil {
			t.addr = ownerAddress(s, s.Partition(key))
		}
	})
	switch {
	case t.local == nil && t.addr == "":
		return t, fault.New(fault.NotOwner, "partition %d of %s has no owner yet", id, name)
	case t.local == nil && l.direct:
		return t, fault.New(fault.NotOwner, "partition %d of %s is owned by %s", id, name, t.addr)
	}
	return t, nil
}

// ownerAddress is empty for a partition that is gone or has no owner.
func ownerAddress(s *meta.State, p *metaapi.Partition) string {
	if p == nil {
		return ""
	}
	return addressOf(s, p.Owner)
}

func addressOf(s *meta.State, node string) string {
	if s.Node(node) == nil {
		return ""
	}
	return s.Node(node).Address
}

// A share is part of a request.
type share[T any] struct {
	items []T
	// places holds each item's index in the whole request.
	places []int
}

func (s *share[T]) add(place int, item T) {
	s.items = append(s.items, item)
	s.places = append(s.places, place)
}

// shares divides a request by its owners' addresses.
type shares[T any] map[string]*share[T]

func (s shares[T]) add(addr string, place int, item T) {
	if s[addr] == nil {
		s[addr] = new(share[T])
	}
	s[addr].add(place, item)
}
