package partition

import (
	"log/slog"
	"testing"
	"testing/synctest"
	"time"
)

func TestATakeoverHoldsWritesLongerOnlyWhileOthersAreUnderWay(t *testing.T) {
	for _, c := range []struct{ finished, unfinished int }{{0, 0}, {1000, 0}, {0, 1000}} {
		synctest.Test(t, func(t *testing.T) {
			host := &Config{Metrics: NewMetrics(nil, nil), Logger: slog.New(slog.DiscardHandler)}
			begin := func() *owner {
				o := &owner{Partition: &Partition{host: host}}
				o.stallForTakeover()
				return o
			}
			first := begin()
			for range c.finished {
				begin().resume()
			}
			for range c.unfinished {
				defer begin().resume()
			}
			refusesAfter := func(d time.Duration) bool {
				<-time.After(d)
				synctest.Wait()
				first.intake.mu.Lock()
				defer first.intake.mu.Unlock()
				return first.intake.refusal != nil
			}
			if refusesAfter(patience + time.Duration(c.unfinished)*turnTime - 1) {
				t.Errorf("%+v: it refuses too soon", c)
			}
			if !refusesAfter(1) {
				t.Errorf("%+v: it does not refuse in time", c)
			}
		})
	}
}
