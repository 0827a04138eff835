// Package catalog reads and changes the cluster's metadata on behalf of one request.
//
// The broker's mirror may lag behind a change that a client has just made through another broker. So
// a name is reported as missing only after the mirror has been refreshed, and a request refreshes it at most
// once, however many names it gets wrong. A change is applied at most once, and never after a later
// change of the same thing.
package catalog

import (
	"context"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	// RefreshTimeout bounds a consistent read of the metastore. It outlasts an election.
	RefreshTimeout = 2 * time.Second
	// CommandTimeout bounds the wait for a command to be applied.
	CommandTimeout = 5 * time.Second
	// ReadyTimeout is how long a request waits for what is about to happen, such as
	// bookies starting or partitions getting owners.
	ReadyTimeout = 3 * time.Second
)

// A Catalog is one request's access to the metadata. It is not safe for concurrent use.
type Catalog struct {
	mirror                  *meta.Mirror
	refreshTried, refreshed bool
	// index is the change index when the request began its change. It is 0 before that, and in a cluster of format 1.
	index int64
}

// New returns a catalog for one request.
func New(mirror *meta.Mirror) *Catalog { return &Catalog{mirror: mirror} }

// Refresh brings the mirror up to date, and reports whether it now has every change that was made before the request
// arrived. Only the first call asks the metastore. During an outage it fails at once, so that what the mirror knows is
// served promptly.
func (c *Catalog) Refresh(ctx context.Context) bool {
	if !c.refreshTried && c.mirror.Connected() {
		ctx, cancel := c.mirror.WithTimeout(ctx, RefreshTimeout)
		defer cancel()
		c.refreshed = c.mirror.Refresh(ctx) == nil
	}
	c.refreshTried = true
	return c.refreshed
}

// Topic finds a topic by name and, unless it is 0, by id.
func (c *Catalog) Topic(ctx context.Context, name string, id int64) (*metaapi.Topic, *fault.Error) {
	topic, deleted := c.CachedTopic(name, id)
	if topic != nil {
		return topic, nil
	}
	if err := fault.CheckName("topic", name); err != nil {
		return nil, err
	}
	if !deleted && !c.Refresh(ctx) {
		return nil, fault.New(fault.Unavailable, "the broker does not know topic %q, and cannot reach the metastore", name)
	}
	switch topic, deleted = c.CachedTopic(name, id); {
	case topic != nil:
		return topic, nil
	case deleted:
		return nil, fault.New(fault.TopicNotFound, "topic %q has been deleted", name)
	}
	return nil, fault.New(fault.TopicNotFound, "topic %q does not exist", name)
}

// CachedTopic is Topic without a refresh. deleted is true if the id was issued and no topic has it now.
func (c *Catalog) CachedTopic(name string, id int64) (topic *metaapi.Topic, deleted bool) {
	c.mirror.View(func(s *meta.State) {
		if named := s.TopicNamed(name); named != nil && (id == 0 || id == named.ID) {
			topic = named
		}
		deleted = id > 0 && id <= s.Cluster().Sequence && s.Topic(id) == nil
	})
	return topic, deleted
}

// TopicWithPartition is Topic for a request that names one of the topic's partitions, which must exist.
func (c *Catalog) TopicWithPartition(
	ctx context.Context, name string, id int64, partition int32,
) (*metaapi.Topic, *fault.Error) {
	topic, err := c.Topic(ctx, name, id)
	if err == nil && partition >= topic.Width {
		// The topic may have grown a moment ago.
		if !c.Refresh(ctx) {
			return nil, fault.New(fault.Unavailable,
				"the broker does not know partition %d of %s, and cannot reach the metastore", partition, name)
		}
		topic, err = c.Topic(ctx, name, topic.ID)
	}
	if err == nil && (partition < 0 || partition >= topic.Width) {
		return nil, fault.New(fault.Invalid,
			"topic %q has partitions 0 to %d, and no partition %d", name, topic.Partitions-1, partition)
	}
	return topic, err
}

// Find looks for something other than a topic, such as a "group", by calling lookUp. If lookUp reports that it is
// missing, Find refreshes the mirror and calls it again. A missing record is not an error: the caller learns of it from
// the last call of lookUp, which can be trusted if Find returns nil.
func (c *Catalog) Find(ctx context.Context, kind, name string, lookUp func(*meta.State) bool) *fault.Error {
	var found bool
	c.mirror.View(func(s *meta.State) { found = lookUp(s) })
	if found {
		return nil
	}
	if err := fault.CheckName(kind, name); err != nil {
		return err
	}
	if !c.Refresh(ctx) {
		return fault.NoMetastore()
	}
	c.mirror.View(func(s *meta.State) { lookUp(s) })
	return nil
}

// Await waits up to ReadyTimeout for a condition to come true. It does not wait during an outage.
func (c *Catalog) Await(ctx context.Context, ready func(*meta.State) bool) {
	if c.mirror.Connected() {
		ctx, cancel := context.WithTimeout(ctx, ReadyTimeout)
		defer cancel()
		_ = c.mirror.Await(ctx, ready)
	}
}

// AwaitPartitions waits as Await does for all of a topic's partitions to be ready, and reports whether
// they were. A partition that has once been ready is not looked at again.
func (c *Catalog) AwaitPartitions(ctx context.Context, topic *metaapi.Topic, ready func(*metaapi.Partition) bool) bool {
	next := int32(0)
	c.Await(ctx, func(s *meta.State) bool {
		for ; next < topic.Width; next++ {
			if p := s.Partition(meta.PartitionKey{Topic: topic.ID, Partition: next}); p != nil && !ready(p) {
				return false
			}
		}
		return true
	})
	return next == topic.Width
}

// AwaitLayout waits as Await does until every partition has made its cut to the topic's layout.
func (c *Catalog) AwaitLayout(ctx context.Context, topic *metaapi.Topic) bool {
	return c.AwaitPartitions(ctx, topic, func(p *metaapi.Partition) bool { return p.Layout >= topic.Layout })
}
