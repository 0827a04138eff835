// Package stdio lets a command wait on its standard input and output and still stop when told to. Those files are
// shared with other processes, so they cannot be made non-blocking and given deadlines, as Go's own are.
package stdio

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// pollMillis is how long a wait may outlast its context.
const pollMillis = 50

// NewReader returns a reader of f that fails once ctx has ended, even while it is waiting for input.
func NewReader(ctx context.Context, f *os.File) io.Reader { return contextFile{ctx, f} }

type contextFile struct {
	ctx  context.Context
	file *os.File
}

func (f contextFile) Read(p []byte) (int, error) {
	await(f.ctx, f.file, unix.POLLIN)
	if f.ctx.Err() != nil {
		return 0, context.Cause(f.ctx)
	}
	return f.file.Read(p)
}

// NewWriter returns a writer to f that fails once ctx has ended, even while it is waiting for room. A write that has
// begun is finished: see NonblockingSize.
func NewWriter(ctx context.Context, f *os.File) io.Writer { return contextFile{ctx, f} }

func (f contextFile) Write(p []byte) (int, error) {
	await(f.ctx, f.file, unix.POLLOUT)
	if f.ctx.Err() != nil {
		return 0, f.ctx.Err()
	}
	return f.file.Write(p)
}

// NonblockingSize returns how much a pipe or socket that has any room will take without blocking. It returns 0 for
// other files, which no reader holds up.
func NonblockingSize(f *os.File) int {
	if info, err := f.Stat(); err != nil || info.Mode()&(fs.ModeNamedPipe|fs.ModeSocket) == 0 {
		return 0
	}
	if runtime.GOOS == "linux" {
		return 4096
	}
	return 512 // The least PIPE_BUF that POSIX allows.
}

// IsClosed reports whether f, which is being written to, has lost its reader, as it does under head.
func IsClosed(f *os.File) bool {
	fds := []unix.PollFd{{Fd: int32(f.Fd())}}
	_, err := unix.Poll(fds, 0)
	return err == nil && fds[0].Revents&(unix.POLLERR|unix.POLLHUP) != 0
}

// AwaitClosed waits until f, a pipe being written to, has lost its reader. It returns false if ctx ends first, or if f
// is not a pipe.
func AwaitClosed(ctx context.Context, f *os.File) bool {
	if info, err := f.Stat(); err != nil || info.Mode()&fs.ModeNamedPipe == 0 {
		return false
	}
	return await(ctx, f, 0)&(unix.POLLERR|unix.POLLHUP) != 0
}

// await returns the events that have come, or none if ctx has ended or f cannot be polled.
func await(ctx context.Context, f *os.File, events int16) int16 {
	fds := []unix.PollFd{{Fd: int32(f.Fd()), Events: events}}
	for ctx.Err() == nil {
		if n, err := unix.Poll(fds, pollMillis); n > 0 || err != nil && !errors.Is(err, unix.EINTR) {
			break
		}
	}
	return fds[0].Revents
}
