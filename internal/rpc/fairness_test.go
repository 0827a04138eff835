package rpc

import (
	"bytes"
	"context"
	"io"
	"net"
	"slices"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/limits"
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
		conn := v.connect([]byte{handshakeByte, 0, '?'})
		defer func() { _ = conn.Close() }()
		v.wantAfter(strangerTime+2*patrolTime+2*flushTime, map[string]int{"unauthenticated": 1})
	})
}

func TestFramesThatHaveSharedOutAllTheRoomStillArrive(t *testing.T) {
	inVenue(t, ServerConfig{}, func(v *venue) {
		// Each is given room for share bytes, and needs more.
		const share = growth * growth * growth * smallFrame
		frame := frameOf("append", &bookieapi.BookieAppendArgs{
			Request: &bookieapi.AppendRequest{Entries: []*bookieapi.Entry{{Data: make([]byte, limits.MessageBytes/4)}}},
		})
		var conns []net.Conn
		for range serverBytes / share {
			conns = append(conns, v.connect(frame[:share/2]))
		}
		var senders sync.WaitGroup
		for _, conn := range conns {
			senders.Go(func() {
				if _, err := conn.Write(frame[share/2:]); err == nil {
					_, _ = io.CopyN(io.Discard, conn, prefixSize)
					go func() { _, _ = io.Copy(io.Discard, conn) }()
				}
			})
		}
		senders.Wait()
		synctest.Wait()
		v.wantAfter(0, map[string]int{})
	})
}
