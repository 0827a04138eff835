package partition

// This file bounds how long a deposed owner goes on serving messages, which a later owner may have truncated.

import (
	"context"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/meta"
)

// ReadLease returns how long an owner serves messages on one piece of evidence that it is the owner. The time counts
// from when it asked for the evidence, so neither a late answer nor a pause of the process lengthens it.
func ReadLease(mirror *meta.Mirror) time.Duration { return mirror.ShortenInTests(meta.DisconnectTime) }

// CheckReadLease fails if p may have had a later owner for longer than ReadLease. While the mirror is current that
// takes no I/O. Otherwise it asks the bookies, about once in each ReadLease, and waits for them until the deadline.
func (s *Set) CheckReadLease(ctx context.Context, p *Partition, deadline time.Time) *fault.Error {
	lease := ReadLease(s.shared.Mirror)
	// The age is read first, so the set is at least as recent as the age says.
	current := s.shared.Mirror.Age() < lease
	switch {
	case !s.Has(p):
		return p.errMoving()
	case current:
		return nil
	case p.removed:
		// It has no ledger whose fence would show a later owner, and must stay readable while the metastore is down.
		return nil
	}
	check := p.ownershipCheck.Load()
	if check == nil || time.Since(check.receivedAt) >= lease || check.hasFailed() {
		check = p.ConfirmOwnership()
		p.ownershipCheck.Store(check)
	}
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	if _, err := check.Wait(ctx); err != nil {
		return fault.New(fault.NotOwner, "neither the metastore nor the bookies confirm that this broker owns %s", p.name)
	}
	return nil
}

func (pa *PendingAppend) hasFailed() bool {
	select {
	case <-pa.done:
		return pa.result.err != nil
	default:
		return false
	}
}
