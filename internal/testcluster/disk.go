package testcluster

import (
	"bytes"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"sync/atomic"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/disk/disktest"
)

// A DiskCopy is a bookie's or a metastore node's disk as it was at one instant.
type DiskCopy struct {
	// The copy of a Disk is in disk. That of a real directory is in files, by relative path.
	disk  *disktest.Disk
	files map[string][]byte
}

// CopyDisk takes a snapshot of the disk of a bookie or a metastore node, running or not.
func (n *Node) CopyDisk() DiskCopy {
	n.cluster.t.Helper()
	if n.Disk != nil {
		return DiskCopy{disk: n.Disk.Clone()}
	}
	// A real directory cannot be frozen. If two passes read the same, the directory held exactly that between them.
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

// RestoreDisk gives a stopped node a new Disk or Dir that holds what the copy does. A copy can be
// used many times, and on another node of the same role.
func (n *Node) RestoreDisk(old DiskCopy) {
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

// LoseWrites makes the coming power cut lose everything that a bookie writes from now on. Left to itself, a power cut
// keeps some unsynced writes by chance. The bookie's syncs hang: release the hold only once its power is cut.
func (n *Node) LoseWrites() *disktest.Hold {
	hold := n.Disk.HoldSyncs("")
	n.fs.losing.Store(true)
	return hold
}

// A lossyFS is one process's view of a disk. Once it is losing, it reports writes as done without making them.
type lossyFS struct {
	disk.FS
	losing atomic.Bool
}

func (s *lossyFS) Create(path string) (disk.File, error) { return s.wrap(s.FS.Create(path)) }

func (s *lossyFS) Open(path string) (disk.File, error) { return s.wrap(s.FS.Open(path)) }

func (s *lossyFS) wrap(file disk.File, err error) (disk.File, error) {
	if err != nil {
		return nil, err
	}
	return lossyFile{file, s}, nil
}

type lossyFile struct {
	disk.File
	fs *lossyFS
}

func (f lossyFile) WriteAt(data []byte, at int64) (int, error) {
	if f.fs.losing.Load() {
		return len(data), nil
	}
	return f.File.WriteAt(data, at)
}
