package guarantees_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/testkit"
)

// wantLag moves a group to an offset, and checks how far behind that leaves it.
func (f fixture) wantLag(from, want int64) {
	f.t.Helper()
	cl := f.Client()
	testkit.Must(cl.SeekGroup(f.t.Context(), "laggard", f.topic.Name, client.AtOffset(from)))(f.t)
	if p := testkit.Must(cl.DescribeGroup(f.t.Context(), "laggard"))(f.t).Partitions[0]; p.Lag != want {
		f.t.Fatalf("got %+v, want a lag of %d", p, want)
	}
}

// wantLast checks what a reader of the last n messages finds: values, and the reasons of gaps.
func (f fixture) wantLast(n int64, want ...string) {
	f.t.Helper()
	cfg := client.ReaderConfig{Topics: []string{f.topic.Name}, From: client.BeforeEnd(n), UntilEnd: true}
	var got []string
	for m, err := range testkit.Must(f.Client().NewReader(f.t.Context(), cfg))(f.t).All(f.t.Context()) {
		if gap, ok := errors.AsType[*client.Gap](err); ok {
			got = append(got, string(gap.Reason))
		} else {
			got = append(got, strings.TrimSpace(string(testkit.Must(m, err)(f.t).Value)))
		}
	}
	if !slices.Equal(got, want) {
		f.t.Fatalf("the last %d messages read as %q, want %q", n, got, want)
	}
}

func TestOffsetsBetweenLedgersAreNotCountedAsMessages(t *testing.T) {
	f := start(t, config{Bookies: 1}, client.TopicSettings{Replicas: 1})
	b, holder := f.Brokers[0], f.Bookies[0]
	for i := range 4 {
		f.store(b, batch(0, 0, padded(fmt.Sprint(i))))
	}
	f.Kill(b, holder)
	f.shortenSegments(holder, 2*paddedSize+paddedSize/2)
	f.StartAll()

	// The gap is at the very end.
	f.wantLast(1, "1", "lost")
	f.wantLag(0, 2)
	f.wantLag(2, 0)

	after := f.store(b, batch(0, 0, "a", "b"))
	f.wantLast(0)
	f.wantLast(2, "a", "b")
	f.wantLast(3, "1", "lost", "a", "b")
	f.wantLast(9, "0", "1", "lost", "a", "b")
	f.wantLag(1, 3)
	f.wantLag(after/2, 2)
}

func TestLostLedgerIsAGapEvenWhileItIsCached(t *testing.T) {
	f := start(t, config{Bookies: 1}, client.TopicSettings{Replicas: 1})
	b, first := f.Brokers[0], f.Bookies[0]
	f.store(b, batch(0, 0, "before"))
	second := f.AddBookie()
	first.Kill()
	f.store(b, batch(0, 0, "x", "y", "z"))
	second.Kill()
	first.Start().AwaitReady()
	f.store(b, batch(0, 0, "after"))
	f.Until("the status says what cannot be read", func() bool { return strings.Contains(fmt.Sprint(f.Health().Problems), "unreadable") })
	f.check(f.Client().Forget(t.Context(), f.deadNode(second.Addr())))
	f.wantGaps("lost 1-4")
	f.wantLag(0, 2)
	f.wantLast(2, "before", "lost", "after")
}

func TestLostEntryIsNotCountedAsMessages(t *testing.T) {
	f := start(t, config{Bookies: 1, Bookie: bookie.Config{ScrubInterval: 200 * time.Millisecond}}, client.TopicSettings{Replicas: 1})
	f.storeOnEveryReplica(3)
	f.Brokers[0].Stop()
	f.corrupt(f.Bookies[0], 1)
	f.awaitCount("lost_entries_total")
	f.StartAll()
	f.AwaitHealthy()
	f.wantLag(0, 2)
	f.wantLag(1, 1)
	f.wantLast(2, "0", "lost", "2")
}

// A follower reads in the background, and keeps what it is given and told.
type follower struct {
	f       fixture
	mu      sync.Mutex
	items   []string
	reasons []string
}

func (w *follower) onWait(reason error) { w.note(&w.reasons, reason.Error()) }

func (w *follower) note(list *[]string, text string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	*list = append(*list, text)
}

// run notes each value, and the reason of each gap. Any other error fails the test.
func (w *follower) run(next func(context.Context) (client.Message, error)) {
	var running sync.WaitGroup
	w.f.t.Cleanup(running.Wait)
	running.Go(func() {
		for ctx := w.f.t.Context(); ctx.Err() == nil; {
			m, err := next(ctx)
			if gap, ok := errors.AsType[*client.Gap](err); ok {
				w.note(&w.items, string(gap.Reason))
			} else if err == nil {
				w.note(&w.items, strings.TrimSpace(string(m.Value)))
			} else if ctx.Err() == nil {
				w.f.t.Errorf("a follower stopped: %v", err)
				return
			}
		}
	})
}

func (w *follower) awaitItems(want string) {
	w.f.t.Helper()
	w.f.Await("it has read "+want, func() error {
		w.mu.Lock()
		defer w.mu.Unlock()
		if got := strings.Join(w.items, " "); got != want {
			return errors.New("it has read " + got)
		}
		return nil
	})
}

// awaitReason also requires that no reason has been given twice.
func (w *follower) awaitReason(part string) {
	w.f.t.Helper()
	w.f.Until("it is told of "+part, func() bool {
		w.mu.Lock()
		defer w.mu.Unlock()
		if len(slices.Compact(slices.Sorted(slices.Values(w.reasons)))) < len(w.reasons) {
			w.f.t.Fatalf("it was told %q", w.reasons)
		}
		return slices.ContainsFunc(w.reasons, func(reason string) bool { return strings.Contains(reason, part) })
	})
}

// followers starts a reader and a member of group "g".
func (f fixture) followers(topics ...string) []*follower {
	f.t.Helper()
	cl, alone, member := f.Client(), &follower{f: f}, &follower{f: f}
	alone.run(testkit.Must(cl.NewReader(f.t.Context(), client.ReaderConfig{Topics: topics, OnWait: alone.onWait}))(f.t).Next)
	member.run(testkit.Must(cl.NewConsumer(f.t.Context(), client.ConsumerConfig{Group: "g", Topics: topics, OnWait: member.onWait}))(f.t).Next)
	return []*follower{alone, member}
}

func TestConsumersWaitForTheOnlyCopyAndAreToldWhy(t *testing.T) {
	t.Parallel()
	const unreadable = "partition 0 of orders"
	kill := func(_ fixture, holder *node) { holder.Kill() }
	restart := func(_ fixture, holder *node) { holder.Start() }
	forget := func(f fixture, holder *node) { f.check(f.Client().Forget(f.t.Context(), f.deadNode(holder.Addr()))) }
	// A new owner cannot even tell where the partition ends.
	killWithOwner := func(f fixture, holder *node) {
		f.Kill(holder, f.Brokers[0])
		f.Brokers[0].Start().AwaitReady()
	}
	for name, c := range map[string]struct {
		fault, end func(f fixture, holder *node)
		lag        int64
		then       string
	}{
		"killed, then back":                     {kill, restart, 1, "old"},
		"killed, then forgotten":                {kill, forget, 1, "lost"},
		"frozen, then back":                     {func(f fixture, holder *node) { f.Freeze(holder) }, func(f fixture, _ *node) { f.Net.Heal() }, 1, "old"},
		"killed with the owner, then back":      {killWithOwner, restart, -1, "old"},
		"killed with the owner, then forgotten": {killWithOwner, forget, -1, "lost lost"},
	} {
		t.Run(name, func(t *testing.T) {
			f := start(t, config{Bookies: 1, ShortTimeouts: true}, client.TopicSettings{Replicas: 1})
			holder := f.Bookies[0]
			f.store(f.owner(), batch(0, 0, "old"))
			// The owner's cache would hide the fault.
			f.Brokers[0].Stop()
			f.Brokers[0].Start().AwaitReady()
			f.owner()
			c.fault(f, holder)
			f.AddBookie()
			f.deadNode(holder.Addr())
			sound := f
			sound.topic = f.CreateTopic("sound", client.TopicSettings{Replicas: 1})

			followers := f.followers("orders", "sound")
			for _, w := range followers {
				w.awaitReason(unreadable)
			}
			sound.store(f.Brokers[0], batch(0, 0, "new"))
			for _, w := range followers {
				w.awaitItems("new")
			}
			if p := testkit.Must(f.Client().DescribeGroup(t.Context(), "g"))(t).Partitions[0]; !strings.Contains(p.Note, unreadable) || p.Lag != c.lag {
				t.Fatalf("the group's progress is %+v", p)
			}

			c.end(f, holder)
			for _, w := range followers {
				w.awaitItems("new " + c.then)
				w.awaitReason(unreadable)
			}
			f.awaitNoLag("g")
		})
	}
}

func TestReaderThatNeedsAnUnknownEndIsToldWhyItCannotStart(t *testing.T) {
	f := start(t, config{Bookies: 1}, client.TopicSettings{Replicas: 1})
	f.store(f.owner(), batch(0, 0, "old"))
	f.Kill(f.Bookies[0], f.Brokers[0])
	f.Brokers[0].Start().AwaitReady()

	reader := testkit.Must(f.Client().NewReader(t.Context(), client.ReaderConfig{Topics: []string{"orders"}, UntilEnd: true, OnWait: func(reason error) {
		if strings.Contains(reason.Error(), "partition 0 of orders") && !f.Bookies[0].Running() {
			f.Bookies[0].Start()
		}
	}}))(t)
	if m := testkit.Must(reader.Next(t.Context()))(t); string(m.Value) != "old" {
		t.Fatalf("the reader got %q", m.Value)
	}
}
