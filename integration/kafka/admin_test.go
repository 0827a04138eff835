package kafka_test

import (
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testkit"
)

// create takes configs as "name=value".
func (f *fixture) create(name string, partitions int32, replicas int16, validateOnly bool, configs ...string) int16 {
	topic := kmsg.CreateTopicsRequestTopic{Topic: name, NumPartitions: partitions, ReplicationFactor: replicas}
	for _, config := range configs {
		name, value, _ := strings.Cut(config, "=")
		topic.Configs = append(topic.Configs, kmsg.CreateTopicsRequestTopicConfig{Name: name, Value: &value})
	}
	r := &kmsg.CreateTopicsRequest{Version: 7, ValidateOnly: validateOnly, Topics: []kmsg.CreateTopicsRequestTopic{topic}}
	return testcluster.Ask[*kmsg.CreateTopicsResponse](f.conn, r).Topics[0].ErrorCode
}

func (f *fixture) settings(name string) client.TopicSettings {
	return testkit.Must(f.Client().DescribeTopic(f.t.Context(), name))(f.t).Topic.TopicSettings
}

func TestAConfigIsHonouredOrRefused(t *testing.T) {
	f := start(t, config{Bookies: 3}, client.TopicSettings{})
	for _, validateOnly := range []bool{true, false} {
		for _, config := range []string{
			"cleanup.policy=tidy", "compression.type=gzip", "message.timestamp.type=LogAppendTime", "made.up=1",
			"retention.ms=5", "retention.bytes=0", "retention.ms=soon", "max.message.bytes=99999999999", "min.insync.replicas=4",
		} {
			f.want(config, f.create("new", 1, 3, validateOnly, config), invalidConfig)
		}
		f.want("too many replicas", f.create("new", 1, 4, validateOnly), invalidReplicas)
		f.want("no partitions", f.create("new", 0, 1, validateOnly), invalidPartitions)
		f.want("a name that is taken", f.create("orders", 1, 1, validateOnly), topicExists)
		f.want("a good topic", f.create("new", 2, -1, validateOnly,
			"retention.ms=60000", "retention.bytes=1000000", "min.insync.replicas=1", "segment.ms=1", "cleanup.policy=delete"), 0)
	}
	s := f.settings("new")
	f.want("its settings", []any{s.Partitions, s.Replicas, s.Quorum, s.Retention, s.RetentionBytes}, []any{2, 3, 2, time.Minute, 1_000_000})

	testcluster.Ask[*kmsg.IncrementalAlterConfigsResponse](f.conn, &kmsg.IncrementalAlterConfigsRequest{
		Resources: []kmsg.IncrementalAlterConfigsRequestResource{{
			ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: "new",
			Configs: []kmsg.IncrementalAlterConfigsRequestResourceConfig{
				{Name: "retention.bytes", Op: kmsg.IncrementalAlterConfigOpDelete}, {Name: "min.insync.replicas", Value: new("3")},
			},
		}},
	})
	var changed []string
	for _, c := range testcluster.Ask[*kmsg.DescribeConfigsResponse](f.conn, &kmsg.DescribeConfigsRequest{
		Version: 4, Resources: []kmsg.DescribeConfigsRequestResource{{ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: "new"}},
	}).Resources[0].Configs {
		if c.Source != kmsg.ConfigSourceDefaultConfig {
			changed = append(changed, c.Name+"="+*c.Value)
		}
	}
	f.want("what is not a default", changed, "[min.insync.replicas=3 retention.ms=60000]")
}

func TestConfigsAreDocumentedOnRequest(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	for _, wanted := range []bool{false, true} {
		for _, resource := range testcluster.Ask[*kmsg.DescribeConfigsResponse](f.conn, &kmsg.DescribeConfigsRequest{
			Version: 4, IncludeDocumentation: wanted, Resources: []kmsg.DescribeConfigsRequestResource{
				{ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: "orders"}, {ResourceType: kmsg.ConfigResourceTypeBroker, ResourceName: "1"},
			},
		}).Resources {
			f.want("it has configs", len(resource.Configs) > 0, true)
			for _, c := range resource.Configs {
				f.want(c.Name+" is documented", c.Documentation != nil && *c.Documentation != "", wanted)
			}
		}
	}
}

func TestATopicThatARequestNamesTwiceIsRefusedOnce(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	create, grow := &kmsg.CreateTopicsRequest{Version: 7}, &kmsg.CreatePartitionsRequest{Version: 3}
	for _, name := range []string{"twice", "once", "twice"} {
		create.Topics = append(create.Topics, kmsg.CreateTopicsRequestTopic{Topic: name, NumPartitions: 1, ReplicationFactor: 1})
		grow.Topics = append(grow.Topics, kmsg.CreatePartitionsRequestTopic{Topic: name, Count: 2})
	}
	var created, grown []any
	for _, result := range testcluster.Ask[*kmsg.CreateTopicsResponse](f.conn, create).Topics {
		created = append(created, result.Topic, result.ErrorCode)
	}
	f.want("creating", created, []any{"twice", invalidRequest, "once", 0})
	f.want("creating it alone", f.create("twice", 1, 1, false), 0)
	for _, result := range testcluster.Ask[*kmsg.CreatePartitionsResponse](f.conn, grow).Topics {
		grown = append(grown, result.Topic, result.ErrorCode)
	}
	f.want("growing", grown, []any{"twice", invalidRequest, "once", 0})
	f.want("the partitions", []any{f.settings("twice").Partitions, f.settings("once").Partitions}, "[1 2]")
}

func TestATopicIsMadeOnFirstUseOnlyIfTheBrokerIsToldTo(t *testing.T) {
	t.Parallel()
	for _, auto := range []bool{false, true} {
		t.Run("", func(t *testing.T) {
			f := start(t, config{Broker: broker.Config{AutoCreateTopics: auto, DefaultReplicas: 1}}, client.TopicSettings{})
			f.want("the code", metadata(f.conn, "new").Topics[0].ErrorCode, map[bool]int{false: unknownTopic}[auto])
		})
	}
}

// login shows a token on a new connection.
func (f *fixture) login(mechanism, message string) (*conn, int16) {
	c := f.owner.DialKafka()
	handshake := testcluster.Ask[*kmsg.SASLHandshakeResponse](c, &kmsg.SASLHandshakeRequest{Version: 1, Mechanism: mechanism})
	if handshake.ErrorCode != 0 {
		return c, handshake.ErrorCode
	}
	r := &kmsg.SASLAuthenticateRequest{Version: 2, SASLAuthBytes: []byte(message)}
	return c, testcluster.Ask[*kmsg.SASLAuthenticateResponse](c, r).ErrorCode
}

func TestThereIsNoSASLWithoutTLS(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	_, code := f.login("PLAIN", "\x00\x00secret")
	f.want("the code", code, unsupportedMechanism)
}

func TestAKafkaClientHasItsTokensRightsAndRatesUntilItIsRevoked(t *testing.T) {
	f := start(t, config{Secure: true}, client.TopicSettings{})
	f.CreateTopic("payroll", client.TopicSettings{Replicas: 1})
	f.conn.Send(&kmsg.MetadataRequest{})
	f.wantClosed(f.conn)
	wrong, code := f.login("PLAIN", "\x00ada\x00wrong")
	f.want("a wrong token", code, saslFailed)
	f.wantClosed(wrong)

	rights := client.TokenSettings{Produce: []string{"orders"}, Consume: []string{"orders", "billing*"}, ProduceRate: 100_000}
	secret := testkit.Must(f.Client().CreateToken(t.Context(), "shop", rights))(t)
	c, code := f.login("OAUTHBEARER", "n,,\x01auth=Bearer "+secret+"\x01\x01")
	f.want("its token", code, 0)
	f.want("the topics listed", len(metadata(c).Topics), 1)
	f.want("a hidden topic", metadata(c, "payroll").Topics[0].ErrorCode, topicForbidden)
	both := produceRequest("payroll", 0, batch("a"))
	both.Topics = append(both.Topics, produceRequest("orders", 0, batch(strings.Repeat("a", 120_000))).Topics...)
	written := testcluster.Ask[*kmsg.ProduceResponse](c, both).Topics
	f.want("each topic's code", []int16{written[0].Partitions[0].ErrorCode, written[1].Partitions[0].ErrorCode}, []int16{topicForbidden, 0})
	f.Until("a write is throttled", func() bool {
		r := produceRequest("orders", 0, batch(strings.Repeat("a", 20_000)))
		return testcluster.Ask[*kmsg.ProduceResponse](c, r).ThrottleMillis > 0
	})
	m := &member{conn: c}
	f.want("subscribing to a hidden topic", testcluster.Ask[*kmsg.JoinGroupResponse](c, m.joinRequest("payroll")).ErrorCode, groupForbidden)
	f.lead(m)
	f.conn = c
	f.want("making a topic", f.create("orders2", 1, 1, false), topicForbidden)

	testkit.Check(t, f.Client().RevokeToken(t.Context(), "shop"))
	c.Send(fetchRequest(0))
	f.wantClosed(c)
}
