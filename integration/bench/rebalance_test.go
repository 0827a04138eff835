package bench

import (
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"sync"
	"testing"
	"text/tabwriter"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/testkit"
)

var intervalFlag = flag.Duration("interval", 100*time.Millisecond, "how often each partition gets a message")

const (
	rebalanceTopic      = "rebalance"
	rebalanceGroup      = "rebalance"
	rebalanceMembers    = 20
	rebalancePartitions = 200
	rebalanceTarget     = time.Second
	// rebalanceWindow is the least time for which an event is watched. It is the same with
	// no event, so that the longest pauses can be compared.
	rebalanceWindow = 2 * time.Second
	// sendsPerInterval is how many parts an interval's messages are sent in, to even out the load.
	sendsPerInterval = 10
)

// BenchmarkRebalance measures what a clean join or leave costs a large group: how long it takes to settle, and whether
// the partitions that stay put pause. Only a handled message shows who has a partition, so each time includes up to one
// -interval of waiting for the next.
func BenchmarkRebalance(b *testing.B) {
	if *intervalFlag < time.Millisecond {
		b.Fatal("-interval must be at least 1ms")
	}
	c := startRebalance(b)
	var quiet, joins, leaves []rebalanceOutcome
	for range *roundsFlag {
		quiet = append(quiet, c.watch(func() {}))
		joins = append(joins, c.watch(c.join))
		leaves = append(leaves, c.watch(c.leave))
	}
	handled := c.finish()

	fmt.Printf("\n%d members, %d partitions, a message to each every %v; all %d were handled once and in order\n\n",
		rebalanceMembers, rebalancePartitions, *intervalFlag, handled)
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "EVENT\tROUNDS\tMOVED\tSETTLED, MEDIAN\tLONGEST\tTARGET\tRESULT\tUNMOVED PAUSE, MEDIAN\tLONGEST")
	_, _ = fmt.Fprintln(table, rebalanceRow("none", quiet))
	_, _ = fmt.Fprintln(table, rebalanceRow("join", joins))
	_, _ = fmt.Fprintln(table, rebalanceRow("leave", leaves))
	_ = table.Flush()
	fmt.Println()
	_, longest := spread(slices.Concat(joins, leaves), func(o rebalanceOutcome) int64 { return o.settled.Milliseconds() })
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(longest), "ms-to-settle")
}

func rebalanceRow(event string, outcomes []rebalanceOutcome) string {
	_, moved := spread(outcomes, func(o rebalanceOutcome) int64 { return int64(o.moved) })
	settling := "-\t-\t-\t-"
	if median, longest := spread(outcomes, func(o rebalanceOutcome) int64 { return o.settled.Milliseconds() }); moved > 0 {
		result := "met"
		if longest > rebalanceTarget.Milliseconds() {
			result = "missed"
		}
		settling = fmt.Sprintf("%d ms\t%d ms\t%d ms\t%s", median, longest, rebalanceTarget.Milliseconds(), result)
	}
	median, longest := spread(outcomes, func(o rebalanceOutcome) int64 { return o.pause.Milliseconds() })
	return fmt.Sprintf("%s\t%d\t%d\t%s\t%d ms\t%d ms", event, len(outcomes), moved, settling, median, longest)
}

func spread(outcomes []rebalanceOutcome, measured func(rebalanceOutcome) int64) (median, most int64) {
	figures := make([]int64, len(outcomes))
	for i, o := range outcomes {
		figures[i] = measured(o)
	}
	slices.Sort(figures)
	return figures[len(figures)/2], figures[len(figures)-1]
}

// A rebalanceCluster is a new cluster with a settled group, and messages flowing to it.
type rebalanceCluster struct {
	*quireCluster
	log *deliveryLog
	// ctx ends at the first failure of any goroutine.
	ctx  context.Context
	fail context.CancelCauseFunc

	// The members' ids run from oldest, and each has a function that stops it.
	oldest   int
	members  []func()
	stopLoad func()
	// rounds is how many messages each partition was sent, once the load has stopped.
	rounds uint64
}

func startRebalance(b *testing.B) *rebalanceCluster {
	b.Helper()
	c := &rebalanceCluster{quireCluster: startQuire(b), log: new(deliveryLog), oldest: 1}
	c.ctx, c.fail = context.WithCancelCause(b.Context())
	_, err := c.client.CreateTopic(c.ctx, rebalanceTopic, client.TopicSettings{Partitions: rebalancePartitions})
	testkit.Check(c.b, err)
	producer, err := c.client.NewProducer(c.ctx, rebalanceTopic, client.ProducerConfig{})
	testkit.Check(c.b, err)
	c.stopLoad = c.background(func(ctx context.Context) error { return errors.Join(c.load(ctx, producer), producer.Close(c.ctx)) })
	c.watch(func() {
		for range rebalanceMembers {
			c.join()
		}
	})
	return c
}

// background runs work, and returns the function that ends its context and waits for it.
func (c *rebalanceCluster) background(work func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(c.ctx)
	var wg sync.WaitGroup
	wg.Go(func() {
		if err := work(ctx); err != nil {
			c.fail(err)
		}
	})
	stop = func() { cancel(); wg.Wait() }
	c.b.Cleanup(stop)
	return stop
}

// load sends each partition the numbers from 0, and stops only after a whole round.
func (c *rebalanceCluster) load(ctx context.Context, producer *client.Producer) error {
	ticker := time.NewTicker(*intervalFlag / sendsPerInterval)
	defer ticker.Stop()
	for ; ctx.Err() == nil; c.rounds++ {
		m := client.Message{Value: binary.BigEndian.AppendUint64(nil, c.rounds)}
		for p := range rebalancePartitions {
			if p%(rebalancePartitions/sendsPerInterval) == 0 {
				<-ticker.C
			}
			if err := producer.SendToAsync(c.ctx, p, m, nil); err != nil {
				return err
			}
		}
	}
	return nil
}

func (c *rebalanceCluster) join() {
	// Each member has a client of its own, so that members share no connection.
	id, cl := c.oldest+len(c.members), c.Client()
	consumer, err := cl.NewConsumer(c.ctx, client.ConsumerConfig{Group: rebalanceGroup, Topics: []string{rebalanceTopic}})
	testkit.Check(c.b, err)
	c.members = append(c.members, c.background(func(ctx context.Context) error {
		defer cl.Close()
		err := consumer.Run(ctx, func(_ context.Context, m client.Message) error {
			return c.log.record(id, m.Partition, binary.BigEndian.Uint64(m.Value))
		})
		if errors.Is(err, context.Canceled) {
			err = nil
		}
		return errors.Join(err, consumer.Close())
	}))
}

// leave stops the oldest member, which is the group's leader.
func (c *rebalanceCluster) leave() {
	c.members[0]()
	c.oldest, c.members = c.oldest+1, c.members[1:]
}

// watch causes an event, and waits until the group has settled and the window is over.
func (c *rebalanceCluster) watch(event func()) rebalanceOutcome {
	began := c.log.begin()
	event()
	c.await("the group settles", func() bool { return time.Since(began) >= rebalanceWindow && c.log.even(c.oldest, len(c.members)) })
	return c.log.outcome(began)
}

// finish requires every message to have been handled, and returns how many there were.
func (c *rebalanceCluster) finish() uint64 {
	c.stopLoad()
	c.await("every message is handled", func() bool { return c.log.reached(c.rounds) })
	for len(c.members) > 0 {
		c.leave()
	}
	testkit.Check(c.b, context.Cause(c.ctx))
	return c.rounds * rebalancePartitions
}

func (c *rebalanceCluster) await(what string, holds func() bool) {
	testkit.Until(c.b, what, func() bool { return c.ctx.Err() != nil || holds() })
	testkit.Check(c.b, context.Cause(c.ctx))
}

// A deliveryLog records who handles each partition, and when.
type deliveryLog struct {
	mu         sync.Mutex
	partitions [rebalancePartitions]partitionLog
}

type partitionLog struct {
	next uint64
	// member handled the last message, and has handled all since it took over.
	member         int
	tookOver, last time.Time
	// pause is the longest time between messages since the event began.
	pause time.Duration
}

// A rebalanceOutcome is what one event did to the group.
type rebalanceOutcome struct {
	moved int
	// settled runs from the event until the last partition to move had a message
	// handled by its new member.
	settled time.Duration
	// pause is the longest time between messages in a partition that did not move.
	pause time.Duration
}

// record fails unless a message is its partition's next.
func (l *deliveryLog) record(member, partition int, number uint64) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	t, now := &l.partitions[partition], time.Now()
	if number != t.next {
		return fmt.Errorf("member %d got message %d of partition %d, where %d was due after member %d", member, number, partition, t.next, t.member)
	}
	if member != t.member {
		t.member, t.tookOver = member, now
	}
	t.next, t.last, t.pause = number+1, now, max(t.pause, now.Sub(t.last))
	return nil
}

// begin starts the record of an event.
func (l *deliveryLog) begin() time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i := range l.partitions {
		l.partitions[i].pause = 0
	}
	return time.Now()
}

func (l *deliveryLog) outcome(began time.Time) (o rebalanceOutcome) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, t := range l.partitions {
		if t.tookOver.After(began) {
			o.moved, o.settled = o.moved+1, max(o.settled, t.tookOver.Sub(began))
		} else {
			o.pause = max(o.pause, t.pause, time.Since(t.last))
		}
	}
	return o
}

// even reports whether the n members from first on, and no others, are handling
// the partitions in equal shares.
func (l *deliveryLog) even(first, n int) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	shares := make([]int, n)
	for _, t := range l.partitions {
		if t.member < first {
			return false
		}
		shares[t.member-first]++
	}
	return slices.Max(shares)-slices.Min(shares) <= 1
}

// reached reports whether each partition has had so many messages handled.
func (l *deliveryLog) reached(n uint64) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return !slices.ContainsFunc(l.partitions[:], func(t partitionLog) bool { return t.next != n })
}
