package backlog

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/quire-mq/quire/broker/internal/queue"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/telemetry"
)

const (
	// describeTimeout is how long a measurement may wait on other nodes.
	describeTimeout = 2 * time.Second
	// concurrency is how many batches the queues are described in. A partition that is slow to answer holds up only the
	// batches that ask about it.
	concurrency = 16
	// deadLetteringWindow is how long a queue counts as dead-lettering after its dead letters have grown.
	deadLetteringWindow = 10 * time.Minute
)

var (
	readyDesc   = queueDesc("ready_messages", "Messages that no worker has and that are not known to wait.")
	leasedDesc  = queueDesc("leased_messages", "Messages that workers have.")
	waitingDesc = queueDesc("waiting_messages",
		"Messages that wait for a retry, behind their key, or to be dead-lettered.")
	deadDesc          = queueDesc("dead_messages", "Dead letters that have not been redriven.")
	deadLetteringDesc = queueDesc("dead_lettering",
		"1 if this broker has seen the queue's dead letters grow in the last 10 minutes, else 0.")
	oldestDesc   = queueDesc("oldest_seconds", "The age of the oldest message that is not done.")
	blockedDesc  = queueDesc("blocked_keys", "Keys that a message holds up.")
	troubledDesc = queueDesc("troubled", "1 if the queue has work and finishes none, or cannot be counted, else 0.")
	pausedDesc   = queueDesc("paused", "1 if the queue is paused, else 0.")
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
type QueueCollector struct {
	Queues *queue.Service

	measurer measurer[queueTotal]
	// dead follows each queue's dead letters, by its name. It belongs to the measurement that is running.
	dead map[string]growth
}

// Describe implements prometheus.Collector.
func (c *QueueCollector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{
		readyDesc, leasedDesc, waitingDesc, deadDesc, deadLetteringDesc, oldestDesc, blockedDesc, troubledDesc, skippedDesc,
		pausedDesc,
	} {
		out <- desc
	}
}

// Collect implements prometheus.Collector.
func (c *QueueCollector) Collect(out chan<- prometheus.Metric) {
	totals, elapsed := c.measurer.get(c.Queues.Clock.Now, c.measure)
	for _, t := range totals {
		if t.oldest > 0 {
			t.oldest += elapsed
		}
		send := func(desc *prometheus.Desc, value float64) {
			out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, t.queue)
		}
		send(troubledDesc, float64(t.troubled))
		send(deadLetteringDesc, float64(bit(t.deadLettering)))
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
			send(pausedDesc, float64(t.paused))
		}
	}
}

func (c *QueueCollector) measure(now int64) []queueTotal {
	names := c.Queues.Coordinated()
	described := c.describe(names, now)
	totals, dead := make([]queueTotal, len(names)), make(map[string]growth, len(names))
	for i, name := range names {
		totals[i], dead[name] = queueTotal{queue: name, troubled: 1}, c.dead[name]
		if d := described[name]; d != nil {
			totals[i] = totalOf(d.QueueDescription, d.DeadCounted)
		}
		if totals[i].deadCounted {
			dead[name] = dead[name].after(totals[i].dead, now)
		}
		totals[i].deadLettering = dead[name].grewWithin(deadLetteringWindow, now)
	}
	c.dead = dead
	return capQueues(totals)
}

// describe leaves out a queue that this broker no longer coordinates. It reorders the names.
func (c *QueueCollector) describe(names []string, now int64) map[string]*queue.Description {
	ctx, cancel := context.WithTimeout(context.Background(), c.Queues.Mirror.ShortenInTests(describeTimeout))
	defer cancel()
	// The order is random so that it is not always the same queues that time runs out for.
	rand.Shuffle(len(names), func(i, j int) { names[i], names[j] = names[j], names[i] })
	var batches [concurrency][]*queue.Description
	var calls sync.WaitGroup
	for i := range batches {
		if some := names[i*len(names)/concurrency : (i+1)*len(names)/concurrency]; len(some) > 0 {
			calls.Go(func() { batches[i] = c.Queues.DescribeCoordinated(ctx, some, now) })
		}
	}
	calls.Wait()
	described := make(map[string]*queue.Description, len(names))
	for _, d := range slices.Concat(batches[:]...) {
		described[d.Queue.Name] = d
	}
	return described
}

// A queueTotal is what one label stands for: a queue, or all those that are not named.
type queueTotal struct {
	queue         string
	troubled      int64
	deadLettering bool
	// deadCounted is true if dead is known, and measured if the other counts are.
	measured, deadCounted                                  bool
	ready, leased, waiting, dead, skipped, blocked, paused int64
	oldest                                                 time.Duration
}

func totalOf(d *brokerapi.QueueDescription, deadCounted bool) queueTotal {
	t := queueTotal{
		queue: d.Queue.Name, measured: true, deadCounted: deadCounted,
		ready: d.Ready, leased: d.Leased, waiting: d.Waiting, dead: d.Dead, skipped: d.Skipped, blocked: d.BlockedCount,
		oldest: time.Duration(d.OldestMs) * time.Millisecond, paused: bit(d.Queue.Paused),
	}
	if d.Note != "" {
		t.troubled = 1
	}
	return t
}

func (t queueTotal) plus(other queueTotal) queueTotal {
	t.troubled += other.troubled
	t.deadLettering = t.deadLettering || other.deadLettering
	t.measured = t.measured || other.measured
	t.deadCounted = t.deadCounted || other.deadCounted
	t.ready += other.ready
	t.leased += other.leased
	t.waiting += other.waiting
	t.dead += other.dead
	t.skipped += other.skipped
	t.blocked += other.blocked
	t.paused += other.paused
	t.oldest = max(t.oldest, other.oldest)
	return t
}

// capQueues keeps the queues that are dead-lettering, then those with the oldest messages, and then those with most
// dead letters. Names break ties, so that the choice is steady while all is well.
func capQueues(all []queueTotal) []queueTotal {
	return capSeries(all, queueTotal{queue: telemetry.OtherLabel}, queueTotal.plus, func(a, b queueTotal) int {
		return cmp.Or(trueFirst(a.deadLettering, b.deadLettering),
			cmp.Compare(b.oldest, a.oldest), cmp.Compare(b.dead, a.dead), cmp.Compare(a.queue, b.queue))
	})
}
