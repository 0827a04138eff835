// Package bookie runs a storage node, which holds prefixes of ledgers for the brokers that write them. bookie.thrift
// describes its calls, and package journal stores the entries.
//
// A bookie's identity is on its disk, so a wiped directory is a new bookie, whatever its address. Each start takes a
// new run, and appends meant for any other run are refused. The bookie serves nothing until the metastore has told it
// its last run and its copies on record, since only those show whether the disk has been rolled back. From then on it
// needs the metastore only to learn what it may delete, and to have the damage that it finds repaired.
package bookie

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"time"

	"github.com/apache/thrift/lib/go/thrift"
	"github.com/dustin/go-humanize"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/quire-mq/quire/bookie/internal/journal"
	"github.com/quire-mq/quire/bookie/internal/throttle"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
)

const (
	defaultSegmentSize   = 64 << 20
	minSegmentSize       = 1 << 20
	defaultRepairRate    = 32 << 20
	defaultScrubInterval = 24 * time.Hour
	// Three intervals between erasures, and their work, must fit in 30 minutes.
	defaultEraseInterval = 5 * time.Minute
)

// Config says how to run a bookie. Dir and Metastore are required.
type Config struct {
	// Listen is the Thrift address; by default, a free port on loopback.
	Listen string
	// Advertise is the address that other nodes are to use; by default, Listen's.
	Advertise string
	// Dir is the data directory. It is made if it is missing.
	Dir string
	// Metastore has the address of one or more of the metastore's nodes.
	Metastore []string
	// Rack names the bookie's failure domain; by default, its host name.
	Rack string
	// SegmentSize is the size of a journal file, from 1 MiB to 1 GiB; by default, 64 MiB.
	SegmentSize int64
	// MaxDisk is the most bytes that the data directory may take, and at least 8 segments; by default, the whole disk.
	MaxDisk int64
	// RepairRate is how many bytes a second all repairs together may read back and fetch; by default, 32 MiB.
	RepairRate int64
	// ScrubInterval is how often everything stored is read in search of damage; by default, every 24 hours.
	ScrubInterval time.Duration
	// EraseInterval is how often deleted entries are erased. Only tests change it from 0, the default.
	EraseInterval time.Duration
	// TLSDir holds the node's certificates, as made by "quire security init". Without it nothing is encrypted, and whoever
	// reaches the port has full access.
	TLSDir string
	// Logger may be nil, to discard the log.
	Logger *slog.Logger
	// Metrics may be nil, to report none.
	Metrics prometheus.Registerer
	// Env is for Quire's own tests.
	Env node.Env
}

func (c Config) withDefaults() (Config, error) {
	if len(c.Metastore) == 0 {
		return c, errors.New("a bookie needs the address of a metastore node")
	}
	for _, addr := range c.Metastore {
		if err := node.CheckAddress(addr); err != nil {
			return c, fmt.Errorf("metastore %w", err)
		}
	}
	c.SegmentSize = cmp.Or(c.SegmentSize, defaultSegmentSize)
	if c.SegmentSize < minSegmentSize || c.SegmentSize > journal.MaxSegment {
		return c, fmt.Errorf("segment size is %d bytes; it must be from %s to %s",
			c.SegmentSize, humanize.IBytes(minSegmentSize), humanize.IBytes(journal.MaxSegment))
	}
	if least := journal.MinSegments * c.SegmentSize; c.MaxDisk != 0 && c.MaxDisk < least {
		return c, fmt.Errorf("max disk is %d bytes; with segments of %s it must be at least %s (%d bytes)",
			c.MaxDisk, humanize.IBytes(uint64(c.SegmentSize)), humanize.IBytes(uint64(least)), least)
	}
	if c.RepairRate = cmp.Or(c.RepairRate, defaultRepairRate); c.RepairRate < 0 {
		return c, fmt.Errorf("repair rate is %d bytes a second; it must be above zero", c.RepairRate)
	}
	if c.ScrubInterval = cmp.Or(c.ScrubInterval, defaultScrubInterval); c.ScrubInterval < 0 {
		return c, fmt.Errorf("scrub interval is %v; it must be above zero", c.ScrubInterval)
	}
	var err error
	if c.Rack == "" {
		if c.Rack, err = os.Hostname(); err != nil {
			return c, fmt.Errorf("cannot name the rack after this host: %w", err)
		}
	}
	c.Logger = cmp.Or(c.Logger, slog.New(slog.DiscardHandler))
	c.Env, err = c.Env.WithDefaults().Secured(c.TLSDir, c.Logger)
	return c, err
}

// A Server is a running bookie.
type Server struct {
	cfg     Config
	addr    string
	id      string
	dir     *node.Dir
	journal *journal.Journal
	pool    *rpc.Pool
	meta    *meta.Client
	metrics *metrics
	member  *membership
	// repairRate is shared by all repairs.
	repairRate throttle.Throttle
	revoked    revokedList

	stop context.CancelFunc
	done chan struct{}
	// err is the fatal error, if any, once done is closed.
	err error
}

// Start recovers a bookie's journal and returns once it is listening. The bookie joins the cluster in the background,
// whenever the metastore answers. The context bounds only the start.
func Start(ctx context.Context, cfg Config) (_ *Server, err error) {
	if cfg, err = cfg.withDefaults(); err != nil {
		return nil, err
	}
	s := &Server{cfg: cfg, repairRate: throttle.New(cfg.RepairRate), done: make(chan struct{})}
	defer func() {
		if err != nil {
			s.release()
		}
	}()
	if err := s.open(); err != nil {
		return nil, err
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	listener, addr, err := cfg.Env.Bind(ctx, cfg.Listen, cfg.Advertise)
	if err != nil {
		return nil, err
	}
	s.addr = addr
	s.member = &membership{Server: s, deleter: deleter{journal: s.journal}}
	s.pool = cfg.Env.NewPool()
	s.meta = meta.NewClient(s.pool, cfg.Metastore, s.dir.Identity.Cluster).WithSpeedup(cfg.Env.Speedup)
	server := rpcserver.Serve(listener, rpcserver.Config{
		Processor: thrift.WrapProcessor(bookieapi.NewBookieProcessor(service{s}), s.metrics.requests.Middleware),
		Ordered:   []string{"append", "fence"},
		TLS:       cfg.Env.Trust.AcceptNodes(),
		Logger:    cfg.Logger,
	})
	ctx, s.stop = context.WithCancel(context.WithoutCancel(ctx))
	go s.serve(ctx, server) // Close waits for it.
	return s, nil
}

func (s *Server) open() (err error) {
	if s.dir, err = node.OpenDir(s.cfg.Env.FS, s.cfg.Dir, "bookie"); err != nil {
		return err
	}
	s.id = s.dir.Identity.ID
	s.metrics = newMetrics()
	if err := s.revoked.open(s.cfg); err != nil {
		return s.dirError(err)
	}
	s.journal, err = journal.Open(journal.Options{
		FS:            s.cfg.Env.FS,
		Dir:           s.cfg.Dir,
		SegmentSize:   s.cfg.SegmentSize,
		MaxDisk:       s.cfg.MaxDisk,
		EraseInterval: cmp.Or(s.cfg.EraseInterval, defaultEraseInterval),
		Logger:        s.cfg.Logger,
		OnSync:        s.metrics.observeSync,
	})
	if err != nil {
		return s.dirError(err)
	}
	return s.metrics.register(s.cfg.Metrics, s)
}

func (s *Server) dirError(err error) error {
	return fmt.Errorf("data directory %s: %w", s.cfg.Dir, err)
}

// serve runs the bookie until it is closed or cannot go on, and then stops it.
func (s *Server) serve(ctx context.Context, server *rpcserver.Server) {
	defer close(s.done)
	var scrub sync.WaitGroup
	scrub.Go(func() { s.journal.Scrub(ctx, s.cfg.ScrubInterval) })

	if s.err = s.member.maintain(ctx); s.err == nil {
		s.member.leave(ctx)
	}
	if s.member.run.Load() != 0 && (s.err != nil || !s.member.recorded.Load()) {
		s.journal.Runs.Abandon()
	}
	s.stop()
	server.Close()
	s.pool.Close()
	scrub.Wait()
	s.release()
}

// release undoes as much of open as was done.
func (s *Server) release() {
	if s.journal != nil {
		s.metrics.unregister()
		s.journal.Close()
	}
	if s.dir != nil {
		_ = s.dir.Close()
	}
}

// Addr returns the advertised address.
func (s *Server) Addr() string { return s.addr }

// Ready returns nil if the bookie has joined its cluster, has been reached at its advertised address and has a working
// disk, or else why not. A bookie that is out of space is ready: it serves reads, and a restart would not help.
func (s *Server) Ready() error {
	select {
	case <-s.done:
		return cmp.Or(s.err, errors.New("the bookie has stopped"))
	default:
	}
	if err := s.offline(); err != nil {
		return err
	}
	if err := s.journal.ReadOnlyErr(); err != nil {
		return fmt.Errorf("the bookie is %w", err)
	}
	if reason := s.member.duplicate.Load(); reason != nil {
		return *reason
	}
	if !s.member.recorded.Load() {
		return fmt.Errorf("%w: %w", errJoining, s.meta.LastError())
	}
	if !s.member.reached.Load() {
		return fmt.Errorf("the metastore has not yet reached the bookie at %s, the address that it advertises", s.addr)
	}
	return nil
}

// readOnly returns why the bookie takes no appends, or nil.
func (s *Server) readOnly() error { return cmp.Or(s.journal.ReadOnlyErr(), s.journal.Shortage()) }

// offline returns why the bookie answers no calls, or nil.
func (s *Server) offline() error {
	if err := s.journal.Offline(); err != nil {
		return fmt.Errorf("the bookie is offline: %w", err)
	}
	return nil
}

// Done is closed when the bookie has stopped, by Close or by a fatal error.
func (s *Server) Done() <-chan struct{} { return s.done }

// Close tells the metastore that the bookie is leaving, if it answers promptly, and stops. It returns the fatal error,
// if there was one, and may be called again.
func (s *Server) Close() error {
	s.stop()
	<-s.done
	return s.err
}
