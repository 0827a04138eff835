package backlog

import (
	"cmp"
	"sync"
	"time"
)

const (
	// slowMeasurement is the longest measurement that scrapes go on waiting for.
	slowMeasurement = 50 * time.Millisecond
	// maxStaleness is the age past which a measurement is not reported. It allows for a scrape every minute.
	maxStaleness = 90 * time.Second
)

// A measurer runs a collector's measurements, one at a time. Its zero value is ready for use.
type measurer[Total any] struct {
	mu              sync.Mutex
	latest, running *measurement[Total]
}

// A measurement is not changed once done is closed.
type measurement[Total any] struct {
	totals []Total
	// takenAt is the cluster time from which the totals' ages are counted, in milliseconds.
	takenAt      int64
	began, ended time.Time
	done         chan struct{}
}

// get starts a measurement unless one is running, and waits for it. If the latest was slow and is recent, get returns
// that at once instead, and leaves the new one for the next scrape. now is the cluster time, and elapsed is what must
// be added to an age in the totals.
func (m *measurer[Total]) get(
	now func() time.Time, measure func(now int64) []Total,
) (totals []Total, elapsed time.Duration) {
	m.mu.Lock()
	if m.running == nil {
		m.running = &measurement[Total]{takenAt: now().UnixMilli(), began: time.Now(), done: make(chan struct{})}
		go m.run(m.running, measure)
	}
	result := m.running
	if l := m.latest; l != nil && l.ended.Sub(l.began) > slowMeasurement && time.Since(l.began) < maxStaleness {
		result = l
	}
	m.mu.Unlock()
	<-result.done
	return result.totals, time.Duration(now().UnixMilli()-result.takenAt) * time.Millisecond
}

func (m *measurer[Total]) run(next *measurement[Total], measure func(now int64) []Total) {
	next.totals = measure(next.takenAt)
	next.ended = time.Now()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.latest, m.running = next, nil
	close(next.done)
}

// A growth follows a count from one measurement to the next. An alert cannot do that for what has no label of its own,
// since a sum over all such things also changes as they come and go.
type growth struct {
	known bool
	count int64
	// grewAt is when the count last rose, in the milliseconds of cluster time. It is 0 if it has not since it was 0.
	grewAt int64
}

func (g growth) after(count, now int64) growth {
	switch {
	case count == 0:
		g.grewAt = 0
	case g.known && count > g.count:
		g.grewAt = now
	}
	return growth{true, count, g.grewAt}
}

func (g growth) grewWithin(window time.Duration, now int64) bool {
	return g.grewAt != 0 && now-g.grewAt < window.Milliseconds()
}

func bit(b bool) int64 {
	if b {
		return 1
	}
	return 0
}

// trueFirst orders true before false.
func trueFirst(a, b bool) int { return cmp.Compare(bit(b), bit(a)) }
