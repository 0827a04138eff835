package access

import (
	"cmp"
	"context"
	"math"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/messages"
	"github.com/quire-mq/quire/broker/internal/route"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
)

const (
	// minReadDelay is how long a read over its rate is delayed even if it asked for no wait, so that its client does
	// not spin. A client waits twice this long before it suspects that its broker has failed.
	minReadDelay = 500 * time.Millisecond

	// Delayed writes may hold only delayedBytes of the memory that all clients share. Each call and each item is
	// charged a fixed cost beside its bytes, which bounds their number too.
	delayedBytes    = 16 << 20
	delayedCallCost = 8 << 10
	delayedItemCost = 64

	// A plain message and a header count for this much beside their bytes, so that empty ones are not free.
	messageOverhead = 8
	headerOverhead  = 2
)

// A rateLimiter delays the calls of tokens that are over their rates at this broker.
type rateLimiter struct {
	auth *Authenticator
	// delayed bounds the writes that are waiting.
	delayed *semaphore.Weighted

	mu      sync.Mutex
	buckets map[bucketKey]bucket
}

type bucketKey struct {
	hash      string
	direction right
}

func newRateLimiter(auth *Authenticator) *rateLimiter {
	return &rateLimiter{auth: auth, delayed: semaphore.NewWeighted(delayedBytes), buckets: make(map[bucketKey]bucket)}
}

// throttleWrite delays a write for its token's rate. While a produce call is delayed, the server reads no more from its
// connection, so the writes behind it wait in the client's memory.
func throttleWrite[Item any](
	ctx context.Context, l *rateLimiter, t *metaapi.Token, items []Item, size func(Item) int,
) error {
	if t.ProduceRate == 0 {
		return nil
	}
	b := l.bucket(t, produce, t.ProduceRate)
	bytes := sum(items, size)
	debt := b.charge(time.Now(), 0)
	if debt > 0 {
		cost := int64(delayedCallCost + delayedItemCost*len(items) + bytes)
		if !l.delayed.TryAcquire(cost) {
			l.auth.metrics.overRate.Inc()
			return fault.New(fault.OverRate, "token %q is over its rate of %d bytes a second", t.Name, t.ProduceRate)
		}
		defer l.delayed.Release(cost)
	}
	b.charge(time.Now(), bytes)
	return l.delay(ctx, t, debt, l.auth.metrics.produceWait)
}

// throttleRead delays a read for its token's rate, and then calls read with what is left of its wait. read returns how
// many bytes it got. If the wait ends first, read is not called, and the client gets an empty reply.
func (l *rateLimiter) throttleRead(
	ctx context.Context, t *metaapi.Token, waitMs int32, read func(waitMs int32) (int, error),
) error {
	if t.ConsumeRate == 0 {
		_, err := read(waitMs)
		return err
	}
	b := l.bucket(t, consume, t.ConsumeRate)
	debt := b.charge(time.Now(), 0)
	wait := route.WaitTime(waitMs)
	maxDelay := max(wait, minReadDelay)
	if err := l.delay(ctx, t, min(debt, maxDelay), l.auth.metrics.consumeWait); err != nil || debt > maxDelay {
		return err
	}
	if waitMs > 0 {
		waitMs = int32(max(wait-debt, 0).Milliseconds())
	}
	bytes, err := read(waitMs)
	b.charge(time.Now(), bytes)
	return err
}

// throttleFetch is throttleRead for a fetch. To keep the flow even, it limits a reply to a second's worth.
func (l *rateLimiter) throttleFetch(
	ctx context.Context, t *metaapi.Token, request *brokerapi.FetchRequest,
	read func(*brokerapi.FetchRequest) (int, error),
) error {
	if t.ConsumeRate == 0 || request == nil || len(request.Positions) == 0 {
		_, err := read(request)
		return err
	}
	return l.throttleRead(ctx, t, request.WaitMs, func(waitMs int32) (int, error) {
		throttled := *request
		throttled.WaitMs = waitMs
		throttled.MaxBytes = int32(min(int64(cmp.Or(request.MaxBytes, messages.DefaultFetchBytes)), t.ConsumeRate))
		return read(&throttled)
	})
}

type delayKey struct{}

// WithDelayTotal returns a context whose calls add to total the time that they wait for their token's rate.
func WithDelayTotal(ctx context.Context, total *time.Duration) context.Context {
	return context.WithValue(ctx, delayKey{}, total)
}

// delay waits for a time, and fails sooner if the token is revoked or the caller goes.
func (l *rateLimiter) delay(ctx context.Context, t *metaapi.Token, d time.Duration, waited prometheus.Counter) error {
	if d <= 0 {
		return nil
	}
	began := time.Now()
	bounded, cancel := context.WithTimeout(ctx, d)
	defer cancel()
	revoked := func(s *meta.State) bool { return l.auth.revokedIn(s, t) }
	rpcserver.Park(ctx, func() { _ = l.auth.mirror.Await(bounded, revoked) })
	waited.Add(time.Since(began).Seconds())
	if total, ok := ctx.Value(delayKey{}).(*time.Duration); ok {
		*total += time.Since(began)
	}
	if ctx.Err() != nil {
		return fault.New(fault.Unavailable, "the connection ended while the call waited for its token's rate")
	}
	return l.auth.recheck(t)
}

func (l *rateLimiter) bucket(t *metaapi.Token, direction right, perSecond int64) bucket {
	l.mu.Lock()
	defer l.mu.Unlock()
	key := bucketKey{t.Hash, direction}
	b, ok := l.buckets[key]
	if !ok {
		b = newBucket(perSecond)
		l.buckets[key] = b
	}
	return b
}

// A bucket counts one token's bytes in one direction. It saves up at most a second's worth, and can go into debt: a
// call waits only for the bytes of earlier calls. So a message of any size gets through, and a read can be counted once
// it is done.
type bucket struct{ limiter *rate.Limiter }

func newBucket(perSecond int64) bucket {
	return bucket{rate.NewLimiter(rate.Limit(perSecond), int(min(perSecond, math.MaxInt32)))}
}

// charge counts bytes, and returns the debt from before them: how long the caller must wait for the bytes counted
// earlier to be within the rate. Charging 0 bytes only reads the debt.
func (b bucket) charge(now time.Time, bytes int) time.Duration {
	debt := b.limiter.ReserveN(now, 0).DelayFrom(now)
	// A limiter lends no more than its burst at a time.
	for burst := b.limiter.Burst(); bytes > 0; bytes -= burst {
		b.limiter.ReserveN(now, min(bytes, burst))
	}
	return debt
}

func batchSize(b *brokerapi.PartitionBatch) int { return len(b.Batch) }

func fetchedSize(f *brokerapi.Fetched) int {
	return sum(f.Batches, func(b *brokerapi.StoredBatch) int { return len(b.Batch) })
}

func receivedSize(r *brokerapi.Received) int {
	return sum(r.Messages, func(m *brokerapi.StoredMessage) int { return messageSize(m.Message) })
}

func jobSize(j *brokerapi.Job) int { return messageSize(j.Message) }

func messageSize(m *brokerapi.Message) int {
	headers := sum(m.Headers, func(h *brokerapi.Header) int { return headerOverhead + len(h.Key) + len(h.Value) })
	return messageOverhead + len(m.Key) + len(m.Value) + headers
}

func sum[T any](items []T, size func(T) int) (total int) {
	for _, item := range items {
		total += size(item)
	}
	return total
}
