package client_test

import (
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// onFetched has see look at, and perhaps change, every result with batches.
func (f *fixture) onFetched(see func(*brokerapi.Fetched)) {
	f.setTap(func(fr *frame) {
		if fr.isReply("fetch") {
			var result brokerapi.BrokerFetchResult
			fr.edit(&result, func() {
				for _, fetched := range result.Success.Results {
					if len(fetched.Batches) > 0 {
						see(fetched)
					}
				}
			})
		}
	})
}

func TestReaderStartsWhereItIsTold(t *testing.T) {
	f := setUp(t, 1)
	f.fill(0, "a", "b", "c")
	boundary := f.stored()[0].AppendTime.Add(time.Millisecond)
	<-time.After(time.Until(boundary))
	f.fill(0, "d", "e")
	for _, c := range []struct {
		from client.Position
		want string
	}{
		{client.Earliest(), "abcde"},
		{client.Latest(), ""},
		{client.AtOffset(1), "bcde"},
		{client.AtOffset(5), ""},
		{client.BeforeEnd(1), "e"},
		{client.BeforeEnd(9), "abcde"},
		{client.AtTime(boundary), "de"},
		{client.AtTime(time.Time{}), "abcde"},
		{client.AtTime(boundary.Add(time.Hour)), ""},
	} {
		f.wantValues(f.drain(f.reader(f.client, client.ReaderConfig{From: c.from, UntilEnd: true})), strings.Split(c.want, "")...)
	}
	_, err := f.client.NewReader(f.ctx, client.ReaderConfig{Topics: []string{topic}, From: client.AtOffset(6)})
	wantError(t, err, client.ErrOffsetOutOfRange)
}

func TestReaderReadsOnlyTheChosenPartitionsOfEachTopic(t *testing.T) {
	f := setUp(t, 2)
	f.fill(0, "unwanted")
	f.fill(1, topic)
	f.create("more", client.TopicSettings{Partitions: 3})
	p, err := f.client.NewProducer(f.ctx, "more", client.ProducerConfig{})
	f.check(err)
	_, err = p.SendTo(f.ctx, 1, text("more"))
	f.check(err)
	got := f.drain(f.reader(f.client, client.ReaderConfig{Topics: []string{topic, "more", topic}, Partitions: []int{1, 1}, UntilEnd: true}))
	if len(got) != 2 || got[0].Topic == got[1].Topic || got[0].Topic != string(got[0].Value) || got[1].Topic != string(got[1].Value) {
		t.Errorf("read %+v", got)
	}
}

func TestReaderStopsAtTheEndItBeganWithAndCanSeekBack(t *testing.T) {
	f := setUp(t, 1)
	f.fill(0, "a", "b", "c")
	r := f.reader(f.client, client.ReaderConfig{UntilEnd: true})
	f.fill(0, "later")
	f.next(r)
	f.check(r.Seek(f.ctx, topic, 0, client.AtOffset(2)))
	f.wantValues(f.drain(r), "c")
	_, err := r.Next(f.ctx)
	wantError(t, err, io.EOF)
	f.check(r.Seek(f.ctx, topic, 0, client.Earliest()))
	f.wantValues(f.drain(r), "a", "b", "c")
	wantError(t, r.Seek(f.ctx, topic, 1, client.Earliest()), client.ErrInvalid)
}

func TestReaderOfAllPartitionsFollowsResizes(t *testing.T) {
	f := setUp(t, 2)
	f.fill(1, "before")
	r := f.reader(f.client, client.ReaderConfig{})
	chosen := f.reader(f.client, client.ReaderConfig{Partitions: []int{0}})
	f.wantValues([]client.Message{f.next(r)}, "before")
	f.resizeTo(4)
	f.fill(3, "added", "and removed")
	f.resizeTo(1)
	f.wantValues([]client.Message{f.next(r), f.next(r)}, "added", "and removed")
	f.fill(0, "kept")
	f.wantValues([]client.Message{f.next(r), f.next(chosen)}, "kept", "kept")
	f.wantValues(f.drain(f.reader(f.client, client.ReaderConfig{Partitions: []int{3}, UntilEnd: true})), "added", "and removed")
}

func TestBufferedIsFalseOnceAllThatWasFetchedIsRead(t *testing.T) {
	f := setUp(t, 1)
	f.fill(0, "a", "b")
	r := f.reader(f.client, client.ReaderConfig{})
	for _, want := range []bool{true, false} {
		if f.next(r); r.Buffered() != want {
			t.Errorf("Buffered() is not %v", want)
		}
	}
}

func TestQuietTopicIsNoTimeoutButAnOutageIs(t *testing.T) {
	f := setUp(t, 2)
	r := f.reader(f.connect(client.Config{Timeout: shortTimeout}), client.ReaderConfig{})
	ctx, cancel := context.WithTimeout(f.ctx, shortTimeout*3/2)
	defer cancel()
	_, err := r.Next(ctx)
	wantError(t, err, context.DeadlineExceeded)
	f.unplug()
	f.fill(1, "v")
	_, err = r.Next(f.ctx)
	wantError(t, err, client.ErrUnavailable)
	wantText(t, err, "connection refused")
	f.heal()
	f.wantValues([]client.Message{f.next(r)}, "v")
}

func TestFailingPartitionIsReportedAndPolledApartFromTheOthers(t *testing.T) {
	f := setUp(t, 2)
	f.fill(0, "stranded")
	var failed, mixed atomic.Bool
	f.setTap(func(fr *frame) {
		var args brokerapi.BrokerFetchArgs
		var result brokerapi.BrokerFetchResult
		if fr.isCall("fetch") {
			fr.edit(&args, func() { mixed.CompareAndSwap(false, failed.Load() && len(args.Request.Positions) > 1) })
		} else if fr.isReply("fetch") {
			fr.edit(&result, func() {
				for _, fetched := range result.Success.Results {
					fetched.Batches, fetched.Error = nil, &brokerapi.QuireError{Code: brokerapi.ErrorCode_UNAVAILABLE, Message: "no copy"}
					failed.Store(true)
				}
			})
		}
	})
	var reasons []string
	r := f.reader(f.behindBalancer(func(string) string { return refused }), client.ReaderConfig{OnWait: func(reason error) {
		reasons = append(reasons, reason.Error())
		f.setTap(nil)
	}})
	f.wantValues([]client.Message{f.next(r)}, "stranded")
	if !slices.Equal(reasons, []string{"no copy"}) || mixed.Load() {
		t.Errorf("it was told %q; polled together: %v", reasons, mixed.Load())
	}
}

func TestCloseEndsAWaitingNext(t *testing.T) {
	f := setUp(t, 1)
	r := f.reader(f.connect(client.Config{}), client.ReaderConfig{})
	var closing sync.WaitGroup
	defer closing.Wait()
	f.setTap(func(fr *frame) {
		if fr.isCall("fetch") {
			closing.Go(r.Close)
		}
	})
	_, err := r.Next(f.ctx)
	f.setTap(nil)
	wantError(t, err, client.ErrClosed)
}

func TestBacklogsTakeTurnsAndAreFetchedOnlyALittleAhead(t *testing.T) {
	f := setUp(t, 3)
	const each, size = 30, 1000
	// One broker has every partition, so that the order does not depend on which owner is quicker.
	for partition := range 3 {
		f.check(f.client.MovePartition(f.ctx, topic, partition, f.brokers[0]))
	}
	p := f.producer(f.client, client.ProducerConfig{BatchBytes: 1, Compression: client.CompressionNone})
	for i := range 3 * each {
		f.check(p.SendToAsync(f.ctx, i%3, client.Message{Value: make([]byte, size)}, nil))
	}
	f.check(p.Close(f.ctx))
	var fetched atomic.Int32
	f.onFetched(func(result *brokerapi.Fetched) { fetched.Add(int32(len(result.Batches))) })
	r := f.reader(f.behindBalancer(func(string) string { return refused }), client.ReaderConfig{BufferBytes: 4 * size})
	read := make([]int, 3)
	for i := range each {
		read[f.next(r).Partition]++
		if ahead := int(fetched.Load()) - i - 1; ahead > 5 {
			t.Fatalf("%d messages were fetched ahead", ahead)
		}
	}
	if min(read[0], read[1], read[2]) < each/6 {
		t.Errorf("the partitions gave %v messages", read)
	}
}

func TestGapIsReturnedInItsPlace(t *testing.T) {
	f := setUp(t, 1)
	f.fill(0, "a", "b", "c")
	var once sync.Once
	f.onFetched(func(result *brokerapi.Fetched) {
		once.Do(func() {
			result.Batches, result.Gap = nil, &brokerapi.Gap{NextOffset: 2, Reason: brokerapi.GapReason_EXPIRED}
		})
	})
	r := f.reader(f.connect(client.Config{}), client.ReaderConfig{UntilEnd: true})
	_, err := r.Next(f.ctx)
	if gap, ok := errors.AsType[*client.Gap](err); !ok || *gap != (client.Gap{Topic: topic, Next: 2, Reason: client.GapExpired}) {
		t.Fatalf("got %v, want a gap", err)
	}
	f.wantValues(f.drain(r), "c")
}

func TestDamagedBatchStopsTheReaderUntilItSeeks(t *testing.T) {
	t.Parallel()
	for name, damage := range map[string]func(batch []byte){
		"value":       func(batch []byte) { batch[len(batch)-2]++ },
		"base offset": func(batch []byte) { batch[7]++ },
	} {
		t.Run(name, func(t *testing.T) {
			f := setUp(t, 1)
			f.fill(0, "a", "b")
			f.fill(0, "c")
			f.onFetched(func(result *brokerapi.Fetched) { damage(result.Batches[0].Batch) })
			r := f.reader(f.connect(client.Config{}), client.ReaderConfig{UntilEnd: true})
			for range 2 {
				_, err := r.Next(f.ctx)
				wantError(t, err, client.ErrCorrupt)
				wantText(t, err, "partition 0 at offset 0")
			}
			f.heal()
			f.check(r.Seek(f.ctx, topic, 0, client.AtOffset(0)))
			f.wantValues(f.drain(r), "a", "b", "c")
		})
	}
}

const (
	backlogBatches = 400
	// promptly allows for the batches handled while a fetch is on its way, on a busy machine.
	promptly = backlogBatches / 4
)

// fillBacklog stores backlogBytes bytes, in batches of one message.
func (f *fixture) fillBacklog(partition int) {
	p := f.producer(f.client, client.ProducerConfig{BatchBytes: 1, Compression: client.CompressionNone})
	for range backlogBatches {
		f.check(p.SendToAsync(f.ctx, partition, client.Message{Value: make([]byte, 1000)}, nil))
	}
	f.check(p.Close(f.ctx))
}

const backlogBytes = backlogBatches * 1000

type messageSource interface {
	Next(context.Context) (client.Message, error)
}

func TestNewMessageDoesNotWaitBehindAnotherPartitionsBacklog(t *testing.T) {
	t.Parallel()
	for name, open := range map[string]func(*fixture, int) messageSource{
		"reader": func(f *fixture, buffer int) messageSource {
			return f.reader(f.client, client.ReaderConfig{BufferBytes: buffer})
		},
		"consumer": func(f *fixture, buffer int) messageSource {
			return f.consumer(f.client, client.ConsumerConfig{BufferBytes: buffer})
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := setUp(t, 3)
			f.fillBacklog(0)
			// The whole backlog fits, and takes far more than the half of the buffer at which fetching in bulk stops.
			from := open(f, 5*backlogBytes/4)
			for range 10 {
				_, err := from.Next(f.ctx)
				f.check(err)
				time.Sleep(20 * time.Millisecond) // the slow handler
			}
			f.fill(2, "news")
			for passed := 0; ; passed++ {
				m, err := from.Next(f.ctx)
				if f.check(err); m.Partition == 2 {
					return
				}
				if passed == promptly {
					t.Fatalf("the new message is still behind the backlog after %d batches", passed)
				}
				time.Sleep(20 * time.Millisecond) // the slow handler
			}
		})
	}
}

func TestPartitionsWithBacklogsTakeTurnsAndAreFetchedInBulk(t *testing.T) {
	f := setUp(t, 2)
	f.fillBacklog(0)
	f.fillBacklog(1)
	var fetches atomic.Int32
	f.setTap(func(fr *frame) {
		if fr.isCall("fetch") {
			fetches.Add(1)
		}
	})
	r := f.reader(f.connect(client.Config{}), client.ReaderConfig{UntilEnd: true, BufferBytes: 2 * backlogBytes})
	var read [2]int
	for m, err := range r.All(f.ctx) {
		f.check(err)
		if read[m.Partition]++; read[0]+read[1] > 2*promptly {
			continue // the rest are handled quickly
		}
		if read[m.Partition]-read[1-m.Partition] > promptly {
			t.Fatalf("the partitions have had %v turns", read)
		}
		time.Sleep(10 * time.Millisecond) // the slow handler
	}
	if n := fetches.Load(); read != [2]int{backlogBatches, backlogBatches} || n > promptly {
		t.Errorf("%v batches took %d fetches", read, n)
	}
}
