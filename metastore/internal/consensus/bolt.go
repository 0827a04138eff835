package consensus

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"io"
	"os"
	"runtime/debug"
	"time"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
	"go.etcd.io/bbolt"

	"github.com/quire-mq/quire/internal/versioned"
)

// boltName is the log of format 1, which is read once and replaced. Bolt has no checksums over what it stores, so each
// value in it is wrapped with one, together with a label that says which value it is.
const boltName = "raft.db"

var boltFormat = versioned.Format{Name: boltName, Magic: [4]byte{'Q', 'L', 'O', 'G'}, Version: 1}

var errBadPages = errors.New("its pages make no sense")

// readBolt returns what a log of format 1 holds, except the entries that a snapshot covers.
//
// Bolt trusts its pages, so damage makes it panic or read outside its file. Both are caught here.
func readBolt(path string, covered int64) (contents logContents, err error) {
	file, err := os.Open(path)
	if err != nil {
		return contents, err
	}
	defer func() { _ = file.Close() }()
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("%v", r)
		}
		if err != nil && !isShortage(err) && !errors.Is(err, versioned.ErrDamaged) {
			err = fmt.Errorf("%s %w: %w", boltName, versioned.ErrDamaged, err)
		}
	}()

	options := &bbolt.Options{ReadOnly: true, Timeout: time.Second}
	pages, err := bbolt.Open(path, 0, options)
	if err != nil {
		return contents, err
	}
	defer func() { _ = pages.Close() }()
	if err := pages.View(func(tx *bbolt.Tx) error { return checkBolt(tx, file) }); err != nil {
		return contents, err
	}
	store, err := raftboltdb.New(raftboltdb.Options{Path: path, BoltOptions: options})
	if err != nil {
		return contents, err
	}
	defer func() { _ = store.Close() }()
	if !validMetaPage(file, 0) || !validMetaPage(file, int64(pages.Info().PageSize)) {
		contents.state.Doubt = "a meta page of " + boltName + " is damaged, so its last write may be missing"
	}
	if err := contents.readBoltState(store); err != nil {
		return contents, err
	}
	return contents, contents.readBoltEntries(store, covered)
}

// validMetaPage checks one of Bolt's two roots. Bolt itself silently falls back on the other.
func validMetaPage(file io.ReaderAt, at int64) bool {
	const headerSize, metaSize = 16, 56
	var meta [metaSize + 8]byte
	_, err := file.ReadAt(meta[:], at+headerSize)
	sum := fnv.New64a()
	_, _ = sum.Write(meta[:metaSize])
	return err == nil && sum.Sum64() == binary.NativeEndian.Uint64(meta[metaSize:])
}

func openBoltValue(label, wrapped []byte) ([]byte, error) {
	payload, err := boltFormat.Unwrap(wrapped)
	value, labelled := bytes.CutPrefix(payload, label)
	if err == nil && !labelled {
		err = errors.New("a value is out of place")
	}
	return value, err
}

func (c *logContents) readBoltState(store *raftboltdb.BoltStore) error {
	values := make(map[string][]byte)
	for _, key := range []string{termKey, voteTermKey, voteKey} {
		wrapped, err := store.Get([]byte(key))
		if err == nil {
			values[key], err = openBoltValue([]byte(key), wrapped)
		}
		if err != nil && !errors.Is(err, raftboltdb.ErrKeyNotFound) {
			return err
		}
	}
	term, _ := binary.Uvarint(values[termKey])
	voteTerm, _ := binary.Uvarint(values[voteTermKey])
	c.state.Term, c.state.VoteTerm, c.state.Vote = int64(term), int64(voteTerm), string(values[voteKey])
	return nil
}

func (c *logContents) readBoltEntries(store *raftboltdb.BoltStore, covered int64) error {
	last, err := store.LastIndex()
	if err != nil {
		return err
	}
	if c.state.Term == 0 && (last > 0 || covered > 0) {
		return errors.New("it has lost its contents")
	}
	for index := uint64(covered) + 1; index <= last; index++ {
		var entry raft.Log
		if err := store.GetLog(index, &entry); err != nil {
			return fmt.Errorf("entry %d: %w", index, err)
		}
		label := binary.BigEndian.AppendUint64([]byte{byte(entry.Type)}, index)
		if entry.Data, err = openBoltValue(binary.BigEndian.AppendUint64(label, entry.Term), entry.Data); err != nil {
			return err
		}
		entry.Index = index
		c.entries = append(c.entries, storedEntry(&entry))
	}
	return nil
}

// checkBolt makes sure that reading the file will come to an end, and fit in memory.
func checkBolt(tx *bbolt.Tx, file io.ReaderAt) error {
	room := tx.Size()
	if _, err := file.ReadAt(make([]byte, 1), room-1); err != nil {
		return errors.New("it has been cut short")
	}
	pages := pageWalk{file: file, fileSize: room, pageSize: int64(tx.DB().Info().PageSize), seen: make(map[uint64]bool)}
	if !pages.validTree(uint64(tx.Cursor().Bucket().Root())) {
		return errBadPages
	}
	return tx.ForEach(func(_ []byte, bucket *bbolt.Bucket) error {
		var previous []byte
		return bucket.ForEach(func(key, value []byte) error {
			room -= int64(len(key) + len(value))
			if room < 0 || value == nil || bytes.Compare(key, previous) <= 0 {
				return errBadPages
			}
			previous = key
			return nil
		})
	})
}

// A pageWalk reads Bolt's pages itself, because Bolt would run out of memory on a page that points to itself or claims
// a vast value, and would read past the end of a small bucket.
//
//	page:            | id: 8 | kind: 2 | count: 2 | overflow: 4 | elements | keys and values |
//	branch element:  | position: 4 | key size: 4 | child page: 8 |
//	leaf element:    | flags: 4 | position: 4 | key size: 4 | value size: 4 |
//	bucket's value:  | root page: 8 | sequence: 8 | a leaf, if the root page is 0 |
type pageWalk struct {
	file               io.ReaderAt
	fileSize, pageSize int64
	seen               map[uint64]bool
}

const (
	boltBranch, boltLeaf = 1, 2
	boltBucketFlag       = 1
	// boltHeaderSize is that of a page's header, of an element and of a bucket's header.
	boltHeaderSize = 16
)

// validTree reports whether a page is the root of a tree whose values all lie within their pages.
func (w pageWalk) validTree(id uint64) bool {
	at := int64(id) * w.pageSize
	var header [boltHeaderSize]byte
	if _, err := w.file.ReadAt(header[:], at); err != nil || w.seen[id] {
		return false
	}
	w.seen[id] = true
	size := (int64(binary.NativeEndian.Uint32(header[12:])) + 1) * w.pageSize
	if size > w.fileSize {
		return false
	}
	page := make([]byte, size)
	_, err := w.file.ReadAt(page, at)
	return err == nil && w.validElements(page, false)
}

// validElements checks a page, or the leaf that a small bucket has inline.
func (w pageWalk) validElements(page []byte, inline bool) bool {
	if len(page) < boltHeaderSize {
		return false
	}
	kind, count := binary.NativeEndian.Uint16(page[8:]), int(binary.NativeEndian.Uint16(page[10:]))
	branch := kind == boltBranch && count > 0 && !inline
	if !branch && kind != boltLeaf || (count+1)*boltHeaderSize > len(page) {
		return false
	}
	for i := range count {
		element := page[(i+1)*boltHeaderSize:]
		if branch && !w.validTree(binary.NativeEndian.Uint64(element[8:])) || !branch && !w.validValue(element) {
			return false
		}
	}
	return true
}

// validValue checks a leaf's element, which is given with the rest of its page.
func (w pageWalk) validValue(element []byte) bool {
	field := func(i int) int64 { return int64(binary.NativeEndian.Uint32(element[4*i:])) }
	flags, start, size := field(0), field(1)+field(2), field(3)
	switch {
	case start+size > int64(len(element)):
		return false
	case flags&boltBucketFlag == 0:
		return true
	case size < boltHeaderSize:
		return false
	}
	bucket := element[start : start+size]
	if root := binary.NativeEndian.Uint64(bucket); root != 0 {
		return w.validTree(root)
	}
	return w.validElements(bucket[boltHeaderSize:], true)
}
