package serve

import (
	"runtime"
	"runtime/debug"
	"testing"

	"github.com/quire-mq/quire/internal/testkit"
)

func memoryLimit() int64 { return debug.SetMemoryLimit(-1) }

func TestTheMemoryLimitFollowsWhatIsInUse(t *testing.T) {
	t.Setenv("GOGC", "")
	t.Setenv("GOMEMLIMIT", "")
	original := memoryLimit()
	stop := limitGarbage()
	await := func(what string, holds func(limit int64) bool) {
		testkit.Until(t, what, func() bool {
			runtime.GC()
			return holds(memoryLimit())
		})
	}
	const size = 2 * minMemoryLimit
	messages := make([]byte, size)
	await("the limit is a little above the messages", func(limit int64) bool { return size+minGarbage < limit && limit < size*3/2 })
	runtime.KeepAlive(messages)
	await("the limit is back at its least", func(limit int64) bool { return limit == minMemoryLimit })
	if stop(); memoryLimit() != original {
		t.Errorf("the limit is left at %d", memoryLimit())
	}
}

func TestTheRoomForGarbageGrowsWithWhatIsScanned(t *testing.T) {
	const live = 4 << 30
	for scanned, room := range map[int64]int64{1 << 20: 32 << 20, 24 << 20: 48 << 20, 100 << 20: 64 << 20, live: live / 3} {
		if got := (memoryUse{live: live, scanned: scanned}).limit() - live; got != room {
			t.Errorf("with %d bytes scanned, the room is %d, not %d", scanned, got, room)
		}
	}
}

func TestAnOperatorsSettingOfTheCollectorWins(t *testing.T) {
	for name, value := range map[string]string{"GOGC": "200", "GOMEMLIMIT": "1GiB"} {
		t.Run(name, func(t *testing.T) {
			t.Setenv(name, value)
			original := memoryLimit()
			defer limitGarbage()()
			if memoryLimit() != original {
				t.Errorf("the limit has become %d", memoryLimit())
			}
		})
	}
}
