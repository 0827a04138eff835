package dispatch

import (
	"slices"
	"testing"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
)

func TestAStoredHeaderKeyThatIsNotUTF8CanBeDeadLettered(t *testing.T) {
	m := message{body: &body{Record: record.Record{Headers: []record.Header{{Key: "caf\xe9"}}}}}
	letter := m.letter("jobs", "orders")
	var builder record.Builder
	builder.Add(letter)
	_, err := builder.Build(record.Uncompressed).Validate(limits.MessageBytes)
	if err != nil || letter.Headers[0].Key != "caf?" {
		t.Errorf("the letter has the key %q, and its topic answers %v", letter.Headers[0].Key, err)
	}
}

func TestALetterIsNotRedrivenBeforeItsMessageIsDone(t *testing.T) {
	w := newWorld(t, metaapi.Queue{LeaseMs: 1000, MaxAttempts: 1})
	w.store(0, batchOf(1, ""))
	w.settle(w.gets("x", 0)[0], brokerapi.Action_REJECT)
	w.deadLetter(false)
	w.redrive()
	w.failOver()
	w.gets("x")
	w.deadLetter(true)
	w.gets("x", 0)
}

// redriven returns a queue whose one message is a redriven letter, and a worker's ticket for that.
func redriven(t *testing.T) (*world, *brokerapi.Ticket) {
	t.Helper()
	w := ordered(t, 1, "a")
	w.settle(w.gets("x", 0)[0], brokerapi.Action_REJECT)
	w.deadLetter(true)
	w.redrive()
	ticket := w.gets("x", 0)[0]
	w.recordAll()
	return w, ticket
}

func TestARedrivenMessagesLetterIsFoundBeforeItsBodyIsReadAgain(t *testing.T) {
	w, ticket := redriven(t)
	w.failOver()
	w.settle(ticket, brokerapi.Action_REJECT)
	w.recordAll()
	w.readAll()
	w.deadLetter(false)
	w.failOver()
	w.checkLetters()
	if w.unfinished() > 0 {
		t.Error("the message is to be dead-lettered again")
	}
}

func TestAMessageOfFormat1IsNotFinishedByTheLetterThatItCameFrom(t *testing.T) {
	w, ticket := redriven(t)
	w.settle(ticket, brokerapi.Action_REJECT)
	w.recordAll()
	q := *w.state.Queue(1)
	meta.Restrict(&q, 1)
	spans := slices.Collect(w.state.QueueCursor(1, meta.DeadLetters).Spans.From(0))
	w.merge(&metaapi.Change{QueueCursor: meta.CursorChange(1, meta.DeadLetters, spans, 1)})
	w.merge(&metaapi.Change{Queue: &q})
	w.failOver()
	w.readAll()
	w.checkLetters()
	w.deadLetter(true)
	if len(w.logs[0]) != 2 {
		t.Errorf("there are %d letters of a message that was dead-lettered twice", len(w.logs[0]))
	}
}
