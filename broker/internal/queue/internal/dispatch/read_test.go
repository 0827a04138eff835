package dispatch

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

func TestAGapFreesNoKeyThatAWorkerHas(t *testing.T) {
	for _, action := range []brokerapi.Action{brokerapi.Action_ACK, brokerapi.Action_RETRY} {
		w := ordered(t, 5, "a", "a")
		ticket := w.gets("x", 0)[0]
		w.recordAll()
		w.lose(0, 0)
		w.failOver()
		w.gets("y")
		w.wait(0)
		if d, _ := w.Describe(w.now.Add(time.Minute)); !strings.Contains(d.Note, "no more messages are read") {
			t.Errorf("the note is %q", d.Note)
		}
		w.settle(ticket, action)
		w.gets("y", 1)
	}
}

func TestReadingPausesAtTheLimitAndSaysSo(t *testing.T) {
	w := ordered(t, 1)
	w.store(0, batchOf(0, slices.Repeat([]string{"a"}, OpenLimit)...))
	w.store(0, batchOf(0, "b"))
	first := w.gets("x", 0)[0]
	w.gets("y")
	w.wait(0)
	d, _ := w.Describe(w.now.Add(time.Minute))
	if !strings.Contains(d.Note, fmt.Sprint("the limit is ", OpenLimit)) || d.Blocked[0].Waiting != OpenLimit-1 {
		t.Errorf("the description is %v", d)
	}
	w.settle(first, brokerapi.Action_ACK)
	w.gets("y", 1, OpenLimit)
}

func TestWhatWaitsBehindAKeyIsEvictedAndReadAgain(t *testing.T) {
	w, large := ordered(t, 1), batchOf(3<<20, "a")
	for range 20 {
		w.store(0, large)
	}
	w.gets("x", 0)
	w.gets("x")
	if next, _ := w.NextRead(0); next != 20 || w.source(0).open.at(1).body != nil {
		t.Fatalf("%d messages are read, in %d bytes", next, w.bodies.bytes)
	}
	w.drain()
}
