package node

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/seal"
)

// IdentityFile marks a data directory.
const IdentityFile = "identity"

var identityFormat = seal.Format{Name: "identity file", Magic: [4]byte{'Q', 'I', 'D', 'N'}, Version: 1}

// Identity says whose a data directory is. It belongs to the disk, so a wiped
// directory is a new node.
type Identity struct {
	Role string `json:"role"`
	ID   string `json:"id"`
	// Cluster is empty until the node has first joined one.
	Cluster string `json:"cluster,omitempty"`
	// Name is a metastore node's.
	Name string `json:"name,omitempty"`
	// RestoredFrom is the digest of the backup that a metastore node began from.
	RestoredFrom string `json:"restored_from,omitempty"`
}

// A Dir is a locked data directory.
type Dir struct {
	Path string
	// Identity is as last saved.
	Identity Identity

	fs   disk.FS
	lock io.Closer
}

// OpenDir locks a data directory for a role. It formats one that is missing or
// empty, and refuses one that holds anything else.
func OpenDir(fsys disk.FS, path, role string) (*Dir, error) {
	if path == "" {
		return nil, fmt.Errorf("a %s needs a data directory", role)
	}
	if err := fsys.MkdirAll(path); err != nil {
		return nil, fmt.Errorf("cannot make data directory: %w", err)
	}
	lock, err := fsys.Lock(path)
	if err != nil {
		return nil, fmt.Errorf("data directory %s: %w", path, err)
	}
	d := &Dir{Path: path, fs: fsys, lock: lock}
	if err := d.load(role); err != nil {
		_ = lock.Close()
		return nil, fmt.Errorf("data directory %s: %w", path, err)
	}
	return d, nil
}

func (d *Dir) load(role string) error {
	data, err := disk.ReadFile(d.fs, filepath.Join(d.Path, IdentityFile))
	if errors.Is(err, fs.ErrNotExist) {
		return d.format(role)
	}
	if err != nil {
		return err
	}
	if data, err = identityFormat.Open(data); err != nil {
		return err
	}
	if err := json.Unmarshal(data, &d.Identity); err != nil {
		return err
	}
	if d.Identity.Role != role {
		return fmt.Errorf("belongs to a %s, not a %s", d.Identity.Role, role)
	}
	return nil
}

func (d *Dir) format(role string) error {
	names, err := d.fs.List(d.Path)
	if err != nil {
		return err
	}
	for _, name := range names {
		if name != "lost+found" && name != IdentityFile+disk.TempSuffix {
			return fmt.Errorf("holds %q and no %s's identity file; give an empty directory", name, role)
		}
	}
	return d.Save(Identity{Role: role, ID: NewID()})
}

// Save replaces the identity, durably.
func (d *Dir) Save(id Identity) error {
	data, err := json.Marshal(id)
	if err == nil {
		err = disk.Replace(d.fs, filepath.Join(d.Path, IdentityFile), identityFormat.Seal(data))
	}
	if err == nil {
		d.Identity = id
	}
	return err
}

// Close unlocks the directory.
func (d *Dir) Close() error { return d.lock.Close() }
