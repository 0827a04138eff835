package guarantees_test

import (
	"bytes"
	"context"
	"io"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
)

// A refusalLog counts the warnings of refused connections.
type refusalLog struct {
	mu    sync.Mutex
	lines int
}

func (l *refusalLog) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines += bytes.Count(line, []byte("refusing connections"))
	return len(line), nil
}

func TestReadersBeyondTheConnectionLimitAreRefusedAndTheRestStayServed(t *testing.T) {
	const served, excess = 3, 4
	log := new(refusalLog)
	// The test's own connection takes one place, and the client that makes the topic two.
	cfg := config{Broker: broker.Config{MaxConnections: 3 + 2*served}, Log: func(string) io.Writer { return log }}
	f := start(t, cfg, client.TopicSettings{})
	b, began := f.owner(), time.Now()
	f.store(b, batch(0, 0, "first"))
	wanted := client.ReaderConfig{Topics: []string{f.topic.Name}}
	var readers []*client.Reader
	for range served {
		reader := must(f.Client().NewReader(t.Context(), wanted))(t)
		must(reader.Next(t.Context()))(t)
		readers = append(readers, reader)
	}

	for range excess {
		// The client goes on trying until its context ends, and then gives the broker's reason.
		late := f.Client()
		f.Until("a further reader is told why it is refused", func() bool {
			ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
			defer cancel()
			_, err := late.NewReader(ctx, wanted)
			if err == nil {
				t.Fatal("a reader got in beyond the limit")
			}
			return strings.Contains(err.Error(), "too many connections: the server is serving the 9")
		})
		f.store(b, batch(0, 0, "next"))
		for _, reader := range readers {
			must(reader.Next(t.Context()))(t)
		}
	}
	refusals := int(b.Metric("quire_broker_dismissed_connections_total"))
	log.mu.Lock()
	defer log.mu.Unlock()
	if most := 1 + int(time.Since(began)/(10*time.Second)); refusals < excess || log.lines == 0 || log.lines > most {
		t.Errorf("%d refusals were logged in %d lines", refusals, log.lines)
	}
}
