package queue

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/quire-mq/quire/broker/internal/queue/internal/dispatch"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/telemetry"
)

// Metrics count and time the attempts of the queues that a broker coordinates. Package backlog measures what they hold.
type Metrics struct {
	attempts         *prometheus.CounterVec
	waiting, running *prometheus.HistogramVec
	// A queue keeps its observer until it is deleted, so that a new coordinator on this broker resets no counter.
	observers telemetry.Named[observer]
}

// NewMetrics registers the metrics, unless the registerer is nil.
func NewMetrics(registerer prometheus.Registerer) *Metrics {
	factory := promauto.With(registerer)
	histogram := func(name, help string) *prometheus.HistogramVec {
		// The buckets go from 4 ms to over 4 hours.
		opts := prometheus.HistogramOpts{Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(0.004, 4, 12)}
		return factory.NewHistogramVec(opts, []string{"queue"})
	}
	return &Metrics{
		attempts: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "quire_broker_queue_attempts_total", Help: "Attempts that have ended, by their outcome.",
		}, []string{"queue", "outcome"}),
		waiting: histogram("quire_broker_queue_wait_duration_seconds",
			"Time from when a message was stored until it was leased for its first attempt."),
		running: histogram("quire_broker_queue_run_duration_seconds",
			"Time from an attempt's lease to its end, unless it was handed back."),
	}
}

func (m *Metrics) observer(queue string) *observer {
	return m.observers.Of(queue, func(label string) *observer {
		o := &observer{waiting: m.waiting.WithLabelValues(label), running: m.running.WithLabelValues(label)}
		for outcome := range dispatch.Outcomes {
			o.attempts[outcome] = m.attempts.WithLabelValues(label, outcome.String())
		}
		return o
	})
}

// prune drops the series of deleted queues.
func (m *Metrics) prune(state *meta.State) {
	for _, queue := range m.observers.Prune(func(name string) bool { return state.QueueNamed(name) != nil }) {
		m.attempts.DeletePartialMatch(prometheus.Labels{"queue": queue})
		m.waiting.DeleteLabelValues(queue)
		m.running.DeleteLabelValues(queue)
	}
}

// An observer is the dispatch.Observer of one label.
type observer struct {
	attempts         [dispatch.Outcomes]prometheus.Counter
	waiting, running prometheus.Observer
}

func (o *observer) Began(waited time.Duration) { o.waiting.Observe(waited.Seconds()) }

func (o *observer) Ended(outcome dispatch.Outcome, ran time.Duration) {
	o.attempts[outcome].Inc()
	if outcome != dispatch.Released {
		o.running.Observe(ran.Seconds())
	}
}
