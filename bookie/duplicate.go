package bookie

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// duplicateProbeTime is how long the process at the bookie's recorded address has to answer.
const duplicateProbeTime = time.Second

// awaitSoleUse returns the bookie's standing once no other process is running under its id,
// from a copy of its directory. A new run would evict that process and what only it holds.
func (s *Server) awaitSoleUse(ctx context.Context) (*metaapi.Standing, error) {
	defer s.duplicate.Store(nil)
	for {
		standing, err := insist(ctx, s, func(ctx context.Context) (*metaapi.Standing, error) {
			return s.meta.Standing(ctx, s.id)
		})
		if err != nil || standing.Node == nil || standing.Node.Leaving {
			return standing, err
		}
		last := standing.Node
		err = s.probe(ctx, last.Address)
		if err == nil {
			return nil, fmt.Errorf("bookie %s is already running at %s, from another copy of this directory; "+
				"empty this one to join as a new bookie", s.id, last.Address)
		}
		// A refusal comes from another bookie, or from this process, which has no run yet.
		_, refused := errors.AsType[*bookieapi.BookieError](err)
		if refused || errors.Is(err, syscall.ECONNREFUSED) || !last.Live {
			return standing, nil
		}
		// If that process has ended, the controller will soon say so.
		reason := fmt.Errorf("the metastore still has bookie %s as live at %s, which does not answer", s.id, last.Address)
		if s.duplicate.Swap(&reason) == nil {
			s.cfg.Logger.Warn("waiting for the last run to end", "reason", reason, "error", err)
		}
		if !backoff.Sleep(ctx, meta.HeartbeatInterval) {
			return nil, ctx.Err()
		}
	}
}

// probe returns nil if a process with this bookie's id serves at an address.
func (s *Server) probe(ctx context.Context, addr string) error {
	ctx, cancel := context.WithTimeout(ctx, duplicateProbeTime)
	defer cancel()
	_, err := bookieapi.NewBookieClient(s.pool.Conn(addr)).Probe(ctx, s.id, nil)
	return err
}
