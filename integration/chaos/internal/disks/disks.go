// Package disks inspects and damages the data directory of a stopped bookie or metastore node, on any file system.
package disks

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"path/filepath"
	"slices"

	"github.com/quire-mq/quire/internal/disk"
)

const (
	// A segment's header has a mark. Each group begins with that mark and the size of its records.
	markStart, markEnd = 14, 22
	firstGroup         = 512
	groupHeaderSize    = 28

	// A Raft log has two headers, a block each, and then records. Each of those begins with its size and the file's magic.
	raftLog, raftMagic = "raft.log", "QLOG"
	firstRecord        = 2 * disk.Block
	// A header has the end of the records that are synced.
	headerEndAt, headerSize = 14, 26
)

// A lastWrite is a range of a file's bytes.
type lastWrite struct {
	path       string
	start, end int
}

// DamageLastWrite inverts some bits of what a node wrote last, so that the write looks as if it had never been
// finished. It returns what shows that it has.
func DamageLastWrite(fs disk.FS, dir string, bits int, random *rand.Rand) (string, error) {
	names, err := fs.List(dir)
	if err != nil {
		return "", err
	}
	var last lastWrite
	if slices.Contains(names, raftLog) {
		last, err = lastAppend(fs, filepath.Join(dir, raftLog), random)
	} else {
		last, err = lastGroup(fs, dir, names)
	}
	if err != nil {
		return "", err
	}
	flipped := make(map[int]bool)
	for len(flipped) < bits {
		bit := 8*last.start + random.IntN(8*(last.end-last.start))
		if flipped[bit] {
			continue
		}
		flipped[bit] = true
		if err := flipBit(fs, last.path, int64(bit/8), bit%8); err != nil {
			return "", err
		}
	}
	return fmt.Sprintf("bits changed in bytes %d to %d of %s: %d", last.start, last.end, filepath.Base(last.path), bits), nil
}

// lastAppend finds a Raft log's last record or, one time in four, the header that was written after it.
func lastAppend(fs disk.FS, path string, random *rand.Rand) (last lastWrite, err error) {
	content, err := disk.ReadFile(fs, path)
	if err != nil {
		return last, err
	}
	for at := firstRecord; at+4 < len(content) && bytes.HasPrefix(content[at+4:], []byte(raftMagic)); at = last.end {
		last = lastWrite{path, at, min(at+4+int(binary.BigEndian.Uint32(content[at:])), len(content))}
	}
	if last.path == "" {
		return last, fmt.Errorf("%s has no record", path)
	}
	// The first record is synced before the file has its name, so it never looks unfinished.
	if last.start > firstRecord && random.IntN(4) > 0 {
		return last, nil
	}
	newer := 0
	if binary.BigEndian.Uint64(content[disk.Block+headerEndAt:]) > binary.BigEndian.Uint64(content[headerEndAt:]) {
		newer = disk.Block
	}
	return lastWrite{path, newer, newer + headerSize}, nil
}

// lastGroup finds the journal's last group that has records. Segments are named so that they sort by age.
func lastGroup(fs disk.FS, dir string, names []string) (last lastWrite, err error) {
	for _, name := range slices.Backward(names) {
		if filepath.Ext(name) != ".segment" {
			continue
		}
		path := filepath.Join(dir, name)
		content, err := disk.ReadFile(fs, path)
		if err != nil {
			return last, err
		}
		for at := firstGroup; at+groupHeaderSize <= len(content); {
			mark := content[markStart:markEnd]
			if binary.BigEndian.Uint64(mark) == 0 || !bytes.HasPrefix(content[at:], mark) {
				break
			}
			end := at + groupHeaderSize + int(binary.BigEndian.Uint32(content[at+len(mark):]))
			if end > at+groupHeaderSize {
				last = lastWrite{path, at, min(end, len(content))}
			}
			at = end
		}
		if last.path != "" {
			return last, nil
		}
	}
	return last, errors.New("the bookie has written nothing")
}

func flipBit(fs disk.FS, path string, at int64, bit int) (err error) {
	file, err := fs.Open(path)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	before, after := make([]byte, 1), make([]byte, 1)
	if _, err := file.ReadAt(before, at); err != nil {
		return err
	}
	if _, err := file.WriteAt([]byte{before[0] ^ 1<<bit}, at); err != nil {
		return err
	}
	if _, err := file.ReadAt(after, at); err != nil || after[0] == before[0] {
		return errors.Join(err, errors.New("no change can be seen"))
	}
	return file.Sync()
}

// Contents holds the checksums of a directory's files, by name.
type Contents map[string]uint32

// Read returns a directory's contents.
func Read(fs disk.FS, dir string) (Contents, error) {
	names, err := fs.List(dir)
	if err != nil {
		return nil, err
	}
	contents := make(Contents)
	for _, name := range names {
		data, err := disk.ReadFile(fs, filepath.Join(dir, name))
		if err != nil {
			return nil, err
		}
		contents[name] = crc32.ChecksumIEEE(data)
	}
	return contents, nil
}

// LostIn says how much of some contents an older copy lacks. It is an error if that is nothing.
func (c Contents) LostIn(old Contents) (string, error) {
	lost := 0
	for name, sum := range c {
		if oldSum, ok := old[name]; !ok || oldSum != sum {
			lost++
		}
	}
	if lost == 0 {
		return "", errors.New("the old copy lacks nothing")
	}
	return fmt.Sprintf("%d of its %d files have gone, or gone back", lost, len(c)), nil
}
