package workload

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"net"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/sasl/plain"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

// newFranzClient returns a client that reaches the cluster until its lifetime ends.
func (w *Workload) newFranzClient(lifetime context.Context, name string, options ...kgo.Opt) (*kgo.Client, error) {
	return kgo.NewClient(append(w.franzOptions(lifetime, name), options...)...)
}

func (w *Workload) franzOptions(lifetime context.Context, name string) (options []kgo.Opt) {
	dialer, secure := kafkaDialer{lifetime, w.cfg.Client.Dial}, w.kafkaTLS()
	if secure != nil {
		options = append(options, kgo.SASL(plain.Auth{User: kafkaUser, Pass: w.cfg.Client.Token}.AsMechanism()))
	}
	return append(options,
		kgo.WithContext(lifetime), kgo.ClientID(name), kgo.SeedBrokers(w.cfg.Client.Brokers...),
		kgo.RequestTimeoutOverhead(kafkaTimeout), kgo.MetadataMinAge(2*kafkaBackoff),
		kgo.RetryBackoffFn(func(int) time.Duration { return kafkaBackoff }),
		kgo.Dialer(func(_ context.Context, network, addr string) (net.Conn, error) {
			conn, err := dialer.Dial(network, addr)
			if err == nil && secure != nil {
				conn = tls.Client(conn, secure)
			}
			return conn, err
		}),
	)
}

func franzGroupOptions(group string) []kgo.Opt {
	return []kgo.Opt{
		kgo.ConsumerGroup(group),
		kgo.SessionTimeout(sessionTimeout), kgo.HeartbeatInterval(heartbeatInterval), kgo.RebalanceTimeout(memberTimeout),
	}
}

// A franzSender is idempotent, has up to five requests in flight to a broker, and compresses with snappy.
type franzSender struct {
	client  *kgo.Client
	pending pendingSends
}

func (w *Workload) newFranzSender(spec producerSpec) (sender, error) {
	c, err := w.newFranzClient(w.lifetime, spec.name, kgo.DefaultProduceTopic(spec.topic), kgo.ProduceRequestTimeout(kafkaTimeout))
	return &franzSender{client: c}, err
}

func (s *franzSender) SendAsync(ctx context.Context, m client.Message, done func(client.Receipt, error)) error {
	record := &kgo.Record{Key: m.Key, Value: m.Value}
	for _, h := range m.Headers {
		record.Headers = append(record.Headers, kgo.RecordHeader{Key: h.Key, Value: h.Value})
	}
	s.pending.Add(1)
	// The end of a record's context would fail it, and all that follow it in its partition.
	s.client.TryProduce(context.WithoutCancel(ctx), record, func(r *kgo.Record, err error) {
		defer s.pending.Done()
		done(client.Receipt{Partition: int(r.Partition), Offset: r.Offset}, err)
	})
	return nil
}

func (s *franzSender) Close(ctx context.Context) error {
	s.pending.drain(ctx, s.client.Close)
	return nil
}

// A franzMember rebalances cooperatively. It commits at intervals, and before it gives up a partition.
type franzMember struct {
	readRecorder
	client *kgo.Client
	// assignedAt is when the member was last given partitions, which is before it asks for their cursors.
	assignedAt atomic.Int64
	// commitsSent counts requests, so it includes the library's retries.
	commitsSent atomic.Int64
}

func (w *Workload) newFranzMember(lifetime context.Context, r readRecorder) (_ kafkaMember, err error) {
	m := &franzMember{readRecorder: r}
	m.client, err = w.newFranzClient(lifetime, r.actor, append(franzGroupOptions(r.group),
		kgo.ConsumeTopics(KafkaTopic), kgo.FetchMaxWait(kafkaFetchWait),
		kgo.DisableAutoCommit(), kgo.BlockRebalanceOnPoll(), kgo.WithHooks(m), kgo.AdjustFetchOffsetsFn(m.gained),
		kgo.OnPartitionsAssigned(func(context.Context, *kgo.Client, map[string][]int32) { m.assignedAt.Store(int64(m.log.Now())) }),
		kgo.OnPartitionsRevoked(func(ctx context.Context, c *kgo.Client, _ map[string][]int32) { m.commit(ctx, c) }),
		kgo.OnPartitionsLost(func(context.Context, *kgo.Client, map[string][]int32) {}),
	)...)
	return m, err
}

func (m *franzMember) gained(_ context.Context, cursors map[string]map[int32]kgo.Offset) (map[string]map[int32]kgo.Offset, error) {
	for partition, cursor := range cursors[KafkaTopic] {
		m.log.Record(m.cursorEvent(history.Gain, time.Duration(m.assignedAt.Load()), partition, cursor.EpochOffset().Offset), nil)
	}
	return cursors, nil
}

func (m *franzMember) consume(ctx context.Context) {
	for committed := m.log.Now(); ctx.Err() == nil; m.client.AllowRebalance() {
		m.poll(ctx)
		if m.log.Now()-committed >= commitInterval {
			m.commit(ctx, m.client)
			committed = m.log.Now()
		}
	}
}

func (m *franzMember) poll(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, commitInterval)
	defer cancel()
	m.pollFranz(ctx, m.client)
}

// pollFranz waits for messages, and records them.
func (w readRecorder) pollFranz(ctx context.Context, c *kgo.Client) (messages []client.Message) {
	fetches := c.PollFetches(ctx)
	if err := fetches.Err(); err != nil && ctx.Err() == nil && !fetches.IsClientClosed() {
		w.log.Record(w.event(history.Poll), err)
	}
	fetches.EachRecord(func(r *kgo.Record) {
		m := client.Message{Topic: r.Topic, Partition: int(r.Partition), Offset: r.Offset, Key: r.Key, Value: r.Value}
		for _, h := range r.Headers {
			m.Headers = append(m.Headers, client.Header{Key: h.Key, Value: h.Value})
		}
		w.kafkaRead(m)
		messages = append(messages, m)
	})
	return messages
}

// commit takes any error for an unknown outcome. If the library has sent the request again, it also records the first
// copy as a commit of unknown outcome, since that may still arrive.
func (m *franzMember) commit(ctx context.Context, c *kgo.Client) {
	ctx, cancel := context.WithTimeout(ctx, memberTimeout)
	defer cancel()
	start, sentBefore, cursors := m.log.Now(), m.commitsSent.Load(), c.UncommittedOffsets()
	if len(cursors) == 0 {
		return
	}
	c.CommitOffsetsSync(ctx, cursors, func(_ *kgo.Client, _ *kmsg.OffsetCommitRequest, response *kmsg.OffsetCommitResponse, err error) {
		outcomes := make(map[int32]error)
		if err == nil {
			for _, t := range response.Topics {
				for _, p := range t.Partitions {
					outcomes[p.Partition] = kerr.ErrorForCode(p.ErrorCode)
				}
			}
		}
		for partition, cursor := range cursors[KafkaTopic] {
			e := m.cursorEvent(history.Commit, start, partition, cursor.Offset)
			outcome, answered := outcomes[partition]
			if !answered || m.commitsSent.Load() > sentBefore+1 {
				m.log.Record(e, cmp.Or(err, errUnanswered))
			}
			if answered {
				m.log.Record(e, outcome)
			}
		}
	})
}

var errUnanswered = errors.New("a request got no answer")

// OnBrokerWrite implements kgo.HookBrokerWrite.
func (m *franzMember) OnBrokerWrite(_ kgo.BrokerMetadata, key int16, _ int, _, _ time.Duration, _ error) {
	if key == kmsg.OffsetCommit.Int16() {
		m.commitsSent.Add(1)
	}
}

func (m *franzMember) close() error {
	m.client.CloseAllowingRebalance()
	return nil
}
