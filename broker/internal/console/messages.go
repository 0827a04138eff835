package console

import (
	"cmp"
	"context"
	"net/http"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// A page of messages ends early after so many reads, or so many bytes.
const (
	pageReads = 16
	pageBytes = 16 << 20
	readBytes = 256 << 10
)

type messagesReply struct {
	Start int64 `json:"start,string"`
	End   int64 `json:"end,string"`
	// The page has the offsets from First up to Next. The one before it begins at Previous.
	Previous int64 `json:"previous,string"`
	First    int64 `json:"first,string"`
	Next     int64 `json:"next,string"`
	Rows     []row `json:"rows"`
}

// A row holds one of the two.
type row struct {
	Message *messageRow `json:"message,omitempty"`
	Gap     *gapRow     `json:"gap,omitempty"`
}

func (c *Console) messages(ctx context.Context, r *http.Request) (*messagesReply, error) {
	topic, key, _, err := c.locate(ctx, r)
	if err != nil {
		return nil, err
	}
	from, err := parseFrom(cmp.Or(r.URL.Query().Get("from"), "earliest"))
	if err != nil {
		return nil, err
	}
	offsets, err := c.seek(ctx, topic.Name, key, from.time)
	if err != nil {
		return nil, err
	}
	if offsets.Error != nil {
		return nil, offsets.Error
	}
	gaps := c.gaps(ctx, key)
	first := from.resolve(offsets, gaps)
	reply := &messagesReply{
		Start: offsets.StartOffset, End: offsets.EndOffset, Rows: []row{},
		Previous: max(offsets.StartOffset, stepBack(first, rows, gaps)), First: first, Next: first,
	}
	return reply, c.fill(ctx, reply, &brokerapi.Position{Topic: topic.Name, TopicID: topic.ID, Partition: key.Partition})
}

// fill reads a page. It asks even where there is nothing, so that the answer to a
// caller who may not read is always a refusal.
func (c *Console) fill(ctx context.Context, reply *messagesReply, position *brokerapi.Position) error {
	size := 0
	for range pageReads {
		position.Offset = reply.Next
		request := &brokerapi.FetchRequest{Positions: []*brokerapi.Position{position}, MaxBytes: readBytes}
		if len(reply.Rows) == 0 && reply.Next < reply.End {
			// There is something to read, but the token's rate may hold it back.
			request.WaitMs = int32(ownerTime.Milliseconds())
		}
		results, err := c.broker.Receive(ctx, request)
		if err != nil || len(results) == 0 {
			return err
		}
		got := results[0]
		switch {
		case got.Error != nil && len(reply.Rows) > 0:
			// What was read is good, and the next page meets the fault first.
			return nil
		case got.Error != nil:
			return got.Error
		case got.Gap != nil:
			reply.Rows, reply.Next = append(reply.Rows, row{Gap: newGapRow(got.Gap)}), got.Gap.NextOffset
		}
		for _, m := range got.Messages[:min(len(got.Messages), rows-len(reply.Rows))] {
			shown := newMessageRow(m)
			reply.Rows, reply.Next, size = append(reply.Rows, row{Message: shown}), m.Offset+1, size+shown.Bytes
		}
		if reply.End = got.EndOffset; len(reply.Rows) >= rows || size >= pageBytes || reply.Next >= reply.End {
			break
		}
	}
	return nil
}
