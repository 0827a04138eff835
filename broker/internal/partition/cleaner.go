package partition

// This file decides when a partition's ledgers are rewritten. compaction.go decides what a compaction keeps, and
// rewrite.go writes it.

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
)

const (
	// eraseInterval spaces out a partition's rewrites after truncations, which some clients make twice a minute.
	eraseInterval = 5 * time.Minute
	// maxErasing bounds those rewrites on a broker.
	maxErasing = 4
	// After a failure the cleaner waits for cleanRetryTime, and twice as long each time, up to maxCleanRetryTime.
	cleanRetryTime    = time.Second
	maxCleanRetryTime = time.Minute
)

// errNotReplaced ends the epoch, since only the next can tell whether an earlier try has replaced the ledgers.
var errNotReplaced = errors.New("its rewritten ledger was refused")

// A cleaner compacts a partition, and rewrites a ledger that a truncation has left partly hidden. It is a task apart
// from the trimmer's, since it may work for minutes.
type cleaner struct {
	*Partition
	task *task
	// mu is held while the cleaner works, so that the end of the epoch can wait for it.
	mu    sync.Mutex
	timer *time.Timer

	// erasedAt is when it last rewrote a ledger after a truncation.
	erasedAt time.Time
	// retryTime is 0 unless the last try has failed. Nothing is tried again before retryAt.
	retryTime time.Duration
	retryAt   time.Time
	// busySince is when it last went on after a rest.
	busySince time.Time
	// messages counts those that it has read.
	messages int
}

func (p *Partition) needsCleaner() (needs bool) {
	p.shared.Mirror.View(func(s *meta.State) { needs = p.record(s).Cleaning != nil })
	return needs || p.topic().Compact
}

// newCleaner returns a cleaner that works until ctx ends. It calls fail with an error that must end the epoch.
func newCleaner(ctx context.Context, p *Partition, fail func(error)) *cleaner {
	c := &cleaner{Partition: p}
	c.task = newTask(&p.shared.scheduler, func() { c.work(ctx, fail) })
	c.timer = time.AfterFunc(eraseInterval, c.task.wakeNow)
	return c
}

// stop waits for the work in progress. Call it once that work's context has ended.
func (c *cleaner) stop() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.timer.Stop()
}

func (c *cleaner) work(ctx context.Context, fail func(error)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if ctx.Err() != nil || time.Now().Before(c.retryAt) {
		return
	}
	c.timer.Stop()
	next, err := c.clean(ctx)
	switch {
	case ctx.Err() != nil:
		return
	case errors.Is(err, errNotReplaced):
		fail(err)
		return
	case err == nil:
		c.retryTime = 0
	default:
		c.retryTime = min(max(2*c.retryTime, cleanRetryTime), maxCleanRetryTime)
		c.retryAt = time.Now().Add(c.retryTime)
		next = c.retryAt
		c.shared.Metrics.failedRewrites.Inc()
		c.shared.Logger.Warn("cannot compact a partition, or remove what was truncated", "partition", c.name, "error", err)
	}
	if !next.IsZero() {
		c.timer.Reset(time.Until(next))
	}
}

// clean does the first thing that is due. It returns when it must be called again, or the zero time if time alone will
// make nothing due.
func (c *cleaner) clean(ctx context.Context) (next time.Time, _ error) {
	chain, err := c.cleanable()
	if err != nil {
		return time.Time{}, nil // The epoch has passed.
	}
	if len(chain.ledgers) > 0 && chain.ledgers[0].Extent.FirstOffset < chain.TruncatedTo {
		if next = c.erasedAt.Add(eraseInterval); !next.After(time.Now()) {
			return time.Now(), c.erase(ctx, chain)
		}
	}
	if !chain.topic.Compact {
		return next, nil
	}
	pass, due := c.planPass(chain)
	if pass != nil {
		return time.Now(), c.compactInTurn(ctx, pass)
	}
	if next.IsZero() || !due.IsZero() && due.Before(next) {
		return due, nil
	}
	return next, nil
}

// A cleanableChain is the start of a chain, as far as it may be rewritten.
type cleanableChain struct {
	metaapi.Cleaning
	topic *metaapi.Topic
	// ledgers has those that hold any offset from start on. Every message from there up to end is in one of them.
	ledgers    []*metaapi.Ledger
	start, end int64
	queueFloor int64
}

// cleanable leaves out the ledger that has the latest snapshot of the producers, since a rewrite keeps none. It
// stops at a ledger that has an open transaction's messages.
func (c *cleaner) cleanable() (*cleanableChain, error) {
	snapshotted, stable := c.lastSnapshotted.Load(), c.log.current().stable()
	record, all, err := c.chain()
	if err != nil {
		return nil, err
	}
	chain := &cleanableChain{Cleaning: meta.CleaningOf(record), topic: c.topic(), start: record.StartOffset}
	c.shared.Mirror.View(func(s *meta.State) { chain.queueFloor = max(s.QueueFloor(c.key()), chain.start) })
	chain.end = chain.start
	for i, l := range all {
		if l.Extent == nil && i == len(all)-1 {
			break
		}
		if l.Extent == nil || !l.Rewritten && l.ID >= snapshotted && !c.removed || l.Extent.EndOffset > stable {
			return chain, nil
		}
		if l.Extent.EndOffset > max(l.Extent.FirstOffset, chain.start) {
			chain.ledgers, chain.end = append(chain.ledgers, l), l.Extent.EndOffset
		}
	}
	chain.end = max(chain.end, record.NextOffset)
	return chain, nil
}

// erase rewrites the first ledger without what lies below the start.
func (c *cleaner) erase(ctx context.Context, chain *cleanableChain) error {
	if err := c.shared.erasing.Acquire(ctx, 1); err != nil {
		return err
	}
	defer c.shared.erasing.Release(1)
	c.busySince = time.Now()
	all := func(*record.Record) bool { return true }
	if err := c.rewrite(ctx, chain.ledgers[:1], chain.start, all, 0); err != nil {
		return fmt.Errorf("ledger %d: %w", chain.ledgers[0].ID, err)
	}
	c.erasedAt = time.Now()
	return nil
}

// compactInTurn makes a pass once no other partition of the broker is making one. If that takes long, it returns
// without, since the plan is old by then and a truncation may be waiting.
func (c *cleaner) compactInTurn(ctx context.Context, p *pass) error {
	waiting, cancel := context.WithTimeout(ctx, eraseInterval)
	defer cancel()
	if c.shared.compacting.Acquire(waiting, 1) != nil {
		return nil
	}
	defer c.shared.compacting.Release(1)
	c.busySince = time.Now()
	return c.compact(ctx, p)
}
