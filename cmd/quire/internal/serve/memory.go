package serve

// This file sets how much garbage a server may keep. By default Go lets garbage grow as large as the live heap, since a
// larger heap takes longer to collect. But messages hold no pointers, and so add nothing to that time. A server
// therefore gets room for garbage in proportion to the memory that the collector has to scan.

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync"
)

const (
	// minMemoryLimit is more than a full load of ordinary messages takes, so that such a load never meets the limit.
	minMemoryLimit = 192 << 20
	// minGarbage is the least room that is left for garbage, so that collections are never continuous.
	minGarbage = 32 << 20
	// Beyond ampleGarbage, the room grows only as a third of what is scanned.
	ampleGarbage = 64 << 20
)

// memoryUse is what the process held at the end of a collection, in bytes.
type memoryUse struct {
	// live is the part of the heap that is in use, and scanned is what the collector read to find it.
	live, scanned int64
	// other is the runtime's memory that can hold no object, such as stacks.
	other int64
}

// limit is above what is in use, however much that is.
func (u memoryUse) limit() int64 {
	garbage := max(minGarbage, min(2*u.scanned, ampleGarbage), u.scanned/3)
	return max(u.other+u.live+garbage, minMemoryLimit)
}

func readMemoryUse() memoryUse {
	read := func(name string) int64 {
		sample := []metrics.Sample{{Name: name}}
		metrics.Read(sample)
		return int64(sample[0].Value.Uint64())
	}
	return memoryUse{
		live:    read("/gc/heap/live:bytes"),
		scanned: read("/gc/scan/total:bytes"),
		other: read("/memory/classes/total:bytes") - read("/memory/classes/heap/objects:bytes") -
			read("/memory/classes/heap/free:bytes") - read("/memory/classes/heap/released:bytes"),
	}
}

// limitGarbage sets Go's soft memory limit anew after each collection, until stop is called. It does nothing if the
// operator has set GOGC or GOMEMLIMIT.
func limitGarbage() (stop func()) {
	if os.Getenv("GOGC") != "" || os.Getenv("GOMEMLIMIT") != "" {
		return func() {}
	}
	l := &garbageLimiter{original: debug.SetMemoryLimit(-1)}
	l.adjust()
	return l.stop
}

// A garbageLimiter runs on the runtime's goroutine for cleanups. mu keeps adjust from setting a limit after stop.
type garbageLimiter struct {
	original int64

	mu      sync.Mutex
	stopped bool
}

func (l *garbageLimiter) adjust() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.stopped {
		debug.SetMemoryLimit(readMemoryUse().limit())
		// The next collection frees this object. It holds a pointer so that it shares its memory with no other.
		runtime.AddCleanup(new(*byte), (*garbageLimiter).adjust, l)
	}
}

func (l *garbageLimiter) stop() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.stopped = true
	debug.SetMemoryLimit(l.original)
}
