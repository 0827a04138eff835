package workload

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/IBM/sarama"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/chaos/internal/history"
	"github.com/quire-mq/quire/internal/backoff"
)

// saramaConfig is for a client that reaches the cluster until its lifetime ends.
func (w *Workload) saramaConfig(lifetime context.Context, name string) *sarama.Config {
	cfg := sarama.NewConfig()
	cfg.ClientID = name
	cfg.Net.Proxy.Enable, cfg.Net.Proxy.Dialer = true, kafkaDialer{lifetime, w.cfg.Client.Dial}
	cfg.Net.ReadTimeout, cfg.Net.WriteTimeout = 2*kafkaTimeout, kafkaTimeout
	cfg.Metadata.Full, cfg.Metadata.Retry.Backoff = false, kafkaBackoff
	if secure := w.kafkaTLS(); secure != nil {
		cfg.Net.TLS.Enable, cfg.Net.TLS.Config = true, secure
		cfg.Net.SASL.Enable, cfg.Net.SASL.User, cfg.Net.SASL.Password = true, kafkaUser, w.cfg.Client.Token
	}
	return cfg
}

// saramaRetries is how often the producer tries for a leader, and to send a batch. Three failures to find a leader
// would stop it for 10 seconds.
const saramaRetries = 200

// A saramaSender is idempotent, and compresses with gzip.
type saramaSender struct {
	producer  sarama.AsyncProducer
	pending   pendingSends
	receiving sync.WaitGroup
}

func (w *Workload) newSaramaSender(spec producerSpec) (sender, error) {
	cfg := w.saramaConfig(w.lifetime, spec.name)
	cfg.Producer.Idempotent, cfg.Producer.RequiredAcks, cfg.Net.MaxOpenRequests = true, sarama.WaitForAll, 1
	cfg.Producer.Compression, cfg.Producer.Timeout, cfg.Producer.Return.Successes = sarama.CompressionGZIP, kafkaTimeout, true
	cfg.Producer.Retry.Max, cfg.Metadata.Retry.Max = saramaRetries, saramaRetries
	// Once the workload is closed, the retries that are left pass at once.
	cfg.Metadata.Retry.BackoffFunc = func(int, int) time.Duration {
		backoff.Sleep(w.lifetime, kafkaBackoff)
		return 0
	}
	cfg.Producer.Retry.BackoffFunc = cfg.Metadata.Retry.BackoffFunc
	producer, err := sarama.NewAsyncProducer(w.cfg.Client.Brokers, cfg)
	if err != nil {
		return nil, err
	}
	s := &saramaSender{producer: producer}
	s.receiving.Go(func() {
		for m := range producer.Successes() {
			s.finish(m, nil)
		}
	})
	s.receiving.Go(func() {
		for failure := range producer.Errors() {
			s.finish(failure.Msg, failure.Err)
		}
	})
	return s, nil
}

func (s *saramaSender) SendAsync(ctx context.Context, m client.Message, done func(client.Receipt, error)) error {
	message := &sarama.ProducerMessage{Topic: KafkaTopic, Key: sarama.ByteEncoder(m.Key), Value: sarama.ByteEncoder(m.Value), Metadata: done}
	for _, h := range m.Headers {
		message.Headers = append(message.Headers, sarama.RecordHeader{Key: []byte(h.Key), Value: h.Value})
	}
	s.pending.Add(1)
	select {
	case s.producer.Input() <- message:
		return nil
	case <-ctx.Done():
		s.pending.Done()
		return errors.Join(client.ErrNotStored, ctx.Err())
	}
}

// finish ignores the errors of sarama's own control messages, which have no callback.
func (s *saramaSender) finish(m *sarama.ProducerMessage, err error) {
	if done, ok := m.Metadata.(func(client.Receipt, error)); ok {
		done(client.Receipt{Partition: int(m.Partition), Offset: m.Offset}, err)
		s.pending.Done()
	}
}

func (s *saramaSender) Close(ctx context.Context) error {
	s.pending.drain(ctx, s.producer.AsyncClose)
	s.receiving.Wait()
	return nil
}

// A saramaMember gives up all its partitions at each rebalance, and reads each in a goroutine of its own.
type saramaMember struct {
	readRecorder
	client   sarama.Client
	consumer sarama.ConsumerGroup
	// joiningAt is when the member last began to join. It changes only while no partition is being read.
	joiningAt time.Duration
}

func (w *Workload) newSaramaMember(lifetime context.Context, r readRecorder) (kafkaMember, error) {
	cfg := w.saramaConfig(lifetime, r.actor)
	cfg.Net.ReadTimeout = memberTimeout + kafkaTimeout // The answer to a join may take a whole rebalance.
	cfg.Consumer.MaxWaitTime, cfg.Consumer.Retry.Backoff = kafkaFetchWait, kafkaBackoff
	cfg.Consumer.Offsets.Initial, cfg.Consumer.Offsets.AutoCommit.Enable = sarama.OffsetOldest, false
	cfg.Consumer.Group.Session.Timeout, cfg.Consumer.Group.Heartbeat.Interval = sessionTimeout, heartbeatInterval
	cfg.Consumer.Group.Rebalance.Timeout, cfg.Consumer.Group.Rebalance.Retry.Backoff = memberTimeout, kafkaBackoff
	c, err := sarama.NewClient(w.cfg.Client.Brokers, cfg)
	if err != nil {
		return nil, err
	}
	consumer, err := sarama.NewConsumerGroupFromClient(r.group, c)
	if err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return &saramaMember{readRecorder: r, client: c, consumer: consumer}, nil
}

func (m *saramaMember) consume(ctx context.Context) {
	for ctx.Err() == nil {
		m.joiningAt = m.log.Now()
		if err := m.consumer.Consume(ctx, []string{KafkaTopic}, m); err != nil && ctx.Err() == nil {
			m.log.Record(m.event(history.Poll), err)
			backoff.Sleep(ctx, kafkaBackoff)
		}
	}
}

// Setup implements sarama.ConsumerGroupHandler.
func (*saramaMember) Setup(sarama.ConsumerGroupSession) error { return nil }

// Cleanup implements sarama.ConsumerGroupHandler.
func (*saramaMember) Cleanup(sarama.ConsumerGroupSession) error { return nil }

// ConsumeClaim reads one partition until it is revoked. It commits at intervals, and at the end.
func (m *saramaMember) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	m.log.Record(m.cursorEvent(history.Gain, m.joiningAt, claim.Partition(), claim.InitialOffset()), nil)
	var next, committed int64
	commit := func() {
		if next == committed {
			return
		}
		e := m.cursorEvent(history.Commit, m.log.Now(), claim.Partition(), next)
		err := m.commit(session, claim.Partition(), next)
		m.log.Record(e, err)
		if err == nil {
			committed = next
		}
	}
	defer commit()
	ticker := time.NewTicker(commitInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			commit()
		case r, open := <-claim.Messages():
			if !open {
				return nil
			}
			message := client.Message{Topic: r.Topic, Partition: int(r.Partition), Offset: r.Offset, Key: r.Key, Value: r.Value}
			for _, h := range r.Headers {
				message.Headers = append(message.Headers, client.Header{Key: string(h.Key), Value: h.Value})
			}
			m.kafkaRead(message)
			next = r.Offset + 1
		}
	}
}

// commit sends the request that the session's own Commit would, because that does not return the outcome.
func (m *saramaMember) commit(session sarama.ConsumerGroupSession, partition int32, offset int64) error {
	coordinator, err := m.client.Coordinator(m.group)
	if err != nil {
		return err
	}
	request := sarama.NewOffsetCommitRequest(m.client.Config(), m.group)
	request.ConsumerID, request.ConsumerGroupGeneration = session.MemberID(), session.GenerationID()
	request.AddBlockWithLeaderEpoch(KafkaTopic, partition, offset, -1, 0, "")
	response, err := coordinator.CommitOffset(request)
	if err != nil {
		_ = coordinator.Close() // The next use connects again.
		return err
	}
	switch code, answered := response.Errors[KafkaTopic][partition]; {
	case !answered:
		return sarama.ErrIncompleteResponse
	case code != sarama.ErrNoError:
		return code
	}
	return nil
}

func (m *saramaMember) close() error { return errors.Join(m.consumer.Close(), m.client.Close()) }
