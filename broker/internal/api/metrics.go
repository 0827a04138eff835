package api

import (
	"context"
	"errors"

	"github.com/apache/thrift/lib/go/thrift"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/telemetry"
)

// Measured has a processor time its requests and count those that fail, unless
// the registerer is nil.
func Measured(processor thrift.TProcessor, registerer prometheus.Registerer) thrift.TProcessor {
	if registerer == nil {
		return processor
	}
	requests := telemetry.NewRequestTimer("quire_broker_")
	registerer.MustRegister(requests)
	failures := promauto.With(registerer).NewCounterVec(prometheus.CounterOpts{
		Name: "quire_broker_failed_requests_total",
		Help: "Requests that failed as a whole, by the error's code.",
	}, []string{"method", "code"})

	count := func(method string, next thrift.TProcessorFunction) thrift.TProcessorFunction {
		return thrift.WrappedTProcessorFunction{Wrapped: func(ctx context.Context, seq int32, in, out thrift.TProtocol) (bool, thrift.TException) {
			ok, err := next.Process(ctx, seq, in, out)
			if err != nil {
				// Handlers return only faults, so anything else is a request that cannot be decoded.
				code := fault.Invalid
				if refusal, is := errors.AsType[*fault.Error](err); is {
					code = refusal.Code
				}
				failures.WithLabelValues(method, fault.Label(code)).Inc()
			}
			return ok, err
		}}
	}
	return thrift.WrapProcessor(processor, requests.Middleware, count)
}
