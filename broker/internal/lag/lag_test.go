package lag

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/broker/internal/partition"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/telemetry"
)

// A shelf stands for partitions whose ledgers began at time 0, and whose message
// at each offset was appended at that many seconds.
type shelf struct {
	searches []int64
	broken   bool
}

func (s *shelf) reading(first, end int64, last *reading) *reading {
	r := &reading{Backlog: partition.Backlog{Messages: end - first, First: first, End: end}, taken: end * 1000}
	r.settings = new(metaapi.Topic)
	r.lookUp = func(_ context.Context, b partition.Backlog) (int64, error) {
		if s.searches = append(s.searches, b.First); s.broken {
			return 0, errors.New("no bookie answers")
		}
		return b.First * 1000, nil
	}
	r.follow(last)
	return r
}

// age scrapes readings of one series.
func age(ctx context.Context, readings ...*reading) time.Duration {
	date(ctx, readings)
	return totals(readings, readings[0].taken)[0].age
}

func TestStuckCursorIsDatedOnce(t *testing.T) {
	var s shelf
	var last *reading
	for end := int64(100); end < 103; end++ {
		last = s.reading(40, end, last)
		if got := age(t.Context(), last); got != time.Duration(end-40)*time.Second {
			t.Fatalf("at %d the age is %v", end, got)
		}
	}
	if len(s.searches) != 1 {
		t.Fatalf("searched for %v", s.searches)
	}
}

func TestGroupThatHasCaughtUpCostsNoSearch(t *testing.T) {
	var s shelf
	if got := age(t.Context(), s.reading(100, 100, nil)); got != 0 || len(s.searches) > 0 {
		t.Fatalf("the age is %v, after searches for %v", got, s.searches)
	}
}

func TestAgeThatIsNotLookedUpIsNeverUnderstated(t *testing.T) {
	late, cancel := context.WithCancel(t.Context())
	cancel()
	for _, c := range []struct {
		name  string
		first int64
		want  time.Duration
	}{
		{"sought back: the ledger's age", 10, 115 * time.Second},
		{"moved on: the age of what it last waited for", 60, 75 * time.Second},
		{"passed the last scrape's end: the time since", 110, 15 * time.Second},
	} {
		var s shelf
		last := s.reading(40, 100, nil)
		age(t.Context(), last)
		if got := age(late, s.reading(c.first, 115, last)); got != c.want || len(s.searches) > 1 {
			t.Errorf("%s: out of time, got %v after searches for %v", c.name, got, s.searches)
		}
		s.broken = true
		if got := age(t.Context(), s.reading(c.first, 115, last)); got != c.want {
			t.Errorf("%s: without bookies, got %v", c.name, got)
		}
		s.broken = false
		if got := age(t.Context(), s.reading(c.first, 115, last)); got != time.Duration(115-c.first)*time.Second {
			t.Errorf("%s: looked up, got %v", c.name, got)
		}
	}
}

func TestOnlyWhatMayBeOldestIsSearchedFor(t *testing.T) {
	var s shelf
	slow, brisk := s.reading(40, 100, nil), s.reading(90, 100, nil)
	age(t.Context(), slow, brisk)
	s.searches = nil
	if got := age(t.Context(), s.reading(95, 115, brisk), s.reading(50, 115, slow)); got != 65*time.Second || !slices.Equal(s.searches, []int64{50}) {
		t.Fatalf("the age is %v, after searches for %v", got, s.searches)
	}
}

func TestCapKeepsTheWorstAndTheSum(t *testing.T) {
	const count = 10 * telemetry.MaxNamedSeries
	var all []total
	for i := range count {
		all = append(all, total{series{fmt.Sprint("g", i), "t"}, 2, time.Duration(i), 1, float64(i)})
	}
	got := capped(all)
	worst := total{series{fmt.Sprint("g", count-1), "t"}, 2, count - 1, 1, count - 1}
	rest := total{series{telemetry.OtherLabel, telemetry.OtherLabel}, 2 * (count - telemetry.MaxNamedSeries), count - telemetry.MaxNamedSeries - 1, count - telemetry.MaxNamedSeries, count - telemetry.MaxNamedSeries - 1}
	if len(got) != telemetry.MaxNamedSeries+1 || got[0] != worst || got[telemetry.MaxNamedSeries] != rest {
		t.Fatalf("%d series, from %v to %v", len(got), got[0], got[len(got)-1])
	}
}
