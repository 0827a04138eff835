package api

import (
	"context"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/partition"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
)

// forwardWait cuts a forwarded long poll into short ones. When another owner
// answers first, the poll is left behind, and must not linger.
const forwardWait = 500 * time.Millisecond

// A source reads one broker's part of a fetch, waiting until the deadline if
// there is nothing to report.
type source func(ctx context.Context, deadline time.Time) *brokerapi.FetchResponse

type localPosition struct {
	place     int32
	partition *partition.Partition
	from      *brokerapi.Position
}

// localSource reads this broker's partitions. If it is a fetch's only source, it
// runs on the handler's goroutine, and so can park the call while it waits.
func (l *locator) localSource(positions []localPosition, budget int, only bool) source {
	return func(ctx context.Context, deadline time.Time) *brokerapi.FetchResponse {
		response := &brokerapi.FetchResponse{Results: l.read(ctx, positions, budget, false)}
		if len(response.Results) > 0 {
			return response
		}
		changed := make(chan struct{}, 1)
		for _, p := range positions {
			p.partition.Watch(changed)
			defer p.partition.Unwatch(changed)
		}
		timer := time.NewTimer(time.Until(deadline))
		defer timer.Stop()
		last := false
		wait := func() {
			select {
			case <-changed:
			case <-timer.C:
				last = true
			case <-ctx.Done():
				last = true
			}
		}
		for {
			if response.Results = l.read(ctx, positions, budget, last); last || len(response.Results) > 0 {
				return response
			}
			if only {
				rpcserver.Park(ctx, wait)
			} else {
				wait()
			}
		}
	}
}

// read reads each position in turn until the budget is spent. On a fetch's last
// look, it reports the partitions still being taken over, lest they seem empty.
func (l *locator) read(ctx context.Context, positions []localPosition, budget int, last bool) (results []*brokerapi.Fetched) {
	for _, p := range positions {
		var pending *fault.Error
		if last {
			pending = p.partition.NotReady()
		}
		result := p.partition.Read(ctx, p.from.Offset, p.from.Layout, budget)
		switch {
		case result == nil && pending == nil:
			continue
		case result == nil:
			result = &brokerapi.Fetched{Error: pending}
		case result.Error != nil && result.Error.Code == fault.OffsetOutOfRange:
			result.Error = l.confirmEnd(ctx, p.partition, result.Error)
		}
		result.Position = p.place
		results = append(results, result)
		for _, batch := range result.Batches {
			budget -= len(batch.Batch)
		}
		if budget <= 0 {
			break
		}
	}
	return results
}

// confirmEnd passes on the verdict that an offset is past a partition's end only
// if this broker is known still to own it. The reader may have come from a successor.
func (l *locator) confirmEnd(ctx context.Context, p *partition.Partition, verdict *fault.Error) *fault.Error {
	if !l.fresh(ctx) || !l.Partitions.Has(p) {
		return fault.New(fault.NotOwner, "%s, but this broker may no longer own it", verdict.Message)
	}
	return verdict
}

func (h *Handler) remoteSource(addr string, share *share[*brokerapi.Position], budget int) source {
	return func(ctx context.Context, deadline time.Time) *brokerapi.FetchResponse {
		for {
			wait := min(max(time.Until(deadline), 0), forwardWait)
			response, err := h.peer(addr).Fetch(ctx, &brokerapi.FetchRequest{
				Positions: share.items, MaxBytes: int32(budget), WaitMs: int32(wait.Milliseconds()), Direct: true, Peek: budget == 0,
			})
			if err != nil {
				response = new(brokerapi.FetchResponse)
				failure := forwardFault(err)
				for i := range share.items {
					response.Results = append(response.Results, &brokerapi.Fetched{Position: int32(i), Error: failure})
				}
			}
			for _, result := range response.Results {
				result.Position = int32(share.places[result.Position])
			}
			// An owner that is out of touch may have been replaced, which only
			// another look at the mirror would show.
			if len(response.Results) > 0 || response.OutOfTouch || wait < forwardWait {
				return response
			}
		}
	}
}
