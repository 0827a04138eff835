package units

import (
	"math/rand/v2"
	"testing"
	"time"
)

func TestDurationsReadInAnyCase(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"0": 0, "500ms": 500 * time.Millisecond, "500MS": 500 * time.Millisecond, "90s": 90 * time.Second,
		"12H": 12 * time.Hour, "7d": 7 * day, "7D": 7 * day, "1.5d": 36 * time.Hour, "1d12h": 36 * time.Hour,
	} {
		var d Duration
		if err := d.Set(text); err != nil || time.Duration(d) != want {
			t.Errorf("%q: got %v, %v; want %v", text, d, err, want)
		}
	}
}

func TestBadDurationsAreRefused(t *testing.T) {
	for _, text := range []string{"", "5", "d", "-1s", "1d-1h", "1h2d", "1d1d", "1,5s", "7 days", "106752d", "106751d24h"} {
		var d Duration
		if d.Set(text) == nil {
			t.Errorf("%q was read as %v", text, d)
		}
	}
}

func TestSizesReadInAnyCase(t *testing.T) {
	for text, want := range map[string]Size{
		"0": 0, "4096": 4096, "100B": 100, "64KiB": 64 << 10, "64kib": 64 << 10, "10MB": 10e6, "10mb": 10e6,
		"1GIB": 1 << 30, "1.5 MiB": 3 << 19,
	} {
		var s Size
		if err := s.Set(text); err != nil || s != want {
			t.Errorf("%q: got %d, %v; want %d", text, s, err, want)
		}
	}
}

func TestBadSizesAreRefused(t *testing.T) {
	for _, text := range []string{"", "MiB", "-1", "1,5MB", "1XB", "1e3", "9EiB"} {
		var s Size
		if s.Set(text) == nil {
			t.Errorf("%q was read as %d", text, s)
		}
	}
}

func TestWhatIsWrittenReadsBack(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	steps := []time.Duration{1, time.Millisecond, time.Second, time.Minute, time.Hour, day}
	for range 2000 {
		checkDuration(t, Duration(time.Duration(random.IntN(100_000))*steps[random.IntN(len(steps))]))
		checkSize(t, Size(random.Int64N(5000)<<random.IntN(41)))
	}
}

func FuzzUnits(f *testing.F) {
	for _, text := range []string{"1d12h", "1.5D", "500ms", "64KiB", "1.5 mb"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if d := new(Duration); d.Set(text) == nil {
			checkDuration(t, *d)
		}
		if s := new(Size); s.Set(text) == nil {
			checkSize(t, *s)
		}
	})
}

func checkDuration(t *testing.T, want Duration) {
	t.Helper()
	var got Duration
	if err := got.Set(want.String()); err != nil || got != want {
		t.Fatalf("%d was written as %s and read as %d, %v", want, want, got, err)
	}
}

func checkSize(t *testing.T, want Size) {
	t.Helper()
	var got Size
	if err := got.Set(want.String()); err != nil || got != want {
		t.Fatalf("%d was written as %s and read as %d, %v", want, want, got, err)
	}
}
