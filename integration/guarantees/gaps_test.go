package guarantees_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/client"
)

// wantLag moves a group to an offset, and checks how far behind that leaves it.
func (f fixture) wantLag(from, want int64) {
	f.t.Helper()
	cl := f.Client()
	must(cl.SeekGroup(f.t.Context(), "laggard", f.topic.Name, client.AtOffset(from)))(f.t)
	if p := must(cl.DescribeGroup(f.t.Context(), "laggard"))(f.t).Partitions[0]; p.Lag != want {
		f.t.Fatalf("got %+v, want a lag of %d", p, want)
	}
}

// wantLast checks what a reader of the last n messages finds: values, and the reasons of gaps.
func (f fixture) wantLast(n int64, want ...string) {
	f.t.Helper()
	cfg := client.ReaderConfig{Topics: []string{f.topic.Name}, From: client.BeforeEnd(n), UntilEnd: true}
	var got []string
	for m, err := range must(f.Client().NewReader(f.t.Context(), cfg))(f.t).All(f.t.Context()) {
		if gap, ok := errors.AsType[*client.Gap](err); ok {
			got = append(got, string(gap.Reason))
		} else {
			got = append(got, strings.TrimSpace(string(must(m, err)(f.t).Value)))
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
		f.store(b, batch(0, 0, bulky(fmt.Sprint(i))))
	}
	f.Kill(b, holder)
	f.shortenSegments(holder, 2*bulkySize+bulkySize/2)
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
	f.succeed(f.Client().Forget(t.Context(), f.deadNode(second.Addr())))
	f.wantGaps("lost 1-4")
	f.wantLag(0, 2)
	f.wantLast(2, "before", "lost", "after")
}

func TestLostEntryIsNotCountedAsMessages(t *testing.T) {
	f := start(t, config{Bookies: 1, Bookie: bookie.Config{ScrubInterval: 200 * time.Millisecond}}, client.TopicSettings{Replicas: 1})
	f.stock(3)
	f.Brokers[0].Stop()
	f.spoil(f.Bookies[0], 1)
	f.awaitCount("lost_entries_total")
	f.StartAll()
	f.AwaitHealthy()
	f.wantLag(0, 2)
	f.wantLag(1, 1)
	f.wantLast(2, "0", "lost", "2")
}
