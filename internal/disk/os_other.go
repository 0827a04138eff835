//go:build !linux

package disk

import "golang.org/x/sys/unix"

// BootID implements FS.
func (OS) BootID() string {
	id, _ := unix.Sysctl("kern.bootsessionuuid")
	return id
}

func freeBytes(stat *unix.Statfs_t) int64 { return int64(stat.Bavail * uint64(stat.Bsize)) }

func (f osFile) Allocate(size int64) error { return f.Truncate(size) }

func (osFile) WriteBack(int64, int64) {}

func (osFile) Evict() {}

func (f osFile) WriteDirect(data []byte, at int64) error {
	_, err := f.WriteAt(data, at)
	return err
}

func (f osFile) ReadDirect(at, size int64) ([]byte, error) { return ReadRange(f, at, size) }
