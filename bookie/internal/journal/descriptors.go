package journal

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"syscall"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/disk"
)

// exhaustedTime is how long the journal waits for descriptors or memory before it reports a shortage.
const exhaustedTime = time.Second

var errExhausted = fmt.Errorf("%w: out of file descriptors or memory", ErrReadOnly)

// A waitingFS waits out a shortage of descriptors or memory, until ctx ends. Such an error says nothing of the disk,
// and the call that met it has changed nothing, so the journal need not stop writing for it.
type waitingFS struct {
	disk.FS
	ctx    context.Context
	logger *slog.Logger

	mu sync.Mutex
	// waiting counts the calls that have waited for exhaustedTime.
	waiting int
}

// shortage returns nil, or says that calls are being kept waiting.
func (w *waitingFS) shortage() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.waiting > 0 {
		return errExhausted
	}
	return nil
}

func (w *waitingFS) retry(call func() error) error {
	var pause backoff.Backoff
	began, reported := time.Now(), false
	for {
		err := call()
		if !disk.IsExhausted(err) || !pause.Wait(w.ctx) {
			return err
		}
		if !reported && time.Since(began) > exhaustedTime {
			reported = true
			defer w.report(err)()
		}
	}
}

// report notes a call that is kept waiting, until the result is called.
func (w *waitingFS) report(err error) (ended func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.waiting++
	if w.waiting == 1 {
		w.logger.Warn("waiting for file descriptors or memory", "error", err)
	}
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.waiting--
		if w.waiting == 0 && w.ctx.Err() == nil {
			w.logger.Info("no longer waiting for file descriptors or memory")
		}
	}
}

func (w *waitingFS) open(open func(string) (disk.File, error), path string) (file disk.File, err error) {
	err = w.retry(func() error {
		file, err = open(path)
		return err
	})
	if err != nil {
		return nil, err
	}
	return waitingFile{file, w}, nil
}

func (w *waitingFS) Create(path string) (disk.File, error) { return w.open(w.FS.Create, path) }

func (w *waitingFS) Open(path string) (disk.File, error) { return w.open(w.FS.Open, path) }

func (w *waitingFS) Rename(from, to string) error {
	return w.retry(func() error { return w.FS.Rename(from, to) })
}

func (w *waitingFS) Remove(path string) error {
	return w.retry(func() error { return w.FS.Remove(path) })
}

// SyncDir waits only for the descriptor. A sync that has itself failed may not be repeated.
func (w *waitingFS) SyncDir(dir string) (err error) {
	_ = w.retry(func() error {
		err = w.FS.SyncDir(dir)
		if errors.Is(err, syscall.ENOMEM) {
			return nil
		}
		return err
	})
	return err
}

// A waitingFile waits out a shortage of memory in all of its changes but a sync.
type waitingFile struct {
	disk.File
	fs *waitingFS
}

func (f waitingFile) WriteAt(data []byte, at int64) (n int, err error) {
	err = f.fs.retry(func() error {
		n, err = f.File.WriteAt(data, at)
		return err
	})
	return n, err
}

func (f waitingFile) WriteDirect(data []byte, at int64) error {
	return f.fs.retry(func() error { return f.File.WriteDirect(data, at) })
}

func (f waitingFile) Allocate(size int64) error {
	return f.fs.retry(func() error { return f.File.Allocate(size) })
}

func (f waitingFile) Truncate(size int64) error {
	return f.fs.retry(func() error { return f.File.Truncate(size) })
}
