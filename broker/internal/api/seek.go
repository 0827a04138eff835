package api

import (
	"context"
	"sync"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/partition"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// Seek finds partitions' first and next offsets, and offsets by time.
func (h *Handler) Seek(ctx context.Context, request *brokerapi.SeekRequest) ([]*brokerapi.Offsets, error) {
	if request == nil {
		return nil, errNoRequest()
	}
	if request.Direct {
		return h.seek(ctx, request), nil
	}
	return h.seekPatiently(ctx, request.Queries, persistence), nil
}

// seekPatiently waits out the moves of partitions, for up to the given time.
func (h *Handler) seekPatiently(ctx context.Context, queries []*brokerapi.SeekQuery, patience time.Duration) []*brokerapi.Offsets {
	answers := make([]*brokerapi.Offsets, len(queries))
	persist(ctx, patience, queries,
		func(queries []*brokerapi.SeekQuery) []*brokerapi.Offsets {
			return h.seek(ctx, &brokerapi.SeekRequest{Queries: queries})
		},
		func(i int, answer *brokerapi.Offsets) bool {
			answers[i] = answer
			return answer.Error != nil && answer.Error.Code == fault.NotOwner && h.Mirror.Connected()
		})
	return answers
}

func (h *Handler) seek(ctx context.Context, request *brokerapi.SeekRequest) []*brokerapi.Offsets {
	answers := make([]*brokerapi.Offsets, len(request.Queries))
	elsewhere := shares[*brokerapi.SeekQuery]{}
	locator := locator{Handler: h, direct: request.Direct}
	// A reader may stop at the end that it is given, so that must not be a deposed owner's.
	confirmed := len(request.Queries) == 0 || request.Unconfirmed || locator.fresh(ctx)
	confirmations := make(map[int]*partition.PendingAppend)
	for i, query := range request.Queries {
		switch t, err := locator.partition(ctx, query.Topic, query.TopicID, query.Partition); {
		case err != nil:
			answers[i] = &brokerapi.Offsets{Error: err}
		case t.local != nil:
			if answers[i] = t.local.Seek(ctx, query); answers[i].Error == nil && !confirmed {
				confirmations[i] = t.local.ConfirmOwnership()
			}
		default:
			elsewhere.add(t.addr, i, query)
		}
	}
	var forwards sync.WaitGroup
	for addr, share := range elsewhere {
		forwards.Go(func() {
			found, err := h.peer(addr).Seek(ctx, &brokerapi.SeekRequest{
				Queries: share.items, Direct: true, Unconfirmed: request.Unconfirmed,
			})
			for i, place := range share.places {
				if err != nil {
					answers[place] = &brokerapi.Offsets{Error: forwardFault(err)}
				} else {
					answers[place] = found[i]
				}
			}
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
