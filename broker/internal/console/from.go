package console

import (
	"slices"
	"strconv"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// A from is where to begin reading, in the forms of `quire consume --from`. With
// nothing set it is the earliest offset.
type from struct {
	offset, beforeEnd, time *int64
}

func parseFrom(text string) (from, error) {
	if text == "earliest" {
		return from{}, nil
	}
	if text == "latest" {
		return from{beforeEnd: new(int64)}, nil
	}
	if n, err := strconv.ParseInt(text, 10, 64); err == nil && text[0] != '-' {
		return from{offset: &n}, nil
	} else if err == nil && -n >= 0 {
		return from{beforeEnd: new(-n)}, nil
	}
	if t, err := time.Parse(time.RFC3339, text); err == nil {
		return from{time: new(t.UnixMilli())}, nil
	}
	return from{}, fault.New(fault.Invalid, "cannot seek to %.40q: give an offset, -N, earliest, latest or a time like 2026-01-31T09:00:00Z", text)
}

func (f from) resolve(offsets *brokerapi.Offsets, gaps []*brokerapi.Gap) int64 {
	switch {
	case f.offset != nil:
		return *f.offset
	case f.time != nil:
		return offsets.Offset
	case f.beforeEnd != nil:
		return max(offsets.StartOffset, stepBack(offsets.EndOffset, *f.beforeEnd, gaps))
	}
	return offsets.StartOffset
}

// stepBack returns the offset that is some rows earlier. A gap is one row, or nobody
// could page back across its billions of offsets.
func stepBack(offset, rows int64, gaps []*brokerapi.Gap) int64 {
	for _, g := range slices.Backward(gaps) {
		if g.FirstOffset >= offset {
			continue
		}
		between := max(0, offset-g.NextOffset)
		if between >= rows {
			break
		}
		offset, rows = g.FirstOffset, rows-between-1
	}
	return offset - rows
}
