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
	at, from place
	key      string
	size     int
	batch    *brokerapi.StoredBatch
	// lost says that a read of it finds a gap.
	lost bool
	// dropped says that an operator has discarded or purged it, although the dispatcher may have yet to act on that.
	dropped bool

	durableState
	due time.Time
	// answers are those that a dispatcher has taken and may be asked again.
	answers []appliedSettlement
	// letter is the latest that has been stored for it.
	letter *item
	// of is the item that a letter was stored for.
	of *item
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
	// limits are those of each dispatcher, and skipped counts the offsets that the metastore has been told were gaps.
	limits  bounds
	skipped int64
	// layout is the topic's. Each of its batches has the layout of when it was stored.
	layout int32
	// purgedTo has the end of the last purge in each partition.
	purgedTo [2]int64
	// singles has the letters that have been redriven by themselves, and so have no order.
	singles map[*item]bool
	// unreadable has the partitions whose reads never end.
	unreadable map[int32]bool
}

var smallBounds = bounds{ready: 4, leased: 20, followers: 8, keyFollowers: 3, retries: 3}

type unobserved struct{}

func (unobserved) Began(time.Duration)          {}
func (unobserved) Ended(Outcome, time.Duration) {}

func newWorld(t *testing.T, q metaapi.Queue) *world {
	t.Helper()
	q.Revision = 1
	return newWorldWith(t, q, defaultBounds)
}

// newWorldWith plays a cluster of format 1 if the queue's revision is 0.
func newWorldWith(t *testing.T, q metaapi.Queue, limits bounds) *world {
	t.Helper()
	w := &world{T: t, state: meta.NewState(), now: time.UnixMilli(1e12), limits: limits, layout: 1, singles: make(map[*item]bool), unreadable: make(map[int32]bool)}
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
	return builder.Build(record.Uncompressed)
}

// store appends a batch, which may be stored elsewhere too.
func (w *world) store(partition int32, batch record.Batch) {
	stored, log := &brokerapi.StoredBatch{Batch: batch, Layout: w.layout}, &w.logs[partition+1]
	for r, err := range batch.Records() {
		if err != nil {
			w.Fatal(err)
		}
		it := &item{at: place{partition, int64(len(*log))}, key: string(r.Key), size: len(r.Value), batch: stored}
		it.from = it.at
		if partition == meta.DeadLetters {
			p, _ := strconv.Atoi(string(r.Headers[2].Value))
			offset, _ := strconv.Atoi(string(r.Headers[3].Value))
			it.from = place{int32(p), int64(offset)}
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
func (w *world) fetch(read Read) bool {
	log := w.logs[read.Partition+1]
	if read.Offset >= int64(len(log)) {
		return false
	}
	first, limit := read.Offset, read.Offset
	if it := log[first]; !it.lost {
		for first > 0 && log[first-1].batch == it.batch {
			first--
		}
		record.Batch(it.batch.Batch).SetBaseOffset(first)
		if err := w.AddBatches(read, []*brokerapi.StoredBatch{it.batch}); err != nil {
			w.Fatal(err)
		}
	} else {
		for limit < int64(len(log)) && log[limit].lost {
			limit++
		}
		w.AddGap(read, &brokerapi.Gap{FirstOffset: first, NextOffset: limit})
	}
	w.noteDropped()
	return true
}

// noteDropped brings the items up to date with what the dispatcher has finished without a worker.
func (w *world) noteDropped() {
	for _, it := range w.items() {
		discardedLetter := it.of != nil && it.of.dropped
		if !it.done && (it.lost || it.dropped || discardedLetter) && w.finished(it) {
			if it.lease != 0 && w.queue.Ordered {
				w.Fatalf("a gap took %v, and so freed its key, while a worker has it", it.at)
			}
			w.set(it, durableState{done: true})
		}
	}
}

// read makes one read of a kind if the dispatcher wants it, and reports whether there was one.
func (w *world) read(kind ReadKind, partition int32) bool {
	offset, wanted := w.NextRead(kind, partition)
	w.noteDropped()
	if log := w.logs[partition+1]; !wanted || w.unreadable[partition] || kind == Fresh && offset < int64(len(log)) && !w.mayRead(log[offset]) {
		return false
	}
	found := w.fetch(Read{kind, partition, offset})
	if !found && kind != Fresh {
		w.Fatalf("offset %d of partition %d is asked for, and does not exist", offset, partition)
	}
	return found
}

// mayRead keeps new messages from being read until all those of earlier layouts have been, as a coordinator does.
func (w *world) mayRead(next *item) bool {
	return next.at.partition == meta.DeadLetters || !slices.ContainsFunc(w.sources[1:], func(s *source) bool {
		log := w.logs[s.partition+1]
		return s.next < int64(len(log)) && log[s.next].batch.Layout < next.batch.Layout
	})
}

func (w *world) readAll() {
	for reads, more := 0, true; more; reads++ {
		if more = false; reads > 100+10*len(w.items()) {
			w.Fatal("the dispatcher reads for ever")
		}
		w.Advance(w.now)
		for kind := range ReadKinds {
			more = w.read(kind, meta.DeadLetters) || w.read(kind, 0) || w.read(kind, 1) || more
		}
	}
}

// held returns the state in which the dispatcher holds an item, whatever the form.
func (w *world) held(it *item) durableState {
	s, offset := w.source(it.at.partition), it.at.offset
	if m := s.open.at(offset); m != nil && m.state == leased {
		return durableState{lease: m.lease.Number, failures: m.failures}
	} else if m != nil {
		return durableState{failures: m.failures}
	}
	if span := (&meta.QueueCursor{Spans: s.retries}).SpanAt(offset); span.State == meta.Retrying {
		return durableState{failures: span.Failures}
	}
	if q := w.keys.queues[meta.HashKey([]byte(it.key))]; q != nil && it.key != "" {
		if b := q.backlogIn(s); b != nil && (b.unread > 0 && offset >= b.next || b.recount != nil && offset >= w.purgedTo[s.partition]) {
			return durableState{}
		}
	}
	return durableState{done: w.wasRead(it)}
}

func (w *world) finished(it *item) bool { return w.held(it).done }

func (w *world) set(it *item, to durableState) { it.durableState, it.sequence = to, w.Sequence() }

func (w *world) item(t *brokerapi.Ticket) *item { return w.logs[t.Source+1][t.Position] }

func (w *world) lease(worker string, most int) []*brokerapi.Job {
	w.numbers++
	jobs := w.Lease(LeaseCall{Worker: worker}, most, w.numbers, w.now)
	for _, job := range jobs {
		it := w.item(job.Ticket)
		if it.done || it.dropped || it.of != nil && it.of.dropped || it.lease != 0 || job.Attempt != it.failures+1 || job.Attempt > w.queue.MaxAttempts {
			w.Fatalf("%v is leased for attempt %d, and was %+v", it.at, job.Attempt, it.durableState)
		}
		if m := job.Message; (place{job.Partition, job.Offset}) != it.from || !bytes.Equal(m.Key, []byte(it.key)) || len(m.Value) != it.size || m.Headers != nil {
			w.Fatalf("the job of %v is not its message", it.at)
		}
		if w.queue.Ordered && it.key != "" {
			w.checkTurn(it)
		}
		w.set(it, durableState{lease: w.numbers, failures: it.failures})
		it.due = w.now.Add(time.Duration(w.queue.LeaseMs) * time.Millisecond)
	}
	return jobs
}

func (w *world) checkTurn(it *item) {
	for _, other := range w.items() {
		earlier := other.at.partition == it.at.partition && other.at.offset < it.at.offset
		if other.at.partition == meta.DeadLetters || it.at.partition == meta.DeadLetters {
			earlier = earlier && !w.singles[it] && !w.singles[other]
		} else {
			earlier = earlier || other.batch.Layout < it.batch.Layout
		}
		if other.key == it.key && !other.done && (other.lease != 0 || earlier && !other.lost && !other.dropped) {
			w.Fatalf("%v is leased while %v of its key is %+v", it.at, other.at, other.durableState)
		}
	}
}

func (w *world) settle(t *brokerapi.Ticket, action brokerapi.Action) {
	it := w.item(t)
	holds, given := it.lease == t.Lease, appliedSettlement{t.Lease, action}
	got := w.Settle(&brokerapi.Settlement{Ticket: t, Action: action}, w.now)
	if got != (holds && !it.dropped || slices.Contains(it.answers, given)) {
		w.Fatalf("%v under lease %d gave %v for %v, which is %+v", action, t.Lease, got, it.at, it.durableState)
	}
	if holds && !it.dropped && action != brokerapi.Action_EXTEND {
		it.answers = append(it.answers, given)
	}
	switch {
	case !holds || it.dropped && action == brokerapi.Action_EXTEND:
	case action == brokerapi.Action_ACK || it.dropped:
		w.set(it, durableState{done: true})
	case action == brokerapi.Action_RELEASE:
		w.set(it, durableState{failures: it.failures})
	case action == brokerapi.Action_EXTEND:
		it.due = w.now.Add(time.Duration(w.queue.LeaseMs) * time.Millisecond)
	default:
		w.set(it, durableState{failures: it.failures + 1})
	}
	w.noteDropped()
}

func (w *world) wait(d time.Duration) {
	w.now = w.now.Add(d)
	w.ExpireLeases(time.Time{}, w.now)
	w.Advance(w.now)
	for _, it := range w.items() {
		if it.lease == 0 || !w.now.After(it.due) {
			continue
		}
		if it.dropped {
			w.set(it, durableState{done: true})
			continue
		}
		s := w.source(it.at.partition)
		m := s.open.at(it.at.offset)
		alone := m != nil && m.alone || (&meta.QueueCursor{Spans: s.retries}).SpanAt(it.at.offset).Alone
		if !alone || it.failures+1 < w.queue.MaxAttempts {
			it.failures++
		}
		w.set(it, durableState{failures: it.failures})
	}
	w.noteDropped()
}

// record has the metastore merge one command of up to so many changes.
func (w *world) recordSome(most int) {
	command, sequence := w.takeCommand(most)
	w.recorded = sequence
	if command == nil {
		return
	}
	for _, c := range command.Changes {
		if _, ok := meta.SpansOf(c); !ok || w.queue.Revision == 0 && len(c.Blocks) > 0 {
			w.Fatalf("the metastore would refuse %v", c)
		}
		w.merge(&metaapi.Change{QueueCursor: c})
	}
	w.skipped += command.Skipped
	q := *w.state.Queue(1)
	q.Discarded = slices.DeleteFunc(slices.Clone(q.Discarded), func(job *metaapi.JobPlace) bool {
		return slices.ContainsFunc(command.Discarded, job.Equals)
	})
	q.LettersChecked = max(q.LettersChecked, command.LettersChecked)
	w.merge(&metaapi.Change{Queue: &q})
	receipts := &metaapi.QueueReceipts{Queue: 1, Packed: command.Receipts, Keep: meta.QueueReceiptsKept}
	w.merge(&metaapi.Change{QueueReceipts: receipts})
}

func (w *world) recordAll() {
	for w.recorded < w.Sequence() {
		w.recordSome(maxCommandChanges)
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
		whole := letter.from == it.from && (letter.key == it.key && letter.size == it.size || it.lost && it.dropped)
		if it.failures == 0 && !it.done || it.lease != 0 || !whole {
			w.Fatalf("%v, which is %+v, was dead-lettered as %v", it.at, it.durableState, letter.from)
		}
		if it.letter != nil && !it.letter.lost {
			w.Fatalf("%v has letters at %v and %v", it.at, it.letter.at, letter.at)
		}
		it.letter, letter.of = letter, it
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
	w.noteDropped()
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
	if from, ok := c.ParkedFrom()[meta.HashKey([]byte(it.key))]; ok && it.key != "" {
		if it.at.offset >= from {
			return durableState{}
		}
	}
	span := c.SpanAt(it.at.offset)
	stored := durableState{done: span.State == meta.Done || span.State == meta.Parked, failures: span.Failures}
	if span.Lease != nil {
		stored.lease = span.Lease.Number
	}
	return stored
}

func (w *world) newDispatcher() *Dispatcher {
	d := New(Config{
		Queue: w.state.Queue(1), Cursors: w.state.QueueCursors(1), Receipts: w.state.QueueReceipts(1),
		ClusterTime: time.Time.UTC, Observer: unobserved{},
	}, w.now)
	d.bounds = w.limits
	return d
}

// revise changes the queue's record as an operator's command does, and begins a new dispatcher.
func (w *world) revise(change func(*metaapi.Queue)) {
	q := *w.state.Queue(1)
	q.Revision++
	change(&q)
	w.merge(&metaapi.Change{Queue: &q})
	w.failOver()
}

// failOver begins a new dispatcher. What was not recorded was never confirmed, and may be undone.
func (w *world) failOver() {
	w.Dispatcher = w.newDispatcher()
	for _, it := range w.items() {
		stored := w.stored(it)
		// A lost follower is passed without a record, and so comes back.
		passedOver := it.lost && it.done && stored == durableState{}
		if it.sequence <= w.recorded && stored != it.durableState && !passedOver || stored.done && !it.done {
			w.Fatalf("%v is recorded as %+v, not %+v", it.at, stored, it.durableState)
		}
		forgotten := func(a appliedSettlement) bool { return !w.receipts.has(a.receipt(it.at.partition, it.at.offset)) }
		if i := slices.IndexFunc(it.answers, forgotten); i >= 0 && it.sequence <= w.recorded {
			w.Fatalf("%v is recorded without its answer, %+v", it.at, it.answers[i])
		}
		it.answers = slices.DeleteFunc(it.answers, forgotten)
		it.durableState, it.sequence, it.due = stored, 0, w.now.Add(time.Duration(w.queue.LeaseMs)*time.Millisecond)
	}
	w.recorded = 0
}

// check compares the dispatcher with the items, and its counters with what they count.
func (w *world) check() {
	for _, it := range w.items() {
		if got := w.held(it); got != it.durableState && (!it.lost || got != durableState{} || !it.done) {
			w.Fatalf("%v is %+v, not %+v", it.at, got, it.durableState)
		}
	}
	w.checkKeys()
	var counts [done]int
	var unknownKeys, listed, held, readyAgain, readyUntried int
	var pinned [purposes]int
	type pin struct {
		*chunk
		purpose
	}
	chunks, pins, workers := make(map[*chunk]bool), make(map[pin]bool), make(map[*worker]bool)
	for _, s := range w.sources {
		for m := range s.open.all() {
			counts[m.state]++
			if m.state == ready && m.tried {
				readyAgain++
			} else if m.state == ready && m.body != nil {
				readyUntried++
			}
			if m.key == meta.UnknownKey && m.state != unplaced {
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
				if p := (pin{c, m.purpose()}); !pins[p] {
					pins[p], pinned[p.purpose] = true, pinned[p.purpose]+c.bytes
				}
			}
		}
	}
	got := fmt.Sprint(w.counts, w.keys.unknown, len(w.readyRetries)+len(w.ready)+len(w.readyAlone)+len(w.deadLettering), w.bodies.bytes, w.bodies.pinned, len(w.leases.workers), w.readyAgain, w.readyUntried)
	if want := fmt.Sprint(counts, unknownKeys, listed, held, pinned, len(workers), readyAgain, readyUntried); got != want {
		w.Fatalf("the counters are %s, not %s", got, want)
	}
	if held > maxCachedBytes+maxFreshBytes+maxLetterBytes {
		w.Fatalf("the bodies take %d bytes", held)
	}
	d := w.Describe(w.now.Add(time.Minute), StallTime)
	if keys := d.BlockedKeys(w.now); int64(len(keys)) != min(d.BlockedCount, maxKeysShown) {
		w.Fatalf("%d keys are blocked, and %d are listed", d.BlockedCount, len(keys))
	}
}

// checkKeys compares each backlog's counts with the items. A lost follower counts until a scan has ended.
func (w *world) checkKeys() {
	var unread int64
	for _, q := range w.keys.queues {
		for _, b := range q.backlogs {
			if q.head == nil && !w.keys.isRetrying(q.hash) && w.mayScan(b) && b.source.scanner.idle {
				w.Fatalf("key %q has no head, and nothing will look for one in partition %d", q.prefix, b.source.partition)
			}
			var least, most int64
			for _, it := range w.logs[b.source.partition+1] {
				if meta.HashKey([]byte(it.key)) != q.hash || b.source.open.at(it.at.offset) != nil {
					continue
				}
				if it.lost {
					most++
				} else if w.wasRead(it) && it.at.offset >= max(b.next, b.parkedAt) {
					least, most = least+1, most+1
				}
			}
			if unread += b.unread; b.recount == nil && (b.unread < least || b.unread > most) {
				w.Fatalf("key %q has %d to %d unread followers in partition %d, and counts %d", q.prefix, least, most, b.source.partition, b.unread)
			}
		}
	}
	if unread != w.keys.unread {
		w.Fatalf("%d followers are unread, and the count is %d", unread, w.keys.unread)
	}
}

func (w *world) wasRead(it *item) bool { return w.source(it.at.partition).hasRead(it.at.offset) }
