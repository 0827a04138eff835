package dispatch

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/testkit"
)

var seeds = flag.Uint64("seeds", 60, "how many random histories a dispatcher is put through")

func pick[T any](r *rand.Rand, from ...T) T { return from[r.IntN(len(from))] }

func TestADispatcherKeepsItsRulesAndDrains(t *testing.T) {
	keys := []string{"", "a", "a", "a", "b", "c", "d", "e"}
	large := []record.Batch{batchOf(3<<20, "a"), batchOf(3<<20, "b")}
	for seed := uint64(0); seed < *seeds; seed += uint64(testkit.Stride()) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			r := rand.New(rand.NewPCG(seed, 0))
			q := metaapi.Queue{Ordered: seed%5 > 0, LeaseMs: 1000, MaxAttempts: 1 + r.Int32N(4), BackoffMs: 300, MaxBackoffMs: 900, Revision: int64(min(seed%7, 1))}
			w := newWorldWith(t, q, pick(r, smallBounds, smallBounds, defaultBounds))
			// A resize moves every key to the other partition, and a stray producer writes to either.
			partitionOf := func(key string) int32 { return (int32(len(key)) + int32((key + " ")[0]) + w.layout) % 2 }
			var tickets []*brokerapi.Ticket
			inFlight, owner := make(map[Read]int64), w.Dispatcher
			// Every other history has long reads, and few failovers to cut them short.
			longReads := seed%2 == 0
			for range 1000 {
				if owner != w.Dispatcher {
					inFlight, owner = make(map[Read]int64), w.Dispatcher
				}
				switch p, n := r.Int32N(2), r.IntN(100); {
				case n < 4 && seed%12 == 1:
					w.store(p, large[p])
				case n < 9:
					stray := r.IntN(8) == 0
					batch := slices.DeleteFunc([]string{pick(r, keys...), pick(r, keys...), pick(r, keys...), pick(r, keys...), pick(r, keys...)},
						func(key string) bool { return !stray && partitionOf(key) != p })
					if len(batch) > 0 {
						w.store(p, batchOf(r.IntN(9), batch...))
					}
				case n < 10:
					w.layout++
				case n < 45 && longReads:
					w.beginOrEndRead(inFlight, Read{Kind: ReadKind(r.IntN(int(ReadKinds))), Partition: pick[int32](r, meta.DeadLetters, 0, 0, 1, 1)})
				case n < 45:
					w.read(ReadKind(r.IntN(int(ReadKinds))), pick[int32](r, meta.DeadLetters, 0, 0, 1, 1))
				case n < 57:
					for _, job := range w.lease(pick(r, "x", "y", "z"), 1+r.IntN(3)) {
						tickets = append(tickets, job.Ticket)
					}
				case n < 75 && len(tickets) > 0:
					w.settle(pick(r, tickets[max(len(tickets)-4, 0):]...), brokerapi.Action(max(r.IntN(7)-1, 1)))
				case n < 83:
					w.wait(time.Duration(r.IntN(400)) * time.Millisecond)
				case n < 93:
					w.recordSome(1 + r.IntN(6))
				case longReads && r.IntN(4) > 0:
					w.deadLetter(true)
				case n < 95:
					w.operate(r)
				default:
					w.injectFault(r)
				}
				w.check()
			}
			w.drain()
		})
	}
}

// beginOrEndRead lets other things happen between a read's request and its result, as they do in a coordinator.
func (w *world) beginOrEndRead(inFlight map[Read]int64, read Read) {
	if offset, ok := inFlight[read]; ok {
		delete(inFlight, read)
		w.fetch(Read{read.Kind, read.Partition, offset})
		return
	}
	offset, wanted := w.NextRead(read.Kind, read.Partition)
	w.noteDropped()
	if log := w.logs[read.Partition+1]; wanted && offset < int64(len(log)) && (read.Kind != Fresh || w.mayRead(log[offset])) {
		inFlight[read] = offset
	}
}

// operate makes one of an operator's changes to the jobs, with the spans that the metastore's rules give.
func (w *world) operate(r *rand.Rand) {
	w.failOver()
	if items := w.items(); len(items) > 0 && w.queue.Revision > 0 {
		it := pick(r, items...)
		w.revise(func(q *metaapi.Queue) {
			if r.IntN(6) == 0 && it.at.partition != meta.DeadLetters {
				w.purge(it.at.partition, it.at.offset)
			} else if !it.done && !it.dropped {
				w.changeJob(q, it, r.IntN(2) == 0)
			}
		})
	} else {
		w.revise(func(*metaapi.Queue) {})
	}
}

func (w *world) lay(partition int32, spans ...meta.Span) {
	w.merge(&metaapi.Change{QueueCursor: meta.CursorChange(1, partition, meta.Flatten(spans), 2)})
}

func (w *world) changeJob(q *metaapi.Queue, it *item, discard bool) {
	span := w.state.QueueCursor(1, it.at.partition).SpanAt(it.at.offset)
	isLetter := it.at.partition == meta.DeadLetters
	stillDying := slices.ContainsFunc(w.items(), func(other *item) bool { return other.letter == it && !other.done })
	switch {
	case stillDying || isLetter && it.at.offset >= w.lettersChecked:
	case discard && (span.State == meta.DeadLettering || q.Ordered && span.State == meta.Leased):
		it.dropped, span.Discarded = true, true
		w.lay(it.at.partition, span)
	case discard && q.Ordered && !isLetter && span.State != meta.Leased && span.State != meta.Retrying:
		it.dropped = true
		q.Discarded = append(slices.Clip(q.Discarded), &metaapi.JobPlace{Source: it.at.partition, Offset: it.at.offset})
	case discard:
		it.durableState = durableState{done: true}
		w.lay(it.at.partition, meta.Span{First: span.First, Limit: span.Limit, State: meta.Done})
	case span.State == meta.Retrying:
		span.Due = 0
		w.lay(it.at.partition, span)
	case isLetter && span.State == meta.Untried && it.at.offset >= q.Redriven:
		span.State, w.singles[it] = meta.Redriven, true
		w.lay(it.at.partition, span)
	}
}

func (w *world) purge(partition int32, end int64) {
	end = max(end, w.purgedTo[partition])
	spans := []meta.Span{{Limit: end + 1, State: meta.Done}}
	cursor := w.state.QueueCursor(1, partition)
	for span := range cursor.Spans.From(0) {
		switch {
		case span.State == meta.Parked && span.First <= end:
			span.Waiting, span.PurgedTo = 0, end+1
		case span.State == meta.Leased && w.queue.Ordered && span.First <= end:
			span.Limit, span.Discarded = min(span.Limit, end+1), true
		case span.State != meta.DeadLettering:
			continue
		}
		spans = append(spans, span)
	}
	if end >= int64(len(w.logs[partition+1])) {
		return
	}
	w.lay(partition, spans...)
	w.purgedTo[partition] = end + 1
	for _, it := range w.logs[partition+1][:end+1] {
		if state := cursor.SpanAt(it.at.offset).State; state == meta.Leased && w.queue.Ordered {
			it.dropped = true
		} else if state != meta.DeadLettering {
			it.durableState = durableState{done: true}
		}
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
		if c := w.state.QueueCursor(1, int32(i)+meta.DeadLetters); c.Offset != int64(len(log)) || c.Spans.Limit() > 0 {
			w.Fatalf("a log of %d is left at %d, with %+v", len(log), c.Offset, slices.Collect(c.Spans.From(0)))
		}
	}
	if left := int(w.unfinished()) + len(w.keys.queues) + len(w.keys.retrying) + len(w.leases.all) + len(w.retries.delayed); left > 0 {
		w.Fatalf("the dispatcher still holds %d things", left)
	}
	if !slices.ContainsFunc(w.items(), func(it *item) bool { return it.lost }) && w.skipped > 0 {
		w.Fatalf("%d offsets were skipped, and none was lost", w.skipped)
	}
}
