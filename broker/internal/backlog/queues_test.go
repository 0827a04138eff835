package backlog

import (
	"fmt"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/telemetry"
)

func TestQueuesBeyondTheCapShareOneTotal(t *testing.T) {
	described := func(name string, oldestMs int64, note string) queueTotal {
		return totalOf(&brokerapi.QueueDescription{
			Queue: &brokerapi.Queue{Name: name}, Ready: 1, Leased: 2, Waiting: 3, Dead: 4,
			Skipped: 5, BlockedCount: 6, OldestMs: oldestMs, Note: note,
		}, true)
	}
	all := []queueTotal{described("a", 1000, "paused"), described("b", 2000, ""), {queue: "c", troubled: 1}}
	for i := range telemetry.MaxNamedSeries {
		all = append(all, described(fmt.Sprint("old-", i), 9000, ""))
	}
	got := capQueues(all)
	want := queueTotal{
		queue: telemetry.OtherLabel, troubled: 2, measured: true, deadCounted: true,
		ready: 2, leased: 4, waiting: 6, dead: 8, skipped: 10, blocked: 12, oldest: 2 * time.Second,
	}
	if len(got) != telemetry.MaxNamedSeries+1 || got[telemetry.MaxNamedSeries] != want {
		t.Errorf("got %d totals, the last %+v; want it to be %+v", len(got), got[len(got)-1], want)
	}
}
