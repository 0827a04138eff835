package kafka

import (
	"cmp"
	"context"
	"iter"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/quire-mq/quire/broker/internal/access"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
)

// useDefault is how a client leaves the number of partitions or replicas to the broker.
const useDefault = -1

func (c *call) createTopics(ctx context.Context, r *kmsg.CreateTopicsRequest, out *kmsg.CreateTopicsResponse) error {
	create := c.Guard.CreateTopic
	if r.ValidateOnly {
		create = c.Guard.CheckCreateTopic
	}
	for t, repeated := range distinctTopics(r.Topics, func(t kmsg.CreateTopicsRequestTopic) string { return t.Topic }) {
		var topic *brokerapi.Topic
		settings, refused := c.settingsFor(t)
		if refused = cmp.Or(repeated, refused); refused.code == 0 {
			var err error
			topic, err = create(ctx, &brokerapi.CreateTopicRequest{Name: t.Topic, Settings: settings})
			refused = forTopics.of(err)
		}
		result := kmsg.NewCreateTopicsResponseTopic()
		result.Topic, result.ErrorCode, result.ErrorMessage = t.Topic, refused.code, refused.message
		if refused.code == 0 {
			c.describeCreated(&result, topic)
		}
		out.Topics = append(out.Topics, result)
	}
	return nil
}

// distinctTopics yields the first of a request's entries for each topic, with a refusal if there are more. Clients
// match results to topics by name, so a topic can have only one.
func distinctTopics[T any](entries []T, nameOf func(T) string) iter.Seq2[T, refusal] {
	return func(yield func(T, refusal) bool) {
		counts := make(map[string]int)
		for _, entry := range entries {
			counts[nameOf(entry)]++
		}
		for _, entry := range entries {
			name := nameOf(entry)
			var refused refusal
			if counts[name] > 1 {
				refused = refuse(invalidRequest, "the request names topic %q more than once", name)
			}
			if counts[name] > 0 && !yield(entry, refused) {
				return
			}
			delete(counts, name)
		}
	}
}

// settingsFor reads a new topic's settings. An assignment gives only the numbers of partitions and replicas, since no
// broker holds any.
func (c *call) settingsFor(t kmsg.CreateTopicsRequestTopic) (*brokerapi.TopicSettings, refusal) {
	partitions, replicas := t.NumPartitions, int32(t.ReplicationFactor)
	if assigned := t.ReplicaAssignment; len(assigned) > 0 {
		if partitions != useDefault || replicas != useDefault {
			return nil, refuse(invalidRequest, "give an assignment, or the numbers of partitions and replicas, but not both")
		}
		partitions, replicas = int32(len(assigned)), int32(len(assigned[0].Replicas))
		for _, a := range assigned {
			if len(a.Replicas) != int(replicas) {
				return nil, refuse(invalidReplicaAssignment, "every partition must have the same number of replicas")
			}
		}
	}
	switch err := limits.CheckName("topic", t.Topic); {
	case err != nil:
		return nil, refuse(invalidTopic, "%v", err)
	case partitions != useDefault && (partitions < 1 || partitions > limits.Partitions):
		return nil, refuse(invalidPartitions, "a topic has 1 to %d partitions, not %d", limits.Partitions, partitions)
	case replicas != useDefault && (replicas < 1 || replicas > limits.Replicas):
		return nil, refuse(invalidReplicationFactor, "a topic has 1 to %d replicas, not %d", limits.Replicas, replicas)
	}
	settings := &brokerapi.TopicSettings{
		Partitions: max(partitions, 0), Replicas: cmp.Or(max(replicas, 0), c.DefaultReplicas),
	}
	change := newConfigChange(settings, &brokerapi.TopicSettings{Replicas: settings.Replicas})
	change.reset()
	for _, config := range t.Configs {
		if refused := change.set(config.Name, config.Value); refused.code != 0 {
			return nil, refused
		}
	}
	return settings, change.finish()
}

func (c *call) describeCreated(result *kmsg.CreateTopicsResponseTopic, topic *brokerapi.Topic) {
	result.NumPartitions, result.ReplicationFactor = topic.Settings.Partitions, int16(topic.Settings.Replicas)
	if topic.ID != 0 {
		result.TopicID = c.uuidOf(topic.ID)
	}
	for _, config := range topicConfigs(topic.Settings) {
		result.Configs = append(result.Configs,
			kmsg.CreateTopicsResponseTopicConfig{Name: config.Name, Value: config.Value, Source: int8(config.Source)})
	}
}

func (c *call) deleteTopics(ctx context.Context, r *kmsg.DeleteTopicsRequest, out *kmsg.DeleteTopicsResponse) error {
	for _, name := range r.TopicNames {
		r.Topics = append(r.Topics, kmsg.DeleteTopicsRequestTopic{Topic: &name})
	}
	for _, t := range r.Topics {
		if t.Topic == nil {
			t.Topic = nullable(c.nameOf(ctx, t.TopicID))
		}
		refused := refusal{code: unknownTopicID}
		if t.Topic != nil {
			refused = forTopics.of(c.Guard.DeleteTopic(ctx, *t.Topic, idIn(t.TopicID)))
		}
		if refused.code == invalidConfig {
			refused.code = policyViolation // The topic takes a queue's dead letters, or its name is not valid.
		}
		out.Topics = append(out.Topics, kmsg.DeleteTopicsResponseTopic{
			Topic: t.Topic, TopicID: t.TopicID, ErrorCode: refused.code, ErrorMessage: refused.message,
		})
	}
	return nil
}

func (c *call) createPartitions(
	ctx context.Context, r *kmsg.CreatePartitionsRequest, out *kmsg.CreatePartitionsResponse,
) error {
	for t, refused := range distinctTopics(r.Topics, func(t kmsg.CreatePartitionsRequestTopic) string { return t.Topic }) {
		if refused.code == 0 {
			refused = c.grow(ctx, t.Topic, t.Count, r.ValidateOnly)
		}
		out.Topics = append(out.Topics,
			kmsg.CreatePartitionsResponseTopic{Topic: t.Topic, ErrorCode: refused.code, ErrorMessage: refused.message})
	}
	return nil
}

func (c *call) grow(ctx context.Context, name string, partitions int32, validateOnly bool) refusal {
	current, refused := c.lookup.Settings(ctx, name)
	var err error
	switch {
	case refused != nil:
		err = refused
	case partitions <= current.Partitions || partitions > limits.Partitions:
		return refuse(invalidPartitions, "topic %q has %d partitions, and can only grow, up to %d",
			name, current.Partitions, limits.Partitions)
	case validateOnly:
		err = c.Guard.CheckAlterTopic(ctx, &brokerapi.AlterTopicRequest{Topic: name, Settings: &brokerapi.TopicSettings{}})
	default:
		_, err = c.Guard.ResizeTopic(ctx, name, 0, partitions, access.ShrinkNever)
	}
	return forTopics.of(err)
}

// deleteRecords answers for each partition by itself, and spares a topic that is only compacted, as Kafka does.
func (c *call) deleteRecords(ctx context.Context, r *kmsg.DeleteRecordsRequest, out *kmsg.DeleteRecordsResponse) error {
	for _, t := range r.Topics {
		settings, refused := c.lookup.Settings(ctx, t.Topic)
		code := forPartitions.of(refused).code
		if code == 0 && !policyOf(settings).delete {
			code = policyViolation
		}
		result := kmsg.DeleteRecordsResponseTopic{Topic: t.Topic}
		for _, p := range t.Partitions {
			answer := kmsg.DeleteRecordsResponseTopicPartition{Partition: p.Partition, LowWatermark: -1, ErrorCode: code}
			if code == 0 {
				start, err := c.truncate(ctx, t.Topic, p)
				answer.LowWatermark, answer.ErrorCode = start, forPartitions.of(err).code
			}
			result.Partitions = append(result.Partitions, answer)
		}
		out.Topics = append(out.Topics, result)
	}
	return nil
}

// truncate returns the partition's new start, or -1 with an error. It stops where an open transaction begins.
func (c *call) truncate(ctx context.Context, name string, p kmsg.DeleteRecordsRequestTopicPartition) (int64, error) {
	topic, refused := c.lookup.ToSee(ctx, name)
	if refused != nil {
		return -1, refused
	}
	query := &brokerapi.SeekQuery{Topic: name, TopicID: topic.ID, Partition: p.Partition}
	found, err := c.Guard.Seek(ctx, &brokerapi.SeekRequest{Queries: []*brokerapi.SeekQuery{query}})
	if err != nil {
		return -1, err
	}
	if found[0].Error != nil {
		return -1, found[0].Error
	}
	before, stable := &brokerapi.PartitionOffset{Partition: p.Partition, Offset: p.Offset}, found[0].EndOffset
	if p.Offset == latest || stable < p.Offset && p.Offset <= found[0].GetUncommittedEnd() {
		before.Offset = stable
	}
	starts, err := c.Guard.TruncateTopic(ctx, name, topic.ID, []*brokerapi.PartitionOffset{before})
	if err != nil {
		return -1, err
	}
	return starts[0].Offset, nil
}
