package bench

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/synadia-io/orbit.go/jetstreamext"
	"golang.org/x/sync/errgroup"

	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/testkit"
)

const (
	// natsWindow is the unacknowledged messages of a flood, over all its streams.
	natsWindow = 8000
	// A consumer keeps natsPull messages on their way, and acks every natsAckEvery.
	natsPull     = 8000
	natsAckEvery = 1000
)

// A natsCluster is three JetStream servers, with a connection to each.
type natsCluster struct {
	b       *testing.B
	servers map[string]jetstream.JetStream
	streams int
}

func startNATS(b *testing.B, synced bool) *natsCluster {
	b.Helper()
	binary := build(b, "github.com/nats-io/nats-server/v2")
	routes := []string{procs.ReserveAddr(b), procs.ReserveAddr(b), procs.ReserveAddr(b)}
	syncing := map[bool]string{true: ", sync_interval: always"}[synced]
	c := &natsCluster{b: b, servers: make(map[string]jetstream.JetStream)}
	var last *procs.Process
	for i, route := range routes {
		name, addr, dir := fmt.Sprint("n", i), procs.ReserveAddr(b), b.TempDir()
		config := filepath.Join(dir, "nats.conf")
		testkit.Check(b, os.WriteFile(config, fmt.Appendf(nil,
			"server_name: %s\nlisten: %q\njetstream {store_dir: %q%s}\ncluster {name: bench, listen: %q, routes: [\"nats://%s\"]}\n",
			name, addr, dir, syncing, route, strings.Join(routes, `", "nats://`)), 0o600))
		last = binary.Command(b, "-c", config).Start()
		last.Await("it listens", func() bool {
			conn, err := nats.Connect(addr)
			if err != nil {
				return false
			}
			b.Cleanup(conn.Close)
			c.servers[name], err = jetstream.New(conn, jetstream.WithDefaultTimeout(testkit.Timeout), jetstream.WithPublishAsyncMaxPending(natsWindow))
			return err == nil
		})
	}
	last.Await("it can place three replicas", func() bool {
		ctx, cancel := context.WithTimeout(b.Context(), 2*time.Second)
		defer cancel()
		_, err := c.servers["n0"].CreateStream(ctx, jetstream.StreamConfig{Name: "ready", Replicas: 3})
		return err == nil
	})
	return c
}

// A natsStream is reached through its leader.
type natsStream struct {
	name string
	js   jetstream.JetStream
}

// A natsTopic has a stream for each partition.
type natsTopic struct {
	b       *testing.B
	streams []natsStream
	// sent carries single messages to the goroutine that awaits their acknowledgements.
	sent    chan natsSend
	waiting sync.WaitGroup
}

type natsSend struct {
	ack  jetstream.PubAckFuture
	done func()
}

func (c *natsCluster) create(partitions int) topic {
	t := &natsTopic{b: c.b, streams: make([]natsStream, partitions), sent: make(chan natsSend, natsWindow)}
	var creating errgroup.Group
	creating.SetLimit(16)
	for i := range t.streams {
		c.streams++
		name := fmt.Sprint("s", c.streams)
		creating.Go(func() error {
			stream, err := c.servers["n0"].CreateStream(c.b.Context(), jetstream.StreamConfig{
				Name: name, Replicas: 3, Storage: jetstream.FileStorage, AllowBatchPublish: true,
			})
			if err == nil {
				t.streams[i] = natsStream{name, c.servers[stream.CachedInfo().Cluster.Leader]}
			}
			return err
		})
	}
	testkit.Check(c.b, creating.Wait())
	t.waiting.Go(func() {
		for s := range t.sent {
			select {
			case <-s.ack.Ok():
			case err := <-s.ack.Err():
				reportError(c.b, err)
			}
			s.done()
		}
	})
	return t
}

// flood publishes by fast ingest, with a publisher for each stream.
func (t *natsTopic) flood(p payloads, more func(int64) bool) (count int64) {
	const flow, run = 500, 64
	var mu sync.Mutex
	next := func() (first int64, ok bool) {
		mu.Lock()
		defer mu.Unlock()
		if first, ok = count, more(count); ok {
			count += run
		}
		return first, ok
	}
	var publishing errgroup.Group
	for _, s := range t.streams {
		publishing.Go(func() error {
			publisher, err := jetstreamext.NewFastPublisher(s.js, jetstreamext.FastPublishFlowControl{
				Flow: flow, MaxOutstandingAcks: uint16(natsWindow / flow / len(t.streams)), AckTimeout: testkit.Timeout,
			})
			var payload []byte
			for first, ok := next(); ok && err == nil; first, ok = next() {
				for serial := first; serial < first+run && err == nil; serial++ {
					payload = p.append(payload[:0], serial)
					_, err = publisher.Add(s.name, payload)
				}
			}
			if err == nil {
				_, err = publisher.Close(t.b.Context())
			}
			return err
		})
	}
	testkit.Check(t.b, publishing.Wait())
	return count
}

func (t *natsTopic) send(payload []byte, done func()) {
	s := t.streams[0]
	ack, err := s.js.PublishAsync(s.name, payload, jetstream.WithStallWait(testkit.Timeout))
	if err != nil {
		t.b.Fatal(err)
	}
	t.sent <- natsSend{ack, done}
}

func (t *natsTopic) consume(ctx context.Context, handle func([]byte)) {
	t.pull(ctx, jetstream.AckAllPolicy, natsAckEvery, handle)
}

// work does not wait for its acks to be confirmed.
func (t *natsTopic) work(ctx context.Context, handle func([]byte)) {
	t.pull(ctx, jetstream.AckExplicitPolicy, 1, handle)
}

func (t *natsTopic) pull(ctx context.Context, policy jetstream.AckPolicy, ackEvery int, handle func([]byte)) {
	var reading errgroup.Group
	for _, s := range t.streams {
		reading.Go(func() error {
			consumer, err := s.js.CreateConsumer(ctx, s.name, jetstream.ConsumerConfig{
				Durable: "group", AckPolicy: policy, MaxAckPending: -1, AckWait: testkit.Timeout,
			})
			if err != nil {
				return err
			}
			handled := 0
			session, err := consumer.Consume(func(m jetstream.Msg) {
				handle(m.Data())
				handled++
				if handled%ackEvery == 0 {
					reportError(t.b, m.Ack())
				}
			}, jetstream.PullMaxMessages(natsPull/len(t.streams)), jetstream.PullExpiry(time.Second))
			if err != nil {
				return err
			}
			<-ctx.Done()
			session.Stop()
			<-session.Closed()
			return nil
		})
	}
	reportError(t.b, reading.Wait())
}

func (t *natsTopic) remove() {
	close(t.sent)
	t.waiting.Wait()
	for _, s := range t.streams {
		testkit.Check(t.b, s.js.DeleteStream(t.b.Context(), s.name))
	}
}
