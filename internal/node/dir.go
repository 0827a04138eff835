package node

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/versioned"
)

// IdentityFile marks a data directory.
const IdentityFile = "identity"

// The file's version stands for the whole directory, since every release reads it first. Its layout has not changed.
var identityFormat = versioned.Format{Name: "identity file", Magic: [4]byte{'Q', 'I', 'D', 'N'}, Version: 2}

// Identity says whose a data directory is. It belongs to the disk, so a wiped directory is a new node.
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
	// older is set while the identity file is as an earlier release wrote it.
	older bool
}

// OpenDir locks a data directory for a role. It formats one that is missing or empty, and refuses one that holds
// anything else.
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
	payload, err := identityFormat.Unwrap(data)
	if err != nil {
		return err
	}
	d.older = !bytes.Equal(data, identityFormat.Wrap(payload))
	if err := json.Unmarshal(payload, &d.Identity); err != nil {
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
		err = disk.Replace(d.fs, filepath.Join(d.Path, IdentityFile), identityFormat.Wrap(data))
	}
	if err == nil {
		d.Identity, d.older = id, false
	}
	return err
}

// MarkUpgraded makes earlier releases refuse the directory as newer. They would otherwise miss the files that this one
// has replaced, and call it damaged.
func (d *Dir) MarkUpgraded() error {
	if !d.older {
		return nil
	}
	return d.Save(d.Identity)
}

// Close unlocks the directory.
func (d *Dir) Close() error { return d.lock.Close() }
