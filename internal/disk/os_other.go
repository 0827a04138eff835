//go:build !linux

package disk

import "golang.org/x/sys/unix"

// Boot implements FS.
func (OS) Boot() string {
	id, _ := unix.Sysctl("kern.bootsessionuuid")
	return id
}

func (f osFile) Allocate(size int64) error { return f.Truncate(size) }

func (osFile) WriteBack(int64, int64) {}

func (osFile) Evict() {}
