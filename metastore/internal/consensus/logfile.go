package consensus

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"math/rand/v2"
	"path/filepath"
	"sync"
	"sync/atomic"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/versioned"
)

// The log file is two headers, a block each, and then records.
//
//	header:  wrapped(| salt: 8 | end: 8 |)
//	record:  | size: 4 | wrapped(| salt: 8 | position: 8 | payload |) |
//
// Each is wrapped by logFormat, which adds a checksum. A record is synced, then the older header is given the record's
// end and synced, and only then is the write acknowledged. So a bad record before that end is damage, and a bad record
// after it is a torn write that was never acknowledged. A bad header costs nothing, since records are read for as far
// as they are valid. Each file has a random salt, so bytes left by an older file cannot pass for a record.
const (
	logName      = "raft.log"
	recordsStart = 2 * disk.Block
	// growthBytes is how much space is allocated ahead of the records.
	growthBytes = 256 << 10
)

var logFormat = versioned.Format{Name: logName, Magic: [4]byte{'Q', 'L', 'O', 'G'}, Version: 2}

// A logFile appends records durably. It is not safe for concurrent use.
type logFile struct {
	reserve *reserve
	file    disk.File
	salt    uint64
	// end is where the next record goes, and size is how much is allocated.
	end, size int64
	// older says which of the two headers, 0 or 1, was written less recently. The next append overwrites that one.
	older int64
	// nameSynced is set once the file's name is known to be durable.
	nameSynced bool
}

// A logImage is what a log file was found to hold.
type logImage struct {
	payloads [][]byte
	// damaged is set if records that were acknowledged are missing from the end of payloads.
	damaged bool

	salt       uint64
	end, older int64
	// tail is the valid records that no header covers. They may be only in the page cache.
	tail []byte
}

// logLabel returns the salt and position with which each header and record begins.
func logLabel(salt uint64, position int64) []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, salt), uint64(position))
}

func wrapRecord(salt uint64, position int64, payload []byte) []byte {
	wrapped := logFormat.Wrap(append(logLabel(salt, position), payload...))
	return append(binary.BigEndian.AppendUint32(nil, uint32(len(wrapped))), wrapped...)
}

func parseLog(data []byte) (*logImage, error) {
	if len(data) < recordsStart {
		return nil, fmt.Errorf("%s %w: it has been cut short", logName, versioned.ErrDamaged)
	}
	image := &logImage{end: recordsStart}
	var synced int64
	headerSize := int64(len(logFormat.Wrap(logLabel(0, 0))))
	for i := range int64(2) {
		header, err := logFormat.Unwrap(data[i*disk.Block:][:headerSize])
		if errors.Is(err, versioned.ErrNewer) {
			return nil, err
		}
		if err != nil {
			continue
		}
		if end := int64(binary.BigEndian.Uint64(header[8:])); end > synced {
			image.salt, synced, image.older = binary.BigEndian.Uint64(header), end, 1-i
		}
	}
	for rest := data[image.end:]; len(rest) >= 4; rest = data[image.end:] {
		size := int64(binary.BigEndian.Uint32(rest))
		// A record that cannot be opened has no label either.
		labelled, _ := logFormat.Unwrap(rest[4:min(4+size, int64(len(rest)))])
		payload, ok := bytes.CutPrefix(labelled, logLabel(image.salt, image.end))
		if !ok {
			break
		}
		image.payloads = append(image.payloads, payload)
		image.end += 4 + size
	}
	if len(image.payloads) == 0 {
		return nil, fmt.Errorf("%s %w: its beginning cannot be read", logName, versioned.ErrDamaged)
	}
	image.damaged = image.end < synced
	image.tail = data[min(synced, image.end):image.end]
	return image, nil
}

// resumeLogFile opens an undamaged file to append to. The last process may have ended before a sync, or after one that
// failed, so what no header covers is written again.
func resumeLogFile(r *reserve, image *logImage) (*logFile, error) {
	file, err := r.fs.Open(filepath.Join(r.dir, logName))
	if err != nil {
		return nil, err
	}
	f := &logFile{reserve: r, file: file, salt: image.salt, older: image.older}
	f.end = image.end - int64(len(image.tail))
	f.size, err = file.Size()
	if err == nil {
		err = f.appendWrapped(image.tail)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return f, nil
}

// createLogFile replaces any log file with one that has the given records. After an error the old file is still in
// place. The new one's name is made durable by syncDirOnce.
func createLogFile(r *reserve, payloads ...[]byte) (*logFile, error) {
	f := &logFile{reserve: r, salt: rand.Uint64()}
	data := make([]byte, recordsStart)
	for _, payload := range payloads {
		data = append(data, wrapRecord(f.salt, int64(len(data)), payload)...)
	}
	f.end = int64(len(data))
	copy(data, f.header())
	copy(data[disk.Block:], f.header())

	path := filepath.Join(r.dir, logName)
	err := r.withSpace(disk.Block, func() (err error) {
		f.file, err = r.fs.Create(path + disk.TempSuffix)
		return err
	})
	if err != nil {
		return nil, err
	}
	err = f.write(data, 0)
	if err == nil {
		err = r.fs.Rename(path+disk.TempSuffix, path)
	}
	if err != nil {
		_, _ = f.file.Close(), r.fs.Remove(path+disk.TempSuffix)
		return nil, err
	}
	return f, nil
}

func (f *logFile) header() []byte { return logFormat.Wrap(logLabel(f.salt, f.end)) }

// syncDirOnce makes the file's name durable. No other step of an append needs a new file descriptor.
func (f *logFile) syncDirOnce() error {
	if f.nameSynced {
		return nil
	}
	err := f.reserve.fs.SyncDir(f.reserve.dir)
	f.nameSynced = err == nil
	return err
}

// append adds a record. After an error the file must not be appended to again.
func (f *logFile) append(payload []byte) error {
	return f.appendWrapped(wrapRecord(f.salt, f.end, payload))
}

// appendWrapped writes and syncs wrapped records, and then a header that covers them.
func (f *logFile) appendWrapped(records []byte) error {
	if err := f.write(records, f.end); err != nil {
		return err
	}
	f.end += int64(len(records))
	header := f.older
	f.older = 1 - header
	return f.write(f.header(), header*disk.Block)
}

func (f *logFile) write(data []byte, at int64) error {
	size := f.size
	if end := at + int64(len(data)); end > size {
		size = end + growthBytes
	}
	err := f.reserve.withSpace(size-f.size, func() error {
		if size > f.size {
			if err := f.file.Allocate(size); err != nil {
				return err
			}
		}
		_, err := f.file.WriteAt(data, at)
		return err
	})
	if err != nil {
		return err
	}
	f.size = size
	return f.file.Sync()
}

const (
	reserveName = "reserve"
	// reserveBytes is the reserve's size, apart from the room for a second snapshot.
	reserveBytes = 8 << 20
	// releaseBytes is added to each release, for what a file system needs beside the data.
	releaseBytes = 64 << 10
)

// A reserve is a file that holds space for the log and the snapshots, so that a node can go on when something else
// fills its disk. It must go on, since even deleting a topic takes a write.
type reserve struct {
	fs     disk.FS
	dir    string
	logger *slog.Logger
	// short is set while the disk has no room for the whole reserve.
	short atomic.Bool

	mu   sync.Mutex
	file disk.File
}

func openReserve(fsys disk.FS, dir string, logger *slog.Logger) (*reserve, error) {
	path := filepath.Join(dir, reserveName)
	file, err := fsys.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		file, err = fsys.Create(path)
	}
	return &reserve{fs: fsys, dir: dir, logger: logger, file: file}, err
}

// withSpace calls write, which needs the given number of bytes. While the disk is full, it releases some of the reserve
// and tries again. It releases only a little each time, since whatever filled the disk may take that space too.
func (r *reserve) withSpace(bytes int64, write func() error) error {
	for {
		err := write()
		if !disk.IsFull(err) || !r.release(bytes+releaseBytes) {
			return err
		}
	}
}

func (r *reserve) release(bytes int64) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.setShort(true)
	size, err := r.file.Size()
	return err == nil && size > 0 && r.file.Truncate(max(0, size-bytes)) == nil
}

// fill takes back as much of the reserve as the disk has room for.
func (r *reserve) fill(snapshotBytes int64) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	target := reserveBytes + snapshotBytes
	size, err := r.file.Size()
	if err != nil {
		return err
	}
	free, err := r.fs.Free(r.dir)
	if err != nil {
		return err
	}
	// The last few blocks are left for small files, which do not draw on the reserve.
	possible := min(target, size+max(0, free-releaseBytes))
	if possible > size {
		err = r.file.Allocate(possible)
	} else if possible < size {
		err = r.file.Truncate(possible)
	}
	if err != nil && !disk.IsFull(err) {
		return err
	}
	r.setShort(err != nil || possible < target)
	return nil
}

func (r *reserve) setShort(short bool) {
	switch was := r.short.Swap(short); {
	case short && !was:
		r.logger.Warn("the metastore's disk is full; it goes on in the space that it had reserved", "dir", r.dir)
	case was && !short:
		r.logger.Info("the metastore's disk has room again", "dir", r.dir)
	}
}
