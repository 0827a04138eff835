// Package position parses the places in a partition that people type, as in `quire consume --from`.
package position

import (
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/quire-mq/quire/internal/units"
)

// A Kind is a way of naming a position.
type Kind int

// The kinds of position.
const (
	Earliest Kind = iota
	Latest
	// AtOffset is the offset N.
	AtOffset
	// BeforeEnd is N messages before the end.
	BeforeEnd
	// AtTime is the first message at or after Time.
	AtTime
)

// A Position is a place in a partition.
type Position struct {
	Kind Kind
	N    int64
	Time time.Time
}

// The error leaves the text out, since whoever reports it also says where the text came from.
var errSyntax = errors.New(
	"want earliest, latest, an offset, -N, a time such as 2026-03-01T09:00:00Z, or an age such as 15m")

// Parse reads earliest, latest, an offset, -N, a time or an age, in any letter case. An age is counted back from now.
// A time that names no zone is in zone. A server, which does not know its user's zone, passes nil to refuse those.
func Parse(text string, now time.Time, zone *time.Location) (Position, error) {
	n, err := strconv.ParseInt(text, 10, 64)
	switch {
	case strings.EqualFold(text, "earliest"):
		return Position{Kind: Earliest}, nil
	case strings.EqualFold(text, "latest"):
		return Position{Kind: Latest}, nil
	case err == nil && text[0] != '-':
		return Position{Kind: AtOffset, N: n}, nil
	case err == nil && -n >= 0: // The lowest int64 has no opposite.
		return Position{Kind: BeforeEnd, N: -n}, nil
	}
	var age units.Duration
	if age.Set(strings.TrimPrefix(text, "-")) == nil {
		return Position{Kind: AtTime, Time: now.Add(-time.Duration(age))}, nil
	}
	if t, ok := parseTime(text, zone); ok {
		return Position{Kind: AtTime, Time: t}, nil
	}
	return Position{}, errSyntax
}

// parseTime reads RFC 3339 and its everyday shortenings.
func parseTime(text string, zone *time.Location) (time.Time, bool) {
	text = strings.Replace(strings.ToUpper(text), " ", "T", 1)
	for _, clock := range []string{"T15:04:05", "T15:04", ""} {
		for _, offset := range []string{"Z07:00", "Z0700"} {
			if t, err := time.Parse(time.DateOnly+clock+offset, text); err == nil {
				return t, true
			}
		}
		if zone == nil {
			continue
		}
		if t, err := time.ParseInLocation(time.DateOnly+clock, text, zone); err == nil {
			return t, true
		}
	}
	return time.Time{}, false
}
