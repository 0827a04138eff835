package journal

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/quire-mq/quire/internal/disk"
)

func (o *Options) path(name string) string { return filepath.Join(o.Dir, name) }

func (o *Options) pathOf(number int64, suffix string) string {
	return o.path(fmt.Sprintf("%012d%s", number, suffix))
}

// numberOf undoes pathOf, for a file's name.
func numberOf(name, suffix string) (int64, bool) {
	digits, ok := strings.CutSuffix(name, suffix)
	number, err := strconv.ParseInt(digits, 10, 64)
	return number, ok && err == nil && number > 0
}

// withFile calls use with an open file.
func (o *Options) withFile(path string, use func(disk.File) error) error {
	file, err := o.readFS.Open(path)
	if err != nil {
		return err
	}
	// Whoever writes also syncs, so closing has nothing left to report.
	defer func() { _ = file.Close() }()
	return use(file)
}

func (o *Options) openOrCreate(path string) (disk.File, error) {
	file, err := o.FS.Open(path)
	if isMissing(err) {
		return o.FS.Create(path)
	}
	return file, err
}

// sizeOf counts a missing file as empty.
func (o *Options) sizeOf(path string) (int64, error) {
	file, err := o.FS.Open(path)
	if isMissing(err) {
		return 0, nil
	}
	if err != nil {
		return 0, err
	}
	defer func() { _ = file.Close() }()
	return file.Size()
}

// remove is content with a file that is missing.
func (o *Options) remove(path string) error {
	if err := o.FS.Remove(path); !isMissing(err) {
		return err
	}
	return nil
}

func isMissing(err error) bool { return errors.Is(err, fs.ErrNotExist) }
