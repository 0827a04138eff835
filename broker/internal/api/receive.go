package api

import (
	"context"
	"slices"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/record"
)

// What a plain message and a header take in a reply beside their bytes.
const (
	messageOverhead = 64
	headerOverhead  = 16
)

// Receive is Fetch for a client without a codec. It also waits out moves.
func (h *Handler) Receive(ctx context.Context, request *brokerapi.FetchRequest) ([]*brokerapi.Received, error) {
	if err := checkFetch(request); err != nil {
		return nil, err
	}
	start := time.Now()
	moving := func(f *brokerapi.Fetched) bool { return f.Error != nil && f.Error.Code == fault.NotOwner }
	for pause := (backoff.Backoff{}); ; {
		results := h.fetch(ctx, request, start.Add(waitOf(request))).Results
		if settled := slices.DeleteFunc(slices.Clone(results), moving); len(settled) > 0 || len(results) == 0 {
			return decode(request, settled), nil
		}
		if time.Since(start) > persistence || !pause.Wait(ctx) {
			return decode(request, results), nil
		}
	}
}

// decode unpacks batches until the budget is spent on plain messages, which may
// take many times the room.
func decode(request *brokerapi.FetchRequest, results []*brokerapi.Fetched) []*brokerapi.Received {
	budget := budgetOf(request)
	received := make([]*brokerapi.Received, 0, len(results))
	for _, f := range results {
		r := &brokerapi.Received{
			Position: f.Position, Gap: f.Gap, Error: f.Error, EndOffset: f.EndOffset,
			NextOffset: request.Positions[f.Position].Offset,
		}
		if f.Gap != nil {
			r.NextOffset = f.Gap.NextOffset
		}
		received = append(received, r)
		if budget = unpack(r, f.Batches, budget); budget <= 0 {
			break
		}
	}
	return received
}

// unpack adds messages to r from its next offset on, and returns what is left of the budget.
func unpack(r *brokerapi.Received, batches []*brokerapi.StoredBatch, budget int) int {
	for _, batch := range batches {
		for m, err := range record.Batch(batch.Batch).Records() {
			if err != nil {
				// Messages before the fault are good, and the next call meets it first.
				if len(r.Messages) == 0 {
					r.Error = batchFault(err)
				}
				return budget
			}
			if m.Offset < r.NextOffset {
				continue
			}
			r.Messages = append(r.Messages, &brokerapi.StoredMessage{Offset: m.Offset, AppendTime: batch.AppendTime, Message: messageOf(m)})
			r.NextOffset = m.Offset + 1
			if budget -= m.Size() + messageOverhead + headerOverhead*len(m.Headers); budget <= 0 {
				return budget
			}
		}
	}
	return budget
}

func messageOf(r record.Record) *brokerapi.Message {
	message := &brokerapi.Message{Key: r.Key, Value: r.Value, Timestamp: &r.Timestamp}
	for _, h := range r.Headers {
		message.Headers = append(message.Headers, &brokerapi.Header{Key: h.Key, Value: h.Value})
	}
	return message
}
