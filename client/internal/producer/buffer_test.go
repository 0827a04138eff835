package producer

import (
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quire-mq/quire/client/internal/conn"
	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/wake"
)

// A rerouting plays both the callers and the sender of a buffer.
type rerouting struct {
	t   *testing.T
	rng *rand.Rand
	*buffer
	// taken holds each partition's incomplete batches, and completed those that await
	// their callbacks.
	taken     map[int][]*batch
	completed []*batch

	messages []*followed
	// log numbers the messages stored, and its indexes serve as their offsets.
	log []int
	// latest is the number of the last message stored with each key or chosen partition.
	latest map[string]int
	// awaited is how many messages had been accepted when each flush began.
	awaited map[*flush]int
}

// A followed is what is known of one message.
type followed struct {
	to                 Destination
	stored, calledBack bool
	// duplicated says that the message has left a batch that may yet be stored.
	duplicated bool
}

type onDone func(offset int64, err error)

func (f onDone) Done(_ int, offset int64, err error) { f(offset, err) }

func (r *rerouting) accept() {
	topic, number := r.topic.Load(), len(r.messages)
	rec := record.Record{Value: binary.BigEndian.AppendUint32(nil, uint32(number))}
	f := new(followed)
	switch r.rng.IntN(4) {
	case 0:
		f.to = Destination{r.rng.IntN(topic.Partitions), true}
	case 1:
	default:
		rec.Key, rec.Headers = []byte{byte(r.rng.IntN(12))}, []record.Header{{Key: "h"}}
	}
	r.messages = append(r.messages, f)
	to, _ := f.to.resolve(topic, rec.Key, nil)
	added, err := r.add(context.Background(), topic.Layout, to, &rec, onDone(func(offset int64, err error) {
		removed := f.to.Pinned && errors.Is(err, errs.NotStored) && errors.Is(err, errs.Invalid)
		if f.calledBack || f.stored != (err == nil) || err != nil && !removed || err == nil && r.log[offset] != number {
			r.t.Fatalf("message %d, which is %+v, got %d, %v", number, f, offset, err)
		}
		f.calledBack = true
	}))
	if !added {
		r.t.Fatalf("message %d was not added: %v", number, err)
	}
}

func (r *rerouting) send(partition int) {
	if b, _ := r.take(partition, func(time.Time) bool { return true }); b != nil {
		r.encode(b)
		r.taken[partition] = append(r.taken[partition], b)
	}
}

func (r *rerouting) store(partition int) {
	if len(r.taken[partition]) == 0 {
		return
	}
	b, partitions := r.taken[partition][0], r.topic.Load().Partitions
	r.taken[partition], r.completed = r.taken[partition][1:], append(r.completed, b)
	b.offset = int64(len(r.log))
	for rec, err := range b.data.Records() {
		if err != nil {
			r.t.Fatal(err)
		}
		number := int(binary.BigEndian.Uint32(rec.Value))
		if b.callbacks[len(r.log)-int(b.offset)] == nil && r.messages[number].duplicated {
			r.log = append(r.log, -1)
			continue
		}
		f, stream, want := r.messages[number], "", partition
		if f.to.Pinned {
			stream, want = string([]byte{'p', byte(f.to.Partition)}), f.to.Partition
		} else if rec.Key != nil {
			stream, want = string(rec.Key), int(record.Partition(rec.Key, int32(partitions)))
		}
		if f.stored || partition != want || partition >= partitions || stream != "" && number < r.latest[stream] {
			r.t.Fatalf("message %d, which is %+v, went to partition %d of %d after message %d", number, f, partition, partitions, r.latest[stream])
		}
		f.stored, r.latest[stream], r.log = true, number, append(r.log, number)
	}
}

func (r *rerouting) resize() {
	for partition, batches := range r.taken {
		r.putBackAll(partition, batches)
	}
	clear(r.taken)
	topic := r.topic.Load()
	r.completed = append(r.completed, r.reroute(conn.Topic{Layout: topic.Layout + 1, Partitions: 1 + r.rng.IntN(7)})...)
	if added, _ := r.add(context.Background(), topic.Layout, Destination{}, new(record.Record), nil); added {
		r.t.Fatal("a message routed by the old layout was added")
	}
}

// failOver moves a partition's movable messages, from the batches taken as well:
// the newest of those are withdrawn, and the others have theirs duplicated.
func (r *rerouting) failOver(partition int) {
	taken, fallback := r.taken[partition], r.rng.IntN(r.topic.Load().Partitions)
	if fallback == partition {
		return
	}
	keep := r.rng.IntN(len(taken) + 1)
	for _, b := range taken[:keep] {
		if b.hasMovable() {
			for rec, err := range b.decode() {
				if err != nil {
					r.t.Fatal(err)
				}
				f := r.messages[binary.BigEndian.Uint32(rec.Value)]
				f.duplicated = f.duplicated || rec.Key == nil && !f.to.Pinned
			}
			r.duplicate(b, fallback, time.Now())
		}
	}
	r.taken[partition] = taken[:keep:keep]
	r.putBackAll(partition, taken[keep:])
	left := r.move(partition, fallback, 0, (*batch).hasMovable, time.Now())
	if cost, movable := r.queued(partition); movable || left != (cost > 0) {
		r.t.Fatalf("partition %d is left with %d bytes, movable: %v, reported: %v", partition, cost, movable, left)
	}
}

func (r *rerouting) beginFlush() {
	if f := r.startFlush(); f.costLeft > 0 {
		r.awaited[f] = len(r.messages)
	}
}

// callBack finishes a batch, and checks that each flush ends with the last of the
// messages before it, neither sooner nor later.
func (r *rerouting) callBack() {
	if len(r.completed) == 0 {
		return
	}
	r.finish(r.completed[0])
	r.completed = r.completed[1:]
	for f, accepted := range r.awaited {
		due := !slices.ContainsFunc(r.messages[:accepted], func(m *followed) bool { return !m.calledBack })
		if ended := !slices.Contains(r.flushes.waiting, f); ended != due {
			r.t.Fatalf("the flush of %d messages has ended: %v, but should have: %v", accepted, ended, due)
		}
	}
}

func TestReroutingKeepsOrderReceiptsAndAccounts(t *testing.T) {
	for seed := range uint64(300) {
		r := &rerouting{
			t:       t,
			rng:     rand.New(rand.NewPCG(seed, 0)),
			buffer:  newBuffer(Config{BatchBytes: 120, BufferBytes: 1 << 20}, conn.Topic{Partitions: 4}, wake.NewSignal()),
			taken:   map[int][]*batch{},
			latest:  map[string]int{},
			awaited: map[*flush]int{},
		}
		r.sticky = 0
		for range 400 {
			switch event, partition := r.rng.IntN(100), r.rng.IntN(len(r.queues)); {
			case event < 3:
				r.resize()
			case event < 6:
				r.beginFlush()
			case event < 10:
				r.failOver(partition)
			case event < 25:
				r.send(partition)
			case event < 40:
				r.store(partition)
			case event < 50:
				r.callBack()
			default:
				r.accept()
			}
		}
		for range r.messages {
			for partition := range r.queues {
				r.send(partition)
				r.store(partition)
				r.callBack()
			}
		}
		if i := slices.IndexFunc(r.messages, func(m *followed) bool { return !m.calledBack }); i >= 0 || r.used != 0 {
			t.Fatalf("seed %d: message %d has no outcome, or %d bytes are still counted", seed, i, r.used)
		}
	}
}

// A signal wakes one caller, so each must pass the wake on, and one that still has no room must not take another's.
func TestEveryBlockedCallerThatCanProceedIsWoken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBuffer(Config{BatchBytes: 1, BufferBytes: 1000}, conn.Topic{Partitions: 1}, wake.NewSignal())
		var returned atomic.Int32
		add := func(partition, size int) {
			_, _ = b.add(t.Context(), 0, Destination{Partition: partition}, &record.Record{Value: make([]byte, size)}, nil)
			returned.Add(1)
		}
		want := func(n int32, when string) {
			t.Helper()
			synctest.Wait()
			if got := returned.Swap(0); got != n {
				t.Fatalf("%d callers returned %s, want %d", got, when, n)
			}
		}
		block := func(partition int) {
			for range 3 {
				go add(partition, 1)
			}
			want(0, "while the buffer was full")
		}
		add(0, 1000)
		want(1, "at first")
		block(0)
		block(anyPartition)
		b.setStuck(1000)
		want(3, "once movable messages had room")
		first, _ := b.take(0, nil)
		b.finish(first)
		want(3, "once all had room")
		add(0, 1000)
		want(1, "to fill the buffer")
		block(0)
		b.close(errClosed)
		want(3, "once the buffer was closed")
	})
}
