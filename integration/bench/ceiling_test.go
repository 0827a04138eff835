package bench

import (
	"context"
	"encoding/binary"
	"net"
	"sync"
	"testing"

	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/testkit"
)

// A flood writes ceilingChunk at a time, and has at most ceilingChunks unacknowledged.
const ceilingChunk, ceilingChunks = 256 << 10, 128

type ceilingCluster struct {
	b     *testing.B
	relay string
}

func startCeiling(b *testing.B) ceilingCluster {
	b.Helper()
	binary := build(b, "./ceiling")
	serve := func(role string, args ...string) string {
		addr := procs.ReserveAddr(b)
		p := binary.Command(b, append([]string{role, addr}, args...)...).Start()
		p.Await("it is ready", func() bool { return p.Stdout() != "" })
		return addr
	}
	return ceilingCluster{b, serve("relay", serve("sink", b.TempDir()), serve("sink", b.TempDir()), serve("sink", b.TempDir()))}
}

// A ceilingStream overwrites what it stores, so it cannot be read back. Its sinks
// count the bytes that they have synced.
type ceilingStream struct {
	b       *testing.B
	conn    net.Conn
	length  uint64
	sent    chan ceilingSend
	waiting sync.WaitGroup
}

type ceilingSend struct {
	end  uint64
	done func()
}

func (c ceilingCluster) create(int) topic {
	conn, err := net.Dial("tcp", c.relay)
	testkit.Check(c.b, err)
	s := &ceilingStream{b: c.b, conn: conn, sent: make(chan ceilingSend, ceilingChunks)}
	s.waiting.Go(func() {
		var synced uint64
		var err error
		for send := range s.sent {
			for synced < send.end && err == nil {
				err = binary.Read(conn, binary.BigEndian, &synced)
			}
			reportError(c.b, err)
			send.done()
		}
	})
	return s
}

func (s *ceilingStream) flood(p payloads, more func(int64) bool) (serial int64) {
	var pending sync.WaitGroup
	defer pending.Wait()
	var chunk []byte
	for going := true; going; {
		for chunk = chunk[:0]; going && len(chunk) < ceilingChunk; going = more(serial) {
			chunk = p.append(chunk, serial)
			serial++
		}
		pending.Add(1)
		s.send(chunk, pending.Done)
	}
	return serial
}

func (s *ceilingStream) send(payload []byte, done func()) {
	if _, err := s.conn.Write(payload); err != nil {
		s.b.Fatal(err)
	}
	s.length += uint64(len(payload))
	s.sent <- ceilingSend{s.length, done}
}

func (s *ceilingStream) consume(context.Context, func([]byte)) {
	s.b.Error("the ceiling cannot be read")
}

func (s *ceilingStream) remove() {
	close(s.sent)
	s.waiting.Wait()
	testkit.Check(s.b, s.conn.Close())
}
