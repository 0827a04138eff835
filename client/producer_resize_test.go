package client_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/rpc"
)

func (f *fixture) resizeTo(partitions int) {
	f.t.Helper()
	resized, err := f.client.ResizeTopic(f.ctx, topic, partitions)
	f.check(err)
	if resized.Partitions != partitions {
		f.t.Fatalf("resized to %d partitions, want %d", resized.Partitions, partitions)
	}
}

// storedByLayout returns the messages of each layout, by partition and offset.
// It asks a broker itself, since a reader does not tell layouts.
func (f *fixture) storedByLayout() map[int32][]client.Message {
	f.t.Helper()
	pool := rpc.NewPool(nil, time.Minute)
	defer pool.Close()
	api := brokerapi.NewBrokerClient(pool.Conn(f.brokers[0]))
	ranges, err := f.client.Offsets(f.ctx, topic)
	f.check(err)
	stored := map[int32][]client.Message{}
	for _, o := range ranges {
		at := &brokerapi.Position{Topic: topic, Partition: int32(o.Partition)}
		for at.Offset < o.End {
			reply, err := api.Fetch(f.ctx, &brokerapi.FetchRequest{Positions: []*brokerapi.Position{at}, WaitMs: 1000})
			f.check(err)
			for _, result := range reply.Results {
				if result.Gap != nil {
					f.t.Fatalf("partition %d has the gap %v", o.Partition, result.Gap)
				}
				for _, b := range result.Batches {
					for r, err := range record.Batch(b.Batch).Records() {
						f.check(err)
						stored[b.Layout] = append(stored[b.Layout], client.Message{Key: r.Key, Value: r.Value, Partition: o.Partition, Offset: r.Offset})
						at.Offset = r.Offset + 1
					}
				}
			}
		}
	}
	return stored
}

// A keyedLoad is one producer's messages, numbered from 0, over keys of its own.
type keyedLoad struct {
	receipts []client.Receipt
	acked    atomic.Int32
}

const loadKeys = 16

func (l *keyedLoad) run(f *fixture, p *client.Producer, name string, stop *atomic.Bool) {
	for n := 0; !stop.Load(); n++ {
		m := client.Message{Key: fmt.Append(nil, name, n%loadKeys), Value: []byte(strconv.Itoa(n))}
		err := p.SendAsync(f.ctx, m, func(r client.Receipt, err error) {
			if err != nil {
				f.t.Errorf("message %d of %s: %v", n, name, err)
			}
			l.receipts = append(l.receipts, make([]client.Receipt, max(n+1-len(l.receipts), 0))...)
			l.receipts[n] = r
			l.acked.Add(1)
		})
		if err != nil {
			f.t.Error(err)
			break
		}
	}
	if err := p.Close(f.ctx); err != nil {
		f.t.Error(err)
	}
}

func TestKeysKeepTheirOrderThroughResizesAndLostReplies(t *testing.T) {
	t.Parallel()
	// Without messages to wait for between resizes, producers miss some layouts.
	for _, between := range []int32{300, 0} {
		t.Run(fmt.Sprint(between, " messages between"), func(t *testing.T) {
			f := setUp(t, 4)
			c := f.connect(client.Config{})
			rng, lost := rand.New(rand.NewPCG(1, 1)), new(atomic.Int32)
			f.setTap(func(fr *frame) {
				if fr.cut = fr.isReply("produce") && rng.IntN(8) == 0; fr.cut {
					lost.Add(1)
				}
			})
			loads := map[string]*keyedLoad{"a": {}, "b": {}, "c": {}}
			var stop atomic.Bool
			var wg sync.WaitGroup
			defer func() { stop.Store(true); wg.Wait() }()
			for name, l := range loads {
				p := f.producer(c, client.ProducerConfig{BatchBytes: 100, BufferBytes: 6000})
				wg.Go(func() { l.run(f, p, name, &stop) })
			}
			await := func(more int32) {
				for _, l := range loads {
					for want, pause := l.acked.Load()+more, new(backoff.Backoff); l.acked.Load() < want; pause.Wait(f.ctx) {
						f.check(f.ctx.Err())
					}
				}
			}
			sizes := []int{4, 7, 2, 5}
			await(300)
			for _, partitions := range sizes[1:] {
				f.resizeTo(partitions)
				await(between)
			}
			await(300)
			stop.Store(true)
			wg.Wait()

			stored, seen, total := f.storedByLayout(), map[string]int{}, 0
			for _, layout := range slices.Sorted(maps.Keys(stored)) {
				for _, m := range stored[layout] {
					key, n := string(m.Key), orExit(strconv.Atoi(string(m.Value)))
					if n/loadKeys != seen[key] {
						t.Fatalf("layout %d has message %d of key %s after %d others", layout, n/loadKeys, key, seen[key])
					}
					if want := int(record.Partition(m.Key, int32(sizes[layout-1]))); m.Partition != want {
						t.Fatalf("layout %d has key %s in partition %d, want %d", layout, key, m.Partition, want)
					}
					if r := loads[key[:1]].receipts[n]; r != (client.Receipt{Partition: m.Partition, Offset: m.Offset}) {
						t.Fatalf("the message at %d/%d has the receipt %+v", m.Partition, m.Offset, r)
					}
					seen[key]++
					total++
				}
			}
			for _, l := range loads {
				total -= int(l.acked.Load())
			}
			if total != 0 || lost.Load() == 0 || len(stored[4]) == 0 {
				t.Errorf("%d more were stored than sent, %d replies were lost and the last layout has %d messages", total, lost.Load(), len(stored[4]))
			}
		})
	}
}

func TestBatchStoredBeforeAResizeIsNotStoredAgainWhenItsReplyWasLost(t *testing.T) {
	f := setUp(t, 2)
	p := f.producer(f.connect(client.Config{}), client.ProducerConfig{Partitioner: func(_ client.Message, n int) int { return n - 1 }})
	f.setTap(func(fr *frame) { fr.cut = fr.isReply("produce") })
	var receipts []client.Receipt
	note := func(r client.Receipt, _ error) { receipts = append(receipts, r) }
	f.check(p.SendAsync(f.ctx, text("old"), note))
	f.next(f.reader(f.client, client.ReaderConfig{}))
	f.resizeTo(1)
	f.check(p.SendAsync(f.ctx, text("new"), note))
	f.heal()
	f.check(p.Close(f.ctx))
	if want := []client.Receipt{{Partition: 1}, {Partition: 0}}; !slices.Equal(receipts, want) {
		t.Errorf("got the receipts %v, want %v", receipts, want)
	}
	stored := f.storedByLayout()
	f.wantValues(stored[1], "old")
	f.wantValues(stored[2], "new")
}

func TestMessageForAChosenPartitionStaysThereOrFailsIfItIsRemoved(t *testing.T) {
	f := setUp(t, 3)
	p := f.producer(f.client, client.ProducerConfig{Linger: time.Hour})
	outcomes := map[string]error{}
	for partition, value := range []string{"first", "second", "removed"} {
		f.check(p.SendToAsync(f.ctx, partition, client.Message{Key: []byte("k"), Value: []byte(value)}, func(r client.Receipt, err error) {
			if outcomes[value] = err; r.Partition != partition {
				t.Errorf("the message for partition %d has the receipt %+v", partition, r)
			}
		}))
	}
	f.resizeTo(2)
	wantError(t, p.Flush(f.ctx), client.ErrNotStored, client.ErrInvalid)
	wantText(t, outcomes["removed"], "partition 2", "removed")
	f.wantValues(f.storedByLayout()[2], "first", "second")
	wantError(t, p.SendToAsync(f.ctx, 2, text("late"), nil), client.ErrNotStored, client.ErrInvalid)
}

func TestNewPartitionCanBeChosenAtOnceAndARemovedOneCanComeBack(t *testing.T) {
	f := setUp(t, 1)
	p := f.producer(f.client, client.ProducerConfig{})
	for offset := range int64(2) {
		f.resizeTo(3)
		r, err := p.SendTo(f.ctx, 2, text("v"))
		if err != nil || r != (client.Receipt{Partition: 2, Offset: offset}) || p.Topic().Partitions != 3 {
			t.Fatalf("got %+v, %v from a producer with %d partitions", r, err, p.Topic().Partitions)
		}
		f.resizeTo(1)
		if r := f.send(p, "unkeyed"); r.Partition != 0 {
			t.Fatalf("a message went to the removed partition %d", r.Partition)
		}
	}
	f.check(p.Close(f.ctx))
}

func TestIdleProducerOutlastsTheEmptyingOfARemovedPartition(t *testing.T) {
	f := setUp(t, 2)
	_, err := f.client.AlterTopic(f.ctx, topic, client.TopicSettings{Retention: time.Second})
	f.check(err)
	last := client.ProducerConfig{Partitioner: func(_ client.Message, n int) int { return n - 1 }}
	early, late := f.producer(f.client, last), f.producer(f.client, last)
	f.send(early, "v")
	f.send(late, "v")
	f.resizeTo(1)
	for pause := new(backoff.Backoff); len(orExit(f.client.Offsets(f.ctx, topic))) > 1; {
		pause.Wait(f.ctx)
	}
	if r := f.send(early, "v"); r.Partition != 0 {
		t.Errorf("got %+v after the partition was emptied", r)
	}
	f.resizeTo(2)
	for i, p := range []*client.Producer{early, late} {
		if r := f.send(p, "v"); r != (client.Receipt{Partition: 1, Offset: int64(2 + i)}) {
			t.Errorf("got %+v after the partition came back", r)
		}
		f.check(p.Close(f.ctx))
	}
}

func TestPartitionerThatHasNoPlaceForAMessageAfterAResizeFailsOnlyThat(t *testing.T) {
	f := setUp(t, 2)
	p := f.producer(f.client, client.ProducerConfig{Linger: time.Hour, Partitioner: func(m client.Message, n int) int {
		return n - len(m.Headers)
	}})
	f.check(p.SendAsync(f.ctx, client.Message{Value: []byte("nowhere"), Headers: make([]client.Header, 2)}, nil))
	f.check(p.SendAsync(f.ctx, client.Message{Value: []byte("moved"), Headers: make([]client.Header, 1)}, nil))
	f.resizeTo(1)
	wantError(t, p.Flush(f.ctx), client.ErrNotStored, client.ErrInvalid)
	f.wantValues(f.storedByLayout()[2], "moved")
}

// editRoutes has change see, and perhaps change, every route that the client is given.
func (f *fixture) editRoutes(change func(*brokerapi.Route)) {
	f.setTap(func(fr *frame) {
		if fr.isReply("route") {
			var result brokerapi.BrokerRouteResult
			fr.edit(&result, func() { change(result.Success) })
		}
	})
}

func TestProducerThatIsNeverToldTheNewLayoutGivesUpAsNotStored(t *testing.T) {
	f := setUp(t, 1)
	p := f.producer(f.connect(client.Config{Timeout: shortTimeout}), client.ProducerConfig{})
	f.editRoutes(func(r *brokerapi.Route) { r.Topic.Layout, r.Topic.Settings.Partitions = 1, 1 })
	f.resizeTo(2)
	_, err := p.Send(f.ctx, text("refused"))
	wantError(t, err, client.ErrNotStored, client.ErrUnavailable)
	f.heal()
	f.send(p, "after")
	f.wantValues(f.storedByLayout()[2], "after")
}

func TestOlderLayoutFromAStaleBrokerIsIgnored(t *testing.T) {
	f := setUp(t, 1)
	f.resizeTo(2)
	p := f.producer(f.connect(client.Config{}), client.ProducerConfig{})
	f.editRoutes(func(r *brokerapi.Route) {
		r.Topic.Layout, r.Topic.Settings.Partitions, r.Owners = 1, 3, append(r.Owners, r.Owners[0])
	})
	_, err := p.SendTo(f.ctx, 2, text("refused"))
	wantError(t, err, client.ErrNotStored, client.ErrInvalid)
	if f.send(p, "v"); p.Topic().Partitions != 2 {
		t.Errorf("the producer went back to %d partitions", p.Topic().Partitions)
	}
}

// resizeBehindDoubt grows the topic from 2 partitions to 3 while a producer has a
// batch for partition 0 whose outcome it cannot learn, and one lingering for
// partition 1. Their outcomes are kept by partition.
func (f *fixture) resizeBehindDoubt(timeout time.Duration, outcomes *[2]error) *client.Producer {
	f.t.Helper()
	p := f.producer(f.connect(client.Config{Timeout: timeout}), client.ProducerConfig{Linger: time.Hour, BatchBytes: 100})
	doubtful, sent := refusing(brokerapi.ErrorCode_UNAVAILABLE), make(chan struct{})
	doubtful.Error.OutcomeUnknown = true
	signal := sync.OnceFunc(func() { close(sent) })
	f.answerInstead(func(r *brokerapi.ProduceRequest) bool { signal(); return r.Batches[0].Layout == 1 }, doubtful)
	for partition, value := range []string{string(make([]byte, 100)), "behind"} {
		f.check(p.SendToAsync(f.ctx, partition, text(value), func(_ client.Receipt, err error) { outcomes[partition] = err }))
	}
	f.wait(sent, "the full batch")
	f.resizeTo(3)
	return p
}

func TestBatchInDoubtHoldsUpTheNewLayoutUntilItTimesOut(t *testing.T) {
	f := setUp(t, 2)
	var outcomes [2]error
	p := f.resizeBehindDoubt(shortTimeout, &outcomes)
	f.check(p.SendToAsync(f.ctx, 2, text("waited"), nil))
	wantError(t, p.Close(f.ctx), client.ErrOutcomeUnknown, client.ErrUnavailable)
	wantError(t, outcomes[0], client.ErrOutcomeUnknown, client.ErrUnavailable)
	f.wantValues(f.storedByLayout()[2], "behind", "waited")
}

func TestClosingInMidResizeSettlesEveryMessage(t *testing.T) {
	f := setUp(t, 2)
	var outcomes [2]error
	p := f.resizeBehindDoubt(client.Forever, &outcomes)
	ctx, cancel := context.WithTimeout(f.ctx, 200*time.Millisecond)
	defer cancel()
	wantError(t, p.SendToAsync(ctx, 2, text("waits"), nil), client.ErrNotStored, context.DeadlineExceeded)
	wantError(t, p.Close(ctx), client.ErrOutcomeUnknown, context.DeadlineExceeded)
	wantError(t, outcomes[0], client.ErrOutcomeUnknown, client.ErrClosed)
	if !errors.Is(outcomes[1], client.ErrClosed) {
		t.Errorf("the message that was held up got %v", outcomes[1])
	}
}

func TestRunningProducerFollowsTheMessageSizeLimit(t *testing.T) {
	f := setUp(t, 1)
	limit := func(bytes int) {
		_, err := f.client.AlterTopic(f.ctx, topic, client.TopicSettings{MaxMessageBytes: bytes})
		f.check(err)
	}
	p, large := f.producer(f.client, client.ProducerConfig{}), client.Message{Value: make([]byte, 200)}
	limit(100)
	// The owner may take a moment to hear of each change.
	for pause := new(backoff.Backoff); p.Topic().MaxMessageBytes != 100; pause.Wait(f.ctx) {
		f.check(f.ctx.Err())
		_, _ = p.Send(f.ctx, large)
	}
	wantError(t, p.SendAsync(f.ctx, large, nil), client.ErrTooLarge, client.ErrNotStored)
	limit(200)
	f.check(p.SendAsync(f.ctx, large, nil))
}
