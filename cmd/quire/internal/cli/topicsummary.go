package cli

import (
	"fmt"
	"strings"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/units"
)

type topicSummary struct {
	Name           string     `json:"name"`
	Partitions     int        `json:"partitions"`
	Replicas       int        `json:"replicas"`
	Quorum         int        `json:"quorum"`
	MaxMessageSize units.Size `json:"max_message_size"`
	// These two are null where there is no limit.
	RetentionMillis *int64            `json:"retention_ms"`
	RetentionSize   *units.Size       `json:"retention_size"`
	Durability      client.Durability `json:"durability"`
	// So are these, and all three are for a synced topic.
	SyncCount          *int64      `json:"sync_count"`
	SyncSize           *units.Size `json:"sync_size"`
	SyncIntervalMillis *int64      `json:"sync_interval_ms"`
}

func summarize(t client.Topic) topicSummary {
	s := topicSummary{Name: t.Name, Partitions: t.Partitions, Replicas: t.Replicas, Quorum: t.Quorum, MaxMessageSize: units.Size(t.MaxMessageBytes)}
	if t.Retention != client.Forever {
		s.RetentionMillis = new(t.Retention.Milliseconds())
	}
	if t.RetentionBytes != client.Unlimited {
		s.RetentionSize = new(units.Size(t.RetentionBytes))
	}
	if s.Durability = t.Durability; t.Durability != client.DurabilityBuffered {
		return s
	}
	s.SyncIntervalMillis = new(t.SyncInterval.Milliseconds())
	if t.SyncCount != client.Unlimited {
		s.SyncCount = &t.SyncCount
	}
	if t.SyncBytes != client.Unlimited {
		s.SyncSize = new(units.Size(t.SyncBytes))
	}
	return s
}

func (s topicSummary) durability() string {
	if s.SyncIntervalMillis == nil {
		return string(s.Durability)
	}
	var bounds []string
	if s.SyncCount != nil {
		bounds = append(bounds, counted(*s.SyncCount, "message"))
	}
	if s.SyncSize != nil {
		bounds = append(bounds, s.SyncSize.String())
	}
	bounds = append(bounds, units.Duration(time.Duration(*s.SyncIntervalMillis)*time.Millisecond).String())
	return fmt.Sprintf("%s (synced after %s)", s.Durability, strings.Join(bounds, " or "))
}

func (s topicSummary) retention() string {
	if s.RetentionMillis == nil {
		return forever
	}
	return units.Duration(time.Duration(*s.RetentionMillis) * time.Millisecond).String()
}

func (s topicSummary) retentionSize() string {
	if s.RetentionSize == nil {
		return unlimited
	}
	return s.RetentionSize.String()
}

func (s topicSummary) settings() string {
	text := fmt.Sprintf("%s, %s, quorum %d, %s, messages up to %s, retention %s",
		counted(s.Partitions, "partition"), counted(s.Replicas, "replica"), s.Quorum, s.durability(), s.MaxMessageSize, s.retention())
	if s.RetentionSize != nil {
		text += fmt.Sprintf(", retention size %s a partition", s.RetentionSize)
	}
	return text
}
