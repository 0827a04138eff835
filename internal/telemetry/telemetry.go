// Package telemetry holds what the roles' Prometheus metrics have in common: the timing of requests,
// and the bound on how many series carry names that users choose.
package telemetry

import (
	"context"
	"maps"
	"sync"
	"time"

	"github.com/apache/thrift/lib/go/thrift"
	"github.com/prometheus/client_golang/prometheus"
)

const (
	// MaxNamedSeries is how many of a metric's series may be labelled with the name of a topic or group.
	MaxNamedSeries = 500
	// OtherLabel labels the one series that sums all the rest. It is not a valid name, so it collides with none.
	OtherLabel = "(other)"
)

// Named keeps the counters of each name, such as a topic's, until they are pruned. The names that are too many to have
// their own label share OtherLabel's. The zero value is empty, and it is safe for concurrent use.
type Named[Counters any] struct {
	mu      sync.Mutex
	byLabel map[string]*Counters
	named   int
}

// Of returns a name's counters. If there are none, it makes them with a function that is given their label.
func (n *Named[Counters]) Of(name string, create func(label string) *Counters) *Counters {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.byLabel == nil {
		n.byLabel = make(map[string]*Counters)
	}
	switch {
	case n.byLabel[name] != nil:
	case n.named < MaxNamedSeries:
		n.named++
	default:
		name = OtherLabel
	}
	if n.byLabel[name] == nil {
		n.byLabel[name] = create(name)
	}
	return n.byLabel[name]
}

// Prune frees the labels of the names that no longer exist, and returns them.
func (n *Named[Counters]) Prune(exists func(name string) bool) (freed []string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for name := range n.byLabel {
		if name != OtherLabel && !exists(name) {
			delete(n.byLabel, name)
			n.named--
			freed = append(freed, name)
		}
	}
	return freed
}

// All returns the counters by their labels.
func (n *Named[Counters]) All() map[string]*Counters {
	n.mu.Lock()
	defer n.mu.Unlock()
	return maps.Clone(n.byLabel)
}

// A RequestTimer is a histogram of the time that each method of a service takes.
type RequestTimer struct{ *prometheus.HistogramVec }

// NewRequestTimer returns a histogram whose name begins with prefix.
func NewRequestTimer(prefix string) RequestTimer {
	return RequestTimer{prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name:    prefix + "request_duration_seconds",
		Help:    "Time to answer a request, with any wait that it asks for.",
		Buckets: prometheus.ExponentialBuckets(0.00025, 2, 18),
	}, []string{"method"})}
}

// Middleware is a thrift.ProcessorMiddleware that times each call. It wraps only the service's own
// methods, so a caller cannot invent labels.
func (r RequestTimer) Middleware(method string, next thrift.TProcessorFunction) thrift.TProcessorFunction {
	timed := func(ctx context.Context, seq int32, in, out thrift.TProtocol) (bool, thrift.TException) {
		began := time.Now()
		ok, err := next.Process(ctx, seq, in, out)
		r.WithLabelValues(method).Observe(time.Since(began).Seconds())
		return ok, err
	}
	return thrift.WrappedTProcessorFunction{Wrapped: timed}
}
