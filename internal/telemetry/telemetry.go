// Package telemetry holds what the roles' Prometheus metrics have in common: the timing of requests,
// and the bound on how many series carry names that users choose.
package telemetry

import (
	"context"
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
