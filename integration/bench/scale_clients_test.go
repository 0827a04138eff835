package bench

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/testkit"
)

const (
	fullWaiters = 10_000
	// otherDescriptors is what a broker keeps from its clients, and some more for the benchmark's other connections.
	otherDescriptors = 4300
	// pollCycle is the longest that an idle reader goes between two calls, so the broker is watched for that long.
	pollCycle = 47 * time.Second
	// servingTime is how long the waiters have to get a message. It is a client's default timeout.
	servingTime = 30 * time.Second

	fullLargeClients = 96
	// largeMessage is a byte short of the limit, since a payload must be shorter than randomBytes.
	largeMessage      payloads = limits.MessageBytes - 1
	messagesPerClient          = 3
)

// BenchmarkScaleWaiters has equal numbers of readers and workers wait on one broker, and then counts those that get a
// message. The other broker is stopped, so that it cannot serve those that the first refuses.
func BenchmarkScaleWaiters(b *testing.B) {
	each := scaled(fullWaiters / 2)
	perClient := waitersPerClient(2 * each)
	subject := counted(2*each, "waiting readers and workers")
	eachRound(b, subject, func(c *scaleCluster) {
		c.Start()
		c.b.Logf("each client has %d of the waiters", perClient)
		c.Brokers[1].Kill()
		c.settle()
		ctx, sent := c.within(patience), &sendLog{b: c.b, payloads: kibibyte}
		messages, jobs := c.createTopic(1), c.createTopic(1)
		queue := testkit.Must(c.client.CreateQueue(ctx, c.newName(), client.QueueSettings{Topic: jobs.Name}))(c.b)
		// A first message connects each producer while the broker has room. The readers start after it.
		for _, t := range []*quireTopic{messages, jobs} {
			sent.send(ctx, t.producer, 0, nil)
			testkit.Check(c.b, t.producer.Flush(ctx))
		}

		w := c.startWaiters(2*each, perClient, messages.Name, queue.Name)
		time.Sleep(*turnFlag)
		before := cpuTime(c.b, c.Brokers[:1])
		watched := timed(func() { time.Sleep(pollCycle) })
		results.record(waitingCores, subject, (cpuTime(c.b, c.Brokers[:1])-before).Seconds()/watched.Seconds())
		results.record(waitingMemory, subject, resident(c.b, c.Brokers[0], "VmHWM"))

		sent.send(ctx, messages.producer, 0, nil)
		served := func() int64 { return w.readersServed.Load() + w.workersServed.Load() }
		began := time.Now()
		for ; served() < int64(2*each) && time.Since(began) < servingTime; time.Sleep(time.Second) {
			// A worker may lease more than one job, so those that have none yet are sent more.
			for range int64(each) - w.workersServed.Load() {
				sent.send(ctx, jobs.producer, 0, nil)
			}
		}
		results.record(allServed, subject, time.Since(began).Seconds())
		results.record(waitersServed, counted(each, "waiting readers"), float64(w.readersServed.Load()))
		results.record(waitersServed, counted(each, "waiting workers"), float64(w.workersServed.Load()))
		w.stop()

		// The log has each send's outcome.
		_, _ = messages.producer.Close(ctx), jobs.producer.Close(ctx)
		c.checkTopics(subject, sent, messages.Topic, jobs.Topic)
	})
}

// waitersPerClient is 1 if the limit on open files allows that. Each waiter has a connection, and so does each client.
func waitersPerClient(waiters int) int {
	clients := min(max(limits.Descriptors()-otherDescriptors-waiters, 1), waiters)
	return (waiters + clients - 1) / clients
}

// waiters are readers and workers whose clients have every default. One that has been served keeps its connection, so
// that no other is served in its place.
type waiters struct {
	readersServed, workersServed atomic.Int64
	stop                         func()
}

// startWaiters starts readers and workers by turns, and returns once each reader has connected or given up.
func (c *scaleCluster) startWaiters(count, perClient int, topic, queue string) *waiters {
	ctx, cancel := context.WithTimeout(c.b.Context(), patience)
	var connecting, running sync.WaitGroup
	w := &waiters{stop: func() { cancel(); running.Wait() }}
	c.b.Cleanup(w.stop)
	for first := 0; first < count; first += perClient {
		cl := testkit.Must(client.New(client.Config{Brokers: []string{c.Brokers[0].Addr}}))(c.b)
		var own sync.WaitGroup
		for i := first; i < min(first+perClient, count); i++ {
			if i%2 == 0 {
				connecting.Add(1)
				own.Go(func() { w.read(ctx, cl, topic, connecting.Done) })
			} else {
				own.Go(func() { w.work(ctx, cl, queue) })
			}
		}
		running.Go(func() {
			own.Wait()
			cl.Close()
		})
	}
	connecting.Wait()
	return w
}

// read ignores errors, as work does, since a waiter that fails is one that is not served.
func (w *waiters) read(ctx context.Context, cl *client.Client, topic string, connected func()) {
	reader, err := cl.NewReader(ctx, client.ReaderConfig{Topics: []string{topic}, From: client.AtOffset(1), OnWait: func(error) {}})
	connected()
	if err != nil {
		return
	}
	defer reader.Close()
	for m, err := range reader.All(ctx) {
		if err == nil && kibibyte.serial(m.Value) >= 0 {
			w.readersServed.Add(1)
		}
	}
}

// work holds its first job until ctx ends, which leaves the others to other workers.
func (w *waiters) work(ctx context.Context, cl *client.Client, queue string) {
	count := sync.OnceFunc(func() { w.workersServed.Add(1) })
	_ = cl.Work(ctx, queue, client.WorkerConfig{OnWait: func(error) {}}, func(context.Context, client.Job) error {
		count()
		<-ctx.Done()
		return nil
	})
}

// BenchmarkScaleLargeMessages has many clients send the largest messages at once, each to a partition of its own, and
// then read them back at once. The second figure of memory includes the first.
func BenchmarkScaleLargeMessages(b *testing.B) {
	clients := scaled(fullLargeClients)
	subject := counted(clients, "clients of 8 MiB messages")
	needSpace(b, 3*int64(clients)*messagesPerClient*int64(largeMessage)/1e9+2)
	eachRound(b, subject, func(c *scaleCluster) {
		c.Start()
		topic, sent := c.newTopic(c.newName(), clients), &sendLog{b: c.b, payloads: largeMessage}
		ctx := c.within(patience)
		var running sync.WaitGroup
		producers := make([]*client.Producer, clients)
		for i := range producers {
			producers[i] = testkit.Must(c.Client().NewProducer(ctx, topic.Name, client.ProducerConfig{}))(c.b)
		}
		for partition, producer := range producers {
			running.Go(func() {
				for range messagesPerClient {
					sent.send(ctx, producer, partition, nil)
				}
				_ = producer.Close(ctx) // The log has each send's outcome.
			})
		}
		running.Wait()
		results.record(failedSends, subject, float64(clients*messagesPerClient-sent.acked()))
		results.record(memory, subject+", sending", c.peakMemory())

		ctx = c.within(patience)
		var unread atomic.Int64
		for partition := range clients {
			cl := c.patientClient(c.Brokers...)
			running.Go(func() { unread.Add(int64(sent.check(ctx, cl, topic.Name, partition))) })
		}
		running.Wait()
		results.record(notReadBack, subject, float64(unread.Load()))
		results.record(memory, subject+", then reading", c.peakMemory())
	})
}
