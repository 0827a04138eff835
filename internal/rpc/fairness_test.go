package rpc

import (
	"bytes"
	"context"
	"net"
	"slices"
	"testing"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
)

func openGate(_ context.Context, raw net.Conn) (net.Conn, bool, error) {
	_, err := raw.Read(make([]byte, 1))
	return raw, false, err
}

func TestStrangersTakeNothingThatClientsNeed(t *testing.T) {
	const elements = 2000
	hello := []byte{handshakeByte}
	for name, c := range map[string]struct {
		strangers int
		frame     []byte
	}{
		"replies":  {serverReplies, frameOf("read", &bookieapi.BookieReadArgs{})},
		"elements": {serverElements/(elements-freeElements) + 1, parking(elements)},
	} {
		t.Run(name, func(t *testing.T) {
			inVenue(t, ServerConfig{Gate: openGate}, func(v *venue) {
				for range c.strangers {
					v.connect(hello, c.frame)
				}
				known := bookieapi.NewBookieClient(v.pool(hello).Conn(""))
				_, err := known.Fence(v.t.Context(), nil)
				v.must(err)
				_, err = known.Append(v.t.Context(), &bookieapi.AppendRequest{Entries: slices.Repeat([]*bookieapi.Entry{{}}, elements)})
				v.must(err)
				_, err = known.Read(v.t.Context(), nil)
				v.must(err)
				// Nobody has had to make way.
				v.wantAfter(0, map[string]int{})
			})
		})
	}
}

// An answering connection writes as it reads, as TLS does to send an alert or change keys.
type answering struct{ net.Conn }

func (a answering) Read(p []byte) (int, error) {
	n, err := a.Conn.Read(p)
	if bytes.Contains(p[:n], []byte("?")) {
		_, err = a.Write([]byte("!"))
	}
	return n, err
}

func TestADismissalEndsAReadThatIsWriting(t *testing.T) {
	gate := func(ctx context.Context, raw net.Conn) (net.Conn, bool, error) {
		return openGate(ctx, answering{raw})
	}
	inVenue(t, ServerConfig{Gate: gate}, func(v *venue) {
		defer v.connect([]byte{handshakeByte, 0, '?'}).Close()
		v.wantAfter(strangerTime+2*patrolTime+2*flushTime, map[string]int{"unauthenticated": 1})
	})
}
