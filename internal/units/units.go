// Package units reads and writes durations and sizes as people type them, in any letter case. What it writes, it reads
// back exactly.
package units

import (
	"cmp"
	"errors"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
)

const day = 24 * time.Hour

// The errors leave the text out, since whoever reports them also says where it came from.
var (
	errDuration = errors.New("want a duration such as 500ms, 90s, 12h or 7d")
	errSize     = errors.New("want a size such as 4096, 64KiB, 10MB or 1GiB")
)

// A Duration is a flag that reads as Go's durations do, with days besides. It is never negative.
type Duration time.Duration

// Set implements pflag.Value.
func (d *Duration) Set(text string) error {
	text = strings.ToLower(strings.TrimSpace(text))
	if strings.ContainsAny(text, "+-") {
		return errDuration
	}
	var days time.Duration
	if count, rest, ok := strings.Cut(text, "d"); ok {
		hours, err := time.ParseDuration(count + "h")
		if err != nil || strings.Trim(count, "0123456789.") != "" || hours > math.MaxInt64/24 {
			return errDuration
		}
		days = 24 * hours
		text = cmp.Or(rest, "0")
	}
	rest, err := time.ParseDuration(text)
	if err != nil || rest > math.MaxInt64-days {
		return errDuration
	}
	*d = Duration(days + rest)
	return nil
}

func (d Duration) String() string {
	switch t := time.Duration(d); {
	case t == 0:
		return "0"
	case t%day == 0:
		return strconv.FormatInt(int64(t/day), 10) + "d"
	case t%time.Hour == 0:
		return strings.TrimSuffix(t.String(), "0m0s")
	case t%time.Minute == 0:
		return strings.TrimSuffix(t.String(), "0s")
	default:
		return t.String()
	}
}

// Type implements pflag.Value.
func (Duration) Type() string { return "DURATION" }

// A Size is a flag that holds a number of bytes. KB, MB and GB are powers of 1000; KiB, MiB and GiB are powers of 1024.
type Size int64

// maxSize is the largest size that humanize's floating point keeps exact.
const maxSize = 1 << 53

// Set implements pflag.Value.
func (s *Size) Set(text string) error {
	// humanize drops commas, and would read a European 1,5MB as 15MB.
	if strings.Contains(text, ",") {
		return errSize
	}
	n, err := humanize.ParseBytes(strings.TrimSpace(text))
	if err != nil || n >= maxSize {
		return errSize
	}
	*s = Size(n)
	return nil
}

func (s Size) String() string {
	n, unit := int64(s), ""
	for _, larger := range []string{"KiB", "MiB", "GiB", "TiB"} {
		if n == 0 || n%1024 != 0 {
			break
		}
		n, unit = n/1024, larger
	}
	return strconv.FormatInt(n, 10) + unit
}

// Type implements pflag.Value.
func (Size) Type() string { return "SIZE" }
