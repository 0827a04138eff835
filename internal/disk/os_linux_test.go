package disk

import (
	"bytes"
	"math/rand/v2"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

func TestFreeSpaceIsCountedInFragments(t *testing.T) {
	virtiofs := unix.Statfs_t{Bsize: 1 << 20, Frsize: 4096, Bavail: 1000}
	if got := freeBytes(&virtiofs); got != 4096*1000 {
		t.Fatalf("1,000 fragments of 4 KiB are %d bytes", got)
	}
}

func TestPassingTheCacheByChangesNoBytes(t *testing.T) {
	file, err := OS{}.Create(filepath.Join(t.TempDir(), "file"))
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = file.Close() }()
	const size = 64 * Block
	want := make([]byte, 4*size+7)
	_, _ = rand.NewChaCha8([32]byte{}).Read(want)
	misplaced := append(make([]byte, 1, size+1), want[size:2*size]...)[1:]
	at := 0
	// They are aligned, and then not in address, in length and in place.
	for _, data := range [][]byte{want[:size], misplaced, want[2*size : 3*size+7], want[3*size+7:]} {
		if err := file.WriteDirect(data, int64(at)); err != nil {
			t.Fatalf("at %d: %v", at, err)
		}
		at += len(data)
	}
	if err := file.Sync(); err != nil {
		t.Fatal(err)
	}
	for _, from := range []int{0, 1, Block, size - 1, 3*size + 8, len(want), len(want) + size} {
		for _, length := range []int{1, size, size + 1} {
			file.Evict()
			got, err := file.ReadDirect(int64(from), int64(length))
			if err != nil || !bytes.Equal(got, want[min(from, len(want)):min(from+length, len(want))]) {
				t.Fatalf("%d bytes from %d: got %d that are wrong, and %v", length, from, len(got), err)
			}
		}
	}
}
