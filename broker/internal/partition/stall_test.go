package partition

import (
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quire-mq/quire/internal/meta"
)

func TestATakeoverHoldsAppendsLongerOnlyWhileOthersAreUnderWay(t *testing.T) {
	for _, c := range []struct{ finished, unfinished int }{{0, 0}, {1000, 0}, {0, 1000}} {
		synctest.Test(t, func(t *testing.T) {
			mirror := meta.NewMirror(new(meta.Client))
			broker := &shared{Config: &Config{Mirror: mirror, Metrics: NewMetrics(nil, nil), Logger: slog.New(slog.DiscardHandler)}}
			begin := func() *owner {
				o := &owner{Partition: &Partition{shared: broker}}
				o.stallForTakeover()
				return o
			}
			first := begin()
			for range c.finished {
				begin().endStall()
			}
			for range c.unfinished {
				defer begin().endStall()
			}
			refusesAfter := func(d time.Duration) bool {
				<-time.After(d)
				synctest.Wait()
				first.appends.mu.Lock()
				defer first.appends.mu.Unlock()
				return first.appends.refusal != nil
			}
			if refusesAfter(stallTimeout + time.Duration(c.unfinished)*timePerTakeover - 1) {
				t.Errorf("%+v: it refuses too soon", c)
			}
			if !refusesAfter(1) {
				t.Errorf("%+v: it does not refuse in time", c)
			}
		})
	}
}
