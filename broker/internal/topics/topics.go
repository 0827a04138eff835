// Package topics creates, changes, deletes and describes topics.
//
// A change is in force at every live broker that answers in time when its call returns. Describing
// a topic fences nothing, so it cannot disturb a writer.
package topics

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/clock"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/messages"
	"github.com/quire-mq/quire/broker/internal/partition"
	"github.com/quire-mq/quire/broker/internal/route"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
)

// A Service serves the calls that administer topics. Every field is required.
type Service struct {
	Mirror     *meta.Mirror
	Clock      *clock.Clock
	Router     *route.Router
	Partitions *partition.Set
	Messages   *messages.Service
	// DefaultReplicas is for a topic that is created without a number.
	DefaultReplicas int32
}

// Create makes a topic, and waits briefly for its partitions to open.
func (s *Service) Create(ctx context.Context, request *brokerapi.CreateTopicRequest) (*brokerapi.Topic, error) {
	if request == nil {
		return nil, fault.NoRequest()
	}
	topic, err := newTopic(request, s.DefaultReplicas)
	if err != nil {
		return nil, err
	}
	cat := catalog.New(s.Mirror)
	cat.Await(ctx, func(state *meta.State) bool { return len(state.Nodes(metaapi.Role_BOOKIE)) >= int(topic.Replicas) })
	receipt, err := cat.Change(ctx, meta.Subject("topic", topic.Name), func() (*metaapi.Command, *fault.Error) {
		return &metaapi.Command{CreateTopic: &metaapi.CreateTopic{Topic: topic}}, nil
	})
	if err != nil {
		return nil, err
	}
	topic = s.topicAfter(receipt, topic)
	cat.AwaitPartitions(ctx, topic, func(p *metaapi.Partition) bool { return p.LastLedger != 0 })
	return publicTopic(topic), nil
}

// Alter changes a topic's settings.
func (s *Service) Alter(ctx context.Context, request *brokerapi.AlterTopicRequest) (*brokerapi.Topic, error) {
	if request == nil || request.Settings == nil {
		return nil, fault.NoRequest()
	}
	alter := func(topic *metaapi.Topic) (*metaapi.Command, *fault.Error) {
		return alterCommand(topic, request.Settings)
	}
	topic, err := s.change(ctx, request.Topic, request.TopicID, "settings", alter)
	if err != nil {
		return nil, err
	}
	s.syncBrokers(ctx, request.Topic)
	return publicTopic(topic), nil
}

// Resize starts a new layout, and waits until every partition has been cut.
func (s *Service) Resize(ctx context.Context, name string, id int64, partitions int32) (*brokerapi.Topic, error) {
	if err := fault.CheckRange("partitions", partitions, limits.Partitions, "the limit"); err != nil {
		return nil, err
	}
	topic, err := s.change(ctx, name, id, "partitions", func(topic *metaapi.Topic) (*metaapi.Command, *fault.Error) {
		return &metaapi.Command{Resize: &metaapi.Resize{Topic: topic.ID, Layout: topic.Layout, Partitions: partitions}}, nil
	})
	if err != nil {
		return nil, err
	}
	if !catalog.New(s.Mirror).AwaitLayout(ctx, topic) {
		return nil, fault.Unknown(fault.New(fault.Unavailable,
			"topic %q is being resized, and some of its partitions have yet to change over", name))
	}
	s.syncBrokers(ctx, name)
	return publicTopic(topic), nil
}

// change applies the command that prepare makes for one part of a topic, and returns the topic as that left it.
func (s *Service) change(
	ctx context.Context, name string, id int64, part string, prepare func(*metaapi.Topic) (*metaapi.Command, *fault.Error),
) (*metaapi.Topic, *fault.Error) {
	cat := catalog.New(s.Mirror)
	var topic *metaapi.Topic
	receipt, err := cat.Change(ctx, meta.Subject("topic", name, part), func() (_ *metaapi.Command, err *fault.Error) {
		if topic, err = cat.Topic(ctx, name, id); err != nil {
			return nil, err
		}
		return prepare(topic)
	})
	if err != nil {
		return nil, err
	}
	return s.topicAfter(receipt, topic), nil
}

// topicAfter returns a topic as a call left it. At format 1 the receipt does not have it, so it is
// read again by the id that the command issued or named. It may have been deleted since.
func (s *Service) topicAfter(receipt *metaapi.Receipt, before *metaapi.Topic) (topic *metaapi.Topic) {
	if receipt.Topic != nil {
		return receipt.Topic
	}
	s.Mirror.View(func(state *meta.State) { topic = state.Topic(cmp.Or(receipt.Value, before.ID)) })
	return cmp.Or(topic, before)
}

// Delete deletes a topic and its messages.
func (s *Service) Delete(ctx context.Context, name string, id int64) error {
	cat := catalog.New(s.Mirror)
	_, err := cat.Change(ctx, meta.Subject("topic", name), func() (*metaapi.Command, *fault.Error) {
		if _, deleted := cat.CachedTopic(name, id); deleted {
			return nil, nil
		}
		topic, err := cat.Topic(ctx, name, id)
		if err != nil {
			return nil, err
		}
		return &metaapi.Command{DeleteTopic: &metaapi.DeleteTopic{Topic: topic.ID}}, nil
	})
	if err != nil {
		return err
	}
	s.syncBrokers(ctx, name)
	return nil
}

// syncBrokers has every live broker catch up with a change to a topic. One that is slow to answer does so later.
func (s *Service) syncBrokers(ctx context.Context, topic string) {
	ctx, cancel := context.WithTimeout(ctx, catalog.SyncTimeout)
	defer cancel()
	var brokers []string
	s.Mirror.View(func(state *meta.State) { brokers = route.LiveBrokers(state) })
	var calls sync.WaitGroup
	for _, addr := range brokers {
		// Routing by name alone makes a broker sync its mirror.
		calls.Go(func() { _, _ = s.Router.Peer(addr).Route(ctx, topic, 0) })
	}
	calls.Wait()
}

// List lists the topics, as last known if the metastore is down.
func (s *Service) List(ctx context.Context) ([]*brokerapi.Topic, error) {
	return catalog.List(ctx, s.Mirror, (*meta.State).Topics,
		func(_ *meta.State, t *metaapi.Topic) *brokerapi.Topic { return publicTopic(t) })
}

// Route says who owns each of a topic's partitions.
func (s *Service) Route(ctx context.Context, name string, id int64) (*brokerapi.Route, error) {
	cat := catalog.New(s.Mirror)
	if id == 0 {
		// The client is about to pin the id, which must not be that of a deleted topic of the same name.
		cat.Sync(ctx)
	}
	topic, err := cat.Topic(ctx, name, id)
	if err != nil {
		return nil, err
	}
	reply := &brokerapi.Route{Topic: publicTopic(topic), OutOfTouch: !s.Mirror.Connected()}
	s.Mirror.View(func(state *meta.State) {
		for i := range topic.Width {
			owner := new(brokerapi.Owner)
			if p := state.Partition(meta.PartitionKey{Topic: topic.ID, Partition: i}); p != nil {
				owner.Address, owner.Epoch = route.Address(state, p.Owner), p.Epoch
			}
			reply.Owners = append(reply.Owners, owner)
		}
		reply.Brokers = route.LiveBrokers(state)
	})
	return reply, nil
}

// Describe returns a topic's partitions, with the offsets that their owners report.
func (s *Service) Describe(ctx context.Context, name string) (*brokerapi.TopicDescription, error) {
	cat := catalog.New(s.Mirror)
	cat.Sync(ctx)
	topic, err := cat.Topic(ctx, name, 0)
	if err != nil {
		return nil, err
	}
	queries := make([]*brokerapi.SeekQuery, topic.Width)
	for i := range queries {
		queries[i] = &brokerapi.SeekQuery{Topic: name, TopicID: topic.ID, Partition: int32(i)}
	}
	offsets := s.Messages.Offsets(ctx, queries...)

	d := &brokerapi.TopicDescription{Topic: publicTopic(topic)}
	s.Mirror.View(func(state *meta.State) {
		for _, hold := range state.Holds(s.Clock.Now().UnixMilli(), func(t *metaapi.Topic) bool { return t.ID == topic.ID }) {
			d.Holds = append(d.Holds, &brokerapi.RetentionHold{Queue: hold.Queue, Bytes: hold.Bytes})
		}
		d.Unwritable = explainUnwritable(state.Shortage(topic.Quorum), offsets[:topic.Partitions])
		for id, found := range offsets {
			if p := describePartition(state, topic, int32(id), found); p != nil {
				d.Partitions = append(d.Partitions, p)
			}
		}
	})
	ctx, cancel := context.WithTimeout(ctx, catalog.ReadyTimeout)
	defer cancel()
	for _, p := range d.Partitions {
		p.Gaps = s.Partitions.Gaps(ctx, meta.PartitionKey{Topic: topic.ID, Partition: p.ID}, 0, math.MaxInt64)
	}
	return d, nil
}

// describePartition returns nil for a partition that a resize has removed and retention has emptied.
func describePartition(
	s *meta.State, topic *metaapi.Topic, id int32, found *brokerapi.Offsets,
) *brokerapi.PartitionDescription {
	d := &brokerapi.PartitionDescription{
		ID: id, StartOffset: found.StartOffset, EndOffset: found.EndOffset, Error: found.Error,
	}
	p := s.Partition(meta.PartitionKey{Topic: topic.ID, Partition: id})
	if p == nil {
		return d
	}
	if meta.Gone(topic, p) {
		return nil
	}
	d.Removed = meta.Removed(topic, p)
	d.Owner = route.Address(s, p.Owner)
	if found.Error != nil {
		d.StartOffset, d.EndOffset = p.StartOffset, max(p.StartOffset, p.NextOffset)
	}
	if l := s.Ledger(p.LastLedger); l != nil && l.State == metaapi.LedgerState_OPEN {
		for _, member := range l.WriteSet {
			if bookie := s.Node(member.Bookie); bookie != nil {
				d.Bookies = append(d.Bookies, bookie.Address)
			}
		}
	}
	return d
}

// explainUnwritable says which partitions cannot be written and why, given their owners' answers.
func explainUnwritable(shortage string, answers []*brokerapi.Offsets) string {
	if shortage != "" {
		return "no partition can take writes: " + shortage
	}
	var reasons []string
	for _, answer := range answers {
		if answer.Stall != "" {
			reasons = append(reasons, answer.Stall)
		} else if answer.Error != nil {
			reasons = append(reasons, answer.Error.Message)
		}
	}
	if len(reasons) == 0 {
		return ""
	}
	return fmt.Sprintf("%d of %d partitions cannot take writes: %s", len(reasons), len(answers), reasons[0])
}

const (
	defaultRetention = 7 * 24 * time.Hour
	minRetention     = time.Second
	// maxRetention keeps sums of times far from overflow.
	maxRetention        = 100 * 365 * 24 * time.Hour
	defaultSyncInterval = time.Second
	// unlimited means no limit in the protocol, where 0 means the default. In the metadata, 0 means no limit.
	unlimited = -1
)

// newTopic returns the record of a topic to create, with its defaults filled in.
func newTopic(request *brokerapi.CreateTopicRequest, defaultReplicas int32) (*metaapi.Topic, *fault.Error) {
	s := cmp.Or(request.Settings, &brokerapi.TopicSettings{})
	replicas := cmp.Or(s.Replicas, defaultReplicas)
	topic := &metaapi.Topic{
		Name:            request.Name,
		Partitions:      cmp.Or(s.Partitions, 1),
		Replicas:        replicas,
		Quorum:          cmp.Or(s.Quorum, replicas/2+1),
		MaxMessageBytes: cmp.Or(s.MaxMessageBytes, limits.MessageBytes),
		RetentionMs:     max(cmp.Or(s.RetentionMs, defaultRetention.Milliseconds()), 0),
		RetentionBytes:  max(s.RetentionBytes, 0),
		Buffered:        s.Durability == brokerapi.Durability_BUFFERED,
		Nonce:           cmp.Or(request.Token, catalog.RandomID()),
	}
	if topic.Buffered {
		topic.SyncCount = max(s.SyncCount, 0)
		topic.SyncBytes = max(s.SyncBytes, 0)
		topic.SyncIntervalMs = cmp.Or(s.SyncIntervalMs, defaultSyncInterval.Milliseconds())
	}
	return topic, checkSettings(s, topic)
}

// alterCommand names only the settings that are given, so that it undoes no concurrent change to the others.
func alterCommand(topic *metaapi.Topic, s *brokerapi.TopicSettings) (*metaapi.Command, *fault.Error) {
	if s.Partitions != 0 && s.Partitions != topic.Partitions {
		return nil, fault.New(fault.Invalid, "to change the number of partitions, resize the topic")
	}
	alter := &metaapi.AlterTopic{
		Topic:          topic.ID,
		RetentionMs:    givenLimit(s.RetentionMs),
		RetentionBytes: givenLimit(s.RetentionBytes),
		SyncCount:      givenLimit(s.SyncCount),
		SyncBytes:      givenLimit(s.SyncBytes),
	}
	altered := *topic
	// A dead-letter topic's size is over what a client may ask for, and must not fail the check.
	altered.MaxMessageBytes = min(altered.MaxMessageBytes, limits.MessageBytes)
	if s.Replicas != 0 {
		alter.Replicas = &s.Replicas
		altered.Replicas, altered.Quorum = s.Replicas, s.Replicas/2+1
	}
	if s.Quorum != 0 {
		alter.Quorum = &s.Quorum
		altered.Quorum = s.Quorum
	}
	if s.MaxMessageBytes != 0 {
		alter.MaxMessageBytes = &s.MaxMessageBytes
		altered.MaxMessageBytes = s.MaxMessageBytes
	}
	if s.Durability != 0 {
		altered.Buffered = s.Durability == brokerapi.Durability_BUFFERED
		alter.Buffered = &altered.Buffered
	}
	if s.SyncIntervalMs != 0 || altered.Buffered && !topic.Buffered {
		alter.SyncIntervalMs = new(cmp.Or(s.SyncIntervalMs, defaultSyncInterval.Milliseconds()))
	}
	return &metaapi.Command{AlterTopic: alter}, checkSettings(s, &altered)
}

// givenLimit converts a limit from the protocol's form to the metadata's. It is nil for one that is not given.
func givenLimit(limit int64) *int64 {
	if limit == 0 {
		return nil
	}
	return new(max(limit, 0))
}

// checkSettings checks settings as the client gave them, and then the topic that they result in.
func checkSettings(s *brokerapi.TopicSettings, t *metaapi.Topic) *fault.Error {
	switch {
	case s.RetentionMs != 0 && s.RetentionMs != unlimited &&
		(s.RetentionMs < minRetention.Milliseconds() || s.RetentionMs > maxRetention.Milliseconds()):
		return fault.New(fault.Invalid, "retention must be from 1 s to 100 years, or for ever; got %d ms", s.RetentionMs)
	case s.RetentionBytes < unlimited:
		return fault.New(fault.Invalid, "the retention size cannot be %d bytes", s.RetentionBytes)
	case s.Durability < 0 || s.Durability > brokerapi.Durability_BUFFERED:
		return fault.New(fault.Invalid, "durability %d is neither SYNCED nor BUFFERED", int64(s.Durability))
	case !t.Buffered && (s.SyncCount != 0 || s.SyncBytes != 0 || s.SyncIntervalMs != 0):
		return fault.New(fault.Invalid,
			"a sync count, size or interval needs buffered durability: a synced topic syncs every message")
	case s.SyncCount < unlimited || s.SyncBytes < unlimited:
		return fault.New(fault.Invalid, "the sync count and size cannot be negative; got %d and %d", s.SyncCount, s.SyncBytes)
	case s.SyncIntervalMs < 0 || s.SyncIntervalMs > limits.SyncInterval.Milliseconds():
		return fault.New(fault.Invalid, "the sync interval must be from 1 ms to 1 hour; got %d ms", s.SyncIntervalMs)
	}
	return cmp.Or(
		fault.CheckName("topic", t.Name),
		fault.CheckRange("partitions", t.Partitions, limits.Partitions, "the limit"),
		fault.CheckRange("replicas", t.Replicas, limits.Replicas, "the limit"),
		fault.CheckRange("the quorum", t.Quorum, t.Replicas, "the number of replicas"),
		fault.CheckRange("the largest message size", t.MaxMessageBytes, limits.MessageBytes, "the limit (8 MiB)"),
	)
}

// publicTopic returns a topic as clients see it.
func publicTopic(t *metaapi.Topic) *brokerapi.Topic {
	s := &brokerapi.TopicSettings{
		Partitions: t.Partitions, Replicas: t.Replicas, Quorum: t.Quorum, MaxMessageBytes: t.MaxMessageBytes,
		RetentionMs: cmp.Or(t.RetentionMs, unlimited), RetentionBytes: cmp.Or(t.RetentionBytes, unlimited),
		Durability: brokerapi.Durability_SYNCED,
	}
	if t.Buffered {
		s.Durability = brokerapi.Durability_BUFFERED
		s.SyncCount = cmp.Or(t.SyncCount, unlimited)
		s.SyncBytes = cmp.Or(t.SyncBytes, unlimited)
		s.SyncIntervalMs = t.SyncIntervalMs
	}
	return &brokerapi.Topic{Name: t.Name, ID: t.ID, Layout: t.Layout, Settings: s}
}
