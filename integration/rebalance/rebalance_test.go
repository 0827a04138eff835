// Package rebalance measures, on real server processes, what a clean join or leave
// costs a large group: how long it takes to settle, and whether the partitions that
// stay put pause. A time over its target is reported and is no failure; a lost,
// repeated or reordered message is.
//
// Only a handled message shows who has a partition, so each time includes up to
// one -interval of waiting for the next.
package rebalance

import (
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"text/tabwriter"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/backoff"
)

var interval = flag.Duration("interval", 100*time.Millisecond, "how often each partition gets a message")

const (
	topic, group        = "rebalance", "rebalance"
	members, partitions = 20, 200
	target              = time.Second
	// window is the least time for which an event is watched. It is the same with
	// no event, so that the longest pauses can be compared.
	window = 2 * time.Second
	// turns is how many parts an interval's messages are sent in, to even out the load.
	turns = 10
)

func BenchmarkCleanJoinAndLeave(b *testing.B) {
	if *interval < time.Millisecond {
		b.Fatal("-interval must be at least 1ms")
	}
	r := newRig(b)
	var quiet, joins, leaves []outcome
	for b.Loop() {
		quiet = append(quiet, r.watch(func() {}))
		joins = append(joins, r.watch(r.join))
		leaves = append(leaves, r.watch(r.leave))
	}
	handled := r.finish()

	fmt.Printf("\n%d members, %d partitions, a message to each every %v; all %d were handled once and in order\n\n", members, partitions, *interval, handled)
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "EVENT\tROUNDS\tMOVED\tSETTLED, MEDIAN\tLONGEST\tTARGET\tRESULT\tUNMOVED PAUSE, MEDIAN\tLONGEST")
	_, _ = fmt.Fprintln(table, row("none", quiet))
	_, _ = fmt.Fprintln(table, row("join", joins))
	_, _ = fmt.Fprintln(table, row("leave", leaves))
	_ = table.Flush()
	fmt.Println()
	_, longest := spread(slices.Concat(joins, leaves), func(o outcome) int64 { return o.settled.Milliseconds() })
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(longest), "ms-to-settle")
}

func row(event string, outcomes []outcome) string {
	_, moved := spread(outcomes, func(o outcome) int64 { return int64(o.moved) })
	settling := "-\t-\t-\t-"
	if median, longest := spread(outcomes, func(o outcome) int64 { return o.settled.Milliseconds() }); moved > 0 {
		result := "met"
		if longest > target.Milliseconds() {
			result = "missed"
		}
		settling = fmt.Sprintf("%d ms\t%d ms\t%d ms\t%s", median, longest, target.Milliseconds(), result)
	}
	median, longest := spread(outcomes, func(o outcome) int64 { return o.pause.Milliseconds() })
	return fmt.Sprintf("%s\t%d\t%d\t%s\t%d ms\t%d ms", event, len(outcomes), moved, settling, median, longest)
}

func spread(outcomes []outcome, figure func(outcome) int64) (median, most int64) {
	figures := make([]int64, len(outcomes))
	for i, o := range outcomes {
		figures[i] = figure(o)
	}
	slices.Sort(figures)
	return figures[len(figures)/2], figures[len(figures)-1]
}

// A rig is a new cluster with a settled group, and messages flowing to it.
type rig struct {
	b       *testing.B
	brokers []string
	log     *logbook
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

func newRig(b *testing.B) *rig {
	b.Helper()
	r := &rig{b: b, log: new(logbook), oldest: 1}
	r.ctx, r.fail = context.WithCancelCause(b.Context())
	quire, err := procs.Build(b.TempDir())
	r.check(err)
	cluster := quire.NewCluster(b, 3, 3, 2)
	for _, n := range cluster.Bookies {
		n.Args = append(n.Args, "--segment-size", "64MiB") // the default, which tests lower
	}
	r.brokers = strings.Split(procs.Addrs(cluster.Start().Brokers), ",")

	c := r.connect()
	_, err = c.CreateTopic(r.ctx, topic, client.TopicSettings{Partitions: partitions})
	r.check(err)
	producer, err := c.NewProducer(r.ctx, topic, client.ProducerConfig{})
	r.check(err)
	r.stopLoad = r.start(func(ctx context.Context) error { return errors.Join(r.load(ctx, producer), producer.Close(r.ctx)) })
	r.watch(func() {
		for range members {
			r.join()
		}
	})
	return r
}

// connect makes a client, so that members share no connection.
func (r *rig) connect() *client.Client {
	c, err := client.New(client.Config{Brokers: r.brokers})
	r.check(err)
	r.b.Cleanup(c.Close)
	return c
}

// start runs work, and returns the function that ends its context and waits for it.
func (r *rig) start(work func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(r.ctx)
	var wg sync.WaitGroup
	wg.Go(func() {
		if err := work(ctx); err != nil {
			r.fail(err)
		}
	})
	stop = func() { cancel(); wg.Wait() }
	r.b.Cleanup(stop)
	return stop
}

// load sends each partition the numbers from 0, and stops only after a whole round.
func (r *rig) load(ctx context.Context, producer *client.Producer) error {
	ticker := time.NewTicker(*interval / turns)
	defer ticker.Stop()
	for ; ctx.Err() == nil; r.rounds++ {
		m := client.Message{Value: binary.BigEndian.AppendUint64(nil, r.rounds)}
		for p := range partitions {
			if p%(partitions/turns) == 0 {
				<-ticker.C
			}
			if err := producer.SendToAsync(r.ctx, p, m, nil); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r *rig) join() {
	id, c := r.oldest+len(r.members), r.connect()
	consumer, err := c.NewConsumer(r.ctx, client.ConsumerConfig{Group: group, Topics: []string{topic}})
	r.check(err)
	r.members = append(r.members, r.start(func(ctx context.Context) error {
		defer c.Close()
		err := consumer.Run(ctx, func(_ context.Context, m client.Message) error {
			return r.log.record(id, m.Partition, binary.BigEndian.Uint64(m.Value))
		})
		if errors.Is(err, context.Canceled) {
			err = nil
		}
		return errors.Join(err, consumer.Close())
	}))
}

// leave stops the oldest member, which is the group's leader.
func (r *rig) leave() {
	r.members[0]()
	r.oldest, r.members = r.oldest+1, r.members[1:]
}

// watch causes an event, and waits until the group has settled and the window is over.
func (r *rig) watch(event func()) outcome {
	began := r.log.begin()
	event()
	r.await("the group settles", func() bool { return time.Since(began) >= window && r.log.even(r.oldest, len(r.members)) })
	return r.log.outcome(began)
}

// finish requires every message to have been handled, and returns how many there were.
func (r *rig) finish() uint64 {
	r.stopLoad()
	r.await("every message is handled", func() bool { return r.log.reached(r.rounds) })
	for len(r.members) > 0 {
		r.leave()
	}
	r.check(context.Cause(r.ctx))
	return r.rounds * partitions
}

func (r *rig) await(what string, holds func() bool) {
	ctx, cancel := context.WithTimeoutCause(r.ctx, procs.Patience, errors.New("gave up waiting until "+what))
	defer cancel()
	for ctx.Err() == nil && !holds() {
		backoff.Sleep(ctx, 20*time.Millisecond)
	}
	r.check(context.Cause(ctx))
}

func (r *rig) check(err error) {
	r.b.Helper()
	if err != nil {
		r.b.Fatal(err)
	}
}
