package access

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// metrics have no label for the token, since there is no bound on those.
type metrics struct {
	noToken, unknownToken, revokedToken, forbidden, overRate prometheus.Counter
	produceWait, consumeWait                                 prometheus.Counter
}

func newMetrics(registerer prometheus.Registerer) metrics {
	factory := promauto.With(registerer)
	denied := factory.NewCounterVec(prometheus.CounterOpts{
		Name: "quire_broker_denied_calls_total",
		Help: "Calls refused because of the caller's token, by reason.",
	}, []string{"reason"})
	throttled := factory.NewCounterVec(prometheus.CounterOpts{
		Name: "quire_broker_throttled_seconds_total",
		Help: "Time that calls have waited for their tokens' rates, by direction.",
	}, []string{"direction"})
	return metrics{
		noToken:      denied.WithLabelValues("no_token"),
		unknownToken: denied.WithLabelValues("unknown_token"),
		revokedToken: denied.WithLabelValues("revoked_token"),
		forbidden:    denied.WithLabelValues("forbidden"),
		overRate:     denied.WithLabelValues("over_rate"),
		produceWait:  throttled.WithLabelValues("produce"),
		consumeWait:  throttled.WithLabelValues("consume"),
	}
}
