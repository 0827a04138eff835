package partition

// This file decides what compaction removes.
//
// A pass first reads the messages that no pass has covered, and notes each key's latest offset. It then rewrites the
// ledgers without the messages that have a later one. A message goes only when that later one is in the same output or
// in a ledger that has been rewritten already, because a restore can find those and no others. A tombstone goes only in
// a later pass than the values that it deleted. So the log is whole at every step.

import (
	"cmp"
	"context"
	"hash/maphash"
	"math"
	"slices"
	"time"

	"github.com/quire-mq/quire/broker/internal/clock"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/record"
)

const (
	// defaultCompactedKeys keeps the table of keys to about 70 MiB. More keys take more passes.
	defaultCompactedKeys = 3_400_000
	// A ledger is merged with those after it if it is under mergedBytes, or under mergeRatio times their size. So a large
	// ledger is not written again for the sake of every few messages.
	mergedBytes = 1 << 20
	mergeRatio  = 4
)

// A pass is one compaction of a partition.
type pass struct {
	*cleanableChain
	// It covers the new messages from one offset up to another, and removes the tombstones below expiredTo.
	from, to, expiredTo int64

	// latest has the last offset of each key among the new messages, less base, which is the offset of the first.
	latest map[keyDigest]uint32
	base   int64
	seeds  [2]maphash.Seed
	// partial is set if the table of keys has filled, and to has been lowered.
	partial, newTombstones bool
}

// A keyDigest stands for a key. It has 96 bits, from seeds that are drawn for each pass, so no two keys are expected
// to share one and no producer can arrange that they do.
type keyDigest [3]uint32

func (p *pass) digest(key []byte) keyDigest {
	first := maphash.Bytes(p.seeds[0], key)
	return keyDigest{uint32(first), uint32(first >> 32), uint32(maphash.Bytes(p.seeds[1], key))}
}

func compactIntervalOf(topic *metaapi.Topic) time.Duration {
	return time.Duration(topic.CompactIntervalMs) * time.Millisecond
}

// ExpiredTombstones returns the offset below which a compacted partition has tombstones that are past their retention,
// or 0 if it has none.
func ExpiredTombstones(c *clock.Clock, topic *metaapi.Topic, cleaning metaapi.Cleaning) (offset int64) {
	cutoff, clocksAgree := c.Cutoff(time.Duration(topic.TombstoneRetentionMs) * time.Millisecond)
	for _, h := range cleaning.Horizons {
		if !clocksAgree || h.Time >= cutoff.UnixMilli() {
			break
		}
		offset = h.Offset
	}
	return offset
}

// planPass returns the pass that is due, or else when one may be. That time is zero if nothing waits for a pass.
func (c *cleaner) planPass(chain *cleanableChain) (_ *pass, due time.Time) {
	from, interval := max(chain.CompactedTo, chain.start), compactIntervalOf(chain.topic)
	p := &pass{cleanableChain: chain, from: from, to: from}
	wait := time.Duration(math.MaxInt64)
	until := func(millis int64) time.Duration { return time.UnixMilli(millis).Sub(c.shared.Clock.Now()) }
	if chain.end > from {
		// The time may be from a clock that was ahead.
		if wait = until(chain.CompactedAt) + interval; wait <= 0 || wait > interval || chain.WantedTo > from {
			p.to, wait = min(chain.end, chain.queueFloor), cleanRetryTime
		}
	}
	if len(chain.Horizons) > 0 {
		p.expiredTo = ExpiredTombstones(c.shared.Clock, chain.topic, chain.Cleaning)
		untilExpiry := until(chain.Horizons[0].Time + chain.topic.TombstoneRetentionMs + 1)
		if untilExpiry <= 0 {
			untilExpiry = cleanRetryTime
		}
		wait = min(wait, untilExpiry)
	}
	switch {
	case chain.queueFloor >= from && (p.to > from || p.expiredTo > 0):
		return p, time.Time{}
	case wait == math.MaxInt64:
		return nil, time.Time{}
	}
	// Nothing wakes the cleaner when a queue moves on.
	return nil, time.Now().Add(wait)
}

func (c *cleaner) compact(ctx context.Context, p *pass) error {
	if err := c.findLatest(ctx, p); err != nil {
		return err
	}
	groups := c.groupInputs(p)
	if len(groups) > 1 {
		// The new ledgers are rewritten first, each as far as it can be by itself.
		for _, inputs := range groups {
			if last := inputs[len(inputs)-1]; !last.Rewritten {
				if err := c.rewrite(ctx, inputs, p.start, p.keepsAtFirst(last.Extent.EndOffset), p.to); err != nil {
					return err
				}
			}
		}
		var err error
		if p.cleanableChain, err = c.cleanable(); err != nil {
			return err
		}
		groups = c.groupInputs(p)
	}
	keep := p.keepsBelow(p.to)
	for _, inputs := range groups {
		changes, err := c.changes(ctx, p, inputs, keep)
		if err == nil && changes {
			err = c.rewrite(ctx, inputs, p.start, keep, p.to)
		}
		if err != nil {
			return err
		}
	}
	c.shared.Metrics.compactions.Inc()
	return c.propose(ctx, metaapi.Command{EndCompaction: &metaapi.EndCompaction{
		Claim: c.claim, CompactedTo: p.to, ExpiredTo: p.expiredTo, HasTombstones: p.newTombstones, Partial: p.partial,
		Time: c.shared.Clock.Now().UnixMilli(),
	}})
}

// findLatest fills a pass's table of keys.
func (c *cleaner) findLatest(ctx context.Context, p *pass) error {
	p.latest, p.seeds = make(map[keyDigest]uint32), [2]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()}
	most := cmp.Or(c.shared.CompactedKeys, defaultCompactedKeys)
	for r, err := range c.records(ctx, p.ledgers, p.from, p.to) {
		if err != nil {
			return err
		}
		if len(p.latest) == 0 {
			p.base = r.Offset
		}
		switch {
		case len(p.latest) == most || r.Offset-p.base > math.MaxUint32:
			p.to, p.partial = r.Offset, true
			return nil
		case r.Key != nil:
			p.latest[p.digest(r.Key)] = uint32(r.Offset - p.base) //mutant:last-value
			p.newTombstones = p.newTombstones || r.Value == nil
		}
	}
	return nil
}

// keepsBelow returns the rule of what is kept, if only the messages below an offset may replace others. A message
// without a key was stored before the topic was compacted.
func (p *pass) keepsBelow(limit int64) func(*record.Record) bool {
	return func(r *record.Record) bool {
		if r.Key == nil || r.Offset >= p.to {
			return true
		}
		expired := r.Value == nil && r.Offset < p.expiredTo //mutant:tombstone-retention
		delta, isNew := p.latest[p.digest(r.Key)]
		latest := p.base + int64(delta)
		return !expired && (!isNew || latest <= r.Offset || latest >= limit)
	}
}

// keepsAtFirst is keepsBelow for a ledger that is rewritten before the older ones. It keeps every tombstone, even one
// that has been replaced, since those ledgers may still have the values that it deleted.
func (p *pass) keepsAtFirst(limit int64) func(*record.Record) bool {
	keep := p.keepsBelow(limit)
	return func(r *record.Record) bool { return r.Value == nil || keep(r) }
}

// groupInputs returns the ledgers that a pass may change, oldest first, in groups that are each to become one ledger.
func (c *cleaner) groupInputs(p *pass) (groups [][]*metaapi.Ledger) {
	below := p.to
	if p.to == p.from {
		below = p.expiredTo
	}
	ledgers := slices.DeleteFunc(slices.Clone(p.ledgers), func(l *metaapi.Ledger) bool {
		return l.Extent.FirstOffset >= below
	})
	for len(ledgers) > 0 {
		first := len(ledgers) - 1
		last := ledgers[first]
		size, most := last.Extent.Bytes, c.shared.ledgerSize(p.topic, last)
		for ; first > 0; first-- {
			e := ledgers[first-1].Extent
			adjoins := e.EndOffset == ledgers[first].Extent.FirstOffset && last.Extent.EndOffset-e.FirstOffset <= math.MaxInt32
			if !adjoins || size+e.Bytes > most || e.Bytes > max(mergedBytes, mergeRatio*size) {
				break
			}
			size += e.Bytes
		}
		groups, ledgers = append(groups, ledgers[first:]), ledgers[:first]
	}
	slices.Reverse(groups) //mutant:oldest-first
	return groups
}

// changes reports whether some inputs must be rewritten. A ledger that never has been must, since the rewritten ledgers
// come first in the chain.
func (c *cleaner) changes(
	ctx context.Context, p *pass, inputs []*metaapi.Ledger, keep func(*record.Record) bool,
) (bool, error) {
	if len(inputs) > 1 || !inputs[0].Rewritten {
		return true, nil
	}
	for r, err := range c.records(ctx, inputs, p.start, p.to) {
		if err != nil || !keep(r) {
			return true, err
		}
	}
	return false, nil
}
