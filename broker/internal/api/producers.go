package api

import (
	"context"
	"sync"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	leaseSize = 1 << 20
	// leaseTime keeps ids roughly in order of issue across brokers, so that a new
	// producer's is seldom below one that a partition has expired.
	leaseTime = 10 * time.Minute
)

// producerIDs holds ids leased ahead from the metastore, so that producers can
// start while it is down.
type producerIDs struct {
	mu          sync.Mutex
	next, limit int64
}

func (p *producerIDs) take(floor int64) (int64, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.next <= floor || p.next == p.limit {
		return 0, false
	}
	p.next++
	return p.next - 1, true
}

func (h *Handler) lease(ctx context.Context) error {
	first, err := h.Mirror.Propose(ctx, &metaapi.Command{LeaseProducers: &metaapi.LeaseProducers{Count: leaseSize}})
	h.producers.mu.Lock()
	defer h.producers.mu.Unlock()
	if err == nil && first > h.producers.next {
		h.producers.next, h.producers.limit = first, first+leaseSize
	}
	return err
}

// KeepLease keeps producer ids in hand until ctx ends.
func (h *Handler) KeepLease(ctx context.Context) {
	for h.lease(ctx) == nil {
		backoff.Sleep(ctx, leaseTime)
	}
}

// IssueProducer returns a new producer id.
func (h *Handler) IssueProducer(ctx context.Context, floor int64) (int64, error) {
	if id, ok := h.producers.take(floor); ok {
		return id, nil
	}
	locator := locator{Handler: h}
	if !locator.fresh(ctx) {
		return 0, errNoMetastore()
	}
	if floor > 0 && !locator.issued(floor) {
		return 0, errNeverIssued(floor)
	}
	ctx, cancel := h.Mirror.WithTimeout(ctx, syncTime)
	defer cancel()
	_ = h.lease(ctx) // If it failed, so does take.
	if id, ok := h.producers.take(floor); ok {
		return id, nil
	}
	return 0, errNoMetastore()
}

func (l *locator) issued(producer int64) (issued bool) {
	l.Mirror.View(func(s *meta.State) { issued = producer > 0 && producer <= s.Cluster().Producers })
	return issued
}

func errNeverIssued(producer int64) *fault.Error {
	return fault.New(fault.Invalid, "producer id %d was never issued; take one from issueProducer", producer)
}
