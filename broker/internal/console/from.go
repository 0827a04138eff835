package console

import (
	"slices"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/position"
)

// A from is where to begin reading, in the forms of `quire consume --from`. With
// nothing set it is the earliest offset.
type from struct {
	offset, beforeEnd, time *int64
}

func parseFrom(text string) (from, error) {
	// The browser's time zone is not known here, so a time must name its own.
	p, err := position.Parse(text, time.Now(), nil)
	if err != nil {
		return from{}, fault.New(fault.Invalid, "cannot seek to %.40q: %v", text, err)
	}
	switch p.Kind {
	case position.AtOffset:
		return from{offset: &p.N}, nil
	case position.Latest, position.BeforeEnd:
		return from{beforeEnd: &p.N}, nil
	case position.AtTime:
		return from{time: new(p.Time.UnixMilli())}, nil
	}
	return from{}, nil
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
