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
	"slices"
	"sync"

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

// A Service serves the calls that administer topics. Every exported field is required.
type Service struct {
	Mirror     *meta.Mirror
	Clock      *clock.Clock
	Router     *route.Router
	Partitions *partition.Set
	Messages   *messages.Service
	// DefaultReplicas is for a topic that is created without a number.
	DefaultReplicas int32

	ownerChanges ownerChanges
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
		return &metaapi.Command{CreateTopic: &metaapi.CreateTopic{Topic: topic}}, s.checkFormat(request.Settings)
	})
	if err != nil {
		return nil, err
	}
	topic = s.topicAfter(receipt, topic)
	cat.AwaitPartitions(ctx, topic, func(p *metaapi.Partition) bool { return p.LastLedger != 0 })
	return Public(topic), nil
}

// CheckCreate returns the topic that Create would make, without its id, or the reason that Create would refuse.
func (s *Service) CheckCreate(ctx context.Context, request *brokerapi.CreateTopicRequest) (*brokerapi.Topic, error) {
	topic, err := newTopic(request, s.DefaultReplicas)
	if err != nil {
		return nil, err
	}
	if _, err := catalog.New(s.Mirror).Topic(ctx, topic.Name, 0); !fault.Is(err, fault.TopicNotFound) {
		return nil, cmp.Or(err, fault.New(fault.TopicExists, "topic %q already exists", topic.Name))
	}
	var bookies int
	s.Mirror.View(func(state *meta.State) { bookies = len(state.Nodes(metaapi.Role_BOOKIE)) })
	if bookies < int(topic.Replicas) {
		return nil, fault.New(fault.NotEnoughBookies, "the cluster has only %d bookies", bookies)
	}
	return Public(topic), nil
}

// CheckAlter returns the reason that Alter would refuse some settings as they stand, or nil.
func (s *Service) CheckAlter(ctx context.Context, request *brokerapi.AlterTopicRequest) error {
	topic, err := catalog.New(s.Mirror).Topic(ctx, request.Topic, request.TopicID)
	if err == nil {
		_, err = alterCommand(topic, request.Settings)
	}
	return fault.OrNil(err)
}

// NoteKafkaUse records that a Kafka client uses a topic. It does not wait.
func (s *Service) NoteKafkaUse(ctx context.Context, topic *metaapi.Topic) {
	if s.Mirror.Connected() {
		s.Mirror.Submit(ctx, &metaapi.Command{AlterTopic: &metaapi.AlterTopic{Topic: topic.ID, UsedByKafka: new(true)}})
	}
}

// Alter changes a topic's settings.
func (s *Service) Alter(ctx context.Context, request *brokerapi.AlterTopicRequest) (*brokerapi.Topic, error) {
	if request == nil || request.Settings == nil {
		return nil, fault.NoRequest()
	}
	alter := func(topic *metaapi.Topic) (*metaapi.Command, *fault.Error) {
		command, err := alterCommand(topic, request.Settings)
		return command, cmp.Or(err, s.checkFormat(request.Settings))
	}
	topic, err := s.change(ctx, request.Topic, request.TopicID, "settings", alter)
	if err != nil {
		return nil, err
	}
	s.refreshBrokers(ctx, request.Topic)
	return Public(topic), nil
}

// checkFormat refuses settings that the cluster's format would drop.
func (s *Service) checkFormat(settings *brokerapi.TopicSettings) *fault.Error {
	if settings == nil || !settings.GetCompact() {
		return nil
	}
	return catalog.New(s.Mirror).RequireFormat(cleaningFormat, "compaction")
}

// A Shrinking says when a resize may remove partitions.
type Shrinking int

// Kafka clients cannot read a removed partition.
const (
	ShrinkUnlessUsedByKafka Shrinking = iota
	ShrinkAlways
	ShrinkNever
)

// Resize starts a new layout, and waits until every partition has been cut.
func (s *Service) Resize(
	ctx context.Context, name string, id int64, partitions int32, shrinking Shrinking,
) (*brokerapi.Topic, error) {
	if err := fault.CheckRange("partitions", partitions, limits.Partitions, "the limit"); err != nil {
		return nil, err
	}
	topic, err := s.change(ctx, name, id, "partitions", func(topic *metaapi.Topic) (*metaapi.Command, *fault.Error) {
		switch {
		case partitions >= topic.Partitions:
		case shrinking == ShrinkNever:
			return nil, fault.New(fault.Invalid, "topic %q already has %d partitions", name, topic.Partitions)
		case shrinking == ShrinkUnlessUsedByKafka && topic.UsedByKafka:
			return nil, fault.New(fault.Invalid, "Kafka clients have used topic %q, and they cannot read a removed partition; "+
				"once they have read all that they need, force the resize", name)
		}
		return &metaapi.Command{Resize: &metaapi.Resize{Topic: topic.ID, Layout: topic.Layout, Partitions: partitions}}, nil
	})
	if err != nil {
		return nil, err
	}
	if !catalog.New(s.Mirror).AwaitLayout(ctx, topic) {
		return nil, fault.Unknown(fault.New(fault.Unavailable,
			"topic %q is being resized, and some of its partitions have yet to change over", name))
	}
	s.refreshBrokers(ctx, name)
	return Public(topic), nil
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
	s.refreshBrokers(ctx, name)
	return nil
}

// refreshBrokers makes every live broker catch up with a change to a topic. One that is slow to answer does so later.
func (s *Service) refreshBrokers(ctx context.Context, topic string) {
	ctx, cancel := context.WithTimeout(ctx, catalog.RefreshTimeout)
	defer cancel()
	var brokers []string
	s.Mirror.View(func(state *meta.State) { brokers = route.LiveBrokers(state) })
	var calls sync.WaitGroup
	for _, addr := range brokers {
		// Routing by name alone makes a broker refresh its mirror.
		calls.Go(func() { _, _ = s.Router.Peer(addr).Route(ctx, topic, 0) })
	}
	calls.Wait()
}

// List lists the topics, as last known if the metastore is down.
func (s *Service) List(ctx context.Context, selected catalog.Selection) ([]*brokerapi.Topic, error) {
	return catalog.List(ctx, s.Mirror, selected, (*meta.State).TopicsFrom,
		func(_ *meta.State, t *metaapi.Topic) *brokerapi.Topic { return Public(t) })
}

// Route says who owns each of a topic's partitions.
func (s *Service) Route(ctx context.Context, name string, id int64) (*brokerapi.Route, error) {
	cat := catalog.New(s.Mirror)
	if id == 0 {
		// The client is about to pin the id, which must not be that of a deleted topic of the same name.
		cat.Refresh(ctx)
	}
	topic, err := cat.Topic(ctx, name, id)
	if err != nil {
		return nil, err
	}
	reply := &brokerapi.Route{Topic: Public(topic), OutOfTouch: !s.Mirror.Connected()}
	owners := make([]brokerapi.Owner, topic.Width)
	for i := range owners {
		reply.Owners = append(reply.Owners, &owners[i])
	}
	s.Mirror.View(func(state *meta.State) {
		// The topic may have been resized or deleted since it was found.
		partitions := state.PartitionsOf(topic.ID)
		for _, p := range partitions[:min(len(partitions), len(owners))] {
			owners[p.ID].Epoch = p.Epoch
			if !state.IsOrphan(p) {
				owners[p.ID].Address = route.Address(state, p.Owner)
			}
		}
		reply.Brokers = route.LiveBrokers(state)
	})
	return reply, nil
}

// Describe returns a topic's partitions, with the offsets that their owners report.
func (s *Service) Describe(ctx context.Context, name string) (*brokerapi.TopicDescription, error) {
	cat := catalog.New(s.Mirror)
	cat.Refresh(ctx)
	topic, err := cat.Topic(ctx, name, 0)
	if err != nil {
		return nil, err
	}
	queries := make([]*brokerapi.SeekQuery, topic.Width)
	for i := range queries {
		queries[i] = &brokerapi.SeekQuery{Topic: name, TopicID: topic.ID, Partition: int32(i)}
	}
	offsets := s.Messages.Offsets(ctx, queries...)

	d := &brokerapi.TopicDescription{Topic: Public(topic), Holds: s.holds(topic)}
	var shortage string
	s.Mirror.View(func(state *meta.State) { shortage = state.Shortage(topic.Quorum) })
	d.Unwritable = explainUnwritable(shortage, offsets[:topic.Partitions])
	// Each partition is viewed separately, so that a wide topic does not keep the mirror from its updates.
	for id, found := range offsets {
		s.Mirror.View(func(state *meta.State) {
			if p := describePartition(state, topic, int32(id), found); p != nil {
				d.Partitions = append(d.Partitions, p)
			}
		})
	}
	ctx, cancel := context.WithTimeout(ctx, catalog.ReadyTimeout)
	defer cancel()
	for _, p := range d.Partitions {
		p.Gaps = s.Partitions.Gaps(ctx, meta.PartitionKey{Topic: topic.ID, Partition: p.ID}, 0, math.MaxInt64)
	}
	return d, nil
}

// holds returns what each queue keeps of a topic past its retention, the largest first.
func (s *Service) holds(topic *metaapi.Topic) (holds []*brokerapi.RetentionHold) {
	var queues []*metaapi.Queue
	s.Mirror.View(func(state *meta.State) { queues = state.QueuesOf(topic.ID) })
	now := s.Clock.Now().UnixMilli()
	for _, q := range queues {
		var bytes int64
		for id := range topic.Width {
			key := meta.PartitionKey{Topic: topic.ID, Partition: id}
			s.Mirror.View(func(state *meta.State) { bytes += state.HeldBytes(q.ID, key, now) })
		}
		if bytes > 0 {
			holds = append(holds, &brokerapi.RetentionHold{Queue: q.Name, Bytes: bytes})
		}
	}
	slices.SortStableFunc(holds, func(a, b *brokerapi.RetentionHold) int { return cmp.Compare(b.Bytes, a.Bytes) })
	return holds
}

// describePartition returns nil for a partition that a resize has removed and retention has emptied.
func describePartition(
	s *meta.State, topic *metaapi.Topic, id int32, found *brokerapi.Offsets,
) *brokerapi.PartitionDescription {
	d := &brokerapi.PartitionDescription{
		ID: id, StartOffset: found.StartOffset, EndOffset: max(found.EndOffset, found.GetUncommittedEnd()),
		Error: found.Error, OpenTransaction: found.OpenTransaction,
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
