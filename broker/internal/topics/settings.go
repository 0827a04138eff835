package topics

// This file checks a topic's settings, and converts them between the protocol's form and the metadata's.

import (
	"cmp"
	"time"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
)

const (
	minRetention        = time.Second
	defaultSyncInterval = time.Second
	// unlimited means no limit in the protocol, where 0 means the default. In the metadata, 0 means no limit.
	unlimited = -1
)

// newTopic returns the record of a topic to create, with its defaults filled in.
func newTopic(request *brokerapi.CreateTopicRequest, defaultReplicas int32) (*metaapi.Topic, *fault.Error) {
	s := cmp.Or(request.Settings, &brokerapi.TopicSettings{})
	replicas := cmp.Or(s.Replicas, defaultReplicas)
	topic := &metaapi.Topic{
		Name:                 request.Name,
		Partitions:           cmp.Or(s.Partitions, 1),
		Replicas:             replicas,
		Quorum:               cmp.Or(s.Quorum, replicas/2+1),
		MaxMessageBytes:      cmp.Or(s.MaxMessageBytes, limits.MessageBytes),
		RetentionMs:          max(cmp.Or(s.RetentionMs, limits.DefaultRetention.Milliseconds()), 0),
		RetentionBytes:       max(s.RetentionBytes, 0),
		TombstoneRetentionMs: s.TombstoneRetentionMs,
		Buffered:             s.Durability == brokerapi.Durability_BUFFERED,
		Nonce:                cmp.Or(request.Token, catalog.RandomID()),
	}
	if topic.Buffered {
		topic.SyncCount = max(s.SyncCount, 0)
		topic.SyncBytes = max(s.SyncBytes, 0)
		topic.SyncIntervalMs = cmp.Or(s.SyncIntervalMs, defaultSyncInterval.Milliseconds())
	}
	if s.GetCompact() {
		topic.Compact, topic.RetentionMs = true, max(s.RetentionMs, 0)
		topic.CompactIntervalMs, topic.TombstoneRetentionMs = compactionTimes(s, topic)
	}
	return topic, checkSettings(s, topic)
}

// compactionTimes returns the interval and the tombstone retention of a topic that is to be compacted from now on.
func compactionTimes(s *brokerapi.TopicSettings, t *metaapi.Topic) (intervalMs, tombstoneRetentionMs int64) {
	return cmp.Or(s.CompactIntervalMs, limits.DefaultCompactInterval.Milliseconds()),
		cmp.Or(s.TombstoneRetentionMs, t.TombstoneRetentionMs, limits.DefaultTombstoneRetention.Milliseconds())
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

		Compact:              s.Compact,
		CompactIntervalMs:    givenLimit(s.CompactIntervalMs),
		TombstoneRetentionMs: givenLimit(s.TombstoneRetentionMs),
	}
	altered := *topic
	if altered.Compact = *cmp.Or(s.Compact, &topic.Compact); altered.Compact && !topic.Compact {
		interval, tombstoneRetention := compactionTimes(s, topic)
		alter.CompactIntervalMs, alter.TombstoneRetentionMs = &interval, &tombstoneRetention
		alter.RetentionMs, alter.RetentionBytes = new(max(s.RetentionMs, 0)), new(max(s.RetentionBytes, 0))
	}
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
	case s.RetentionMs != unlimited && isOutOfRange(s.RetentionMs):
		return fault.New(fault.Invalid, "retention must be from 1 s to 100 years, or for ever; got %d ms", s.RetentionMs)
	case !t.Compact && s.CompactIntervalMs != 0:
		return fault.New(fault.Invalid, "only a compacted topic has a compaction interval")
	case isOutOfRange(s.CompactIntervalMs):
		return fault.New(fault.Invalid, "the compaction interval must be from 1 s to 100 years; got %d ms",
			s.CompactIntervalMs)
	case isOutOfRange(s.TombstoneRetentionMs):
		return fault.New(fault.Invalid, "the tombstone retention must be from 1 s to 100 years; got %d ms",
			s.TombstoneRetentionMs)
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

// isOutOfRange reports whether a time has been given, and is too short or too long for a retention.
func isOutOfRange(millis int64) bool {
	return millis != 0 && (millis < minRetention.Milliseconds() || millis > limits.Retention.Milliseconds())
}

// Public returns a topic as clients are shown it.
func Public(t *metaapi.Topic) *brokerapi.Topic {
	s := &brokerapi.TopicSettings{
		Partitions: t.Partitions, Replicas: t.Replicas, Quorum: t.Quorum, MaxMessageBytes: t.MaxMessageBytes,
		RetentionMs: cmp.Or(t.RetentionMs, unlimited), RetentionBytes: cmp.Or(t.RetentionBytes, unlimited),
		Durability:        brokerapi.Durability_SYNCED,
		CompactIntervalMs: t.CompactIntervalMs, TombstoneRetentionMs: t.TombstoneRetentionMs,
	}
	if t.Buffered {
		s.Durability = brokerapi.Durability_BUFFERED
		s.SyncCount = cmp.Or(t.SyncCount, unlimited)
		s.SyncBytes = cmp.Or(t.SyncBytes, unlimited)
		s.SyncIntervalMs = t.SyncIntervalMs
	}
	if t.Compact {
		s.Compact = new(true)
	}
	return &brokerapi.Topic{Name: t.Name, ID: t.ID, Layout: t.Layout, Settings: s}
}
