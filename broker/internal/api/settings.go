package api

import (
	"cmp"
	"math/rand/v2"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
)

const (
	defaultRetention = 7 * 24 * time.Hour
	// Retention is at most a century, which keeps sums of times far from overflow.
	shortestRetention   = time.Second
	longestRetention    = 100 * 365 * 24 * time.Hour
	defaultSyncInterval = time.Second
	// unlimited is the protocol's word for no limit. The metadata's is 0.
	unlimited = -1
)

func (h *Handler) topicFrom(request *brokerapi.CreateTopicRequest) *metaapi.Topic {
	settings := cmp.Or(request.Settings, &brokerapi.TopicSettings{})
	replicas := cmp.Or(settings.Replicas, h.DefaultReplicas)
	topic := &metaapi.Topic{
		Name:            request.Name,
		Partitions:      cmp.Or(settings.Partitions, 1),
		Replicas:        replicas,
		Quorum:          cmp.Or(settings.Quorum, replicas/2+1),
		MaxMessageBytes: cmp.Or(settings.MaxMessageBytes, limits.MessageBytes),
		RetentionMs:     max(cmp.Or(settings.RetentionMs, defaultRetention.Milliseconds()), 0),
		RetentionBytes:  max(settings.RetentionBytes, 0),
		Nonce:           cmp.Or(request.Token, rand.Int64()|1),
	}
	if topic.Buffered = settings.Durability == brokerapi.Durability_BUFFERED; topic.Buffered {
		topic.SyncCount, topic.SyncBytes = max(settings.SyncCount, 0), max(settings.SyncBytes, 0)
		topic.SyncIntervalMs = cmp.Or(settings.SyncIntervalMs, defaultSyncInterval.Milliseconds())
	}
	return topic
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
	s := &brokerapi.TopicSettings{
		Partitions: t.Partitions, Replicas: t.Replicas, Quorum: t.Quorum, MaxMessageBytes: t.MaxMessageBytes,
		RetentionMs: cmp.Or(t.RetentionMs, unlimited), RetentionBytes: cmp.Or(t.RetentionBytes, unlimited),
		Durability: brokerapi.Durability_SYNCED,
	}
	if t.Buffered {
		s.Durability, s.SyncIntervalMs = brokerapi.Durability_BUFFERED, t.SyncIntervalMs
		s.SyncCount, s.SyncBytes = cmp.Or(t.SyncCount, unlimited), cmp.Or(t.SyncBytes, unlimited)
	}
	return &brokerapi.Topic{Name: t.Name, ID: t.ID, Layout: t.Layout, Settings: s}
}

// checkRetention judges settings as the protocol gives them.
func checkRetention(s *brokerapi.TopicSettings) *fault.Error {
	switch {
	case s == nil:
	case s.RetentionMs != 0 && s.RetentionMs != unlimited &&
		(s.RetentionMs < shortestRetention.Milliseconds() || s.RetentionMs > longestRetention.Milliseconds()):
		return fault.New(fault.Invalid, "retention must be from 1 s to 100 years, or for ever; got %d ms", s.RetentionMs)
	case s.RetentionBytes < unlimited:
		return fault.New(fault.Invalid, "the retention size cannot be %d bytes", s.RetentionBytes)
	}
	return nil
}

// checkDurability judges settings as the protocol gives them, for a topic that is
// to be buffered or not.
func checkDurability(s *brokerapi.TopicSettings, buffered bool) *fault.Error {
	switch {
	case s == nil:
	case s.Durability < 0 || s.Durability > brokerapi.Durability_BUFFERED:
		return fault.New(fault.Invalid, "durability %d is neither SYNCED nor BUFFERED", int64(s.Durability))
	case !buffered && (s.SyncCount != 0 || s.SyncBytes != 0 || s.SyncIntervalMs != 0):
		return fault.New(fault.Invalid, "a sync count, size or interval needs buffered durability: a synced topic syncs every message")
	case s.SyncCount < unlimited || s.SyncBytes < unlimited:
		return fault.New(fault.Invalid, "the sync count and size cannot be negative; got %d and %d", s.SyncCount, s.SyncBytes)
	case s.SyncIntervalMs < 0 || s.SyncIntervalMs > limits.SyncInterval.Milliseconds():
		return fault.New(fault.Invalid, "the sync interval must be from 1 ms to 1 hour; got %d ms", s.SyncIntervalMs)
	}
	return nil
}

// alteration names only the settings given, so that it undoes no concurrent change to the others.
func alteration(topic *metaapi.Topic, s *brokerapi.TopicSettings) (*metaapi.AlterTopic, *fault.Error) {
	if s.Partitions != 0 && s.Partitions != topic.Partitions {
		return nil, fault.New(fault.Invalid, "to change the number of partitions, resize the topic")
	}
	alter, altered := &metaapi.AlterTopic{Topic: topic.ID}, *topic
	if s.Replicas != 0 {
		alter.Replicas, altered.Replicas, altered.Quorum = &s.Replicas, s.Replicas, s.Replicas/2+1
	}
	if s.Quorum != 0 {
		alter.Quorum, altered.Quorum = &s.Quorum, s.Quorum
	}
	// That of a dead-letter topic is over what may be asked for.
	if altered.MaxMessageBytes = min(altered.MaxMessageBytes, limits.MessageBytes); s.MaxMessageBytes != 0 {
		alter.MaxMessageBytes, altered.MaxMessageBytes = &s.MaxMessageBytes, s.MaxMessageBytes
	}
	if s.RetentionMs != 0 {
		alter.RetentionMs = new(max(s.RetentionMs, 0))
	}
	if s.RetentionBytes != 0 {
		alter.RetentionBytes = new(max(s.RetentionBytes, 0))
	}
	if s.Durability != 0 {
		altered.Buffered = s.Durability == brokerapi.Durability_BUFFERED
		alter.Buffered = &altered.Buffered
	}
	if s.SyncCount != 0 {
		alter.SyncCount = new(max(s.SyncCount, 0))
	}
	if s.SyncBytes != 0 {
		alter.SyncBytes = new(max(s.SyncBytes, 0))
	}
	if s.SyncIntervalMs != 0 || altered.Buffered && !topic.Buffered {
		alter.SyncIntervalMs = new(cmp.Or(s.SyncIntervalMs, defaultSyncInterval.Milliseconds()))
	}
	return alter, cmp.Or(checkRetention(s), checkDurability(s, altered.Buffered), checkTopic(&altered))
}
