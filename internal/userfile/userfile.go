// Package userfile reads and writes the files that people edit and keep themselves: settings, certificates, tokens and
// backups. A server's own files go through package disk.
package userfile

import (
	"cmp"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/quire-mq/quire/internal/units"
)

// Decode drops a byte-order mark, and converts UTF-16 that has one to UTF-8, with U+FFFD for each broken character.
// Any other bytes pass through unchanged.
func Decode(in io.Reader) io.Reader {
	return transform.NewReader(in, unicode.BOMOverride(transform.Nop))
}

var newlines = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// ReadText returns a file's decoded text, with LF for every kind of line end. The limit keeps a path that was given by
// mistake from being read into memory whole. Any error is an *fs.PathError.
func ReadText(path string, limit units.Size) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer func() { _ = file.Close() }()
	data, err := io.ReadAll(io.LimitReader(Decode(file), int64(limit)+1))
	if len(data) > int(limit) {
		return "", &fs.PathError{Op: "read", Path: path, Err: fmt.Errorf("it is over the limit of %s", limit)}
	}
	return newlines.Replace(string(data)), err
}

// Replace leaves path with either its old contents or the new, whatever fails and whoever is reading it. A user's
// directory has no lock, so the temporary file has a random name.
func Replace(path string, data []byte, mode fs.FileMode) error {
	file, err := os.CreateTemp(filepath.Dir(path), ".quire-*")
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(file.Name()) }()
	_, err = file.Write(data)
	if err == nil && mode != Private {
		err = file.Chmod(mode)
	}
	if err := cmp.Or(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	return os.Rename(file.Name(), path)
}

// Private is the mode of a file that only its owner may read. A temporary file begins with it.
const Private fs.FileMode = 0o600
