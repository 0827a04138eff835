package position

import (
	"math"
	"testing"
	"time"
)

var now = time.Date(2026, 3, 1, 12, 0, 0, 0, time.FixedZone("", 2*3600))

func TestNamesAndOffsets(t *testing.T) {
	for text, want := range map[string]Position{
		"earliest":             {Kind: Earliest},
		"LATEST":               {Kind: Latest},
		"0":                    {Kind: AtOffset},
		"+7":                   {Kind: AtOffset, N: 7},
		"-0":                   {Kind: BeforeEnd},
		"-9223372036854775807": {Kind: BeforeEnd, N: math.MaxInt64},
	} {
		if got, err := Parse(text, now, nil); err != nil || got != want {
			t.Errorf("%s: got %v and %v, want %v", text, got, err, want)
		}
	}
	for _, text := range []string{"", "-", "--5", "soon", "1.5", "9223372036854775808", "-9223372036854775808"} {
		if got, err := Parse(text, now, now.Location()); err == nil {
			t.Errorf("%q: got %v", text, got)
		}
	}
}

func TestTimesReadInTheUsersZone(t *testing.T) {
	for text, want := range map[string]string{
		"2026-03-01T09:00:00Z":        "09:00:00",
		"2026-03-01t09:00:00.25z":     "09:00:00.25",
		"2026-03-01 09:00:00+01:00":   "08:00:00",
		"2026-03-01T09:00-0130":       "10:30:00",
		"2026-03-01 09:00":            "07:00:00",
		"2026-03-02":                  "22:00:00",
		"15M":                         "09:45:00",
		"-1h":                         "09:00:00",
		"01/03/2026":                  "",
		"2026-03-01T09:00:00 Mars/II": "",
	} {
		got := ""
		if p, err := Parse(text, now, now.Location()); err == nil && p.Kind == AtTime {
			got = p.Time.UTC().Format("15:04:05.999")
		}
		if got != want {
			t.Errorf("%s: got %q, want %q", text, got, want)
		}
	}
}

func TestATimeNeedsAZoneWhereTheUsersIsUnknown(t *testing.T) {
	for text, valid := range map[string]bool{"2026-03-01 09:00Z": true, "15m": true, "2026-03-01 09:00": false} {
		if _, err := Parse(text, now, nil); (err == nil) != valid {
			t.Errorf("%s: got %v", text, err)
		}
	}
}
