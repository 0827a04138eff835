package backoff

import "time"

// A Speedup divides the timeouts by which nodes detect each other's failures, so that a test need not wait them out.
// Those timeouts depend on each other, so every node of a cluster must have the same one. Production has the zero
// value, which changes nothing.
//
// Heartbeats and Raft keep their pace, so above 3 a live node that misses a heartbeat or two is taken for dead.
type Speedup int

// Shorten returns what a timeout becomes.
func (s Speedup) Shorten(timeout time.Duration) time.Duration {
	return timeout / time.Duration(max(s, 1))
}
