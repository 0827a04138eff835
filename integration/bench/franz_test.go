package bench

import (
	"context"
	"sync"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/quire-mq/quire/internal/testkit"
)

// A franzCluster is a quireCluster that franz-go writes to and reads from, over Kafka's protocol.
//
// franz-go has its defaults, so it is idempotent, waits for acks=all and compresses with snappy. Only these differ:
//   - Its buffer is bounded in bytes, at the size of Quire's producer's, and not at 50,000 records of any size.
//   - A fetch may take 4 MiB of a partition, which is all that a response holds, and not 1 MiB.
//   - A flood reuses its records once they have been acknowledged, as Quire's reuses its one message.
type franzCluster struct{ *quireCluster }

const (
	franzBufferBytes = 32 << 20
	franzFetchBytes  = 4 << 20
)

func (c franzCluster) connect(options ...kgo.Opt) (*kgo.Client, error) {
	var seeds []string
	for _, n := range c.Brokers {
		seeds = append(seeds, n.Addr)
	}
	return kgo.NewClient(append(options, kgo.SeedBrokers(seeds...))...)
}

type franzTopic struct {
	*quireTopic
	writer *kgo.Client
}

// create returns with the producer connected, as Quire's is. Otherwise a turn could begin with a wait for metadata.
func (c franzCluster) create(partitions int) topic {
	t := c.createTopic(partitions)
	writer, err := c.connect(kgo.DefaultProduceTopic(t.Name),
		kgo.MaxBufferedBytes(franzBufferBytes), kgo.MaxBufferedRecords(franzBufferBytes))
	testkit.Check(c.b, err)
	_, _, err = writer.ProducerID(c.b.Context())
	testkit.Check(c.b, err)
	return &franzTopic{t, writer}
}

func (t *franzTopic) flood(p payloads, more func(int64) bool) (serial int64) {
	ctx := t.b.Context()
	records := sync.Pool{New: func() any { return &kgo.Record{Value: make([]byte, 0, p)} }}
	done := func(r *kgo.Record, err error) {
		if err != nil { // reportError would cost more than the send.
			reportError(t.b, err)
		}
		records.Put(r)
	}
	for ; more(serial); serial++ {
		r := records.Get().(*kgo.Record)
		*r = kgo.Record{Value: p.append(r.Value[:0], serial)}
		t.writer.Produce(ctx, r, done)
	}
	testkit.Check(t.b, t.writer.Flush(ctx))
	return serial
}

func (t *franzTopic) send(payload []byte, done func()) {
	t.writer.Produce(t.b.Context(), &kgo.Record{Value: payload}, func(_ *kgo.Record, err error) {
		reportError(t.b, err)
		done()
	})
}

func (t *franzTopic) consume(ctx context.Context, handle func([]byte)) {
	member, err := franzCluster{t.quireCluster}.connect(kgo.ConsumerGroup(t.newName()), kgo.ConsumeTopics(t.Name),
		kgo.FetchMaxPartitionBytes(franzFetchBytes))
	reportError(t.b, err)
	if err != nil {
		return
	}
	defer member.Close()
	for ctx.Err() == nil {
		fetches := member.PollFetches(ctx)
		if ctx.Err() == nil {
			reportError(t.b, fetches.Err())
		}
		fetches.EachRecord(func(r *kgo.Record) { handle(r.Value) })
	}
}

func (t *franzTopic) remove() {
	t.writer.Close()
	t.quireTopic.remove()
}
