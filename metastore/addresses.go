package metastore

import (
	"errors"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/versioned"
)

var addressesFormat = versioned.Format{Name: "address list", Magic: [4]byte{'Q', 'A', 'D', 'R'}, Version: 1}

// An addressList remembers where the metastore's nodes last were. The metadata
// says so too, but only once there is a leader, and to elect one after a restart
// the nodes must find each other, whichever of them their settings name.
type addressList struct {
	fs   disk.FS
	path string

	mu    sync.Mutex
	addrs []string
}

// openAddressList takes a damaged list for an empty one, since it is only a hint.
func openAddressList(fsys disk.FS, dir string) (*addressList, error) {
	l := &addressList{fs: fsys, path: filepath.Join(dir, "addresses")}
	data, err := disk.ReadFile(fsys, l.path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if text, err := addressesFormat.Unwrap(data); err == nil {
		l.addrs = strings.Fields(string(text))
	}
	return l, nil
}

func (l *addressList) get() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.addrs
}

func (l *addressList) set(addrs []string) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(addrs) == 0 || slices.Equal(addrs, l.addrs) {
		return nil
	}
	if err := disk.Replace(l.fs, l.path, addressesFormat.Wrap([]byte(strings.Join(addrs, "\n")))); err != nil {
		return err
	}
	l.addrs = addrs
	return nil
}
