// Package depth exports what each queue holds, when a broker is scraped.
//
// A broker answers for the queues that it coordinates, with the description that a
// client would get. That asks the owners of the queue's partitions, and a scrape has
// only so long for them. A queue whose counts are short or missing is marked as
// troubled, so that it cannot pass for an empty one. Between scrapes nothing is done.
package depth

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"

	"github.com/quire-mq/quire/broker/internal/api"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	// describeTime is how long one scrape may wait on other nodes.
	describeTime = 2 * time.Second
	// concurrency bounds the queues that one scrape describes at once.
	concurrency = 16
)

// A Collector is a prometheus.Collector.
type Collector struct {
	broker *api.Handler

	ready, leased, waiting, dead, oldest, skipped, blocked, troubled *prometheus.Desc
}

// NewCollector returns the collector of the queues that a broker coordinates.
func NewCollector(broker *api.Handler) *Collector {
	gauge := func(name, help string) *prometheus.Desc {
		return prometheus.NewDesc("quire_broker_queue_"+name, help, []string{"queue"}, nil)
	}
	return &Collector{
		broker:   broker,
		ready:    gauge("ready_messages", "Messages that no worker has and that are not known to wait."),
		leased:   gauge("leased_messages", "Messages that workers have."),
		waiting:  gauge("waiting_messages", "Messages that wait for a retry, behind their key, or to be dead-lettered."),
		dead:     gauge("dead_messages", "Dead letters that have not been redriven."),
		oldest:   gauge("oldest_seconds", "The age of the oldest message that is not done."),
		skipped:  gauge("skipped_offsets", "Offsets that were lost, or removed for their topic's size, before they were done."),
		blocked:  gauge("blocked_keys", "Keys that a message holds up."),
		troubled: gauge("troubled", "1 if the queue has work and finishes none, or cannot be counted, else 0."),
	}
}

// Describe implements prometheus.Collector.
func (c *Collector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{c.ready, c.leased, c.waiting, c.dead, c.oldest, c.skipped, c.blocked, c.troubled} {
		out <- desc
	}
}

// Collect implements prometheus.Collector.
func (c *Collector) Collect(out chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), describeTime)
	defer cancel()
	for _, t := range capped(c.measure(ctx)) {
		send := func(desc *prometheus.Desc, value float64) {
			out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, t.queue)
		}
		send(c.troubled, float64(t.troubled))
		// A count that fell to 0 in an outage would seem to grow when that ended.
		if t.deadCounted {
			send(c.dead, float64(t.dead))
		}
		if t.measured {
			send(c.ready, float64(t.ready))
			send(c.leased, float64(t.leased))
			send(c.waiting, float64(t.waiting))
			send(c.oldest, t.oldest.Seconds())
			send(c.skipped, float64(t.skipped))
			send(c.blocked, float64(t.blocked))
		}
	}
}

func (c *Collector) measure(ctx context.Context) []total {
	var queues []*metaapi.Queue
	c.broker.Mirror.View(func(s *meta.State) { queues = s.Queues() })
	queues = slices.DeleteFunc(queues, func(q *metaapi.Queue) bool { return c.broker.Queues.Get(q.ID) == nil })

	totals := make([]total, len(queues))
	var group errgroup.Group
	group.SetLimit(concurrency)
	// The order is random so that it is not always the same queues that time runs out for.
	for _, i := range rand.Perm(len(queues)) {
		group.Go(func() error {
			totals[i] = c.describe(ctx, queues[i].Name)
			return nil
		})
	}
	_ = group.Wait() // A failure is in its queue's total.
	return totals
}

func (c *Collector) describe(ctx context.Context, queue string) total {
	if ctx.Err() == nil {
		if d, deadCounted, err := c.broker.MeasureQueue(ctx, queue); err == nil {
			return totalOf(d, deadCounted)
		}
	}
	return total{queue: queue, troubled: 1}
}
