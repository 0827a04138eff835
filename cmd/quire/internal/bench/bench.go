// Package bench measures a topic through the public client with its defaults. It gives figures only if every
// acknowledged message is then read back intact, and once. Their order is not checked, since the producer may move
// unkeyed messages.
package bench

import (
	"cmp"
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/backoff"
)

// Config describes a run.
type Config struct {
	Topic string
	// Size is each message's, at least MinSize.
	Size     int
	Duration time.Duration
	// Rate is in messages a second. Zero is as fast as possible.
	Rate int
	// InFlight bounds the unacknowledged messages. Zero grows until it saturates.
	InFlight int
}

// Result is what a run measured.
type Result struct {
	Messages int64
	// Producing and Consuming are how long each took.
	Producing, Consuming time.Duration
	// AckP50 and AckP99 run from when a message was due to be sent, so at a fixed rate a stall counts against every
	// message that it delays.
	AckP50, AckP99 time.Duration
}

// HoldsOthers reports whether a topic holds a message that no benchmark wrote.
func HoldsOthers(ctx context.Context, c *client.Client, topic string) (bool, error) {
	r, err := c.NewReader(ctx, client.ReaderConfig{Topics: []string{topic}, UntilEnd: true})
	if err != nil {
		return false, err
	}
	defer r.Close()
	for m, err := range r.All(ctx) {
		if isGap(err) {
			continue
		}
		if _, ours := serialOf(m.Value); err != nil || !ours {
			return err == nil, err
		}
	}
	return false, nil
}

// Run writes for the configured time, then reads it all back.
func Run(ctx context.Context, c *client.Client, cfg Config) (Result, error) {
	before, err := c.Offsets(ctx, cfg.Topic)
	if err != nil {
		return Result{}, err
	}
	first := rand.Uint64()
	result, err := produce(ctx, c, cfg, first)
	if err != nil {
		return Result{}, err
	}
	result.Consuming, err = consume(ctx, c, cfg.Topic, before, newAudit(first, uint64(result.Messages), cfg.Size))
	return result, err
}

func produce(ctx context.Context, c *client.Client, cfg Config, first uint64) (Result, error) {
	p, err := c.NewProducer(ctx, cfg.Topic, client.ProducerConfig{})
	if err != nil {
		return Result{}, err
	}
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)

	var (
		latency  histogram // The producer runs one callback at a time.
		inFlight = newWindow(cfg)
		payload  = make([]byte, cfg.Size)
		began    = time.Now()
	)
	for n := uint64(0); ctx.Err() == nil; n++ {
		inFlight.acquire(ctx)
		due, ok := cfg.awaitDue(ctx, began, n)
		if !ok {
			break
		}
		sent := due
		if cfg.Rate != 0 {
			sent = time.Since(began)
		}
		fill(payload, first+n)
		done := func(_ client.Receipt, err error) {
			if err != nil {
				fail(err)
			}
			now := time.Since(began)
			latency.add(now - due)
			inFlight.release(now - sent)
		}
		if err := p.SendAsync(ctx, client.Message{Value: payload, Timestamp: began.Add(due)}, done); err != nil {
			fail(err)
		}
	}
	if err := p.Close(ctx); err != nil || ctx.Err() != nil {
		return Result{}, cmp.Or(context.Cause(ctx), err)
	}
	return Result{
		Messages:  latency.count,
		Producing: max(time.Since(began), cfg.Duration),
		AckP50:    latency.quantile(0.5),
		AckP99:    latency.quantile(0.99),
	}, nil
}

// awaitDue waits until message n is due, and returns when that was, measured from began. It returns false once the run
// is over.
func (cfg *Config) awaitDue(ctx context.Context, began time.Time, n uint64) (time.Duration, bool) {
	now := time.Since(began)
	if cfg.Rate == 0 {
		return now, ctx.Err() == nil && (now < cfg.Duration || n == 0)
	}
	due := time.Duration(float64(n) * float64(time.Second) / float64(cfg.Rate))
	// A rate that is far out of reach must not drag the run on for ever.
	if due >= cfg.Duration || now-cfg.Duration > max(cfg.Duration, 10*time.Second) {
		return 0, false
	}
	if due > now {
		backoff.Sleep(ctx, due-now)
	}
	return due, ctx.Err() == nil
}

// consume audits what follows the given ends, and returns how long that took.
func consume(
	ctx context.Context, c *client.Client, topic string, ends []client.Offsets, a *audit,
) (time.Duration, error) {
	r, err := c.NewReader(ctx, client.ReaderConfig{Topics: []string{topic}, UntilEnd: true})
	if err != nil {
		return 0, err
	}
	defer r.Close()
	for _, o := range ends {
		if o.End > o.Start {
			if err := r.Seek(ctx, topic, o.Partition, client.AtOffset(o.End)); err != nil {
				return 0, err
			}
		}
	}
	began := time.Now()
	for m, err := range r.All(ctx) {
		if err == nil {
			err = a.check(&m)
		}
		// A gap need not have held anything. If it did, the audit finds the loss.
		if err != nil && !isGap(err) {
			return 0, err
		}
	}
	return time.Since(began), a.finish()
}

func isGap(err error) bool {
	_, ok := errors.AsType[*client.Gap](err)
	return ok
}

// Unless Config.InFlight fixes it, a window grows from initialWindowBytes to as much as maxWindowBytes, for as long as
// messages queue for less than maxQueueing. So a slow topic or a token's rate leaves little to wait for when the time
// is up.
const (
	initialWindowBytes = 32 << 10
	maxWindowBytes     = 16 << 20
	maxWindowMessages  = 1 << 17
	maxQueueing        = 500 * time.Millisecond
)

// A window bounds one sender's messages in flight. It is cheaper than a channel, whose cost would show in the figures.
type window struct {
	free   atomic.Int64
	opened chan struct{}
	// growth is how many messages the window may still grow by.
	growth int
	// minLatency is the least that an acknowledgement has taken.
	minLatency time.Duration
}

func newWindow(cfg Config) *window {
	first, most := cfg.InFlight, cfg.InFlight
	if cfg.InFlight == 0 {
		first, most = max(initialWindowBytes/cfg.Size, 1), min(max(maxWindowBytes/cfg.Size, 4), maxWindowMessages)
	}
	w := &window{opened: make(chan struct{}, 1), growth: most - first, minLatency: math.MaxInt64}
	w.free.Store(int64(first))
	return w
}

// acquire waits for room, or until ctx ends. It must not be called again after that.
func (w *window) acquire(ctx context.Context) {
	if w.free.Add(-1) < 0 {
		select {
		case <-w.opened:
		case <-ctx.Done():
		}
	}
}

// release is told how long a message took. Its calls must not overlap.
func (w *window) release(took time.Duration) {
	freed := int64(1)
	w.minLatency = min(w.minLatency, took)
	if w.growth > 0 && took-w.minLatency < maxQueueing {
		w.growth--
		freed++
	}
	if before := w.free.Add(freed) - freed; before == -1 {
		w.opened <- struct{}{}
	}
}

// bucketsPerE makes each bucket 1% wider than the last.
const bucketsPerE = 100

// A histogram gives quantiles to within 1%, in memory that does not grow with the run.
type histogram struct {
	// The longest Duration is under e^44 nanoseconds.
	buckets [44 * bucketsPerE]int64
	count   int64
}

func (h *histogram) add(d time.Duration) {
	h.buckets[int(math.Log(float64(max(d, 1)))*bucketsPerE)]++
	h.count++
}

func (h *histogram) quantile(q float64) time.Duration {
	rank := int64(math.Ceil(q * float64(h.count)))
	for i, n := range h.buckets[:] {
		rank -= n
		if rank <= 0 {
			return time.Duration(math.Exp((float64(i) + 0.5) / bucketsPerE))
		}
	}
	return 0
}
