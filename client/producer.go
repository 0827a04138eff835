package client

import (
	"cmp"
	"context"
	"time"

	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/client/internal/producer"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/record"
)

// Acks says when a message counts as sent.
type Acks int

const (
	// AcksQuorum waits until the topic's quorum of bookies have synced the message or, in a buffered topic, written it.
	AcksQuorum Acks = iota
	// AcksNone waits until the partition's owner has taken it. There is no offset, and it may be lost.
	AcksNone
	// AcksOne waits until one bookie has it. There is no offset, and it may be lost.
	AcksOne
	// AcksAll waits for every bookie that the owner is still writing to, and never for fewer than the quorum.
	AcksAll
)

var wireAcks = [...]brokerapi.Acks{
	AcksQuorum: brokerapi.Acks_QUORUM, AcksNone: brokerapi.Acks_NONE,
	AcksOne: brokerapi.Acks_ONE, AcksAll: brokerapi.Acks_ALL,
}

// Compression says how batches are compressed. A batch that would not shrink is left as it is. A large one is first
// sampled at both ends, and left if neither sample shrinks.
type Compression int

const (
	// CompressionSnappy is quick, and every release reads it.
	CompressionSnappy Compression = iota
	// CompressionNone saves the time where messages are known not to shrink.
	CompressionNone
	// CompressionZstd shrinks most messages furthest.
	CompressionZstd
	// CompressionLZ4 is about as quick as snappy.
	CompressionLZ4
	// CompressionGzip is the slowest.
	CompressionGzip
)

var codecs = map[Compression]record.Codec{
	CompressionSnappy: record.Snappy, CompressionNone: record.Uncompressed,
	CompressionZstd: record.Zstd, CompressionLZ4: record.LZ4, CompressionGzip: record.Gzip,
}

const (
	defaultBatchBytes  = 512 << 10
	defaultBufferBytes = 32 << 20
)

// ProducerConfig tunes a producer. The zero value is safe and fast.
type ProducerConfig struct {
	// Acks defaults to AcksQuorum.
	Acks Acks
	// Compression defaults to CompressionSnappy.
	Compression Compression

	// BatchBytes is the size, before compression, at which a batch is full. The default is 512 KiB and the most is 8 MiB.
	// A larger message goes alone.
	BatchBytes int
	// Linger is how long a batch that is not full waits for more messages. By default it waits only while its broker is
	// busy with earlier ones, so a lone message goes at once and batches grow with the load.
	Linger time.Duration
	// BufferBytes bounds the messages that await their outcome; sending blocks once it is reached. The default is 32
	// MiB. A message without a key can go to another partition, so messages that are stuck behind a failing partition
	// should not block it. When it is sent, up to BufferBytes of stuck messages do not count towards the limit, so the
	// buffer can reach twice this size.
	BufferBytes int

	// AllowDuplicates chooses availability over deduplication for messages without a key. By default they leave a failing
	// partition only if it is certain that they are not stored there. If this is set, messages whose outcome is unknown
	// leave too, after a second without progress, and so may be stored in more than one partition. They may also follow
	// later messages in the partition that they move to.
	AllowDuplicates bool

	// Partitioner chooses a message's partition, from 0 to partitions-1. By default a key picks the partition that it
	// would with Kafka's Java client, and messages without one fill a batch for one healthy partition at a time.
	//
	// It is called on the goroutine that sends the message. If the topic is resized before the message is stored it is
	// called again, perhaps on the producer's own goroutine with a copy of the key, value, headers and timestamp. So it
	// must be safe for concurrent use, and must not send, flush or close.
	Partitioner func(m Message, partitions int) int
}

func (cfg ProducerConfig) check() error {
	switch {
	case cfg.Acks < AcksQuorum || cfg.Acks > AcksAll:
		return errs.New(ErrInvalid, "acks %d is not one of the Acks constants", cfg.Acks)
	case cfg.Compression < CompressionSnappy || cfg.Compression > CompressionGzip:
		return errs.New(ErrInvalid, "compression %d is not one of the Compression constants", cfg.Compression)
	case cfg.BatchBytes < 0 || cfg.BufferBytes < 0 || cfg.Linger < 0:
		return errs.New(ErrInvalid, "a producer's batch size, buffer size and linger cannot be negative")
	case cfg.BatchBytes > limits.MessageBytes:
		return errs.New(ErrInvalid, "batch size %d is over the limit of %d MiB", cfg.BatchBytes, limits.MessageBytes>>20)
	}
	return nil
}

// A Receipt says where a message was stored.
type Receipt struct {
	Partition int
	// Offset is -1 with AcksOne and AcksNone, and with an error.
	Offset int64
}

// A Producer writes to one topic, and is safe for concurrent use.
//
// Each partition stores its messages in the order that the producer accepted them, and once each however often they are
// retried. When a partition makes no progress for Config.Timeout, all the messages then buffered for it fail, so that
// none is stored after an earlier one is known to be missing. Messages accepted after that are tried afresh.
//
// A message that has no key, and that neither SendTo nor a Partitioner has placed, avoids partitions that are failing
// or slow. If its partition fails, it moves to a healthy partition to which this producer has sent no later message. If
// there is no such partition, it waits, as every other message does.
//
// When the topic is resized, the messages not yet stored are routed again, in order and ahead of any that are accepted
// later. Each key keeps its order. A message that the resize sends to another partition follows those already there.
type Producer struct {
	inner       *producer.Producer
	partitioner func(Message, int) int
}

// NewProducer returns a producer for an existing topic. ctx bounds only this call.
func (c *Client) NewProducer(ctx context.Context, topic string, cfg ProducerConfig) (*Producer, error) {
	if err := cfg.check(); err != nil {
		return nil, err
	}
	inner, err := producer.New(ctx, c.conn, topic, cfg.settings())
	if err != nil {
		return nil, err
	}
	return &Producer{inner, cfg.Partitioner}, nil
}

func (cfg ProducerConfig) settings() producer.Config {
	settings := producer.Config{
		Acks:            wireAcks[cfg.Acks],
		Codec:           codecs[cfg.Compression],
		BatchBytes:      cmp.Or(cfg.BatchBytes, defaultBatchBytes),
		BufferBytes:     cmp.Or(cfg.BufferBytes, defaultBufferBytes),
		Linger:          cfg.Linger,
		AllowDuplicates: cfg.AllowDuplicates,
	}
	if cfg.Partitioner != nil {
		settings.Repartition = func(r record.Record, partitions int) int {
			m := Message{Key: r.Key, Value: r.Value, Headers: headersFrom(r.Headers), Timestamp: time.UnixMilli(r.Timestamp)}
			return cfg.Partitioner(m, partitions)
		}
	}
	return settings
}

// Topic returns the topic as the producer now routes by it. The producer learns of a change when that affects a
// message, so an idle one may be behind.
func (p *Producer) Topic() Topic {
	t := p.inner.Topic()
	return Topic{t.Name, t.ID, settingsFrom(&t.Settings)}
}

// Send sends a message and waits until it is acknowledged. Concurrent calls share batches. If ctx ends after the
// message was accepted, Send returns ErrOutcomeUnknown and the producer goes on trying to store it.
func (p *Producer) Send(ctx context.Context, m Message) (Receipt, error) {
	return await(ctx, func(done func(Receipt, error)) error { return p.SendAsync(ctx, m, done) })
}

// SendTo is Send to a chosen partition, whatever the message's key. If a resize removes the partition first, it fails
// with ErrNotStored and ErrInvalid.
func (p *Producer) SendTo(ctx context.Context, partition int, m Message) (Receipt, error) {
	return await(ctx, func(done func(Receipt, error)) error { return p.SendToAsync(ctx, partition, m, done) })
}

// SendAsync copies a message into the producer's buffer and returns. It blocks while the buffer is full. Before it
// refuses a message for its size or partition, it also blocks to ask whether the topic has changed. ctx bounds only
// those waits. If it returns an error, which matches ErrNotStored, done is never called.
//
// Otherwise done, unless nil, is called once with the outcome. Callbacks run one at a time, and in the order stored
// within a partition. A message takes up room until its callback returns, so a callback must not wait on the producer:
// it should not send, flush or close.
func (p *Producer) SendAsync(ctx context.Context, m Message, done func(Receipt, error)) error {
	return p.send(ctx, producer.Destination{}, &m, done)
}

// SendToAsync is SendAsync to a chosen partition, whatever the message's key.
func (p *Producer) SendToAsync(ctx context.Context, partition int, m Message, done func(Receipt, error)) error {
	return p.send(ctx, producer.Destination{Partition: partition, Pinned: true}, &m, done)
}

// Flush sends what is buffered without lingering, and waits until every message accepted before the call has had its
// outcome and its callback. It returns nil only if all of them were stored, whichever goroutine sent them. If ctx ends
// first, the producer goes on trying.
//
// Its error is the first failure among those messages, or ErrLost. After one Flush has reported a failure, no later
// Flush of this producer returns nil: one that has no new failure to report returns ErrFailedEarlier. To learn the
// outcome of particular messages, use Send or callbacks.
func (p *Producer) Flush(ctx context.Context) error { return p.inner.Flush(ctx) }

// Close refuses further messages, flushes, and returns as Flush does. If ctx ends first, the messages left fail with
// ErrClosed. Either way every callback has run when it returns. It may be called more than once.
func (p *Producer) Close(ctx context.Context) error { return p.inner.Close(ctx) }

func (p *Producer) send(ctx context.Context, to producer.Destination, m *Message, done callback) error {
	r := record.Record{Key: m.Key, Value: m.Value, Timestamp: m.Timestamp.UnixMilli()}
	if m.Timestamp.IsZero() {
		r.Timestamp = time.Now().UnixMilli()
	}
	if len(m.Headers) > 0 {
		r.Headers = make([]record.Header, 0, 8) // on the stack
		for _, h := range m.Headers {
			r.Headers = append(r.Headers, record.Header(h))
		}
	}
	var partitioner func(int) int
	if p.partitioner != nil {
		partitioner = func(partitions int) int { return p.partitioner(*m, partitions) }
	}
	if done == nil {
		return p.inner.Send(ctx, &r, to, partitioner, nil) // A nil function would become an interface that is not nil.
	}
	return p.inner.Send(ctx, &r, to, partitioner, done)
}

type callback func(Receipt, error)

func (f callback) Done(partition int, offset int64, err error) { f(Receipt{partition, offset}, err) }

// await makes an asynchronous send, and waits for its callback.
func await(ctx context.Context, send func(done func(Receipt, error)) error) (Receipt, error) {
	type outcome struct {
		receipt Receipt
		err     error
	}
	done := make(chan outcome, 1)
	if err := send(func(r Receipt, err error) { done <- outcome{r, err} }); err != nil {
		return Receipt{Partition: -1, Offset: -1}, err
	}
	select {
	case o := <-done:
		return o.receipt, o.err
	case <-ctx.Done():
		return Receipt{Partition: -1, Offset: -1}, errs.WrapUnknown(ctx.Err())
	}
}
