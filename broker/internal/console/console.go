// Package console serves a broker's web console: a page, and the JSON that it polls.
//
// It only reads. Who may see what is left to the guarded broker API, which every
// route calls first; the metadata mirror only adds to what that has allowed.
// Every reply is one page of its list. Offsets and ids are JSON strings, since
// JavaScript's numbers have 53 bits.
package console

import (
	"maps"
	"net/http"
	"slices"

	"golang.org/x/sync/semaphore"

	"github.com/quire-mq/quire/broker/internal/partition"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/meta"
)

// concurrency bounds the requests being worked on, each of which may unpack a whole batch.
const concurrency = 8

// A Console is an http.Handler.
type Console struct {
	broker     brokerapi.Broker
	mirror     *meta.Mirror
	partitions *partition.Set

	turns *semaphore.Weighted
	mux   *http.ServeMux
}

// New returns the console of a broker, whose API must be the guarded one.
func New(broker brokerapi.Broker, mirror *meta.Mirror, partitions *partition.Set) *Console {
	c := &Console{broker: broker, mirror: mirror, partitions: partitions, turns: semaphore.NewWeighted(concurrency), mux: http.NewServeMux()}
	for pattern, handler := range c.routes() {
		c.mux.Handle(pattern, handler)
	}
	return c
}

func (c *Console) routes() map[string]http.HandlerFunc {
	return map[string]http.HandlerFunc{
		"GET /{$}":                serveAsset,
		"GET /assets/{file}":      serveAsset,
		"GET /api/cluster":        answer(c, c.cluster),
		"GET /api/topics":         answer(c, c.topics),
		"GET /api/topics/{topic}": answer(c, c.topic),
		"GET /api/groups":         answer(c, c.groups),
		"GET /api/groups/{group}": answer(c, c.group),
		"GET /api/queues":         answer(c, c.queues),
		"GET /api/queues/{queue}": answer(c, c.queue),

		"GET /api/topics/{topic}/partitions/{partition}":          answer(c, c.partition),
		"GET /api/topics/{topic}/partitions/{partition}/messages": answer(c, c.messages),
	}
}

// Routes lists the patterns served, so that a test can try the lock on each.
func (c *Console) Routes() []string { return slices.Sorted(maps.Keys(c.routes())) }

func (c *Console) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	confine(w.Header())
	if rebound(r) {
		http.Error(w, "without TLS the console answers only to localhost or a loopback address", http.StatusMisdirectedRequest)
		return
	}
	c.mux.ServeHTTP(w, r)
}
