package access

// This file has the rules of the calls that only Kafka's protocol needs. That protocol refuses each topic or group by
// itself, where Thrift's refuses a whole call.

import (
	"context"
	"errors"
	"slices"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/group"
	"github.com/quire-mq/quire/broker/internal/topics"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/classicapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/xslices"
)

// A Lookup finds topics for one request, if its caller has the right to them. It is not safe for concurrent use.
type Lookup struct {
	guard *Guard
	token *metaapi.Token
	cat   *catalog.Catalog
	// noted has the topics that this request has marked as used by Kafka clients.
	noted map[int64]bool
}

// NewLookup needs any token.
func (g *Guard) NewLookup(ctx context.Context) (*Lookup, error) {
	t, err := g.allow(ctx)
	return &Lookup{g, t, catalog.New(g.mirror), make(map[int64]bool)}, err
}

// ToSee needs any right on the topic.
func (l *Lookup) ToSee(ctx context.Context, name string) (*metaapi.Topic, *fault.Error) {
	return l.find(ctx, see, name)
}

// ToProduce needs produce on the topic, and notes that a Kafka client uses it.
func (l *Lookup) ToProduce(ctx context.Context, name string) (*metaapi.Topic, *fault.Error) {
	return l.findToUse(ctx, produce, name)
}

// ToConsume needs consume on the topic, and notes that a Kafka client uses it.
func (l *Lookup) ToConsume(ctx context.Context, name string) (*metaapi.Topic, *fault.Error) {
	return l.findToUse(ctx, consume, name)
}

func (l *Lookup) findToUse(ctx context.Context, r right, name string) (*metaapi.Topic, *fault.Error) {
	topic, err := l.find(ctx, r, name)
	if err == nil && !topic.UsedByKafka && !l.noted[topic.ID] {
		l.noted[topic.ID] = true
		l.guard.next.Topics.NoteKafkaUse(ctx, topic)
	}
	return topic, err
}

func (l *Lookup) find(ctx context.Context, r right, name string) (*metaapi.Topic, *fault.Error) {
	if refusal, ok := errors.AsType[*fault.Error](l.guard.require(l.token, r.onTopic(name))); ok {
		return nil, refusal
	}
	return l.cat.Topic(ctx, name, 0)
}

// Settings is ToSee for a topic's settings, with every change that was confirmed before the request.
func (l *Lookup) Settings(ctx context.Context, name string) (*brokerapi.TopicSettings, *fault.Error) {
	l.cat.Refresh(ctx)
	topic, err := l.ToSee(ctx, name)
	if err != nil {
		return nil, err
	}
	return topics.Public(topic).Settings, nil
}

// NameOf returns the name of the topic with an id, or "" if there is none that the caller may see.
func (l *Lookup) NameOf(ctx context.Context, id int64) (name string) {
	find := func(s *meta.State) {
		if topic := s.Topic(id); topic != nil && has(l.token, see, topic.Name) {
			name = topic.Name
		}
	}
	if l.guard.mirror.View(find); name == "" && l.cat.Refresh(ctx) {
		l.guard.mirror.View(find)
	}
	return name
}

// MayConsumeGroup reports whether the caller has consume on a group.
func (l *Lookup) MayConsumeGroup(name string) bool {
	return l.guard.require(l.token, consume.onGroup(name)) == nil
}

// CheckCreateTopic needs what CreateTopic does.
func (g *Guard) CheckCreateTopic(ctx context.Context, request *brokerapi.CreateTopicRequest) (*brokerapi.Topic, error) {
	if _, err := g.allow(ctx, admin.onTopic(request.Name)); err != nil {
		return nil, err
	}
	return g.next.Topics.CheckCreate(ctx, request)
}

// CheckAlterTopic needs what AlterTopic does.
func (g *Guard) CheckAlterTopic(ctx context.Context, request *brokerapi.AlterTopicRequest) error {
	if _, err := g.allow(ctx, admin.onTopic(request.Topic)); err != nil {
		return err
	}
	return g.next.Topics.CheckAlter(ctx, request)
}

// CallClassicGroup needs consume on the group. Any member may come to assign the partitions of all, so a call that is
// not a heartbeat also needs consume on every topic that a member subscribes to.
func (g *Guard) CallClassicGroup(ctx context.Context, r *classicapi.Request) (*classicapi.Answer, error) {
	r = orZero(r)
	needs := []need{consume.onGroup(r.Group)}
	if r.Kind == classicapi.Kind_JOIN {
		for _, topic := range group.SubscribedTopics(r) {
			needs = append(needs, consume.onTopic(topic))
		}
	}
	t, err := g.allow(ctx, needs...)
	if err == nil && r.Kind != classicapi.Kind_HEARTBEAT {
		err = g.requireGroupTopics(ctx, t, r.Group, topicsOfMembers, false)
	}
	if err != nil {
		return nil, err
	}
	answer := g.next.Groups.CallClassic(ctx, r)
	// A leader is told of members that the metadata does not have yet.
	for _, m := range answer.Members {
		if !hasOnSubscription(t, consume, answer.ProtocolType, m.Data) {
			// The others would wait for its assignments. If this fails, they wait until it expires.
			leave := &classicapi.Request{Kind: classicapi.Kind_LEAVE, Group: r.Group, Member: answer.Member}
			g.next.Groups.CallClassic(ctx, leave)
			return nil, g.forbid(t, "consume from every topic that this would affect in group %q", r.Group)
		}
	}
	return answer, g.auth.recheck(t)
}

// hasOnSubscription reports whether a token has a right on every topic that a member's metadata names.
func hasOnSubscription(t *metaapi.Token, r right, protocolType string, metadata []byte) bool {
	lacks := func(topic string) bool { return !has(t, r, topic) }
	return has(t, r, everything) || !slices.ContainsFunc(group.Subscription(protocolType, metadata), lacks)
}

// CommitOffsets needs consume on the group, and on the topics, which it names only by id.
func (g *Guard) CommitOffsets(ctx context.Context, commit metaapi.CommitOffsets) (classicapi.Code, error) {
	if err := g.allowOffsets(ctx, &commit); err != nil {
		return 0, err
	}
	return g.next.Groups.CommitOffsets(ctx, commit), nil
}

func (g *Guard) allowOffsets(ctx context.Context, commit *metaapi.CommitOffsets) error {
	t, err := g.allow(ctx, consume.onGroup(commit.GroupName))
	if err != nil {
		return err
	}
	var denied bool
	g.mirror.View(func(s *meta.State) {
		denied = slices.ContainsFunc(commit.Offsets, func(o *metaapi.OffsetCommit) bool {
			return o.Topic > s.Cluster().Sequence || mayNotConsume(s, t, o.Topic)
		})
	})
	if denied {
		return g.forbid(t, "consume from every topic in the commit")
	}
	return nil
}

// A GroupRecord is a group as the metadata has it.
type GroupRecord = group.Record

// GroupRecords needs consume on each group. It leaves out the cursors in topics that the caller may not see. If the
// members subscribe to such a topic, it also leaves out what they have told each other.
func (g *Guard) GroupRecords(ctx context.Context, names []string) ([]*GroupRecord, error) {
	t, err := g.allow(ctx, xslices.Map(names, consume.onGroup)...)
	if err != nil {
		return nil, err
	}
	records, err := g.next.Groups.Records(ctx, names)
	for _, r := range records {
		if r == nil {
			continue
		}
		r.Cursors = slices.DeleteFunc(r.Cursors, func(c group.Cursor) bool { return !has(t, see, c.TopicName) })
		r.Topics = visibleTopics(t, r.Topics)
		if slices.ContainsFunc(r.Members, func(m *metaapi.GroupMember) bool {
			return m.Kafka != nil && !hasOnSubscription(t, see, r.Kafka.ProtocolType, m.Kafka.Metadata)
		}) {
			r.Group = withoutMessages(r.Group)
		}
	}
	return records, err
}

// withoutMessages returns a group without its members' metadata and assignments.
func withoutMessages(g *metaapi.Group) *metaapi.Group {
	g = new(*g)
	g.Members = xslices.Map(g.Members, func(m *metaapi.GroupMember) *metaapi.GroupMember {
		if m = new(*m); m.Kafka != nil {
			m.Kafka = new(*m.Kafka)
			m.Kafka.Metadata, m.Kafka.Assignment = nil, nil
		}
		return m
	})
	return g
}

// ListGroupRecords lists the groups that the token may consume from, without their members.
func (g *Guard) ListGroupRecords(ctx context.Context) ([]*GroupRecord, error) {
	t, err := g.allow(ctx)
	if err != nil {
		return nil, err
	}
	records, err := g.next.Groups.ListRecords(ctx, selection(t, consume, nil))
	for _, r := range records {
		r.Group = &metaapi.Group{Name: r.Name, Coordinator: r.Coordinator, Kafka: r.Kafka}
	}
	return records, err
}
