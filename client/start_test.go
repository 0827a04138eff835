package client_test

import (
	"context"
	"testing"

	"github.com/quire-mq/quire/client"
)

func TestPartitionAddedAgainIsReadFromItsBeginningByAGroupThatNeverHadIt(t *testing.T) {
	f := setUp(t, 2)
	latest := client.ConsumerConfig{From: client.Latest()}
	_, err := f.client.ResizeTopic(f.ctx, topic, 1)
	f.check(err)
	f.rest(latest)
	f.wantCursors(0)
	_, err = f.client.ResizeTopic(f.ctx, topic, 2)
	f.check(err)
	f.fill(0, "a")
	f.fill(1, "b")
	if got := f.rest(latest); len(got) != 2 {
		t.Fatalf("the group read %d messages of 2", len(got))
	}
}

func TestStartOfAMemberThatHasYetToReadIsKeptWhenAnotherJoins(t *testing.T) {
	f := setUp(t, 2)
	latest := client.ConsumerConfig{From: client.Latest()}
	first := f.consumer(f.client, latest)
	f.until("grants", func() bool { h := f.holders(); return h[0] != "" && h[1] != "" })
	f.fill(0, "a")
	f.fill(1, "b")
	var seen journal[client.Message]
	second := f.consumer(f.client, latest)
	f.until("a handover", func() bool { h := f.holders(); return h[0] != h[1] })
	f.run(first, seen.add)
	f.run(second, seen.add)
	f.awaitCursors(1, 1)
	if got := seen.all(); len(got) != 2 {
		t.Fatalf("the group read %d messages of 2", len(got))
	}
}

func TestStartBelowTheCursorMovesItBack(t *testing.T) {
	f := setUp(t, 1)
	f.fill(0, "a", "b", "c")
	f.rest(client.ConsumerConfig{})
	c := f.consumer(f.client, client.ConsumerConfig{OnGained: func(_ context.Context, gained []client.Cursor) error {
		gained[0].Offset = 0
		return nil
	}})
	c.Mark(f.wantNext(c, "a"))
	f.check(c.Commit(f.ctx))
	f.check(c.Close())
	f.wantCursors(1)
}
