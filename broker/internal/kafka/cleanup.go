package kafka

// This file turns Kafka's configs for compaction into a topic's settings.

import (
	"cmp"
	"strconv"
	"strings"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
)

const (
	minCompactionLag = "min.compaction.lag.ms"
	maxCompactionLag = "max.compaction.lag.ms"
	segmentMs        = "segment.ms"
	segmentBytes     = "segment.bytes"
	// kafkaSegmentBytes is Kafka's default for segment.bytes.
	kafkaSegmentBytes = 1 << 30
)

var cleanupConfigs = []string{cleanupPolicy, minCompactionLag, maxCompactionLag, segmentMs, segmentBytes}

// A policy is a value of cleanup.policy.
type policy struct{ compact, delete bool }

func policyOf(s *brokerapi.TopicSettings) policy {
	return policy{s.GetCompact(), !s.GetCompact() || s.RetentionMs != unlimited || s.RetentionBytes != unlimited}
}

func (p policy) String() string {
	switch {
	case p.compact && p.delete:
		return "compact,delete"
	case p.compact:
		return "compact"
	}
	return "delete"
}

// A cleanup gathers the configs whose meaning depends on the policy.
type cleanup struct {
	policy      policy
	policyGiven bool
	// interval is the shortest that a config has called for, or 0.
	interval time.Duration
}

func (c *cleanup) set(name string, value *string) refusal {
	switch {
	case name == cleanupPolicy:
		c.policy = policy{}
		return c.editPolicy(*cmp.Or(value, new("delete")), true)
	case value == nil:
		return refusal{}
	}
	number, err := strconv.ParseInt(strings.TrimSpace(*value), 10, 64)
	if err != nil || number < 0 {
		return refuse(invalidConfig, "%s cannot be %q", name, *value)
	}
	// Kafka compacts a segment once it is closed, so a shorter or smaller segment asks for a shorter interval.
	most := limits.DefaultCompactInterval
	interval := time.Duration(min(number, 2*most.Milliseconds())) * time.Millisecond
	switch name {
	case minCompactionLag:
		if number > 0 {
			return refuse(invalidConfig, "Quire supports only %s=0", name)
		}
		return refusal{}
	case maxCompactionLag:
		interval /= 2 // A message may wait one interval for its ledger to be closed, and another for the next pass.
	case segmentBytes:
		interval = most / kafkaSegmentBytes * time.Duration(min(number, kafkaSegmentBytes))
	}
	if name != segmentBytes || number < kafkaSegmentBytes {
		most = min(most, max(interval.Truncate(time.Millisecond), time.Second))
	}
	c.interval = min(cmp.Or(c.interval, most), most)
	return refusal{}
}

// editPolicy adds the words of a list to the policy, or takes them out.
func (c *cleanup) editPolicy(list string, add bool) refusal {
	c.policyGiven = true
	for word := range strings.SplitSeq(list, ",") {
		switch strings.TrimSpace(word) {
		case "compact":
			c.policy.compact = add
		case "delete":
			c.policy.delete = add
		default:
			return refuse(invalidConfig, "%s cannot be %q. %s", cleanupPolicy, list, documentation[cleanupPolicy])
		}
	}
	return refusal{}
}

// finish applies the policy. Kafka keeps the retention of a topic that is only compacted, and does not apply it. Quire
// keeps none, so a retention that could come to matter later is refused.
func (c *configChange) finish() refusal {
	s := c.settings
	if c.policy.compact != c.current.GetCompact() {
		s.Compact = &c.policy.compact
	}
	switch {
	case !c.policy.compact && !c.policy.delete:
		return refuse(invalidConfig, "%s cannot be empty", cleanupPolicy)
	case !c.policy.compact:
		return refusal{}
	case c.policy.delete:
		s.RetentionMs = cmp.Or(s.RetentionMs, c.current.RetentionMs)
		s.RetentionBytes = cmp.Or(s.RetentionBytes, c.current.RetentionBytes)
	case !c.policyGiven && (s.RetentionMs > 0 || s.RetentionBytes > 0):
		return refuse(invalidConfig, "to give a compacted topic a retention, set %s=compact,delete in the same request",
			cleanupPolicy)
	default:
		s.RetentionMs, s.RetentionBytes = unlimited, unlimited
	}
	s.CompactIntervalMs = c.interval.Milliseconds()
	return refusal{}
}
