package bookie

import (
	"context"
	"errors"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/versioned"
)

const revokedFile = "revoked"

var revokedFormat = versioned.Format{Name: "list of revoked tokens", Magic: [4]byte{'Q', 'R', 'V', 'K'}, Version: 2}

// A revokedList holds the hashes of the cluster's revoked tokens. Bookies keep them because their disks outlast a
// restore of the metastore, and because a broker that is disconnected from the metastore can still ask them.
type revokedList struct {
	fs   disk.FS
	path string
	// saving is held while the file is replaced. Readers do not wait for it.
	saving sync.Mutex
	// hashes is sorted, and is what the file holds.
	hashes atomic.Pointer[[]string]
}

// open reads the list. If it cannot be read, the list starts empty, and the controller fills it again.
func (l *revokedList) open(cfg Config) error {
	l.fs = cfg.Env.FS
	l.path = filepath.Join(cfg.Dir, revokedFile)
	data, err := disk.ReadFile(l.fs, l.path)
	if err == nil {
		data, err = revokedFormat.Unwrap(data)
	}
	switch {
	case errors.Is(err, versioned.ErrNewer):
		return err
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		cfg.Logger.Warn("cannot read the list of revoked tokens; the metastore will send it again", "error", err)
		data = nil
	}
	l.hashes.Store(new(strings.Fields(string(data))))
	return nil
}

func (l *revokedList) add(hashes []string) error {
	l.saving.Lock()
	defer l.saving.Unlock()
	kept := *l.hashes.Load()
	all := slices.Compact(slices.Sorted(slices.Values(slices.Concat(kept, hashes))))
	if len(all) == len(kept) {
		return nil
	}
	if err := disk.Replace(l.fs, l.path, revokedFormat.Wrap([]byte(strings.Join(all, "\n")))); err != nil {
		return err
	}
	l.hashes.Store(&all)
	return nil
}

func (s service) KeepRevoked(_ context.Context, bookie string, hashes []string) error {
	if err := s.checkServing(bookie); err != nil {
		return err
	}
	if err := s.revoked.add(hashes); err != nil {
		return refuse(bookieapi.Code_UNAVAILABLE, "cannot save the list of revoked tokens: %v", err)
	}
	return nil
}

// ListRevoked answers even while the bookie is offline, since it needs no disk and a restore waits for it.
func (s service) ListRevoked(_ context.Context, bookie string, known int64) ([]string, error) {
	if bookie != s.id {
		return nil, s.checkServing(bookie)
	}
	if hashes := *s.revoked.hashes.Load(); int64(len(hashes)) != known {
		return hashes, nil
	}
	return []string{}, nil
}
