package dispatch

import (
	"bytes"
	"fmt"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
)

// An item is the model of one offset.
type item struct {
	at, from origin
	key      string
	size     int
	batch    *brokerapi.StoredBatch
	// lost says that a read of it finds a gap.
	lost bool

	durableState
	due time.Time
	// answers are those that a dispatcher has taken and may be asked again.
	answers []appliedSettlement
	// letter is the latest that has been stored for it.
	letter *item
	// sequence is the dispatcher's Sequence when its durableState last changed.
	sequence int64
}

// A durableState is what must outlast a failover, once it is recorded.
type durableState struct {
	done     bool
	lease    int64
	failures int32
}

// A world plays the topics, the metastore and the clock for a dispatcher, and checks what
// it does against the items. Its topic has two partitions.
type world struct {
	*testing.T
	*Dispatcher
	state *meta.State
	now   time.Time
	// logs has the dead letters, and then the partitions.
	logs     [3][]*item
	recorded int64
	numbers  int64
	// late are the writes of dead letters that are still on their way.
	late []*write
}

func newWorld(t *testing.T, q metaapi.Queue) *world {
	t.Helper()
	w := &world{T: t, state: meta.NewState(), now: time.UnixMilli(1e12)}
	q.ID, q.Name = 1, "q"
	w.merge(&metaapi.Change{Queue: &q})
	for i := range w.logs {
		w.merge(&metaapi.Change{QueueCursor: &metaapi.QueueCursor{Queue: 1, Partition: int32(i) - 1}})
	}
	w.failOver()
	return w
}

func (w *world) merge(c *metaapi.Change) {
	w.state.Merge(&metaapi.Update{Changes: []*metaapi.Change{c}})
}

func (w *world) items() []*item { return slices.Concat(w.logs[:]...) }

// batchOf has a message of a size for each key, where "" is none.
func batchOf(size int, keys ...string) record.Batch {
	var builder record.Builder
	for _, key := range keys {
		r := record.Record{Value: make([]byte, size)}
		if key != "" {
			r.Key = []byte(key)
		}
		builder.Add(r)
	}
	return builder.Build(false)
}

// store appends a batch, which may be stored elsewhere too.
func (w *world) store(partition int32, batch record.Batch) {
	stored, log := &brokerapi.StoredBatch{Batch: batch}, &w.logs[partition+1]
	for r, err := range batch.Records() {
		if err != nil {
			w.Fatal(err)
		}
		it := &item{at: origin{partition, int64(len(*log))}, key: string(r.Key), size: len(r.Value), batch: stored}
		it.from = it.at
		if partition == meta.DeadLetters {
			p, _ := strconv.Atoi(string(r.Headers[2].Value))
			offset, _ := strconv.Atoi(string(r.Headers[3].Value))
			it.from = origin{int32(p), int64(offset)}
		}
		*log = append(*log, it)
	}
}

// lose makes a gap of the batch that has an offset.
func (w *world) lose(partition int32, offset int) {
	log := w.logs[partition+1]
	for _, it := range log {
		it.lost = it.lost || it.batch == log[offset].batch
	}
}

// fetch gives the dispatcher the gap or the batch at an offset, and reports whether there is one.
func (w *world) fetch(partition int32, offset int64, fresh bool) bool {
	log := w.logs[partition+1]
	if offset >= int64(len(log)) {
		return false
	}
	first, limit := offset, offset
	if !log[offset].lost {
		for first > 0 && log[first-1].batch == log[offset].batch {
			first--
		}
		record.Batch(log[offset].batch.Batch).SetBaseOffset(first)
		if err := w.AddBatches(partition, []*brokerapi.StoredBatch{log[offset].batch}, fresh); err != nil {
			w.Fatal(err)
		}
		return true
	}
	for limit < int64(len(log)) && log[limit].lost {
		limit++
	}
	w.AddGap(partition, &brokerapi.Gap{FirstOffset: first, NextOffset: limit}, fresh)
	for _, it := range log[first:limit] {
		if !it.done && w.finished(it) {
			if it.lease != 0 && w.queue.Ordered {
				w.Fatalf("a gap took %v, and so freed its key, while a worker has it", it.at)
			}
			w.set(it, durableState{done: true})
		}
	}
	return true
}

// read makes one read that the dispatcher wants of a partition, and reports whether there was one.
func (w *world) read(partition int32) bool {
	if offset, ok := w.NextReread(partition); ok {
		w.fetch(partition, offset, false)
		if again, ok := w.NextReread(partition); ok && again == offset {
			w.Fatalf("offset %d of partition %d is read again and again", offset, partition)
		}
		return true
	}
	offset, ok := w.NextRead(partition)
	return ok && w.WantsMessages() && w.fetch(partition, offset, true)
}

func (w *world) readAll() {
	for more := true; more; {
		more = w.read(meta.DeadLetters) || w.read(0) || w.read(1)
	}
}

func (w *world) finished(it *item) bool {
	s, offset := w.source(it.at.partition), it.at.offset
	holds := func(span *metaapi.Span) bool { return span.First <= offset && offset < span.Limit }
	return s.open.at(offset) == nil && (offset < s.next || slices.ContainsFunc(s.inherited, holds))
}

func (w *world) set(it *item, to durableState) { it.durableState, it.sequence = to, w.Sequence() }

func (w *world) item(t *brokerapi.Ticket) *item { return w.logs[t.Source+1][t.Position] }

func (w *world) lease(worker string, most int) []*brokerapi.Job {
	w.numbers++
	jobs := w.Lease(LeaseCall{Worker: worker}, most, w.numbers, w.now)
	for _, job := range jobs {
		it := w.item(job.Ticket)
		if it.done || it.lease != 0 || job.Attempt != it.failures+1 || job.Attempt > w.queue.MaxAttempts {
			w.Fatalf("%v is leased for attempt %d, and was %+v", it.at, job.Attempt, it.durableState)
		}
		if m := job.Message; (origin{job.Partition, job.Offset}) != it.from || !bytes.Equal(m.Key, []byte(it.key)) || len(m.Value) != it.size || m.Headers != nil {
			w.Fatalf("the job of %v is not its message", it.at)
		}
		if w.queue.Ordered && it.key != "" {
			w.checkTurn(it)
		}
		w.set(it, durableState{lease: w.numbers, failures: it.failures})
		it.due = w.now.Add(w.leaseTime())
	}
	return jobs
}

func (w *world) checkTurn(it *item) {
	for _, other := range w.items() {
		earlier := other.at.partition == it.at.partition && other.at.offset < it.at.offset
		if other.key == it.key && !other.done && (other.lease != 0 || earlier) {
			w.Fatalf("%v is leased while %v of its key is %+v", it.at, other.at, other.durableState)
		}
	}
}

func (w *world) settle(t *brokerapi.Ticket, action brokerapi.Action) {
	it := w.item(t)
	holds, given := it.lease == t.Lease, appliedSettlement{t.Lease, action}
	got := w.Settle(&brokerapi.Settlement{Ticket: t, Action: action}, w.now)
	if got != (holds || slices.Contains(it.answers, given)) {
		w.Fatalf("%v under lease %d gave %v for %v, which is %+v", action, t.Lease, got, it.at, it.durableState)
	}
	if holds && action != brokerapi.Action_EXTEND {
		it.answers = append(it.answers, given)
	}
	switch {
	case !holds:
	case action == brokerapi.Action_ACK:
		w.set(it, durableState{done: true})
	case action == brokerapi.Action_RELEASE:
		w.set(it, durableState{failures: it.failures})
	case action == brokerapi.Action_EXTEND:
		it.due = w.now.Add(w.leaseTime())
	default:
		w.set(it, durableState{failures: it.failures + 1})
	}
}

func (w *world) wait(d time.Duration) {
	w.now = w.now.Add(d)
	w.ExpireLeases(time.Time{}, w.now)
	w.PromoteRetries(w.now)
	for _, it := range w.items() {
		if it.lease == 0 || !w.now.After(it.due) {
			continue
		}
		if m := w.source(it.at.partition).open.at(it.at.offset); !m.alone || it.failures+1 < w.queue.MaxAttempts {
			it.failures++
		}
		w.set(it, durableState{failures: it.failures})
	}
}

// record has the metastore merge one command of up to so many changes.
func (w *world) record(most int) {
	n := min(most, maxCommandSpans, len(w.changes.list))
	rest := w.changes.list[n:]
	w.changes.list = w.changes.list[:n]
	command, sequence := w.NextCommand()
	w.changes.list = rest
	w.recorded = sequence
	if command == nil {
		return
	}
	for _, c := range command.Changes {
		var limit int64
		for _, span := range c.Spans {
			if span.First < limit || span.Limit <= span.First {
				w.Fatalf("the metastore would refuse %v", c)
			}
			limit = span.Limit
		}
		w.merge(&metaapi.Change{QueueCursor: c})
	}
	q := *w.state.Queue(1)
	q.LettersChecked = max(q.LettersChecked, command.LettersChecked)
	w.merge(&metaapi.Change{Queue: &q})
	receipts := &metaapi.QueueReceipts{Queue: 1, Packed: command.Receipts, Keep: meta.QueueReceiptsKept}
	w.merge(&metaapi.Change{QueueReceipts: receipts})
}

func (w *world) recordAll() {
	for w.recorded < w.Sequence() {
		w.record(maxCommandSpans)
	}
}

// A write is a batch of letters on its way to the dead-letter topic, and the items that it is for.
type write struct {
	*DeadLetterBatch
	items []*item
}

// send returns the write of the dispatcher's next batch of letters, or nil.
func (w *world) send() *write {
	letters := w.NextDeadLetters("t")
	if letters == nil {
		return nil
	}
	w.recordAll()
	sent := &write{DeadLetterBatch: letters}
	for _, m := range w.deadLettering[:letters.Batch.Count()] {
		sent.items = append(sent.items, w.logs[m.source.partition+1][m.offset])
	}
	return sent
}

// arrive stores a write, and reports false if its condition fails.
func (w *world) arrive(sent *write) bool {
	first := len(w.logs[0])
	if sent.ReadTo < int64(first) {
		return false
	}
	w.store(meta.DeadLetters, sent.Batch)
	for i, it := range sent.items {
		letter := w.logs[0][first+i]
		whole := letter.from == it.from && letter.key == it.key && letter.size == it.size
		if it.failures == 0 && !it.done || it.lease != 0 || !whole {
			w.Fatalf("%v, which is %+v, was dead-lettered as %v", it.at, it.durableState, letter.from)
		}
		if it.letter != nil && !it.letter.lost {
			w.Fatalf("%v has letters at %v and %v", it.at, it.letter.at, letter.at)
		}
		it.letter = letter
	}
	return true
}

// deadLetter writes a batch of dead letters. The dispatcher hears that it succeeded only if told.
func (w *world) deadLetter(tell bool) {
	sent, first := w.send(), int64(len(w.logs[0]))
	switch {
	case sent == nil:
	case !w.arrive(sent):
		w.checkLetters()
	case tell:
		w.DeadLettersStored(sent.DeadLetterBatch, first)
		for _, it := range sent.items {
			w.set(it, durableState{done: true})
		}
	}
}

// checkLetters gives the dispatcher the dead letters that it has not checked.
func (w *world) checkLetters() {
	for log := w.logs[0]; w.lettersChecked < int64(len(log)); {
		fetched := &brokerapi.Fetched{Gap: &brokerapi.Gap{FirstOffset: w.lettersChecked, NextOffset: w.lettersChecked + 1}}
		if letter := log[w.lettersChecked]; !letter.lost {
			first := slices.IndexFunc(log, func(it *item) bool { return it.batch == letter.batch })
			record.Batch(letter.batch.Batch).SetBaseOffset(int64(first))
			fetched = &brokerapi.Fetched{Batches: []*brokerapi.StoredBatch{letter.batch}}
		}
		if _, err := w.CheckDeadLetters("t", fetched); err != nil {
			w.Fatal(err)
		}
	}
	for _, it := range w.items() {
		if it.letter != nil && !it.done && w.finished(it) {
			w.set(it, durableState{done: true})
		}
	}
}

func (w *world) redrive() {
	q := *w.state.Queue(1)
	q.Redriven = int64(len(w.logs[0]))
	w.merge(&metaapi.Change{Queue: &q})
	w.Update(&q, nil)
}

func (w *world) stored(it *item) durableState {
	c := w.state.QueueCursor(1, it.at.partition)
	for _, span := range c.Spans {
		if span.First <= it.at.offset && it.at.offset < span.Limit {
			return durableState{span.State == metaapi.SpanState_DONE, span.Lease, span.Failures}
		}
	}
	return durableState{done: it.at.offset < c.Offset}
}

// failOver begins a new dispatcher. What was not recorded was never confirmed, and may be undone.
func (w *world) failOver() {
	w.Dispatcher = New(w.state.Queue(1), w.state.QueueCursors(1), w.state.QueueReceipts(1), w.now, time.Time.UTC)
	for _, it := range w.items() {
		stored := w.stored(it)
		if it.sequence <= w.recorded && stored != it.durableState || stored.done && !it.done {
			w.Fatalf("%v is recorded as %+v, not %+v", it.at, stored, it.durableState)
		}
		forgotten := func(a appliedSettlement) bool { return !w.receipts.has(a.receipt(it.at.partition, it.at.offset)) }
		if i := slices.IndexFunc(it.answers, forgotten); i >= 0 && it.sequence <= w.recorded {
			w.Fatalf("%v is recorded without its answer, %+v", it.at, it.answers[i])
		}
		it.answers = slices.DeleteFunc(it.answers, forgotten)
		it.durableState, it.sequence, it.due = stored, 0, w.now.Add(w.leaseTime())
	}
	w.recorded = 0
}

// check compares the dispatcher with the items, and its counters with what they count.
func (w *world) check() {
	for _, it := range w.items() {
		got := durableState{done: w.finished(it)}
		if m := w.source(it.at.partition).open.at(it.at.offset); m != nil {
			got.failures = m.failures
			if m.state == leased {
				got.lease = m.lease.number
			}
		}
		if got != it.durableState {
			w.Fatalf("%v is %+v, not %+v", it.at, got, it.durableState)
		}
	}
	var counts [done]int
	var unknownKeys, listed, held, pinned int
	chunks, pins, workers := make(map[*chunk]bool), make(map[*chunk]bool), make(map[*worker]bool)
	for _, s := range w.sources {
		for m := range s.open.all() {
			counts[m.state]++
			if m.keyUnknown {
				unknownKeys++
			}
			if m.state == leased && m.lease.worker != nil {
				workers[m.lease.worker] = true
			}
			if m.body == nil {
				continue
			}
			c := m.body.chunk
			if !chunks[c] {
				chunks[c], held = true, held+c.bytes
			}
			if m.needsBody() {
				listed++
				if !pins[c] {
					pins[c], pinned = true, pinned+c.bytes
				}
			}
		}
	}
	got := fmt.Sprint(w.counts, w.unknownKeys, len(w.readyRetries)+len(w.ready)+len(w.readyAlone)+len(w.deadLettering), w.bodies.bytes, w.bodies.pinnedBytes, len(w.leases.workers))
	if want := fmt.Sprint(counts, unknownKeys, listed, held, pinned, len(workers)); got != want {
		w.Fatalf("the counters are %s, not %s", got, want)
	}
	if held > maxCachedBytes+maxPinnedBytes {
		w.Fatalf("the bodies take %d bytes", held)
	}
	w.Describe(w.now)
}
