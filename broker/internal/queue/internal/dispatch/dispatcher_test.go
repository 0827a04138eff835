package dispatch

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
)

func pick[T any](r *rand.Rand, from ...T) T { return from[r.IntN(len(from))] }

func TestADispatcherKeepsItsRulesAndDrains(t *testing.T) {
	keys := [][]string{{"", "a", "b"}, {"", "c", "d"}}
	large := []record.Batch{batchOf(3<<20, "a"), batchOf(3<<20, "c")}
	for seed := range uint64(24) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			r := rand.New(rand.NewPCG(seed, 0))
			w := newWorld(t, metaapi.Queue{Ordered: seed%4 > 0, LeaseMs: 1000, MaxAttempts: 1 + r.Int32N(4), BackoffMs: 300, MaxBackoffMs: 900})
			var tickets []*brokerapi.Ticket
			for range 600 {
				switch p, n := r.Int32N(2), r.IntN(100); {
				case n < 8 && seed%3 == 0:
					w.store(p, large[p])
				case n < 12:
					w.store(p, batchOf(r.IntN(9), []string{pick(r, keys[p]...), pick(r, keys[p]...), pick(r, keys[p]...)}[r.IntN(3):]...))
				case n < 40:
					w.read(r.Int32N(3) - 1)
				case n < 55:
					for _, job := range w.lease(pick(r, "x", "y", "z"), 1+r.IntN(3)) {
						tickets = append(tickets, job.Ticket)
					}
				case n < 75 && len(tickets) > 0:
					w.settle(pick(r, tickets[max(len(tickets)-5, 0):]...), brokerapi.Action(1+r.IntN(5)))
				case n < 82:
					w.wait(time.Duration(r.IntN(600)) * time.Millisecond)
				case n < 92:
					w.record(1 + r.IntN(6))
				default:
					w.injectFault(r)
				}
				w.check()
			}
			w.drain()
		})
	}
}

func (w *world) injectFault(r *rand.Rand) {
	switch p, n := r.Int32N(3)-1, r.IntN(16); {
	case n < 2 && len(w.logs[p+1]) > 0:
		w.lose(p, r.IntN(len(w.logs[p+1])))
	case n < 4:
		w.redrive()
	case n < 5:
		w.deadLetter(false)
		w.failOver()
	case n < 6:
		w.failOver()
	case n < 7:
		w.deadLetter(false)
	case n < 9:
		if sent := w.send(); sent != nil {
			w.late = append(w.late, sent)
			w.failOver()
		}
	case n < 11 && len(w.late) > 0:
		w.arrive(pick(r, w.late...))
	default:
		w.deadLetter(true)
	}
}

// drain acks all that there is, and checks that nothing is left, in the dispatcher or in the metastore.
func (w *world) drain() {
	for idle := 0; idle < 5; idle++ {
		sequence := w.Sequence()
		w.readAll()
		for _, job := range w.lease("x", 100) {
			w.settle(job.Ticket, brokerapi.Action_ACK)
		}
		w.deadLetter(true)
		w.redrive()
		w.wait(time.Second)
		w.recordAll()
		w.check()
		if w.Sequence() > sequence {
			idle = 0
		}
	}
	for i, log := range w.logs {
		if c := w.state.QueueCursor(1, int32(i)+meta.DeadLetters); c.Offset != int64(len(log)) || len(c.Spans) > 0 {
			w.Fatalf("a log of %d is left at %v", len(log), c)
		}
	}
	if left := w.openCount() + len(w.keyQueues.byHash) + len(w.leases.all) + len(w.delayed); left > 0 {
		w.Fatalf("the dispatcher still holds %d things", left)
	}
}
