package client

import (
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/record"
)

// A rerouting plays both the callers and the sender of a buffer.
type rerouting struct {
	t   *testing.T
	rng *rand.Rand
	*buffer
	// taken holds each partition's unsettled batches, and settled those that await
	// their callbacks.
	taken   map[int][]*batch
	settled []*batch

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
	to                 destination
	stored, calledBack bool
	// shed says that the message has left a batch that may yet be stored.
	shed bool
}

func (r *rerouting) accept() {
	topic, number := r.topic.Load(), len(r.messages)
	m, f := Message{Value: binary.BigEndian.AppendUint32(nil, uint32(number))}, new(followed)
	switch r.rng.IntN(4) {
	case 0:
		f.to = destination{r.rng.IntN(topic.Partitions), true}
	case 1:
	default:
		m.Key, m.Headers = []byte{byte(r.rng.IntN(12))}, []Header{{Key: "h"}}
	}
	r.messages = append(r.messages, f)
	to, _ := f.to.resolve(topic, nil, &m)
	rec := record.Record{Key: m.Key, Value: m.Value, Headers: convert(m.Headers, func(h Header) record.Header { return record.Header(h) })}
	added, err := r.add(context.Background(), topic.layout, to, &rec, func(receipt Receipt, err error) {
		removed := f.to.pinned && errors.Is(err, ErrNotStored) && errors.Is(err, ErrInvalid)
		if f.calledBack || f.stored != (err == nil) || err != nil && !removed || err == nil && r.log[receipt.Offset] != number {
			r.t.Fatalf("message %d, which is %+v, got %+v, %v", number, f, receipt, err)
		}
		f.calledBack = true
	})
	if !added {
		r.t.Fatalf("message %d was not added: %v", number, err)
	}
}

func (r *rerouting) send(partition int) {
	if q := &r.queues[partition]; len(q.full) > 0 || q.open != nil {
		b := r.take(partition)
		r.build(b)
		r.taken[partition] = append(r.taken[partition], b)
	}
}

func (r *rerouting) store(partition int) {
	if len(r.taken[partition]) == 0 {
		return
	}
	b, partitions := r.taken[partition][0], r.topic.Load().Partitions
	r.taken[partition], r.settled = r.taken[partition][1:], append(r.settled, b)
	b.offset = int64(len(r.log))
	for rec, err := range b.data.Records() {
		if err != nil {
			r.t.Fatal(err)
		}
		number := int(binary.BigEndian.Uint32(rec.Value))
		if b.callbacks[len(r.log)-int(b.offset)] == nil && r.messages[number].shed {
			r.log = append(r.log, -1)
			continue
		}
		f, stream, want := r.messages[number], "", partition
		if f.to.pinned {
			stream, want = string([]byte{'p', byte(f.to.partition)}), f.to.partition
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
		r.takeBack(partition, batches)
	}
	clear(r.taken)
	topic := r.topic.Load()
	r.settled = append(r.settled, r.reroute(Topic{layout: topic.layout + 1, TopicSettings: TopicSettings{Partitions: 1 + r.rng.IntN(7)}})...)
	if added, _ := r.add(context.Background(), topic.layout, destination{}, new(record.Record), nil); added {
		r.t.Fatal("a message routed by the old layout was added")
	}
}

// evacuate moves a partition's movable messages, from the batches taken as well:
// the newest of those are withdrawn, and the others shed theirs.
func (r *rerouting) evacuate(partition int) {
	taken, refuge := r.taken[partition], r.rng.IntN(r.topic.Load().Partitions)
	if refuge == partition {
		return
	}
	keep := r.rng.IntN(len(taken) + 1)
	for _, b := range taken[:keep] {
		if b.hasMovable() {
			for rec, err := range b.messages() {
				if err != nil {
					r.t.Fatal(err)
				}
				f := r.messages[binary.BigEndian.Uint32(rec.Value)]
				f.shed = f.shed || rec.Key == nil && !f.to.pinned
			}
			r.shed(b, refuge, time.Now())
		}
	}
	r.taken[partition] = taken[:keep:keep]
	r.takeBack(partition, taken[keep:])
	left := r.divert(partition, refuge, 0, (*batch).hasMovable, time.Now())
	if cost, movable := r.queued(partition); movable || left != (cost > 0) {
		r.t.Fatalf("partition %d is left with %d bytes, movable: %v, reported: %v", partition, cost, movable, left)
	}
}

func (r *rerouting) beginFlush() {
	if f := r.startFlush(); f.left > 0 {
		r.awaited[f] = len(r.messages)
	}
}

// callBack finishes a batch, and checks that each flush ends with the last of the
// messages before it, neither sooner nor later.
func (r *rerouting) callBack() {
	if len(r.settled) == 0 {
		return
	}
	r.finish(r.settled[0])
	r.settled = r.settled[1:]
	for f, accepted := range r.awaited {
		due := !slices.ContainsFunc(r.messages[:accepted], func(m *followed) bool { return !m.calledBack })
		if ended := !slices.Contains(r.flushes, f); ended != due {
			r.t.Fatalf("the flush of %d messages has ended: %v, but should have: %v", accepted, ended, due)
		}
	}
}

func TestReroutingKeepsOrderReceiptsAndAccounts(t *testing.T) {
	for seed := range uint64(300) {
		r := &rerouting{
			t:       t,
			rng:     rand.New(rand.NewPCG(seed, 0)),
			buffer:  newBuffer(ProducerConfig{BatchBytes: 120, BufferBytes: 1 << 20}, Topic{TopicSettings: TopicSettings{Partitions: 4}}),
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
				r.evacuate(partition)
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
