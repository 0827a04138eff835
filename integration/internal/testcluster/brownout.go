package testcluster

import (
	"sync/atomic"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/disk/disktest"
)

// BrownOut makes sure that the power cut which is to follow loses all that a bookie
// writes from now on, where by itself it would leave some to chance. The bookie's
// syncs hang. Release the hold only once its power is cut.
func (n *Node) BrownOut() *disktest.Hold {
	hold := n.Disk.HoldSyncs("")
	n.supply.failing.Store(true)
	return hold
}

// A supply is one life's view of a disk, which drops writes once the power is failing.
type supply struct {
	disk.FS
	failing atomic.Bool
}

func (s *supply) Create(path string) (disk.File, error) { return s.wrap(s.FS.Create(path)) }

func (s *supply) Open(path string) (disk.File, error) { return s.wrap(s.FS.Open(path)) }

func (s *supply) wrap(file disk.File, err error) (disk.File, error) {
	if err != nil {
		return nil, err
	}
	return suppliedFile{file, s}, nil
}

type suppliedFile struct {
	disk.File
	supply *supply
}

func (f suppliedFile) WriteAt(data []byte, at int64) (int, error) {
	if f.supply.failing.Load() {
		return len(data), nil
	}
	return f.File.WriteAt(data, at)
}
