package disk

import (
	"errors"
	"io"
	"path/filepath"
)

// TempSuffix ends the name of a file that Replace has not finished. A crash may
// leave one behind.
const TempSuffix = ".tmp"

// Replace gives a file new contents, durably. After a crash it has either the
// old ones or the new. If the disk is full, it may be tried again.
func Replace(fsys FS, path string, data []byte) error {
	f, err := fsys.Create(path + TempSuffix)
	if err != nil {
		return err
	}
	if _, err = f.WriteAt(data, 0); err == nil {
		err = f.Sync()
	}
	if err := errors.Join(err, f.Close()); err != nil {
		if IsFull(err) {
			_ = fsys.Remove(path + TempSuffix) // It would hold what room there was.
		}
		return err
	}
	if err := fsys.Rename(path+TempSuffix, path); err != nil {
		return err
	}
	return fsys.SyncDir(filepath.Dir(path))
}

// ReadFile returns a file's contents.
func ReadFile(fsys FS, path string) ([]byte, error) {
	f, err := fsys.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	size, err := f.Size()
	if err != nil {
		return nil, err
	}
	data := make([]byte, size)
	_, err = io.ReadFull(io.NewSectionReader(f, 0, size), data)
	return data, err
}

// ReadRange returns size bytes of a file, or those that it has.
func ReadRange(file io.ReaderAt, at, size int64) ([]byte, error) {
	data := make([]byte, size)
	n, err := file.ReadAt(data, at)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	return data[:n], nil
}
