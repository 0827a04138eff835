package bookie

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"syscall"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	// duplicateProbeTime is how long the process at the bookie's recorded address has to answer.
	duplicateProbeTime = time.Second
	// duplicateFile marks a directory that has been refused, and holds the other process's address.
	duplicateFile   = "duplicate"
	duplicateAdvice = "empty it to join as a new bookie, or to keep this copy, " +
		"stop the other process and remove the file " + duplicateFile
)

// awaitSoleUse returns the bookie's standing once no other process is running under its id,
// from a copy of its directory. A new run would evict that process and what only it holds.
func (s *Server) awaitSoleUse(ctx context.Context) (*metaapi.ClusterInfo, error) {
	if addr, err := disk.ReadFile(s.cfg.Env.FS, filepath.Join(s.cfg.Dir, duplicateFile)); err == nil {
		return nil, fmt.Errorf("is a copy of the one that bookie %s was using at %s; %s", s.id, addr, duplicateAdvice)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	defer s.duplicate.Store(nil)
	for {
		standing, err := insist(ctx, s, func(ctx context.Context) (*metaapi.ClusterInfo, error) {
			return s.meta.ClusterInfo(ctx, s.id)
		})
		if err != nil || standing.Node == nil || standing.Node.Leaving {
			return standing, err
		}
		last := standing.Node
		err = s.probe(ctx, last.Address)
		if err == nil {
			return nil, s.markDuplicate(last.Address)
		}
		// A refusal comes from another bookie, or from this process, which has no run yet.
		_, refused := errors.AsType[*bookieapi.BookieError](err)
		if refused || errors.Is(err, syscall.ECONNREFUSED) || !last.Live {
			return standing, nil
		}
		// If that process has ended, the controller will soon say so.
		reason := fmt.Errorf("the metastore still has bookie %s as live at %s, which does not answer",
			s.id, last.Address)
		if s.duplicate.Swap(&reason) == nil {
			s.cfg.Logger.Warn("waiting for the last run to end", "reason", reason, "error", err)
		}
		if !backoff.Sleep(ctx, meta.HeartbeatInterval) {
			return nil, ctx.Err()
		}
	}
}

// markDuplicate returns why the directory is refused, and has it stay so. A supervisor would
// otherwise start it again and again, until it met a restart of the other process and took its place.
func (s *Server) markDuplicate(addr string) error {
	if err := disk.Replace(s.cfg.Env.FS, filepath.Join(s.cfg.Dir, duplicateFile), []byte(addr)); err != nil {
		s.cfg.Logger.Warn("cannot mark the directory as a copy", "error", err)
	}
	return fmt.Errorf("is a copy of that of bookie %s, which is already running at %s; %s", s.id, addr, duplicateAdvice)
}

// probe returns nil if a process with this bookie's id serves at an address.
func (s *Server) probe(ctx context.Context, addr string) error {
	ctx, cancel := context.WithTimeout(ctx, duplicateProbeTime)
	defer cancel()
	_, err := bookieapi.NewBookieClient(s.pool.Conn(addr)).Probe(ctx, s.id, nil)
	return err
}
