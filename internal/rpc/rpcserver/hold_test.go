package rpcserver

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/rpc"
)

const pollWait = time.Second

// Copy is a long poll that never has anything to return.
func (*pipeServer) Copy(ctx context.Context, _ *bookieapi.CopyRequest) error {
	time.Sleep(pollWait)
	if ended := Hold(ctx); ended != nil {
		select {
		case <-ended:
		case <-ctx.Done():
		}
	}
	return nil
}

type poll struct {
	keepalives atomic.Int64
	answered   atomic.Bool
}

func (s *pipeServer) poll(conn *rpc.Conn, size int) *poll {
	p := new(poll)
	args := &bookieapi.BookieCopyArgs{Request: &bookieapi.CopyRequest{Bookie: strings.Repeat("b", size)}}
	conn.GoPoll("copy", args, new(bookieapi.BookieCopyResult), func() { p.keepalives.Add(1) }, func(err error) {
		p.answered.Store(err == nil)
	})
	return p
}

func (s *pipeServer) wantAnsweredAfter(d time.Duration, p *poll, want bool) {
	s.t.Helper()
	time.Sleep(d)
	if synctest.Wait(); p.answered.Load() != want {
		s.t.Fatalf("that the poll has been answered is not %v", want)
	}
}

func TestAHeldPollGetsKeepalivesUntilItsLimit(t *testing.T) {
	withPipeServer(t, Config{}, func(s *pipeServer) {
		// A client with this limit on silence would ping a server that sent nothing for 2.5 s.
		s.silence = 10 * time.Second
		p := s.poll(s.pool().OfClient(1, false).Conn(""), 0)
		s.wantAnsweredAfter(pollWait, p, false)
		for want := int64(1); want < int64(maxHold/rpc.KeepaliveInterval); want++ {
			if got := p.keepalives.Load(); got != want {
				s.t.Fatalf("it has had %d keepalives, want %d", got, want)
			}
			s.wantAnsweredAfter(rpc.KeepaliveInterval, p, false)
		}
		s.wantAnsweredAfter(rpc.KeepaliveInterval, p, true)
	})
}

func TestAHoldIsEndedOrPreventedByALaterCallOrByTheServer(t *testing.T) {
	for name, end := range map[string]func(*pipeServer, *rpc.Conn){
		"a later poll": func(s *pipeServer, conn *rpc.Conn) { s.poll(conn, 0) },
		"the client":   func(_ *pipeServer, conn *rpc.Conn) { conn.EndHold() },
		"the server":   func(s *pipeServer, _ *rpc.Conn) { s.server.EndHolds() },
	} {
		t.Run(name, func(t *testing.T) {
			withPipeServer(t, Config{}, func(s *pipeServer) {
				for _, age := range []time.Duration{pollWait / 4, 2 * pollWait} {
					conn := s.pool().OfClient(1, false).Conn("")
					p := s.poll(conn, 0)
					s.wantAnsweredAfter(age, p, false)
					end(s, conn)
					s.wantAnsweredAfter(pollWait, p, true)
				}
			})
		})
	}
}

func TestAPollIsNotHeldIfItsClientIsOlderOrItTakesSharedMemory(t *testing.T) {
	withPipeServer(t, Config{}, func(s *pipeServer) {
		s.wantAnsweredAfter(pollWait, s.poll(s.pool().Conn(""), 0), true)
		s.wantAnsweredAfter(pollWait, s.poll(s.pool().OfClient(1, false).Conn(""), smallFrame), true)
	})
}
