package workload

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

// keys bounds how many jobs the ordered queue has out, and so how soon it drains.
const keys = 48

// One message in hotShare has the same key, whose backlog is thus the longest after any stall.
const hotShare = 30

// A producerSpec is how one producer behaves.
type producerSpec struct {
	name, topic string
	timeout     time.Duration
	config      client.ProducerConfig
	// It sends burst messages at each interval, padded with up to padding bytes.
	interval       time.Duration
	burst, padding int
	// unkeyed messages may leave a partition that is in trouble.
	unkeyed bool
}

// producerSpecs lists the producers. One gives up sooner than the cluster gets over a fault, so
// that writes fail and are left in doubt as well as retried.
func producerSpecs(patience time.Duration) []producerSpec {
	return []producerSpec{
		{name: "steady", topic: Topic, timeout: patience, interval: 30 * time.Millisecond, burst: 2, padding: 200},
		{
			name: "bursty", topic: Topic, timeout: patience, interval: 100 * time.Millisecond, burst: 10, padding: 400,
			config: client.ProducerConfig{Acks: client.AcksAll, Compression: client.CompressionNone},
		},
		{name: "short-timeout", topic: Topic, timeout: 300 * time.Millisecond, interval: 40 * time.Millisecond, burst: 2, padding: 50},
		{
			name: "bulk", topic: churnTopic, timeout: patience, interval: 100 * time.Millisecond, burst: 1, padding: 64 << 10,
			// It waits out a stall, rather than swamp the cluster that is getting over it.
			config: client.ProducerConfig{BufferBytes: 256 << 10, BatchBytes: 64 << 10},
		},
		{name: "daily", topic: dailyTopic, timeout: patience, interval: 120 * time.Millisecond, burst: 1, padding: 50},
		{
			name: "unkeyed", topic: dailyTopic, timeout: patience, interval: 45 * time.Millisecond, burst: 2,
			unkeyed: true,
		},
		{name: "buffered-single", topic: bufferedSingle, timeout: patience, interval: 35 * time.Millisecond, burst: 1, padding: 400},
		{name: "synced-single", topic: syncedSingle, timeout: patience, interval: 110 * time.Millisecond, burst: 2, padding: 400},
		{name: "buffered-triple", topic: bufferedTriple, timeout: patience, interval: 55 * time.Millisecond, burst: 1, padding: 400},
		{name: "overwriting", topic: CompactedTopic, timeout: 300 * time.Millisecond, interval: 80 * time.Millisecond, burst: 2, padding: 50},
		{name: "beside-kafka", topic: KafkaTopic, timeout: patience, interval: 130 * time.Millisecond, burst: 1, padding: 200},
		{name: franzGo, topic: KafkaTopic, interval: 50 * time.Millisecond, burst: 3, padding: 200},
		{name: saramaGo, topic: KafkaTopic, interval: 65 * time.Millisecond, burst: 3, padding: 200},
	}
}

// A sender is Quire's producer, or a Kafka library's in that shape. An error that is not client.ErrNotStored leaves
// the outcome unknown, and a Kafka library's never is: an earlier attempt may have been stored.
type sender interface {
	SendAsync(ctx context.Context, m client.Message, done func(client.Receipt, error)) error
	Close(ctx context.Context) error
}

type producer struct {
	producerSpec
	log      *history.Recorder
	sender   sender
	random   *rand.Rand
	patience time.Duration
	sent     int
	// latestSuccess is when the latest write to be acknowledged was begun.
	latestSuccess atomic.Int64
}

func (w *Workload) newProducer(ctx context.Context, spec producerSpec) (*producer, error) {
	p := &producer{producerSpec: spec, log: w.log, random: w.random(spec.name), patience: w.cfg.Patience}
	return p, history.Retry(ctx, w.cfg.Patience, func(ctx context.Context) (err error) {
		p.sender, err = w.newSender(ctx, spec)
		return err
	})
}

func (w *Workload) newSender(ctx context.Context, spec producerSpec) (sender, error) {
	switch spec.name {
	case franzGo:
		return w.newFranzSender(spec)
	case saramaGo:
		return w.newSaramaSender(spec)
	}
	c, err := w.connect(spec.timeout)
	if err != nil {
		return nil, err
	}
	return c.NewProducer(ctx, spec.topic, spec.config)
}

// run sends until ctx ends, and returns once every write has its outcome.
func (p *producer) run(ctx context.Context) {
	ticker := time.NewTicker(p.interval)
	defer ticker.Stop()
	for ctx.Err() == nil {
		for range p.burst {
			m, done := p.nextMessage(fmt.Sprint("key", p.nextKey()))
			if err := p.sender.SendAsync(ctx, m, done); err != nil {
				done(client.Receipt{Offset: -1}, err)
			}
		}
		select {
		case <-ticker.C:
		case <-ctx.Done():
		}
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), p.patience)
	defer cancel()
	// Any other error only repeats what a callback was told.
	if err := p.sender.Close(ctx); errors.Is(err, client.ErrLost) {
		p.log.Record(history.Event{Op: history.Warning, Start: p.log.Now(), Actor: p.name, Topic: p.topic, Note: err.Error()}, nil)
	}
}

func (p *producer) nextKey() int {
	if p.topic == CompactedTopic {
		return p.nextCompactedKey()
	}
	key := p.random.IntN(keys)
	if p.random.IntN(hotShare) == 0 {
		return 0
	}
	return key
}

// nextMessage returns the next message, and what records its outcome.
func (p *producer) nextMessage(key string) (client.Message, func(client.Receipt, error)) {
	id := history.ID{Producer: p.name, Sequence: p.sent}
	p.sent++
	words := p.random.IntN(p.padding/8 + 1)
	value := fmt.Appendf(make([]byte, 0, 32+8*words), "%s %d ", id.Producer, id.Sequence)
	for range words {
		value = binary.LittleEndian.AppendUint64(value, p.random.Uint64())
	}
	m := client.Message{Key: []byte(key), Value: value, Headers: []client.Header{{Key: "from", Value: []byte(p.name)}}}
	if p.unkeyed {
		m.Key, key = nil, ""
	}
	if p.topic == CompactedTopic && p.random.IntN(tombstoneShare) == 0 {
		m.Value, m.Headers = nil, append(m.Headers, client.Header{Key: idHeader, Value: value})
	}
	e := history.Event{
		Op: history.Write, Start: p.log.Now(), Actor: p.name, Topic: p.topic,
		ID: id, Key: key, Sum: digest(m), Tombstone: m.Value == nil,
	}
	return m, func(r client.Receipt, err error) {
		e.Partition, e.Offset = r.Partition, r.Offset
		if errors.Is(err, client.ErrNotStored) {
			e.Outcome = history.Failed
		}
		p.log.Record(e, err)
		if err == nil {
			p.latestSuccess.Store(int64(e.Start))
		}
	}
}

// newProbe returns what writes a message to each partition of a topic.
func (w *Workload) newProbe(topic string) func(context.Context) error {
	p := &producer{producerSpec: producerSpec{name: "probe-" + topic, topic: topic}, log: w.log, random: w.random("probe")}
	return func(ctx context.Context) error {
		sender, err := w.admin.NewProducer(ctx, topic, client.ProducerConfig{})
		if err != nil {
			return err
		}
		for partition := range sender.Topic().Partitions {
			m, done := p.nextMessage(fmt.Sprint("probe", p.sent))
			if err := sender.SendToAsync(ctx, partition, m, done); err != nil {
				done(client.Receipt{Offset: -1}, err)
				return errors.Join(err, sender.Close(ctx))
			}
		}
		return sender.Close(ctx)
	}
}

// digest leaves out the headers that make a message a dead letter.
func digest(m client.Message) uint32 {
	sum := checksum(m.Value)
	for _, spec := range m.Headers {
		if !strings.HasPrefix(spec.Key, letterPrefix) {
			sum = crc32.Update(sum, crc32.IEEETable, append([]byte(spec.Key), spec.Value...))
		}
	}
	return sum
}

func checksum(value []byte) uint32 { return crc32.ChecksumIEEE(value) }
