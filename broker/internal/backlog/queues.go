package backlog

import (
	"cmp"
	"context"
	"math/rand/v2"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"

	"github.com/quire-mq/quire/broker/internal/queue"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/telemetry"
)

const (
	// describeTimeout is how long one scrape may wait on other nodes.
	describeTimeout = 2 * time.Second
	// concurrency bounds the queues that one scrape describes at once.
	concurrency = 16
)

var (
	readyDesc   = queueDesc("ready_messages", "Messages that no worker has and that are not known to wait.")
	leasedDesc  = queueDesc("leased_messages", "Messages that workers have.")
	waitingDesc = queueDesc("waiting_messages",
		"Messages that wait for a retry, behind their key, or to be dead-lettered.")
	deadDesc     = queueDesc("dead_messages", "Dead letters that have not been redriven.")
	oldestDesc   = queueDesc("oldest_seconds", "The age of the oldest message that is not done.")
	blockedDesc  = queueDesc("blocked_keys", "Keys that a message holds up.")
	troubledDesc = queueDesc("troubled", "1 if the queue has work and finishes none, or cannot be counted, else 0.")
	skippedDesc  = queueDesc("skipped_offsets",
		"Offsets that were lost, or removed for their topic's size, before they were done.")
)

func queueDesc(name, help string) *prometheus.Desc {
	return prometheus.NewDesc("quire_broker_queue_"+name, help, []string{"queue"}, nil)
}

// A QueueCollector is a prometheus.Collector of the queues that the broker coordinates.
//
// It reports the description that a client would get, which asks the owners of the queue's partitions. A
// queue whose counts are short or missing is marked as troubled, so that it cannot pass for an empty one.
type QueueCollector struct{ Queues *queue.Service }

// Describe implements prometheus.Collector.
func (c QueueCollector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{
		readyDesc, leasedDesc, waitingDesc, deadDesc, oldestDesc, blockedDesc, troubledDesc, skippedDesc,
	} {
		out <- desc
	}
}

// Collect implements prometheus.Collector.
func (c QueueCollector) Collect(out chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), describeTimeout)
	defer cancel()
	for _, t := range capQueues(c.measure(ctx)) {
		send := func(desc *prometheus.Desc, value float64) {
			out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, t.queue)
		}
		send(troubledDesc, float64(t.troubled))
		// A count that is not known is left out. If it fell to 0 in an outage, it would seem to grow afterwards.
		if t.deadCounted {
			send(deadDesc, float64(t.dead))
		}
		if t.measured {
			send(readyDesc, float64(t.ready))
			send(leasedDesc, float64(t.leased))
			send(waitingDesc, float64(t.waiting))
			send(oldestDesc, t.oldest.Seconds())
			send(skippedDesc, float64(t.skipped))
			send(blockedDesc, float64(t.blocked))
		}
	}
}

func (c QueueCollector) measure(ctx context.Context) []queueTotal {
	names := c.Queues.Coordinated()
	totals := make([]queueTotal, len(names))
	var calls errgroup.Group
	calls.SetLimit(concurrency)
	// The order is random so that it is not always the same queues that time runs out for.
	for _, i := range rand.Perm(len(names)) {
		calls.Go(func() error {
			totals[i] = c.measureQueue(ctx, names[i])
			return nil
		})
	}
	_ = calls.Wait() // A failure is in its queue's total.
	return totals
}

func (c QueueCollector) measureQueue(ctx context.Context, name string) queueTotal {
	if ctx.Err() == nil {
		if d, deadCounted, err := c.Queues.Describe(ctx, name, true); err == nil {
			return totalOf(d, deadCounted)
		}
	}
	return queueTotal{queue: name, troubled: 1}
}

// A queueTotal is what one label stands for: a queue, or all those that are not named.
type queueTotal struct {
	queue    string
	troubled int64
	// deadCounted is true if dead is known, and measured if the other counts are.
	measured, deadCounted                          bool
	ready, leased, waiting, dead, skipped, blocked int64
	oldest                                         time.Duration
}

func totalOf(d *brokerapi.QueueDescription, deadCounted bool) queueTotal {
	t := queueTotal{
		queue: d.Queue.Name, measured: true, deadCounted: deadCounted,
		ready: d.Ready, leased: d.Leased, waiting: d.Waiting, dead: d.Dead, skipped: d.Skipped, blocked: d.BlockedCount,
		oldest: time.Duration(d.OldestMs) * time.Millisecond,
	}
	if d.Note != "" {
		t.troubled = 1
	}
	return t
}

func (t queueTotal) plus(other queueTotal) queueTotal {
	t.troubled += other.troubled
	t.measured = t.measured || other.measured
	t.deadCounted = t.deadCounted || other.deadCounted
	t.ready += other.ready
	t.leased += other.leased
	t.waiting += other.waiting
	t.dead += other.dead
	t.skipped += other.skipped
	t.blocked += other.blocked
	t.oldest = max(t.oldest, other.oldest)
	return t
}

// capQueues keeps the queues with the oldest messages, and then those with most dead
// letters. Names break ties, so that the choice is steady while all is well.
func capQueues(all []queueTotal) []queueTotal {
	return capSeries(all, queueTotal{queue: telemetry.OtherLabel}, queueTotal.plus, func(a, b queueTotal) int {
		return cmp.Or(cmp.Compare(b.oldest, a.oldest), cmp.Compare(b.dead, a.dead), cmp.Compare(a.queue, b.queue))
	})
}
