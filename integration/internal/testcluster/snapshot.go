package testcluster

import (
	"bytes"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"

	"github.com/quire-mq/quire/internal/disk/disktest"
)

// A DiskCopy is a bookie's or a metastore node's disk as it was at one instant.
type DiskCopy struct {
	// A bookie's copy is a disk, and a metastore node's is its files, by relative path.
	disk  *disktest.Disk
	files map[string][]byte
}

// CopyDisk takes a snapshot of the disk of a bookie or a metastore node, running or not.
func (n *Node) CopyDisk() DiskCopy {
	n.cluster.t.Helper()
	if n.Disk != nil {
		return DiskCopy{disk: n.Disk.Clone()}
	}
	// A real directory cannot be frozen. If two passes read the same, it held just that between them.
	var files map[string][]byte
	n.cluster.Await(n.Name+"'s directory is copied", func() error {
		first, err := readTree(n.Dir)
		if err != nil {
			return err
		}
		if files, err = readTree(n.Dir); err != nil {
			return err
		}
		if !maps.EqualFunc(first, files, bytes.Equal) {
			return errors.New("it keeps changing")
		}
		return nil
	})
	return DiskCopy{files: files}
}

// PutBack gives a stopped node a new Disk or Dir that holds what the copy does. A copy can be
// used many times, and on another node of the same role.
func (n *Node) PutBack(old DiskCopy) {
	c := n.cluster
	c.t.Helper()
	if n.Running() {
		c.t.Fatalf("%s must be stopped before its disk is put back", n.Name)
	}
	c.t.Logf("putting an old disk in %s", n.Name)
	if old.disk != nil {
		n.Disk = old.disk.Clone()
		return
	}
	n.Wipe()
	for name, data := range old.files {
		path := filepath.Join(n.Dir, name)
		c.check(os.MkdirAll(filepath.Dir(path), 0o700))
		c.check(os.WriteFile(path, data, 0o600))
	}
}

func readTree(dir string) (map[string][]byte, error) {
	tree, files := os.DirFS(dir), make(map[string][]byte)
	err := fs.WalkDir(tree, ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files[name], err = fs.ReadFile(tree, name)
		}
		return err
	})
	return files, err
}
