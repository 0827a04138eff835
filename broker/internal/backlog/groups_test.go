package backlog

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

// A fakeLog stands for partitions whose ledgers began at time 0, and whose message
// at each offset was appended at that many seconds.
type fakeLog struct {
	searches []int64
	broken   bool
}

func (s *fakeLog) sample(first, end int64, previous *sample) *sample {
	r := &sample{Backlog: partition.Backlog{Messages: end - first, First: first, End: end}, takenAt: end * 1000}
	r.settings = new(metaapi.Topic)
	r.appendTime = func(_ context.Context, b partition.Backlog) (int64, error) {
		s.searches = append(s.searches, b.First)
		if s.broken {
			return 0, errors.New("no bookie answers")
		}
		return b.First * 1000, nil
	}
	r.narrow(previous)
	return r
}

// age scrapes samples of one series.
func age(ctx context.Context, samples ...*sample) time.Duration {
	lookUpAges(ctx, samples)
	return groupTotals(samples, samples[0].takenAt)[0].age
}

func TestStuckCursorIsLookedUpOnce(t *testing.T) {
	var s fakeLog
	var previous *sample
	for end := int64(100); end < 103; end++ {
		previous = s.sample(40, end, previous)
		if got := age(t.Context(), previous); got != time.Duration(end-40)*time.Second {
			t.Fatalf("at %d the age is %v", end, got)
		}
	}
	if len(s.searches) != 1 {
		t.Fatalf("searched for %v", s.searches)
	}
}

func TestGroupThatHasCaughtUpCostsNoSearch(t *testing.T) {
	var s fakeLog
	if got := age(t.Context(), s.sample(100, 100, nil)); got != 0 || len(s.searches) > 0 {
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
		var s fakeLog
		previous := s.sample(40, 100, nil)
		age(t.Context(), previous)
		if got := age(late, s.sample(c.first, 115, previous)); got != c.want || len(s.searches) > 1 {
			t.Errorf("%s: out of time, got %v after searches for %v", c.name, got, s.searches)
		}
		s.broken = true
		if got := age(t.Context(), s.sample(c.first, 115, previous)); got != c.want {
			t.Errorf("%s: without bookies, got %v", c.name, got)
		}
		s.broken = false
		if got := age(t.Context(), s.sample(c.first, 115, previous)); got != time.Duration(115-c.first)*time.Second {
			t.Errorf("%s: looked up, got %v", c.name, got)
		}
	}
}

func TestOnlyWhatMayBeOldestIsSearchedFor(t *testing.T) {
	var s fakeLog
	slow, fast := s.sample(40, 100, nil), s.sample(90, 100, nil)
	age(t.Context(), slow, fast)
	s.searches = nil
	got := age(t.Context(), s.sample(95, 115, fast), s.sample(50, 115, slow))
	if got != 65*time.Second || !slices.Equal(s.searches, []int64{50}) {
		t.Fatalf("the age is %v, after searches for %v", got, s.searches)
	}
}

func TestCapKeepsTheWorstAndTheSum(t *testing.T) {
	const named = telemetry.MaxNamedSeries
	const count = 10 * named
	var all []groupTotal
	for i := range count {
		all = append(all, groupTotal{series{fmt.Sprint("g", i), "t"}, 2, time.Duration(i), 1, float64(i), false})
	}
	got := capGroups(all)
	worst := groupTotal{series{fmt.Sprint("g", count-1), "t"}, 2, count - 1, 1, count - 1, false}
	other := series{telemetry.OtherLabel, telemetry.OtherLabel}
	rest := groupTotal{other, 2 * (count - named), count - named - 1, count - named, count - named - 1, false}
	if len(got) != named+1 || got[0] != worst || got[named] != rest {
		t.Fatalf("%d series, from %v to %v", len(got), got[0], got[len(got)-1])
	}
}
