package serve

import (
	"context"
	"errors"
	"io/fs"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/disk"
)

// restartInterval is how long a bookie that a shortage has made read-only is left so, and the time between attempts to
// start it again.
const restartInterval = 5 * time.Second

// A restartingBookie restarts its bookie when a write or sync has failed for want of space or memory, as can happen on
// a file system that does not overwrite in place. Only recovery can tell what such a failure has left on the disk, but
// the disk is sound, so nothing is gained by waiting for an operator.
type restartingBookie struct {
	cfg     bookie.Config
	current atomic.Pointer[bookie.Server]
	stop    context.CancelFunc
	done    chan struct{}
	// err is the fatal error, if any, once done is closed.
	err error
}

func startBookie(ctx context.Context, cfg bookie.Config, interval time.Duration) (*restartingBookie, error) {
	first, err := bookie.Start(ctx, cfg)
	if err != nil {
		return nil, err
	}
	b := &restartingBookie{cfg: cfg, done: make(chan struct{})}
	b.current.Store(first)
	ctx, b.stop = context.WithCancel(context.WithoutCancel(ctx))
	go func() {
		defer close(b.done)
		b.err = b.supervise(ctx, interval)
	}()
	return b, nil
}

func isShortage(err error) bool { return disk.IsFull(err) || disk.IsExhausted(err) }

// supervise returns once the bookie has stopped for good.
func (b *restartingBookie) supervise(ctx context.Context, interval time.Duration) error {
	for {
		running := b.current.Load()
		select {
		case <-ctx.Done():
			return running.Close()
		case <-running.Done():
			// A bookie that could not record its new run has stopped by itself.
			if err := running.Close(); !isShortage(err) {
				return err
			}
			backoff.Sleep(ctx, interval)
		case <-time.After(interval):
			// The disk's own error is a PathError. A heartbeat may have met a shortage too, which needs no restart.
			if failure, ok := errors.AsType[*fs.PathError](running.Ready()); !ok || !isShortage(failure) {
				continue
			}
		}
		b.cfg.Logger.Warn("restarting the bookie, since a shortage has failed a write", "error", running.Ready())
		_ = running.Close() // Its error has just been logged.
		if err := b.restart(ctx, interval); err != nil || ctx.Err() != nil {
			return err
		}
	}
}

// restart starts the bookie as soon as the shortage allows.
func (b *restartingBookie) restart(ctx context.Context, interval time.Duration) error {
	for ctx.Err() == nil {
		next, err := bookie.Start(context.WithoutCancel(ctx), b.cfg)
		if err == nil {
			b.current.Store(next)
			return nil
		}
		if !isShortage(err) {
			return err
		}
		b.cfg.Logger.Warn("cannot restart the bookie yet", "error", err)
		backoff.Sleep(ctx, interval)
	}
	return nil
}

func (b *restartingBookie) Addr() string          { return b.current.Load().Addr() }
func (b *restartingBookie) Ready() error          { return b.current.Load().Ready() }
func (b *restartingBookie) Done() <-chan struct{} { return b.done }

func (b *restartingBookie) Close() error {
	b.stop()
	<-b.done
	_ = b.current.Load().Close() // One that was started just as the stop came is still running.
	return b.err
}
