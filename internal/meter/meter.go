// Package meter holds what the roles' metrics have in common: how requests are
// timed, and how labels that users name are kept few.
package meter

import (
	"context"
	"time"

	"github.com/apache/thrift/lib/go/thrift"
	"github.com/prometheus/client_golang/prometheus"
)

const (
	// Named is how many of a metric's series may bear the names of topics or groups.
	Named = 500
	// Other labels the one series that stands for all the rest. No name can be spelt so.
	Other = "(other)"
)

// Requests is a histogram of the time that each method of a service takes.
type Requests struct{ *prometheus.HistogramVec }

// NewRequests returns a histogram whose name begins with prefix.
func NewRequests(prefix string) Requests {
	return Requests{prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name:    prefix + "request_duration_seconds",
		Help:    "Time to answer a request, with any wait that it asks for.",
		Buckets: prometheus.ExponentialBuckets(0.00025, 2, 18),
	}, []string{"method"})}
}

// Time is a thrift.ProcessorMiddleware. It sees only the service's own methods,
// so a caller cannot make labels up.
func (r Requests) Time(method string, next thrift.TProcessorFunction) thrift.TProcessorFunction {
	return thrift.WrappedTProcessorFunction{Wrapped: func(ctx context.Context, seq int32, in, out thrift.TProtocol) (bool, thrift.TException) {
		began := time.Now()
		ok, err := next.Process(ctx, seq, in, out)
		r.WithLabelValues(method).Observe(time.Since(began).Seconds())
		return ok, err
	}}
}
