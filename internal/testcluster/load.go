package testcluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/client"
)

const (
	loadProducers = 2
	// A producer sends a burst at each tick, which leaves the machine to other
	// tests. Bursts overlap whenever the cluster is slower than that.
	loadTick  = 10 * time.Millisecond
	loadBurst = 8
	// loadLimit bounds what one producer sends.
	loadLimit = 200_000
)

// A Load produces to a topic and reads it live, through the public client, and
// takes any error that the client returns for a failure.
type Load struct {
	cluster *Cluster
	client  *client.Client
	topic   client.Topic
	stop    context.CancelFunc
	senders sync.WaitGroup
	acked   atomic.Int64

	mu sync.Mutex
	// stored and seen hold each offset's value, as its producer was told and as
	// the live reader found.
	stored, seen map[position]string
	failures     []error
}

type position struct {
	partition int
	offset    int64
}

// StartLoad starts a load on an empty topic, and waits until it is under way.
func (c *Cluster) StartLoad(topic client.Topic) *Load {
	c.t.Helper()
	l := &Load{cluster: c, client: c.Client(), topic: topic, stored: make(map[position]string), seen: make(map[position]string)}
	reader, err := l.client.NewReader(c.t.Context(), client.ReaderConfig{Topics: []string{topic.Name}})
	c.check(err)
	var reading sync.WaitGroup
	reading.Go(func() { l.follow(c.t.Context(), reader) })
	ctx, stop := context.WithCancel(c.t.Context())
	l.stop = stop
	for id := range loadProducers {
		producer, err := l.client.NewProducer(ctx, topic.Name, client.ProducerConfig{})
		c.check(err)
		l.senders.Go(func() { l.produce(ctx, id, producer) })
	}
	c.t.Cleanup(func() {
		reading.Wait()
		l.senders.Wait()
	})
	l.AwaitProgress()
	return l
}

func (l *Load) fail(err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.failures = append(l.failures, err)
}

func (l *Load) produce(ctx context.Context, id int, producer *client.Producer) {
	ticker := time.NewTicker(loadTick)
	defer ticker.Stop()
	for n := 0; n < loadLimit && ctx.Err() == nil; n++ {
		if n%loadBurst == 0 {
			<-ticker.C
		}
		value := fmt.Sprintf("%d %d %s", id, n, strings.Repeat("x", n%200))
		message := client.Message{Value: []byte(value)}
		err := producer.SendToAsync(l.cluster.t.Context(), n%l.topic.Partitions, message, func(r client.Receipt, err error) {
			if err != nil {
				l.fail(err)
				return
			}
			l.mu.Lock()
			l.stored[position{r.Partition, r.Offset}] = value
			l.mu.Unlock()
			l.acked.Add(1)
		})
		if err != nil {
			l.fail(err)
			break
		}
	}
	if err := producer.Close(l.cluster.t.Context()); err != nil {
		l.fail(err)
	}
}

func (l *Load) follow(ctx context.Context, reader *client.Reader) {
	defer reader.Close()
	for {
		m, err := reader.Next(ctx)
		if err != nil {
			l.fail(fmt.Errorf("live reader: %w", err))
			return
		}
		l.mu.Lock()
		if _, again := l.seen[position{m.Partition, m.Offset}]; again {
			l.failures = append(l.failures, fmt.Errorf("live reader got offset %d of partition %d twice", m.Offset, m.Partition))
		}
		l.seen[position{m.Partition, m.Offset}] = string(m.Value)
		l.mu.Unlock()
	}
}

// counts fails the test at the first failure.
func (l *Load) counts() (stored []int, seen int) {
	l.cluster.t.Helper()
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.failures) > 0 {
		l.cluster.t.Fatalf("the load had %d errors, first: %v", len(l.failures), l.failures[0])
	}
	stored = make([]int, l.topic.Partitions)
	for p := range l.stored {
		stored[p.partition]++
	}
	return stored, len(l.seen)
}

// AwaitProgress waits until every partition has acknowledged more messages than
// can have been on their way back when it was called.
func (l *Load) AwaitProgress() {
	l.cluster.t.Helper()
	before, _ := l.counts()
	for range 3 {
		l.cluster.Until("every partition acknowledges more", func() bool {
			now, _ := l.counts()
			for p := range now {
				if now[p] < before[p]+loadBurst {
					return false
				}
			}
			before = now
			return true
		})
	}
}

// Verify stops the load. It checks that the topic holds exactly the messages
// acknowledged, at their offsets and in each producer's order, and that the live
// reader saw the same.
func (l *Load) Verify() {
	t := l.cluster.t
	t.Helper()
	l.stop()
	l.senders.Wait()
	l.cluster.Until("the live reader has caught up", func() bool {
		_, seen := l.counts()
		return seen >= int(l.acked.Load())
	})

	messages := l.cluster.ReadAll(l.topic)
	l.mu.Lock()
	defer l.mu.Unlock()
	if acked := int(l.acked.Load()); len(messages) != acked || len(l.seen) != acked {
		t.Errorf("%d messages were acknowledged, %d read live and %d read afterwards", acked, len(l.seen), len(messages))
	}
	next := make(map[[2]int]int)
	for _, m := range messages {
		at, value := position{m.Partition, m.Offset}, string(m.Value)
		if l.stored[at] != value || l.seen[at] != value {
			t.Fatalf("%+v holds %.20q; it was acknowledged for %.20q and read live as %.20q", at, value, l.stored[at], l.seen[at])
		}
		var id, n int
		_, _ = fmt.Sscan(value, &id, &n)
		if stream := [2]int{id, m.Partition}; n/l.topic.Partitions == next[stream] {
			next[stream]++
		} else {
			t.Fatalf("%+v holds message %d of producer %d, out of order", at, n, id)
		}
	}
}

// ReadAll reads a topic to its end. A gap fails the test.
func (c *Cluster) ReadAll(topic client.Topic) []client.Message {
	c.t.Helper()
	reader, err := c.Client().NewReader(c.t.Context(), client.ReaderConfig{Topics: []string{topic.Name}, UntilEnd: true})
	c.check(err)
	defer reader.Close()
	var messages []client.Message
	for {
		m, err := reader.Next(c.t.Context())
		if errors.Is(err, io.EOF) {
			return messages
		}
		c.check(err)
		messages = append(messages, m)
	}
}
