// Package bench measures a topic through the public client with its defaults.
// It gives figures only if every acknowledged message is then read back intact, and
// once. Their order is not checked, since the producer may move unkeyed messages.
package bench

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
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
	// AckP50 and AckP99 run from when a message was due to be sent, so at a fixed
	// rate a stall counts against every message that it delays.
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
		inFlight.enter(ctx)
		due, ok := cfg.awaitTurn(ctx, began, n)
		if !ok {
			break
		}
		sent := due
		if cfg.Rate != 0 {
			sent = time.Since(began)
		}
		fill(payload, first+n)
		if err := p.SendAsync(ctx, client.Message{Value: payload, Timestamp: began.Add(due)}, func(_ client.Receipt, err error) {
			if err != nil {
				fail(err)
			}
			now := time.Since(began)
			latency.add(now - due)
			inFlight.leave(now - sent)
		}); err != nil {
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

// awaitTurn waits until message n is due, and returns when that was, measured
// from began. It returns false once the run is over.
func (cfg *Config) awaitTurn(ctx context.Context, began time.Time, n uint64) (time.Duration, bool) {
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
func consume(ctx context.Context, c *client.Client, topic string, ends []client.Offsets, a *audit) (time.Duration, error) {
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
