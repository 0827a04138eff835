package dispatch

import (
	"testing"

	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/record"
)

func TestAStoredHeaderKeyThatIsNotUTF8CanBeDeadLettered(t *testing.T) {
	m := message{body: &body{Record: record.Record{Headers: []record.Header{{Key: "caf\xe9"}}}}}
	letter := m.letter("jobs", "orders")
	var builder record.Builder
	builder.Add(letter)
	_, err := record.Validate(builder.Build(false), limits.MessageBytes)
	if err != nil || letter.Headers[0].Key != "caf?" {
		t.Errorf("the letter has the key %q, and its topic answers %v", letter.Headers[0].Key, err)
	}
}
