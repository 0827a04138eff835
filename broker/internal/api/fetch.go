package api

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
)

const (
	// DefaultFetchBytes is the budget of a fetch that gives none.
	DefaultFetchBytes = 1 << 20
	// MaxWait bounds how long a fetch waits.
	MaxWait = 30 * time.Second
	// resultOverhead stands for what a result takes in a reply beside its batches.
	resultOverhead = 64
)

// Fetch reads batches, waiting for some if there are none.
func (h *Handler) Fetch(ctx context.Context, request *brokerapi.FetchRequest) (*brokerapi.FetchResponse, error) {
	if err := checkFetch(request); err != nil {
		return nil, err
	}
	return h.fetch(ctx, request, time.Now().Add(waitOf(request))), nil
}

func checkFetch(request *brokerapi.FetchRequest) *fault.Error {
	switch {
	case request == nil:
		return errNoRequest()
	case request.MaxBytes < 0 || request.WaitMs < 0:
		return fault.New(fault.Invalid, "max_bytes and wait_ms cannot be negative")
	}
	return nil
}

func waitOf(request *brokerapi.FetchRequest) time.Duration {
	return min(time.Duration(request.WaitMs)*time.Millisecond, MaxWait)
}

func budgetOf(request *brokerapi.FetchRequest) int {
	if request.Peek {
		return 0
	}
	return min(cmp.Or(int(request.MaxBytes), DefaultFetchBytes), limits.FetchBytes)
}

func (h *Handler) fetch(ctx context.Context, request *brokerapi.FetchRequest, deadline time.Time) *brokerapi.FetchResponse {
	response := new(brokerapi.FetchResponse)
	budget := budgetOf(request)
	locator := &locator{Handler: h, direct: request.Direct}
	var here []localPosition
	elsewhere := shares[*brokerapi.Position]{}
	for i, position := range request.Positions {
		t, err := locator.partition(ctx, position.Topic, position.TopicID, position.Partition)
		if err == nil && position.Offset < 0 {
			err = fault.New(fault.Invalid, "offset %d is negative; seek gives a partition's start and end", position.Offset)
		}
		switch {
		case err != nil:
			response.Results = append(response.Results, &brokerapi.Fetched{Position: int32(i), Error: err})
		case t.local != nil:
			here = append(here, localPosition{int32(i), t.local, position})
		default:
			elsewhere.add(t.addr, i, position)
		}
	}

	sources := func(budget int) (sources []source) {
		if len(here) > 0 {
			sources = append(sources, locator.localSource(here, budget, false))
		}
		for addr, share := range elsewhere {
			sources = append(sources, h.remoteSource(addr, share, budget))
		}
		return sources
	}
	if len(response.Results) == 0 && len(elsewhere) == 0 {
		response = locator.localSource(here, budget, true)(ctx, deadline)
	} else if gather(ctx, response, sources(budget), time.Time{}); len(response.Results) == 0 && time.Now().Before(deadline) {
		// Hearing from all before waiting keeps a busy owner from starving the rest. A
		// call that is parked may hold nothing large, so it only peeks.
		news := new(brokerapi.FetchResponse)
		rpcserver.Park(ctx, func() { gather(ctx, news, sources(0), deadline) })
		if response.OutOfTouch = response.OutOfTouch || news.OutOfTouch; len(news.Results) > 0 {
			gather(ctx, response, sources(budget), time.Time{})
		}
	}
	response.Results = within(budget, response.Results)
	response.OutOfTouch = response.OutOfTouch || !h.Mirror.Connected()
	return response
}

// gather adds what the sources have to a response. With a deadline, it stops at
// the first that has anything.
func gather(ctx context.Context, response *brokerapi.FetchResponse, sources []source, deadline time.Time) {
	ctx, cancel := context.WithCancel(ctx)
	var wg sync.WaitGroup
	defer wg.Wait()
	defer cancel()
	parts := make(chan *brokerapi.FetchResponse, len(sources))
	for _, read := range sources {
		wg.Go(func() { parts <- read(ctx, deadline) })
	}
	for range sources {
		part := <-parts
		response.Results = append(response.Results, part.Results...)
		response.OutOfTouch = response.OutOfTouch || part.OutOfTouch
		if len(part.Results) > 0 && !deadline.IsZero() {
			return
		}
	}
}

// within puts results in the request's order, and keeps what fits the budget
// and one batch more.
func within(budget int, results []*brokerapi.Fetched) []*brokerapi.Fetched {
	slices.SortFunc(results, func(a, b *brokerapi.Fetched) int { return cmp.Compare(a.Position, b.Position) })
	for i, result := range results {
		if budget <= 0 && i > 0 {
			return results[:i]
		}
		for n := range result.Batches {
			if budget -= len(result.Batches[n].Batch); budget <= 0 {
				result.Batches = result.Batches[:n+1]
				break
			}
		}
		budget -= resultOverhead + len(errorText(result.Error))
	}
	return results
}

func errorText(err *fault.Error) string {
	if err == nil {
		return ""
	}
	return err.Message
}
