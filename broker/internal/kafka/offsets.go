package kafka

// A Kafka group's committed offsets are a Quire group's cursors.

import (
	"cmp"
	"context"
	"slices"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/quire-mq/quire/broker/internal/access"
	"github.com/quire-mq/quire/internal/gen/classicapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/xslices"
)

const (
	noOffset = -1
	// noGeneration is that of a commit from outside the group.
	noGeneration = -1
	// commitOverhead is about what an offset takes in a command, beside its metadata.
	commitOverhead = 64
)

func (c *call) offsetCommit(ctx context.Context, r *kmsg.OffsetCommitRequest, out *kmsg.OffsetCommitResponse) error {
	out.Topics = c.commitWith(ctx, r, func(commit metaapi.CommitOffsets) int16 { return c.commit(ctx, commit) })
	return nil
}

// commitWith gives the valid offsets of a request to a function, whose code is then the outcome of each.
func (c *call) commitWith(
	ctx context.Context, r *kmsg.OffsetCommitRequest, store func(metaapi.CommitOffsets) int16,
) (topics []kmsg.OffsetCommitResponseTopic) {
	commit := metaapi.CommitOffsets{
		GroupName: r.Group, Generation: r.Generation,
		Member: printable(r.MemberID), Instance: printable(valueOf(r.InstanceID)),
	}
	var outcomes []*int16
	for _, t := range r.Topics {
		topic, err := c.lookup.ToConsume(ctx, t.Topic)
		partitions := make([]kmsg.OffsetCommitResponseTopicPartition, len(t.Partitions))
		topics = append(topics, kmsg.OffsetCommitResponseTopic{Topic: t.Topic, Partitions: partitions})
		for i, p := range t.Partitions {
			outcome := &partitions[i]
			outcome.Partition = p.Partition
			switch metadata := valueOf(p.Metadata); {
			case err != nil:
				outcome.ErrorCode = forCursors.of(err).code
			case p.Partition < 0 || p.Partition >= topic.Width:
				outcome.ErrorCode = unknownTopicOrPartition
			case len(metadata) > limits.CursorMetadataBytes:
				outcome.ErrorCode = offsetMetadataTooLarge
			default:
				outcomes = append(outcomes, &outcome.ErrorCode)
				commit.Offsets = append(commit.Offsets, &metaapi.OffsetCommit{
					Topic: topic.ID, Partition: p.Partition, Offset: p.Offset, Metadata: limits.ValidText(metadata),
				})
			}
		}
	}
	if len(outcomes) > 0 {
		code := store(commit)
		for _, outcome := range outcomes {
			*outcome = code
		}
	}
	return topics
}

func checkCommitSize(commit metaapi.CommitOffsets) (code int16) {
	size := 0
	for _, o := range commit.Offsets {
		size += commitOverhead + len(o.Metadata)
	}
	if size > limits.GroupBytes {
		return invalidCommitOffsetSize
	}
	return 0
}

func (c *call) commit(ctx context.Context, commit metaapi.CommitOffsets) int16 {
	if code := checkCommitSize(commit); code != 0 {
		return code
	}
	code, err := c.Guard.CommitOffsets(ctx, commit)
	return cmp.Or(forGroups.of(err).code, int16(code))
}

func (c *call) offsetFetch(ctx context.Context, r *kmsg.OffsetFetchRequest, out *kmsg.OffsetFetchResponse) error {
	if r.Version < 8 {
		only := kmsg.OffsetFetchRequestGroup{Group: r.Group}
		if r.Topics != nil {
			only.Topics = []kmsg.OffsetFetchRequestGroupTopic{} // Only null asks for every topic.
		}
		for _, t := range r.Topics {
			only.Topics = append(only.Topics, kmsg.OffsetFetchRequestGroupTopic{Topic: t.Topic, Partitions: t.Partitions})
		}
		r.Groups = append(r.Groups, only)
	}
	found := c.findGroups(ctx, xslices.Map(r.Groups, func(g kmsg.OffsetFetchRequestGroup) string { return g.Group }))
	for _, wanted := range r.Groups {
		if g, first := found[wanted.Group]; first {
			delete(found, wanted.Group)
			out.Groups = append(out.Groups, c.groupOffsets(ctx, wanted, g, r.RequireStable))
		}
	}
	if r.Version >= 8 {
		return nil
	}
	out.ErrorCode = out.Groups[0].ErrorCode
	for _, t := range out.Groups[0].Topics {
		topic := kmsg.OffsetFetchResponseTopic{Topic: t.Topic}
		for _, p := range t.Partitions {
			topic.Partitions = append(topic.Partitions, kmsg.OffsetFetchResponseTopicPartition(p))
		}
		out.Topics = append(out.Topics, topic)
	}
	return nil
}

// groupOffsets answers for one group. Each partition repeats the group's error, since early versions have no other
// place for it.
func (c *call) groupOffsets(
	ctx context.Context, wanted kmsg.OffsetFetchRequestGroup, g foundGroup, requireStable bool,
) kmsg.OffsetFetchResponseGroup {
	cursors, committed := committedOffsets(g.record) //mutant:kafka-cursors
	if wanted.Topics == nil {
		wanted.Topics = committed
	}
	// A member that began at a cursor which an open transaction then moved would process those messages again.
	unstable := make(map[topicPartition]int16)
	for _, cursor := range cmp.Or(g.record, &access.GroupRecord{}).Cursors {
		if key := (topicPartition{cursor.TopicName, cursor.Partition}); requireStable && cursor.Pending {
			unstable[key] = unstableOffsetCommit //mutant:kafka-unstable
			delete(cursors, key)
		}
	}
	answer := kmsg.OffsetFetchResponseGroup{Group: wanted.Group, ErrorCode: g.code}
	answered := make(map[topicPartition]bool)
	for _, t := range wanted.Topics {
		code := g.code
		if _, err := c.lookup.ToSee(ctx, t.Topic); forCursors.of(err).code == topicAuthorizationFailed {
			code = cmp.Or(code, topicAuthorizationFailed)
		}
		topic := kmsg.OffsetFetchResponseGroupTopic{Topic: t.Topic}
		for _, partition := range t.Partitions {
			key := topicPartition{t.Topic, partition}
			if cursor := cmp.Or(cursors[key], &metaapi.Cursor{Offset: noOffset}); !answered[key] {
				answered[key] = true
				topic.Partitions = append(topic.Partitions, kmsg.OffsetFetchResponseGroupTopicPartition{
					Partition: partition, Offset: cursor.Offset, LeaderEpoch: -1, Metadata: &cursor.Metadata,
					ErrorCode: cmp.Or(code, unstable[key]),
				})
			}
		}
		answer.Topics = append(answer.Topics, topic)
	}
	return answer
}

// committedOffsets returns the cursors that have offsets, and their partitions by topic. The group may be nil.
func committedOffsets(
	g *access.GroupRecord,
) (cursors map[topicPartition]*metaapi.Cursor, topics []kmsg.OffsetFetchRequestGroupTopic) {
	cursors = make(map[topicPartition]*metaapi.Cursor)
	for _, cursor := range cmp.Or(g, &access.GroupRecord{}).Cursors {
		if cursor.Offset < 0 {
			continue
		}
		cursors[topicPartition{cursor.TopicName, cursor.Partition}] = cursor.Cursor
		if len(topics) == 0 || topics[len(topics)-1].Topic != cursor.TopicName {
			topics = append(topics, kmsg.OffsetFetchRequestGroupTopic{Topic: cursor.TopicName})
		}
		last := &topics[len(topics)-1]
		last.Partitions = append(last.Partitions, cursor.Partition)
	}
	return cursors, topics
}

func (c *call) offsetDelete(ctx context.Context, r *kmsg.OffsetDeleteRequest, out *kmsg.OffsetDeleteResponse) error {
	g := c.findGroups(ctx, []string{r.Group})[r.Group]
	if g.record == nil {
		out.ErrorCode = cmp.Or(g.code, groupIDNotFound)
		return nil
	}
	for _, t := range r.Topics {
		partitions := xslices.Map(t.Partitions, func(p kmsg.OffsetDeleteRequestTopicPartition) int32 { return p.Partition })
		code := c.deleteOffsets(ctx, g.record, t.Topic, xslices.Distinct(partitions))
		out.Topics = append(out.Topics, kmsg.OffsetDeleteResponseTopic{
			Topic: t.Topic, Partitions: xslices.Map(partitions, func(p int32) kmsg.OffsetDeleteResponseTopicPartition {
				return kmsg.OffsetDeleteResponseTopicPartition{Partition: p, ErrorCode: code}
			}),
		})
	}
	return nil
}

// deleteOffsets deletes a group's cursors in a topic. If some are to stay, it clears the others with a commit, which
// needs a group without members. The partitions are in order.
func (c *call) deleteOffsets(ctx context.Context, g *access.GroupRecord, name string, partitions []int32) int16 {
	topic, err := c.lookup.ToConsume(ctx, name)
	switch {
	case err != nil:
		return forCursors.of(err).code
	case slices.Contains(g.Topics, name):
		return groupSubscribedToTopic
	}
	clearing, someStay := metaapi.CommitOffsets{GroupName: g.Name, Generation: noGeneration}, false
	for _, cursor := range g.Cursors {
		switch _, goes := slices.BinarySearch(partitions, cursor.Partition); {
		case cursor.Topic != topic.ID || cursor.Offset < 0:
		case goes:
			clearing.Offsets = append(clearing.Offsets,
				&metaapi.OffsetCommit{Topic: topic.ID, Partition: cursor.Partition, Offset: noOffset})
		default:
			someStay = true
		}
	}
	if !someStay {
		return forGroups.of(c.Guard.DeleteCursors(ctx, g.Name, name, topic.ID)).code
	}
	if code := c.commit(ctx, clearing); code != int16(classicapi.Code_UNKNOWN_MEMBER_ID) {
		return code
	}
	return nonEmptyGroup
}
