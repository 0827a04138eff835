package cli

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/spawn"
)

const (
	// keyVariableBytes is well within the 128 KiB that Linux allows a variable.
	keyVariableBytes = 64 << 10
	// strayWait bounds the wait for pipes that a command has left to its children.
	strayWait = time.Second
)

// An unfitError is no fault of a job's, and would fail every other job too.
type unfitError struct{ error }

// runJob runs a command for a job, and returns why it failed. If the lease ends
// first, it kills the command and its children, since another worker may have the job.
func runJob(lease context.Context, command []string, job client.Job) error {
	var complaint lastLine
	cmd := exec.CommandContext(lease, command[0], command[1:]...)
	cmd.Env, cmd.WaitDelay = jobEnvironment(job), strayWait
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(job.Value), os.Stdout, &complaint
	// A group of its own also keeps the terminal's interrupt from it.
	cmd.SysProcAttr = cmp.Or(spawn.DieWithParent(), new(syscall.SysProcAttr))
	cmd.SysProcAttr.Setpgid = true
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }

	switch err := cmd.Run(); {
	case cmd.ProcessState != nil && cmd.ProcessState.Success():
		return nil
	case lease.Err() != nil:
		return fmt.Errorf("%w, so the command was ended", context.Cause(lease))
	case cmd.ProcessState == nil:
		return unfitError{fmt.Errorf("cannot run the command: %w", err)}
	case outputClosed():
		return unfitError{errors.New("standard output is closed")}
	case complaint.String() != "":
		return fmt.Errorf("%w: %s", err, &complaint)
	default:
		return err
	}
}

// outputClosed reports whether standard output has lost its reader, as under head.
func outputClosed() bool {
	fds := []unix.PollFd{{Fd: int32(unix.Stdout)}}
	_, err := unix.Poll(fds, 0)
	return err == nil && fds[0].Revents&(unix.POLLERR|unix.POLLHUP) != 0
}

// jobEnvironment leaves unset a key that no variable can hold. Part of it would pass for another key.
func jobEnvironment(job client.Job) []string {
	env := slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "QUIRE_KEY=") })
	if len(job.Key) <= keyVariableBytes && !slices.Contains(job.Key, 0) {
		env = append(env, "QUIRE_KEY="+string(job.Key))
	} else {
		warnf("partition %d offset %d: QUIRE_KEY is unset, since the key has a NUL or is over 64KiB", job.Partition, job.Offset)
	}
	return append(env, "QUIRE_TOPIC="+job.Topic, fmt.Sprint("QUIRE_PARTITION=", job.Partition),
		fmt.Sprint("QUIRE_OFFSET=", job.Offset), fmt.Sprint("QUIRE_ATTEMPT=", job.Attempt))
}

// A lastLine passes a command's standard error on, and keeps the start of the last line that is not blank.
type lastLine struct{ ended, current string }

func (l *lastLine) Write(data []byte) (int, error) {
	_, _ = os.Stderr.Write(data) // A job does not fail for want of a log.
	for line := range bytes.Lines(data) {
		l.current += string(line[:min(len(line), limits.ReasonBytes-len(l.current))])
		if line[len(line)-1] == '\n' {
			l.ended, l.current = l.String(), ""
		}
	}
	return len(data), nil
}

func (l *lastLine) String() string { return cmp.Or(strings.TrimSpace(l.current), l.ended) }
