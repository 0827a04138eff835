package dispatch

// retriedCallsKept bounds the retried calls that a board remembers.
const retriedCallsKept = 4096

// A Call is one try of a worker's call for jobs.
type Call struct {
	Worker string
	// ID is the same for every try of a call, or 0 if the worker gave none. Retries counts the earlier tries.
	ID      int64
	Retries int32
}

// Supersede takes in that a worker has given up on the earlier tries of a call. It never saw
// their jobs, so those are handed back untried, and a try that is still on its way gets none.
func (b *Dispatcher) Supersede(call Call) {
	ls := &b.leases
	if call.ID == 0 || call.Retries <= ls.retried[call.ID] {
		return
	}
	if len(ls.retried) == retriedCallsKept {
		clear(ls.retried)
	}
	ls.retried[call.ID] = call.Retries
	for _, l := range ls.all {
		if l.call.ID != call.ID || l.call.Worker != call.Worker || l.call.Retries >= call.Retries {
			continue
		}
		for _, m := range l.messages {
			if m.lease == l {
				b.release(m)
			}
		}
	}
}
