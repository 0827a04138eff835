package guarantees_test

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/testcluster/faultnet"
	"github.com/quire-mq/quire/internal/testkit"
)

// A keyedLoad sends numbered messages for a few keys from each of several producers.
type keyedLoad struct {
	stop context.CancelFunc
	wg   sync.WaitGroup
	// acked counts the messages acknowledged.
	acked atomic.Int64
}

const (
	keyedProducers = 3
	keyCount       = 16
	keyedRounds    = 10_000
)

func (f fixture) startKeyedLoad() *keyedLoad {
	f.t.Helper()
	ctx, stop := context.WithCancel(f.t.Context())
	load := &keyedLoad{stop: stop}
	f.t.Cleanup(load.wg.Wait)
	for id := range keyedProducers {
		producer := testkit.Must(f.Client().NewProducer(ctx, f.topic.Name, client.ProducerConfig{}))(f.t)
		load.wg.Go(func() {
			ticker := time.NewTicker(20 * time.Millisecond)
			defer ticker.Stop()
			for n := 0; n < keyedRounds && ctx.Err() == nil; n++ {
				for key := range keyCount {
					m := client.Message{Key: fmt.Append(nil, key), Value: fmt.Append(nil, id, n)}
					// A failure shows at Close.
					_ = producer.SendAsync(f.t.Context(), m, func(client.Receipt, error) { load.acked.Add(1) })
				}
				<-ticker.C
			}
			if err := producer.Close(f.t.Context()); err != nil && f.t.Context().Err() == nil {
				f.t.Errorf("producer %d: %v", id, err)
			}
		})
	}
	return load
}

// finish stops the load, and returns how many messages it sent.
func (load *keyedLoad) finish() int {
	load.stop()
	load.wg.Wait()
	return int(load.acked.Load())
}

// A testGroup is the members of one group, and a record of what they have handled.
type testGroup struct {
	fixture
	group string

	mu sync.Mutex
	// next is, for each producer and key, the number that should be handled next.
	next map[string]int
	// fresh counts the messages handled for the first time.
	fresh, repeats int
	disorder       error
	// terms holds, for each partition, what each holder was told that it had committed.
	terms   map[int][]*term
	members []*member
}

// A term is one member's hold on a partition, from the offset that it was granted to the last that it committed.
type term struct {
	first, committed int64
}

func (f fixture) newGroup(group string) *testGroup {
	return &testGroup{fixture: f, group: group, next: make(map[string]int), terms: make(map[int][]*term)}
}

func (c *testGroup) handle(m client.Message) {
	var producer, n int
	_, _ = fmt.Sscan(string(m.Value), &producer, &n)
	stream := fmt.Sprintf("producer %d, key %s", producer, m.Key)
	c.mu.Lock()
	defer c.mu.Unlock()
	switch want := c.next[stream]; {
	case n < want:
		c.repeats++
	case n == want:
		c.next[stream]++
		c.fresh++
	case c.disorder == nil:
		c.disorder = fmt.Errorf("%s: message %d, at offset %d of partition %d, came before message %d", stream, n, m.Offset, m.Partition, want)
	}
}

// progress fails the test if a message has overtaken another.
func (c *testGroup) progress() (fresh, repeats int) {
	c.t.Helper()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.disorder != nil {
		c.t.Fatal(c.disorder)
	}
	return c.fresh, c.repeats
}

func (c *testGroup) awaitHandled(messages int) {
	c.t.Helper()
	c.Await("the group has handled the messages", func() error {
		if fresh, _ := c.progress(); fresh < messages {
			return fmt.Errorf("it has handled %d of %d", fresh, messages)
		}
		return nil
	})
}

// awaitCaughtUp waits until the group has handled more than the load had sent.
func (c *testGroup) awaitCaughtUp(load *keyedLoad) {
	c.t.Helper()
	c.awaitHandled(int(load.acked.Load()) + 2*keyedProducers*keyCount)
}

// A member is a consumer in a process of its own.
type member struct {
	*client.Consumer
	host    *faultnet.Host
	process *faultnet.Process
	stop    context.CancelFunc
	done    chan struct{}
	// unfreeze, while it is set, keeps the member from finishing its message.
	unfreeze atomic.Pointer[chan struct{}]
	stuck    atomic.Bool
	// held is guarded by the group's lock.
	held map[int]*term
}

// join adds a member. With CommitManual it waits for each commit, and records the outcome.
func (c *testGroup) join(cfg client.ConsumerConfig) *member {
	c.t.Helper()
	cl, host, process := c.IsolatedClient()
	ctx, stop := context.WithCancel(c.t.Context())
	m := &member{host: host, process: process, stop: stop, done: make(chan struct{}), held: make(map[int]*term)}
	unconfirmed := make(map[int]int64)
	cfg.Group, cfg.Topics = c.group, []string{c.topic.Name}
	cfg.OnGained = func(_ context.Context, gained []client.Cursor) error {
		c.mu.Lock()
		defer c.mu.Unlock()
		for _, cursor := range gained {
			t := &term{max(cursor.Offset, 0), max(cursor.Offset, 0)}
			m.held[cursor.Partition], c.terms[cursor.Partition] = t, append(c.terms[cursor.Partition], t)
		}
		return nil
	}
	cfg.OnLost = func(_ context.Context, lost []client.Cursor, _ bool) error {
		c.mu.Lock()
		defer c.mu.Unlock()
		for _, cursor := range lost {
			delete(m.held, cursor.Partition)
			delete(unconfirmed, cursor.Partition)
		}
		return nil
	}
	m.Consumer = testkit.Must(cl.NewConsumer(ctx, cfg))(c.t)
	c.members = append(c.members, m)
	c.t.Cleanup(func() { <-m.done })
	go func() {
		defer close(m.done)
		err := m.Run(ctx, func(ctx context.Context, message client.Message) error {
			c.handle(message)
			m.freeze(ctx)
			if cfg.Commit == client.CommitManual {
				m.Mark(message)
				unconfirmed[message.Partition] = message.Offset + 1
				if !m.Buffered() {
					c.commit(ctx, m, unconfirmed)
				}
			}
			return nil
		})
		if ctx.Err() == nil {
			c.t.Errorf("a member stopped: %v", err)
		}
	}()
	return m
}

func (m *member) freeze(ctx context.Context) {
	if unfreeze := m.unfreeze.Load(); unfreeze != nil {
		m.stuck.Store(true)
		select {
		case <-*unfreeze:
		case <-ctx.Done():
		}
	}
}

func (c *testGroup) commit(ctx context.Context, m *member, unconfirmed map[int]int64) {
	if m.Commit(ctx) != nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for partition, offset := range unconfirmed {
		m.held[partition].committed = offset
	}
	clear(unconfirmed)
}

func (c *testGroup) leave(m *member) {
	c.t.Helper()
	m.stop()
	<-m.done
	if err := m.Close(); err != nil {
		c.t.Fatal(err)
	}
	c.members = slices.DeleteFunc(c.members, func(other *member) bool { return other == m })
}

func (c *testGroup) kill(m *member) {
	m.process.Crash()
	m.stop()
	c.members = slices.DeleteFunc(c.members, func(other *member) bool { return other == m })
}

func (c *testGroup) holdings(m *member) []int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Sorted(maps.Keys(m.held))
}

// awaitShares waits until the members hold the partitions evenly between them.
func (c *testGroup) awaitShares(members ...*member) {
	c.t.Helper()
	c.Await("the members share the partitions", func() error {
		var all, sizes []int
		for _, m := range members {
			held := c.holdings(m)
			all, sizes = append(all, held...), append(sizes, len(held))
		}
		slices.Sort(all)
		if len(all) != c.topic.Partitions || len(slices.Compact(all)) != c.topic.Partitions || slices.Max(sizes)-slices.Min(sizes) > 1 {
			return fmt.Errorf("they hold %v", sizes)
		}
		return nil
	})
}

// checkTerms checks that each holder of a partition began at or after all that
// earlier ones were told they had committed. A confirmed commit that was lost
// would break that, and so would one accepted from a member that had been replaced.
func (c *testGroup) checkTerms() (confirmed int64) {
	c.t.Helper()
	c.mu.Lock()
	defer c.mu.Unlock()
	for partition, terms := range c.terms {
		var reached int64
		for _, t := range terms {
			if t.committed == t.first {
				continue
			}
			if t.first < reached {
				c.t.Errorf("partition %d: one member committed up to %d, and another from %d to %d", partition, reached, t.first, t.committed)
			}
			reached, confirmed = t.committed, confirmed+t.committed-t.first
		}
	}
	return confirmed
}
