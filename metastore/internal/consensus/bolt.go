package consensus

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"runtime/debug"
	"slices"
	"time"

	"go.etcd.io/bbolt"

	"github.com/quire-mq/quire/internal/seal"
)

// copyBytes bounds one transaction of copyBolt.
const copyBytes = 16 << 20

var errTangled = errors.New("its pages make no sense")

func boltOptions() *bbolt.Options {
	return &bbolt.Options{NoFreelistSync: true, FreelistType: bbolt.FreelistMapType, Timeout: time.Second}
}

// copyBolt writes what one Bolt file holds, if there is one, into a new file.
//
// Bolt trusts its pages, and meets damage by panicking or reading outside its
// file, perhaps much later and in any goroutine. Here that can be caught, and
// the copy's pages are sound. It is also no larger than it need be.
func copyBolt(from, to string) (err error) {
	if err := os.Remove(to); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	file, err := os.Open(from)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	damaged := func(why any) error { return fmt.Errorf("%s %w: %v", logFile, seal.ErrDamaged, why) }
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if r := recover(); r != nil {
			err = damaged(r)
		}
	}()

	source, err := bbolt.Open(from, 0, &bbolt.Options{ReadOnly: true, Timeout: time.Second})
	if err != nil {
		return damaged(err)
	}
	defer func() { _ = source.Close() }()
	if err := source.View(func(tx *bbolt.Tx) error { return checkBolt(tx, file) }); err != nil {
		return damaged(err)
	}
	target, err := bbolt.Open(to, 0o600, boltOptions())
	if err != nil {
		return err
	}
	defer func() { _ = target.Close() }()
	return bbolt.Compact(target, source, copyBytes)
}

// checkBolt makes sure that a copy will come to an end, and fit in memory.
func checkBolt(tx *bbolt.Tx, file io.ReaderAt) error {
	room := tx.Size()
	if _, err := file.ReadAt(make([]byte, 1), room-1); err != nil {
		return errors.New("it has been cut short")
	}
	pages := pageWalk{file: file, fileSize: room, pageSize: int64(tx.DB().Info().PageSize), seen: make(map[uint64]bool)}
	if !pages.sound(uint64(tx.Cursor().Bucket().Root())) {
		return errTangled
	}
	return tx.ForEach(func(_ []byte, bucket *bbolt.Bucket) error {
		// A small bucket has no root page: it is one leaf, inside its parent.
		if root := uint64(bucket.Root()); root == 0 && bucket.Stats().InlineBucketInuse == 0 || root != 0 && !pages.sound(root) {
			return errTangled
		}
		var previous []byte
		return bucket.ForEach(func(key, value []byte) error {
			room -= int64(len(key) + len(value))
			if room < 0 || value == nil || bytes.Compare(key, previous) <= 0 {
				return errTangled
			}
			previous = key
			return nil
		})
	})
}

// A pageWalk reads Bolt's pages itself, because Bolt would run out of memory on
// a page that points to itself, or claims a vast value.
//
//	page:            | id: 8 | kind: 2 | count: 2 | overflow: 4 | elements |
//	branch element:  | position: 4 | key size: 4 | child page: 8 |
//	leaf element:    | flags: 4 | position: 4 | key size: 4 | value size: 4 |
type pageWalk struct {
	file               io.ReaderAt
	fileSize, pageSize int64
	seen               map[uint64]bool
}

// sound reports whether a page is the root of a tree whose values could fit in the file.
func (w pageWalk) sound(page uint64) bool {
	const branch, leaf, headerSize, elementSize = 1, 2, 16, 16
	order, at := binary.NativeEndian, int64(page)*w.pageSize
	var header [headerSize]byte
	if _, err := w.file.ReadAt(header[:], at); err != nil || w.seen[page] {
		return false
	}
	w.seen[page] = true
	kind, count := order.Uint16(header[8:]), int(order.Uint16(header[10:]))
	elements := make([]byte, count*elementSize)
	if _, err := w.file.ReadAt(elements, at+headerSize); err != nil {
		return false
	}
	for e := range slices.Chunk(elements, elementSize) {
		if kind == branch && !w.sound(order.Uint64(e[8:])) || kind == leaf && int64(order.Uint32(e[12:])) > w.fileSize {
			return false
		}
	}
	return kind == leaf || kind == branch && count > 0
}
