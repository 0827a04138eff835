package backlog

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quire-mq/quire/internal/telemetry"
)

func TestAScrapeDoesNotWaitWhileMeasuringIsSlow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const interval, slow = 15 * time.Second, time.Second
		var m measurer[int]
		for i, step := range []struct {
			what         string
			pause, takes time.Duration
			// reports is the step whose measurement the scrape gives.
			reports        int
			waits, elapsed time.Duration
		}{
			{"the first", 0, 0, 0, 0, 0},
			{"after a quick one", interval, slow, 1, slow, slow},
			{"after a slow one", interval, slow, 1, 0, slow + interval},
			{"while one is running", 0, slow, 1, 0, slow + interval},
			{"after another slow one", interval, slow, 2, 0, interval},
			{"long after", maxStaleness, slow, 5, slow, slow},
			{"the last that is stale", interval, 0, 5, 0, slow + interval},
			{"quick again", interval, 0, 7, 0, 0},
		} {
			time.Sleep(step.pause)
			began := time.Now()
			totals, elapsed := m.get(time.Now, func(int64) []int {
				time.Sleep(step.takes)
				return []int{i}
			})
			if waited := time.Since(began); totals[0] != step.reports || waited != step.waits || elapsed != step.elapsed {
				t.Errorf("%s: got measurement %d, %v old, after %v", step.what, totals[0], elapsed, waited)
			}
		}
	})
}

func TestACountHasGrownOnlyAfterARiseThatWasSeen(t *testing.T) {
	var g growth
	for i, step := range []struct {
		count int64
		grew  bool
	}{{5, false}, {5, false}, {6, true}, {6, true}, {6, false}, {4, false}, {5, true}, {0, false}, {1, true}} {
		now := int64(i+1) * 1000
		if g = g.after(step.count, now); g.grewWithin(2*time.Second, now) != step.grew {
			t.Errorf("step %d: got %+v", i, g)
		}
	}
}

func TestWhatHasJustGrownIsNamedOrShowsInTheRest(t *testing.T) {
	const named = telemetry.MaxNamedSeries
	for _, grown := range []int{1, named + 1} {
		var groups []groupTotal
		var queues []queueTotal
		for i := range 2 * named {
			groups = append(groups, groupTotal{series: series{group: fmt.Sprint(i)}, age: time.Duration(i), skipping: i < grown})
			queues = append(queues, queueTotal{queue: fmt.Sprint(i), oldest: time.Duration(i), deadLettering: i < grown})
		}
		groups, queues = capGroups(groups), capQueues(queues)
		if !groups[0].skipping || groups[named].skipping != (grown > named) {
			t.Errorf("with %d skipping, the series go from %+v to %+v", grown, groups[0], groups[named])
		}
		if !queues[0].deadLettering || queues[named].deadLettering != (grown > named) {
			t.Errorf("with %d dead-lettering, the series go from %+v to %+v", grown, queues[0], queues[named])
		}
	}
}
