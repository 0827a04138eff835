package bench

import (
	"math"
	"time"
)

// bucketsPerE makes each bucket 1% wider than the last.
const bucketsPerE = 100

// A histogram gives quantiles to within 1%, in memory that does not grow with
// the run.
type histogram struct {
	// The longest Duration is under e^44 nanoseconds.
	buckets [44 * bucketsPerE]int64
	count   int64
}

func (h *histogram) add(d time.Duration) {
	h.buckets[int(math.Log(float64(max(d, 1)))*bucketsPerE)]++
	h.count++
}

func (h *histogram) quantile(q float64) time.Duration {
	rank := int64(math.Ceil(q * float64(h.count)))
	for i, n := range h.buckets[:] {
		if rank -= n; rank <= 0 {
			return time.Duration(math.Exp((float64(i) + 0.5) / bucketsPerE))
		}
	}
	return 0
}
