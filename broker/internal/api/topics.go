package api

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	// commandTime bounds the wait for an operator's command.
	commandTime = 5 * time.Second
	// settleTime is how long an operator's call waits for what is about to
	// happen: bookies that are starting, partitions that are getting owners.
	settleTime = 3 * time.Second
)

// CreateTopic makes a topic, and gives its partitions a moment to open.
func (h *Handler) CreateTopic(ctx context.Context, request *brokerapi.CreateTopicRequest) (*brokerapi.Topic, error) {
	if request == nil {
		return nil, errNoRequest()
	}
	topic := h.topicFrom(request)
	if err := checkTopic(topic); err != nil {
		return nil, err
	}
	h.await(ctx, func(s *meta.State) bool { return len(s.Nodes(metaapi.Role_BOOKIE)) >= int(topic.Replicas) })
	id, err := h.command(ctx, &metaapi.Command{CreateTopic: &metaapi.CreateTopic{Topic: topic}})
	if err != nil {
		return nil, err
	}
	created, opened := topic, int32(0)
	h.await(ctx, func(s *meta.State) bool {
		created = cmp.Or(s.Topic(id), created)
		for ; opened < topic.Partitions; opened++ {
			if p := s.Partition(meta.PartitionKey{Topic: id, Partition: opened}); p != nil && p.LastLedger == 0 {
				return false
			}
		}
		return true
	})
	return publicTopic(created), nil
}

func (h *Handler) topicFrom(request *brokerapi.CreateTopicRequest) *metaapi.Topic {
	settings := cmp.Or(request.Settings, &brokerapi.TopicSettings{})
	// Asking for a quorum alone asks for at least that many replicas.
	replicas := cmp.Or(settings.Replicas, max(h.DefaultReplicas, min(settings.Quorum, limits.Replicas)))
	return &metaapi.Topic{
		Name:            request.Name,
		Partitions:      cmp.Or(settings.Partitions, 1),
		Replicas:        replicas,
		Quorum:          cmp.Or(settings.Quorum, replicas/2+1),
		MaxMessageBytes: cmp.Or(settings.MaxMessageBytes, limits.MessageBytes),
		Token:           cmp.Or(request.Token, rand.Int64()|1),
	}
}

func checkTopic(t *metaapi.Topic) *fault.Error {
	if err := limits.CheckName("topic", t.Name); err != nil {
		return fault.New(fault.Invalid, "%v", err)
	}
	return cmp.Or(
		checkRange("partitions", t.Partitions, limits.Partitions, "the limit"),
		checkRange("replicas", t.Replicas, limits.Replicas, "the limit"),
		checkRange("the quorum", t.Quorum, t.Replicas, "the number of replicas"),
		checkRange("the largest message size", t.MaxMessageBytes, limits.MessageBytes, "the limit (8 MiB)"),
	)
}

func checkRange(what string, n, most int32, bound string) *fault.Error {
	if n < 1 || n > most {
		return fault.New(fault.Invalid, "%s must be from 1 to %d, %s; got %d", what, most, bound, n)
	}
	return nil
}

func publicTopic(t *metaapi.Topic) *brokerapi.Topic {
	return &brokerapi.Topic{Name: t.Name, ID: t.ID, Layout: t.Layout, Settings: &brokerapi.TopicSettings{
		Partitions: t.Partitions, Replicas: t.Replicas, Quorum: t.Quorum, MaxMessageBytes: t.MaxMessageBytes,
	}}
}

// await gives a condition a moment to come true.
func (h *Handler) await(ctx context.Context, ready func(*meta.State) bool) {
	if h.Mirror.InTouch() {
		ctx, cancel := context.WithTimeout(ctx, settleTime)
		defer cancel()
		_ = h.Mirror.Await(ctx, ready)
	}
}

// command has an operator's command applied.
func (h *Handler) command(ctx context.Context, command *metaapi.Command) (int64, *fault.Error) {
	if !h.Mirror.InTouch() {
		return 0, errNoMetastore()
	}
	ctx, cancel := context.WithTimeout(ctx, commandTime)
	defer cancel()
	result, err := h.Mirror.Propose(ctx, command)
	if err != nil {
		return 0, metastoreFault(err)
	}
	return result, nil
}

func metastoreFault(err error) *fault.Error {
	refusal, ok := errors.AsType[*metaapi.MetaError](err)
	if !ok {
		return fault.Unknown(errNoMetastore())
	}
	code := fault.Invalid
	switch refusal.Code {
	case metaapi.Code_TOPIC_EXISTS:
		code = fault.TopicExists
	case metaapi.Code_NOT_ENOUGH_BOOKIES:
		code = fault.NotEnoughBookies
	}
	return fault.New(code, "%s", refusal.Message)
}

// DeleteTopic deletes a topic and its messages.
func (h *Handler) DeleteTopic(ctx context.Context, name string, id int64) error {
	locator := locator{Handler: h}
	if !locator.fresh(ctx) {
		return errNoMetastore()
	}
	if _, deleted := locator.lookUp(name, id); deleted {
		return nil
	}
	topic, err := locator.topic(ctx, name, id)
	if err == nil {
		_, err = h.command(ctx, &metaapi.Command{DeleteTopic: &metaapi.DeleteTopic{Topic: topic.ID}})
	}
	if err != nil {
		return err
	}
	h.spread(ctx, name)
	return nil
}

// spread has the brokers catch up with a change to a topic, so that it is in
// force everywhere when the operator's call returns. One that is slow to answer
// learns of it a little later.
func (h *Handler) spread(ctx context.Context, topic string) {
	ctx, cancel := context.WithTimeout(ctx, syncTime)
	defer cancel()
	var brokers []string
	h.Mirror.View(func(s *meta.State) { brokers = liveBrokers(s) })
	var calls sync.WaitGroup
	for _, addr := range brokers {
		// Routing by name alone makes a consistent reading.
		calls.Go(func() { _, _ = h.peer(addr).Route(ctx, topic, 0) })
	}
	calls.Wait()
}

// ListTopics lists the topics, as last known if the metastore is down.
func (h *Handler) ListTopics(ctx context.Context) ([]*brokerapi.Topic, error) {
	h.sync(ctx)
	topics, known := []*brokerapi.Topic{}, false
	h.Mirror.View(func(s *meta.State) {
		known = s.Version() > 0
		for _, t := range s.Topics() {
			topics = append(topics, publicTopic(t))
		}
	})
	if !known {
		return nil, errNoMetastore()
	}
	return topics, nil
}
