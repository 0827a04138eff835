package access

import (
	"cmp"
	"context"
	"math"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/time/rate"

	"github.com/quire-mq/quire/broker/internal/api"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
)

// leastHold is how long a read over its rate is held even if it asked for no wait,
// so that its client does not spin. A client takes twice as long for trouble.
const leastHold = 500 * time.Millisecond

// A write that is held back takes room that its server has for all clients, so those
// held have only a small share of it. Each counts for more than its bytes, which
// bounds their number too.
const (
	holdingBytes = 16 << 20
	heldCall     = 8 << 10
	heldItem     = 64
)

// A meter counts one token's bytes in one direction. It saves up a second's worth,
// and goes into debt: a call waits only for the bytes of those before it. So a
// message of any size gets through, and a read can be counted once it is done.
type meter struct{ limiter *rate.Limiter }

func newMeter(perSecond int64) meter {
	return meter{rate.NewLimiter(rate.Limit(perSecond), int(min(perSecond, math.MaxInt32)))}
}

// charge counts bytes, and returns how long the earlier ones will take to pay for.
func (m meter) charge(now time.Time, bytes int) time.Duration {
	debt := m.limiter.ReserveN(now, 0).DelayFrom(now)
	// A limiter lends no more than its burst at a time.
	for burst := m.limiter.Burst(); bytes > 0; bytes -= burst {
		m.limiter.ReserveN(now, min(bytes, burst))
	}
	return debt
}

// meters holds those of the tokens that have rates and have used this broker.
type meters struct {
	mu  sync.Mutex
	all map[meterKey]meter
}

type meterKey struct {
	hash      string
	direction right
}

func (m *meters) of(t *metaapi.Token, direction right, perSecond int64) meter {
	m.mu.Lock()
	defer m.mu.Unlock()
	key := meterKey{t.Hash, direction}
	found, ok := m.all[key]
	if !ok {
		found = newMeter(perSecond)
		m.all[key] = found
	}
	return found
}

// hold waits, for less time if the token is revoked or the caller goes.
func (g *Guard) hold(ctx context.Context, t *metaapi.Token, d time.Duration, waited prometheus.Counter) error {
	if d <= 0 {
		return nil
	}
	began := time.Now()
	bounded, cancel := context.WithTimeout(ctx, d)
	defer cancel()
	rpcserver.Park(ctx, func() { _ = g.mirror.Await(bounded, func(s *meta.State) bool { return g.revoked(s, t) }) })
	waited.Add(time.Since(began).Seconds())
	if ctx.Err() != nil {
		return fault.New(fault.Unavailable, "the connection ended while the call waited for its token's rate")
	}
	return g.confirm(t)
}

// paceWrite holds a write back for its token's rate. An ordered call keeps its
// place meanwhile, so the rest of the flood waits in the client's memory.
func paceWrite[Item any](ctx context.Context, g *Guard, t *metaapi.Token, items []Item, size func(Item) int) error {
	if t.ProduceRate == 0 {
		return nil
	}
	m, bytes := g.meters.of(t, produce, t.ProduceRate), total(items, size)
	debt := m.charge(time.Now(), 0)
	if debt > 0 {
		weight := int64(heldCall + heldItem*len(items) + bytes)
		if !g.holding.TryAcquire(weight) {
			g.metrics.overRate.Inc()
			return fault.New(fault.OverRate, "token %q is over its rate of %d bytes a second", t.Name, t.ProduceRate)
		}
		defer g.holding.Release(weight)
	}
	m.charge(time.Now(), bytes)
	return g.hold(ctx, t, debt, g.metrics.produceWait)
}

// paceRead is pace for a fetch.
func (g *Guard) paceRead(
	ctx context.Context, t *metaapi.Token, request *brokerapi.FetchRequest, read func(*brokerapi.FetchRequest) (int, error),
) error {
	if t.ConsumeRate == 0 || request == nil || len(request.Positions) == 0 {
		_, err := read(request)
		return err
	}
	return g.pace(ctx, t, request.WaitMs, func(waitMs int32) (int, error) {
		paced := *request
		// Small reads keep the flow even.
		paced.WaitMs, paced.MaxBytes = waitMs, int32(min(int64(cmp.Or(paced.MaxBytes, api.DefaultFetchBytes)), t.ConsumeRate))
		return read(&paced)
	})
}

// pace holds a read back for its token's rate, and then calls read with what is left
// of its wait; read returns the bytes that it got. If the wait is over first it does
// not, so to a client a spent rate looks like a quiet topic.
func (g *Guard) pace(ctx context.Context, t *metaapi.Token, waitMs int32, read func(waitMs int32) (int, error)) error {
	if t.ConsumeRate == 0 {
		_, err := read(waitMs)
		return err
	}
	m := g.meters.of(t, consume, t.ConsumeRate)
	debt, wait := m.charge(time.Now(), 0), min(time.Duration(waitMs)*time.Millisecond, api.MaxWait)
	patience := max(wait, leastHold)
	if err := g.hold(ctx, t, min(debt, patience), g.metrics.consumeWait); err != nil || debt > patience {
		return err
	}
	if waitMs > 0 {
		waitMs = int32(max(wait-debt, 0).Milliseconds())
	}
	bytes, err := read(waitMs)
	m.charge(time.Now(), bytes)
	return err
}
