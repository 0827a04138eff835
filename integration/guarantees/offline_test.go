package guarantees_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/quire-mq/quire/client"
)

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
	alone.run(must(cl.NewReader(f.t.Context(), client.ReaderConfig{Topics: topics, OnWait: alone.onWait}))(f.t).Next)
	member.run(must(cl.NewConsumer(f.t.Context(), client.ConsumerConfig{Group: "g", Topics: topics, OnWait: member.onWait}))(f.t).Next)
	return []*follower{alone, member}
}

func TestConsumersWaitForTheOnlyCopyAndAreToldWhy(t *testing.T) {
	const stranded = "partition 0 of orders"
	kill := func(_ fixture, holder *node) { holder.Kill() }
	restart := func(_ fixture, holder *node) { holder.Start() }
	forget := func(f fixture, holder *node) { f.succeed(f.Client().Forget(f.t.Context(), f.deadNode(holder.Addr()))) }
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
			f := start(t, config{Bookies: 1}, client.TopicSettings{Replicas: 1})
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
				w.awaitReason(stranded)
			}
			sound.store(f.Brokers[0], batch(0, 0, "new"))
			for _, w := range followers {
				w.awaitItems("new")
			}
			if p := must(f.Client().DescribeGroup(t.Context(), "g"))(t).Partitions[0]; !strings.Contains(p.Note, stranded) || p.Lag != c.lag {
				t.Fatalf("the group's progress is %+v", p)
			}

			c.end(f, holder)
			for _, w := range followers {
				w.awaitItems("new " + c.then)
				w.awaitReason(stranded)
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

	reader := must(f.Client().NewReader(t.Context(), client.ReaderConfig{Topics: []string{"orders"}, UntilEnd: true, OnWait: func(reason error) {
		if strings.Contains(reason.Error(), "partition 0 of orders") && !f.Bookies[0].Running() {
			f.Bookies[0].Start()
		}
	}}))(t)
	if m := must(reader.Next(t.Context()))(t); string(m.Value) != "old" {
		t.Fatalf("the reader got %q", m.Value)
	}
}
