package console

import (
	"cmp"
	"context"
	"encoding/hex"
	"net/http"
	"slices"
	"time"
	"unicode/utf8"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/position"
)

const (
	// A page of messages ends early after maxPageReads reads, or maxPageBytes bytes.
	maxPageReads = 16
	maxPageBytes = 16 << 20
	readBytes    = 256 << 10
)

type messagesReply struct {
	Start int64 `json:"start,string"`
	End   int64 `json:"end,string"`
	// The page has the offsets from First up to Next. The one before it begins at Previous.
	Previous int64          `json:"previous,string"`
	First    int64          `json:"first,string"`
	Next     int64          `json:"next,string"`
	Rows     []messageOrGap `json:"rows"`
}

// A messageOrGap is one row of a page of messages.
type messageOrGap struct {
	Message *messageRow `json:"message,omitempty"`
	Gap     *gapRow     `json:"gap,omitempty"`
}

func (c *Console) messages(ctx context.Context, r *http.Request) (*messagesReply, error) {
	route, key, err := c.locate(ctx, r)
	if err != nil {
		return nil, err
	}
	from, err := parseFrom(cmp.Or(r.URL.Query().Get("from"), "earliest"), c.clock.Now())
	if err != nil {
		return nil, err
	}
	offsets, err := c.seek(ctx, route.Topic.Name, key, from)
	if err != nil {
		return nil, err
	}
	if offsets.Error != nil {
		return nil, offsets.Error
	}
	gaps := c.gaps(ctx, key)
	first := offsetOf(from, offsets, gaps)
	reply := &messagesReply{
		Start: offsets.StartOffset, End: offsets.EndOffset, Rows: []messageOrGap{},
		Previous: max(offsets.StartOffset, stepBack(first, pageSize, gaps)), First: first, Next: first,
	}
	at := &brokerapi.Position{Topic: route.Topic.Name, TopicID: key.Topic, Partition: key.Partition}
	return reply, c.readPage(ctx, reply, at)
}

// readPage fills in a reply's rows. It reads even where there is nothing, so that a
// caller who may not consume is always refused.
func (c *Console) readPage(ctx context.Context, reply *messagesReply, at *brokerapi.Position) error {
	size := 0
	for range maxPageReads {
		at.Offset = reply.Next
		request := &brokerapi.FetchRequest{Positions: []*brokerapi.Position{at}, MaxBytes: readBytes}
		if len(reply.Rows) == 0 && reply.Next < reply.End {
			// There is something to read, but the token's rate may hold it back.
			request.WaitMs = int32(ownerTimeout.Milliseconds())
		}
		results, err := c.guard.Receive(ctx, request)
		if err != nil || len(results) == 0 {
			return err
		}
		got := results[0]
		switch {
		case got.Error != nil && len(reply.Rows) > 0:
			// What was read is good, and the next page meets the error first.
			return nil
		case got.Error != nil:
			return got.Error
		case got.Gap != nil:
			reply.Rows = append(reply.Rows, messageOrGap{Gap: newGapRow(got.Gap)})
			reply.Next = got.Gap.NextOffset
		case len(got.Messages) == 0:
			reply.Next = got.NextOffset // Compaction has removed the messages up to there.
		}
		for _, m := range got.Messages[:min(len(got.Messages), pageSize-len(reply.Rows))] {
			shown := newMessageRow(m)
			reply.Rows = append(reply.Rows, messageOrGap{Message: shown})
			reply.Next = m.Offset + 1
			size += shown.Bytes
		}
		reply.End = got.EndOffset
		if len(reply.Rows) >= pageSize || size >= maxPageBytes || reply.Next >= reply.End {
			break
		}
	}
	return nil
}

// parseFrom reads where to begin, in the forms of `quire consume --from`. An age is counted back from now, which
// must be cluster time, as append times are.
func parseFrom(text string, now time.Time) (position.Position, error) {
	// The browser's time zone is not known here, so a time must name its own.
	from, err := position.Parse(text, now, nil)
	if err != nil {
		return from, fault.New(fault.Invalid, "cannot seek to %.40q: %v", text, err)
	}
	return from, nil
}

// offsetOf returns the offset of a position, given the answer to a seek for it.
func offsetOf(from position.Position, offsets *brokerapi.Offsets, gaps []*brokerapi.Gap) int64 {
	switch from.Kind {
	case position.AtOffset:
		return from.N
	case position.AtTime:
		return offsets.Offset
	case position.Latest, position.BeforeEnd:
		return max(offsets.StartOffset, stepBack(offsets.EndOffset, from.N, gaps))
	}
	return offsets.StartOffset
}

// stepBack returns the offset that is some rows earlier. A gap counts as one row,
// since nobody could page back across its billions of offsets.
func stepBack(offset, rows int64, gaps []*brokerapi.Gap) int64 {
	for _, g := range slices.Backward(gaps) {
		if g.FirstOffset >= offset {
			continue
		}
		between := max(0, offset-g.NextOffset)
		if between >= rows {
			break
		}
		offset = g.FirstOffset
		rows -= between + 1
	}
	return offset - rows
}

// These bound what is shown of a message: its value, its key and the parts of each header, and its headers.
const (
	valueBytes   = 4096
	labelBytes   = 256
	shownHeaders = 16
)

type messageRow struct {
	Offset      int64       `json:"offset,string"`
	AppendTime  int64       `json:"append_time"`
	Timestamp   int64       `json:"timestamp,string"`
	Bytes       int         `json:"bytes"`
	Key         *content    `json:"key"`
	Value       *content    `json:"value"`
	Headers     []headerRow `json:"headers,omitempty"`
	MoreHeaders int         `json:"more_headers,omitempty"`
}

type headerRow struct {
	Key   *content `json:"key"`
	Value *content `json:"value"`
}

// A content shows the start of a key or a value, as text if it is UTF-8 and else in hexadecimal.
// Shown is how many bytes Text stands for, and Bytes how many there are. A null has no content.
type content struct {
	Text   string `json:"text"`
	Binary bool   `json:"binary,omitempty"`
	Shown  int    `json:"shown"`
	Bytes  int    `json:"bytes"`
}

func newMessageRow(stored *brokerapi.StoredMessage) *messageRow {
	m := stored.Message
	row := &messageRow{
		Offset: stored.Offset, AppendTime: stored.AppendTime, Timestamp: m.GetTimestamp(),
		Key: contentOf(m.Key, labelBytes), Value: contentOf(m.Value, valueBytes), Bytes: len(m.Key) + len(m.Value),
	}
	for _, h := range m.Headers {
		row.Bytes += len(h.Key) + len(h.Value)
		if len(row.Headers) == shownHeaders {
			row.MoreHeaders++
		} else {
			key, value := contentOf([]byte(h.Key), labelBytes), contentOf(h.Value, labelBytes)
			row.Headers = append(row.Headers, headerRow{key, value})
		}
	}
	return row
}

func contentOf(data []byte, limit int) *content {
	if data == nil {
		return nil
	}
	// A cut through a character would make text look like binary.
	cut := min(len(data), limit)
	for cut < len(data) && cut > limit-utf8.UTFMax && !utf8.RuneStart(data[cut]) {
		cut--
	}
	if utf8.Valid(data[:cut]) {
		return &content{Text: string(data[:cut]), Shown: cut, Bytes: len(data)}
	}
	cut = min(len(data), limit/4)
	return &content{Text: hex.EncodeToString(data[:cut]), Binary: true, Shown: cut, Bytes: len(data)}
}
