package messages

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/partition"
	"github.com/quire-mq/quire/broker/internal/route"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
	"github.com/quire-mq/quire/internal/wake"
)

const (
	// DefaultFetchBytes is the budget of a fetch that gives none.
	DefaultFetchBytes = 1 << 20
	// resultOverhead is about what a result takes in a reply beside its batches.
	resultOverhead = 64
	// batchAllowance is reserved beyond a fetch's budget, for the batch that passes it. Most batches are smaller.
	batchAllowance = 1 << 20
	// confirmWait is how long a disconnected broker's fetch waits for the bookies to confirm that it owns its partitions.
	confirmWait = 2 * time.Second
)

// Fetch reads batches, and waits for some if there are none.
func (s *Service) Fetch(ctx context.Context, request *brokerapi.FetchRequest) (*brokerapi.FetchResponse, error) {
	if err := checkFetch(request); err != nil {
		return nil, err
	}
	deadline := time.Now().Add(route.WaitTime(request.WaitMs))
	return buildReply(ctx, request, func(budget int) (*brokerapi.FetchResponse, int) {
		response := s.fetch(ctx, request, budget, deadline)
		return response, batchBytes(response.Results)
	})
}

// buildReply returns a reply that fits the memory which the server has reserved for it. build makes a reply within a
// budget, and gives its size. While memory is short, the budget is less than the request's.
//
// A batch's size is not known until it has been read. So if a large batch makes a reply too large, the reply is
// dropped, and is built again once its size has been reserved.
func buildReply[Reply any](
	ctx context.Context, request *brokerapi.FetchRequest, build func(budget int) (_ Reply, size int),
) (none Reply, _ error) {
	for {
		budget := budgetOf(request)
		if !rpcserver.TryReserveReply(ctx, budget+batchAllowance) {
			budget = min(budget, rpcserver.ReplyShare-batchAllowance)
		}
		reply, size := build(budget)
		if rpcserver.TryReserveReply(ctx, size) {
			return reply, nil
		}
		if rpcserver.ReserveReply(ctx, size) != nil {
			return none, fault.New(fault.Unavailable, "the connection ended while the call waited for memory")
		}
	}
}

func batchBytes(results []*brokerapi.Fetched) (size int) {
	for _, result := range results {
		for _, batch := range result.Batches {
			size += len(batch.Batch)
		}
	}
	return size
}

func checkFetch(request *brokerapi.FetchRequest) *fault.Error {
	switch {
	case request == nil:
		return fault.NoRequest()
	case request.MaxBytes < 0 || request.WaitMs < 0:
		return fault.New(fault.Invalid, "max_bytes and wait_ms cannot be negative")
	}
	return nil
}

// budgetOf returns how many bytes of batches a reply may hold. With a budget of 0, the reply has no batches, and only
// names the first partition that has something to report.
func budgetOf(request *brokerapi.FetchRequest) int {
	if request.Peek {
		return 0
	}
	return min(cmp.Or(int(request.MaxBytes), DefaultFetchBytes), limits.FetchBytes)
}

// A fetch is one request's positions, grouped by owner.
type fetch struct {
	*Service
	cat    *catalog.Catalog
	local  []localPosition
	remote route.Split[*brokerapi.Position]
}

type localPosition struct {
	*brokerapi.Position
	index     int32
	partition *partition.Partition
}

func (s *Service) fetch(
	ctx context.Context, request *brokerapi.FetchRequest, budget int, deadline time.Time,
) *brokerapi.FetchResponse {
	f := fetch{Service: s, cat: catalog.New(s.Mirror), remote: route.Split[*brokerapi.Position]{}}
	response := new(brokerapi.FetchResponse)
	for i, position := range request.Positions {
		owner, err := s.Router.Owner(ctx, f.cat, position, request.Direct)
		if err == nil && position.Offset < 0 {
			err = fault.New(fault.Invalid, "offset %d is negative; seek gives a partition's start and end", position.Offset)
		}
		switch {
		case err != nil:
			response.Results = append(response.Results, &brokerapi.Fetched{Position: int32(i), Error: err})
		case owner.Local != nil:
			f.local = append(f.local, localPosition{position, int32(i), owner.Local})
		default:
			f.remote.Add(owner, i, position)
		}
	}

	if len(response.Results) == 0 && len(f.remote) == 0 {
		response.Results = f.pollLocal(ctx, budget, deadline, true)
	} else {
		f.pollAll(ctx, response, budget, deadline)
	}
	response.Results = fitToBudget(response.Results, budget)
	response.OutOfTouch = response.OutOfTouch || !s.Mirror.Connected()
	return response
}

// pollAll adds every owner's results to a response. If there are none, it waits until some owner has results.
func (f fetch) pollAll(ctx context.Context, response *brokerapi.FetchResponse, budget int, deadline time.Time) {
	// Hearing from all owners before waiting keeps a busy owner from starving the rest.
	f.gather(ctx, response, budget, time.Time{})
	if len(response.Results) > 0 || !time.Now().Before(deadline) {
		return
	}
	// A call must hold no batches while it is parked. So it waits with a budget of 0, and fetches the batches afterwards.
	peeked := new(brokerapi.FetchResponse)
	rpcserver.Park(ctx, func() { f.gather(ctx, peeked, 0, deadline) })
	response.OutOfTouch = response.OutOfTouch || peeked.OutOfTouch
	if len(peeked.Results) > 0 {
		f.gather(ctx, response, budget, time.Time{})
	}
}

// gather polls all the owners concurrently, and adds their results to a response. With a zero deadline no owner waits
// for messages, and gather hears from them all. Otherwise the owners wait, and gather stops at the first that has
// results. It also stops at a batch that there is no memory for, so as not to hold that while a slow owner answers.
func (f fetch) gather(ctx context.Context, response *brokerapi.FetchResponse, budget int, deadline time.Time) {
	ctx, cancel := context.WithCancel(ctx)
	var polls sync.WaitGroup
	defer polls.Wait()
	defer cancel()
	parts := make(chan *brokerapi.FetchResponse, len(f.remote)+min(len(f.local), 1))
	if len(f.local) > 0 {
		polls.Go(func() { parts <- &brokerapi.FetchResponse{Results: f.pollLocal(ctx, budget, deadline, false)} })
	}
	for addr, positions := range f.remote {
		polls.Go(func() { parts <- f.pollRemote(ctx, addr, positions, budget, deadline) })
	}
	for range cap(parts) {
		part := <-parts
		response.Results = fitToBudget(append(response.Results, part.Results...), budget)
		response.OutOfTouch = response.OutOfTouch || part.OutOfTouch
		if len(part.Results) > 0 && !deadline.IsZero() || !rpcserver.TryReserveReply(ctx, batchBytes(response.Results)) {
			return
		}
	}
}

// pollLocal reads this broker's partitions, and waits until the deadline if they have nothing to report. If park is
// true, it waits inside rpcserver.Park, which frees the call's slot for large replies, and may hold the call beyond the
// deadline. Only the call's own goroutine may do those.
func (f fetch) pollLocal(ctx context.Context, budget int, deadline time.Time, park bool) []*brokerapi.Fetched {
	if results := f.readLocal(ctx, budget, false); len(results) > 0 {
		return results
	}
	changed := wake.NewSignal()
	for _, p := range f.local {
		p.partition.Watch(changed)
		defer p.partition.Unwatch(changed)
	}
	timeout := time.After(time.Until(deadline))
	mayHold := park && time.Now().Before(deadline)
	var holdEnded <-chan struct{}
	waitOver := false
	wait := func() {
		select {
		case <-changed:
		case <-timeout:
			// A disconnected broker must say so in a reply, since its partitions may have moved.
			if mayHold && f.Mirror.Connected() && !slices.ContainsFunc(f.local, localPosition.notReady) {
				holdEnded = rpcserver.Hold(ctx)
			}
			waitOver = holdEnded == nil
		case <-holdEnded:
			waitOver = true
		case <-ctx.Done():
			waitOver = true
		}
	}
	for {
		if results := f.readLocal(ctx, budget, waitOver); waitOver || len(results) > 0 {
			return results
		}
		if park {
			rpcserver.Park(ctx, wait)
		} else {
			wait()
		}
	}
}

func (p localPosition) notReady() bool { return p.partition.NotReady() != nil }

// readLocal reads each position in turn until the budget is spent. Once the fetch's wait is over, a partition that is
// still being taken over is reported as an error, since it would otherwise seem empty.
func (f fetch) readLocal(ctx context.Context, budget int, waitOver bool) (results []*brokerapi.Fetched) {
	var confirmBy time.Time
	for _, p := range f.local {
		var notReady *fault.Error
		if waitOver {
			notReady = p.partition.NotReady()
		}
		maxBytes := budget
		if p.GetMaxBytes() > 0 {
			maxBytes = min(budget, int(*p.MaxBytes))
		}
		result := p.partition.Read(ctx, p.Position, maxBytes)
		switch {
		case result == nil && notReady == nil:
			continue
		case result == nil:
			result = &brokerapi.Fetched{Error: notReady}
		case fault.Is(result.Error, fault.OffsetOutOfRange) && (!f.cat.Refresh(ctx) || !f.Partitions.Has(p.partition)):
			// The reader may have got its offset from a later owner, whose end is beyond this one's.
			result.Error = fault.New(fault.NotOwner, "%s, but this broker may no longer own it", result.Error.Message)
		case len(result.Batches) > 0:
			// A later owner may have truncated these messages.
			if confirmBy.IsZero() {
				confirmBy = time.Now().Add(confirmWait)
			}
			if err := f.Partitions.CheckReadLease(ctx, p.partition, confirmBy); err != nil {
				result = &brokerapi.Fetched{Error: err}
			}
		}
		result.Position = p.index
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

// pollRemote is pollLocal for the positions of another broker.
func (s *Service) pollRemote(
	ctx context.Context, addr string, positions *route.Subset[*brokerapi.Position], budget int, deadline time.Time,
) (response *brokerapi.FetchResponse) {
	var err error
	route.Poll(deadline, func(waitMs int32) bool {
		response, err = s.Router.Peer(addr).Fetch(ctx, &brokerapi.FetchRequest{
			Positions: positions.Items, MaxBytes: int32(budget), WaitMs: waitMs, Direct: true, Peek: budget == 0,
		})
		// A disconnected owner may have been replaced, so the poll ends. The next fetch looks the owner up again.
		return err != nil || len(response.Results) > 0 || response.OutOfTouch
	})
	if failure := route.Fault(err); failure != nil {
		response = new(brokerapi.FetchResponse)
		for i := range positions.Items {
			response.Results = append(response.Results, &brokerapi.Fetched{Position: int32(i), Error: failure})
		}
	}
	for _, result := range response.Results {
		result.Position = int32(positions.Indexes[result.Position])
	}
	return response
}

// fitToBudget puts results in the request's order, and keeps what fits the budget and one batch more.
func fitToBudget(results []*brokerapi.Fetched, budget int) []*brokerapi.Fetched {
	slices.SortFunc(results, func(a, b *brokerapi.Fetched) int { return cmp.Compare(a.Position, b.Position) })
	for i, result := range results {
		if budget <= 0 && i > 0 {
			return results[:i]
		}
		for n, batch := range result.Batches {
			budget -= len(batch.Batch)
			if budget <= 0 {
				result.Batches = result.Batches[:n+1]
				break
			}
		}
		budget -= resultOverhead
		if result.Error != nil {
			budget -= len(result.Error.Message)
		}
	}
	return results
}

// Seek finds partitions' first and next offsets, offsets by time, and backlogs.
func (s *Service) Seek(ctx context.Context, request *brokerapi.SeekRequest) ([]*brokerapi.Offsets, error) {
	switch {
	case request == nil:
		return nil, fault.NoRequest()
	case request.Direct:
		return s.SeekOnce(ctx, request), nil
	}
	return s.seekWithin(ctx, route.MoveTimeout, request.Queries, request.Unconfirmed), nil
}

// Offsets is Seek for the broker's other services. It waits only briefly for a partition that is moving.
func (s *Service) Offsets(ctx context.Context, queries ...*brokerapi.SeekQuery) []*brokerapi.Offsets {
	return s.seekWithin(ctx, catalog.ReadyTimeout, queries, false)
}

func (s *Service) seekWithin(
	ctx context.Context, timeout time.Duration, queries []*brokerapi.SeekQuery, unconfirmed bool,
) []*brokerapi.Offsets {
	answers := make([]*brokerapi.Offsets, len(queries))
	try := func(queries []*brokerapi.SeekQuery) []*brokerapi.Offsets {
		return s.SeekOnce(ctx, &brokerapi.SeekRequest{Queries: queries, Unconfirmed: unconfirmed})
	}
	route.RetryEach(ctx, timeout, queries, try, func(i int, answer *brokerapi.Offsets) bool {
		answers[i] = answer
		return fault.Is(answer.Error, fault.NotOwner) && s.Mirror.Connected()
	})
	return answers
}

// SeekOnce asks each partition's owner once, and reports a partition that is moving as NOT_OWNER.
func (s *Service) SeekOnce(ctx context.Context, request *brokerapi.SeekRequest) []*brokerapi.Offsets {
	cat := catalog.New(s.Mirror)
	answers := make([]*brokerapi.Offsets, len(request.Queries))
	remote := route.Split[*brokerapi.SeekQuery]{}
	// A reader may stop at the end that it is given, so the end must not come from a deposed owner. If the metastore
	// cannot confirm who the owner is, the owner checks with its bookies that it has not been fenced.
	confirmed := len(request.Queries) == 0 || request.Unconfirmed || cat.Refresh(ctx)
	confirmations := make(map[int]*partition.PendingAppend)
	for i, query := range request.Queries {
		switch owner, err := s.Router.Owner(ctx, cat, query, request.Direct); {
		case err != nil:
			answers[i] = failedSeek(query, err)
		case owner.Local != nil:
			answers[i] = owner.Local.Seek(ctx, query)
			if answers[i].Error == nil && !confirmed {
				confirmations[i] = owner.Local.ConfirmOwnership()
			}
		default:
			remote.Add(owner, i, query)
		}
	}
	var forwards sync.WaitGroup
	for addr, queries := range remote {
		forwards.Go(func() {
			forward := &brokerapi.SeekRequest{Queries: queries.Items, Direct: true, Unconfirmed: request.Unconfirmed}
			found, err := s.Router.Peer(addr).Seek(ctx, forward)
			route.Merge(answers, queries, found, route.Fault(err), failedSeek)
		})
	}
	for i, confirmation := range confirmations {
		if _, err := confirmation.Wait(ctx); err != nil {
			answers[i] = &brokerapi.Offsets{Error: fault.New(fault.Unavailable, "%s, and may have another owner", err.Message)}
		}
	}
	forwards.Wait()
	return answers
}

func failedSeek(_ *brokerapi.SeekQuery, err *fault.Error) *brokerapi.Offsets {
	return &brokerapi.Offsets{Error: err}
}
