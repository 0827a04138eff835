package kafka

// This file gives a topic's settings Kafka's names. A config that would change what is stored, and that Quire cannot
// honour, is refused.

import (
	"cmp"
	"context"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
)

// These configs are settings of a topic.
const (
	retentionMs     = "retention.ms"
	retentionBytes  = "retention.bytes"
	maxMessageBytes = "max.message.bytes"
	minInSync       = "min.insync.replicas"
	cleanupPolicy   = "cleanup.policy"
	deleteRetention = "delete.retention.ms"

	// unlimited is the same in both protocols.
	unlimited = -1
)

// defaultsFor returns those configs' defaults for a topic with so many replicas.
func defaultsFor(replicas int32) map[string]int64 {
	return map[string]int64{
		retentionMs: limits.DefaultRetention.Milliseconds(), retentionBytes: unlimited,
		maxMessageBytes: limits.MessageBytes, minInSync: int64(replicas/2 + 1),
		deleteRetention: limits.DefaultTombstoneRetention.Milliseconds(),
	}
}

// fixedConfigs can have only one value.
var fixedConfigs = map[string]string{
	"compression.type":                "producer",
	"message.timestamp.type":          "CreateTime",
	"message.timestamp.after.max.ms":  "9223372036854775807",
	"message.timestamp.before.max.ms": "9223372036854775807",
	"remote.storage.enable":           "false",
}

// ignoredConfigs tune Kafka's own files and replication. They are accepted, and not kept.
var ignoredConfigs = []string{
	"compression.gzip.level", "compression.lz4.level", "compression.zstd.level", "file.delete.delay.ms", "flush.messages",
	"flush.ms", "follower.replication.throttled.replicas", "index.interval.bytes", "leader.replication.throttled.replicas",
	"message.downconversion.enable", "min.cleanable.dirty.ratio", "preallocate", "segment.index.bytes",
	"segment.jitter.ms", "unclean.leader.election.enable",
}

// documentation says what each config that is described means in Quire, if it can have more than one value.
var documentation = map[string]string{
	retentionMs:                  "How long a message is kept, from 1000, or -1 for ever.",
	retentionBytes:               "How much of each partition's newest data is kept, or -1 for no limit.",
	maxMessageBytes:              "The limit on each message before compression, which is at most 8 MiB.",
	minInSync:                    "How many bookies must have a message before it is acknowledged.",
	cleanupPolicy:                "Either delete, or compact, or both. With compact alone, the topic has no retention.",
	deleteRetention:              "How long a compacted topic keeps a null value, once its key's earlier values are gone.",
	"auto.create.topics.enable":  "Whether the broker has --auto-create-topics.",
	"default.replication.factor": "How many bookies store each message, unless a topic says otherwise.",
	"log.retention.ms":           "The default of a topic's retention.ms.",
	"message.max.bytes":          "The default of a topic's max.message.bytes, and the most that it can be.",
	"num.partitions":             "How many partitions a topic has by default.",
}

type describedConfig = kmsg.DescribeConfigsResponseResourceConfig

func describeConfig(name, value string, kind kmsg.ConfigType, isDefault bool) describedConfig {
	source := kmsg.ConfigSourceDynamicTopicConfig
	if isDefault {
		source = kmsg.ConfigSourceDefaultConfig
	}
	return describedConfig{Name: name, Value: &value, ConfigType: kind, IsDefault: isDefault, Source: source}
}

func topicConfigs(s *brokerapi.TopicSettings) (configs []describedConfig) {
	values := map[string]int64{
		retentionMs: s.RetentionMs, retentionBytes: s.RetentionBytes,
		maxMessageBytes: int64(min(s.MaxMessageBytes, limits.MessageBytes)), minInSync: int64(s.Quorum),
	}
	if s.TombstoneRetentionMs != 0 {
		values[deleteRetention] = s.TombstoneRetentionMs
	}
	policy := policyOf(s)
	configs = append(configs, describeConfig(cleanupPolicy, policy.String(), kmsg.ConfigTypeList, !policy.compact))
	defaults := defaultsFor(s.Replicas)
	for name, value := range values {
		text := strconv.FormatInt(value, 10)
		configs = append(configs, describeConfig(name, text, kmsg.ConfigTypeLong, value == defaults[name]))
	}
	for name, value := range fixedConfigs {
		configs = append(configs, describeConfig(name, value, kmsg.ConfigTypeString, true))
	}
	slices.SortFunc(configs, func(a, b describedConfig) int { return strings.Compare(a.Name, b.Name) })
	return configs
}

func (c *call) brokerConfigs() (configs []describedConfig) {
	values := map[string]string{
		"auto.create.topics.enable":  strconv.FormatBool(c.AutoCreateTopics),
		"default.replication.factor": strconv.Itoa(int(c.DefaultReplicas)),
		"log.retention.ms":           strconv.FormatInt(limits.DefaultRetention.Milliseconds(), 10),
		"message.max.bytes":          strconv.Itoa(limits.MessageBytes),
		"num.partitions":             "1",
	}
	for _, name := range slices.Sorted(maps.Keys(values)) {
		configs = append(configs, describedConfig{
			Name: name, Value: new(values[name]), ReadOnly: true,
			ConfigType: kmsg.ConfigTypeString, Source: kmsg.ConfigSourceStaticBrokerConfig,
		})
	}
	return configs
}

func (c *call) describeConfigs(
	ctx context.Context, r *kmsg.DescribeConfigsRequest, out *kmsg.DescribeConfigsResponse,
) error {
	for _, resource := range r.Resources {
		var configs []describedConfig
		var refused refusal
		switch resource.ResourceType {
		case kmsg.ConfigResourceTypeTopic:
			topic, err := c.lookup.Settings(ctx, resource.ResourceName)
			if refused = forMetadata.of(err); err == nil {
				configs = topicConfigs(topic)
			}
		case kmsg.ConfigResourceTypeBroker:
			configs = c.brokerConfigs()
		default:
			refused = refuse(invalidRequest, "only topics and brokers have configs")
		}
		if wanted := resource.ConfigNames; len(wanted) > 0 {
			configs = slices.DeleteFunc(configs, func(c describedConfig) bool { return !slices.Contains(wanted, c.Name) })
		}
		if r.IncludeDocumentation {
			for i := range configs {
				configs[i].Documentation = new(cmp.Or(documentation[configs[i].Name], "Quire supports only this value."))
			}
		}
		out.Resources = append(out.Resources, kmsg.DescribeConfigsResponseResource{
			ResourceType: resource.ResourceType, ResourceName: resource.ResourceName,
			ErrorCode: refused.code, ErrorMessage: refused.message, Configs: configs,
		})
	}
	return nil
}

// A configChange gathers settings for a topic. Call finish after the last config.
type configChange struct {
	settings, current *brokerapi.TopicSettings
	cleanup
}

func newConfigChange(settings, current *brokerapi.TopicSettings) *configChange {
	return &configChange{settings: settings, current: current, cleanup: cleanup{policy: policyOf(current)}}
}

// reset gives every config its default.
func (c *configChange) reset() {
	for name, number := range defaultsFor(c.current.Replicas) {
		c.setNumber(name, number)
	}
	if c.current.TombstoneRetentionMs == 0 {
		c.settings.TombstoneRetentionMs = 0 // It has the default already.
	}
	c.cleanup = cleanup{policy: policy{delete: true}, policyGiven: true, interval: limits.DefaultCompactInterval}
}

// set gives a config a value, or its default if the value is null.
func (c *configChange) set(name string, value *string) refusal {
	if slices.Contains(cleanupConfigs, name) {
		return c.cleanup.set(name, value)
	}
	number, isSetting := defaultsFor(c.current.Replicas)[name]
	fixed, isFixed := fixedConfigs[name]
	switch text := strings.TrimSpace(valueOf(value)); {
	case isFixed && value != nil && text != fixed:
		return refuse(invalidConfig, "Quire supports only %s=%s, not %q", name, fixed, text)
	case isFixed || slices.Contains(ignoredConfigs, name):
		return refusal{}
	case !isSetting:
		return refuse(invalidConfig, "Quire has no topic config %q", name)
	case value != nil:
		var err error
		number, err = strconv.ParseInt(text, 10, 64)
		isUnlimited := number == unlimited && (name == retentionMs || name == retentionBytes)
		if err != nil || number < 1 && !isUnlimited && (number < 0 || name != deleteRetention) {
			return refuse(invalidConfig, "%s cannot be %q. %s", name, text, documentation[name])
		}
	}
	c.setNumber(name, number)
	return refusal{}
}

func (c *configChange) setNumber(name string, number int64) {
	switch small := int32(min(number, math.MaxInt32)); name {
	case retentionMs:
		c.settings.RetentionMs = number
		if number > limits.Retention.Milliseconds() {
			c.settings.RetentionMs = unlimited
		}
	case retentionBytes:
		c.settings.RetentionBytes = number
	case deleteRetention:
		c.settings.TombstoneRetentionMs = min(max(number, time.Second.Milliseconds()), limits.Retention.Milliseconds())
	case maxMessageBytes:
		c.settings.MaxMessageBytes = small
	default:
		// Kafka waits for every replica that is in sync, and this is only the fewest that will do. So a low value does not
		// ask for less safety.
		c.settings.Quorum = max(small, c.current.Replicas/2+1)
	}
}

// alter applies the change that edit makes to a resource's configs.
func (c *call) alter(
	ctx context.Context, kind kmsg.ConfigResourceType, name string, validateOnly bool, edit func(*configChange) refusal,
) refusal {
	if kind != kmsg.ConfigResourceTypeTopic {
		return refuse(invalidRequest, "only a topic's configs can be changed; a broker's are its flags")
	}
	current, refused := c.lookup.Settings(ctx, name)
	if refused != nil {
		return forTopics.of(refused)
	}
	request := &brokerapi.AlterTopicRequest{Topic: name, Settings: &brokerapi.TopicSettings{}}
	change := newConfigChange(request.Settings, current)
	if refused := cmp.Or(edit(change), change.finish()); refused.code != 0 {
		return refused
	}
	if current.MaxMessageBytes > limits.MessageBytes && request.Settings.MaxMessageBytes == limits.MessageBytes {
		request.Settings.MaxMessageBytes = 0 // A topic of dead letters keeps the room for their added headers.
	}
	if validateOnly {
		return forTopics.of(c.Guard.CheckAlterTopic(ctx, request))
	}
	_, err := c.Guard.AlterTopic(ctx, request)
	return forTopics.of(err)
}

// alterConfigs gives its default to each config that the request leaves out, as Kafka does.
func (c *call) alterConfigs(ctx context.Context, r *kmsg.AlterConfigsRequest, out *kmsg.AlterConfigsResponse) error {
	for _, resource := range r.Resources {
		kind := resource.ResourceType
		refused := c.alter(ctx, kind, resource.ResourceName, r.ValidateOnly, func(change *configChange) refusal {
			change.reset()
			for _, config := range resource.Configs {
				if refused := change.set(config.Name, config.Value); refused.code != 0 {
					return refused
				}
			}
			return refusal{}
		})
		out.Resources = append(out.Resources, kmsg.AlterConfigsResponseResource{
			ResourceType: resource.ResourceType, ResourceName: resource.ResourceName,
			ErrorCode: refused.code, ErrorMessage: refused.message,
		})
	}
	return nil
}

func (c *call) incrementalAlterConfigs(
	ctx context.Context, r *kmsg.IncrementalAlterConfigsRequest, out *kmsg.IncrementalAlterConfigsResponse,
) error {
	for _, resource := range r.Resources {
		kind := resource.ResourceType
		refused := c.alter(ctx, kind, resource.ResourceName, r.ValidateOnly, func(change *configChange) refusal {
			for _, config := range resource.Configs {
				if refused := change.apply(config); refused.code != 0 {
					return refused
				}
			}
			return refusal{}
		})
		out.Resources = append(out.Resources, kmsg.IncrementalAlterConfigsResponseResource{
			ResourceType: resource.ResourceType, ResourceName: resource.ResourceName,
			ErrorCode: refused.code, ErrorMessage: refused.message,
		})
	}
	return nil
}

func (c *configChange) apply(config kmsg.IncrementalAlterConfigsRequestResourceConfig) refusal {
	switch {
	case config.Op == kmsg.IncrementalAlterConfigOpDelete:
		return c.set(config.Name, nil)
	case config.Op == kmsg.IncrementalAlterConfigOpSet:
		return c.set(config.Name, config.Value)
	case config.Name == cleanupPolicy && config.Op == kmsg.IncrementalAlterConfigOpAppend:
		return c.editPolicy(valueOf(config.Value), true)
	case config.Name == cleanupPolicy && config.Op == kmsg.IncrementalAlterConfigOpSubtract:
		return c.editPolicy(valueOf(config.Value), false)
	}
	return refuse(invalidConfig, "%s can only be set or deleted", config.Name)
}
