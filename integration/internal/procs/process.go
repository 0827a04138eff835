// Package procs runs the quire binary for tests: servers as real processes,
// which can be killed and restarted, and client commands against them.
//
// Every process ends with its test, and every address is a loopback port that
// the test has reserved, so tests can run beside each other and beside a
// developer's own server.
package procs

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/spawn"
	"github.com/quire-mq/quire/internal/testkit"
)

// A Command is a process that has not been started. Set its input, output,
// directory or environment, then call Run or Start.
type Command struct {
	*exec.Cmd
	t testing.TB
}

// Command prepares a run in an empty directory. The process inherits none of
// the developer's environment.
func (b Binary) Command(tb testing.TB, args ...string) *Command {
	tb.Helper()
	cmd := exec.Command(string(b), args...)
	cmd.Dir = tb.TempDir()
	cmd.Env = []string{"GORACE=halt_on_error=1 atexit_sleep_ms=0"}
	cmd.SysProcAttr = spawn.DieWithParent()
	return &Command{Cmd: cmd, t: tb}
}

// Input sets the standard input.
func (c *Command) Input(text string) *Command {
	c.Stdin = strings.NewReader(text)
	return c
}

// Run runs the command to its end.
func (c *Command) Run() Result {
	c.t.Helper()
	return c.Start().Wait()
}

// Output runs the command, requires it to succeed and returns what it printed.
func (c *Command) Output() string {
	c.t.Helper()
	result := c.Run()
	if result.Code != 0 {
		c.t.Fatalf("%v: exit %d: %s", c.Args[1:], result.Code, result.Stderr)
	}
	return result.Stdout
}

// Start starts the command. If the test fails, it logs the standard error.
func (c *Command) Start() *Process {
	c.t.Helper()
	p := &Process{t: c.t, cmd: c.Cmd, done: make(chan struct{})}
	if c.Stdout == nil {
		c.Stdout = &p.stdout
	}
	c.Stderr = &p.stderr
	if err := c.Cmd.Start(); err != nil {
		c.t.Fatal(err)
	}
	go func() {
		defer close(p.done)
		_ = c.Wait() // The outcome is in ProcessState.
	}()
	c.t.Cleanup(func() {
		p.Kill()
		log := p.Stderr()
		if strings.Contains(log, "DATA RACE") {
			c.t.Errorf("%v has a data race", c.Args[1:])
		}
		if c.t.Failed() && log != "" {
			c.t.Logf("%v:\n%s", c.Args[1:], log)
		}
	})
	return p
}

// A Result is how a process ended. Code is -1 if a signal ended it.
type Result struct {
	Code           int
	Stdout, Stderr string
}

// A Process is a command that has been started.
type Process struct {
	t              testing.TB
	cmd            *exec.Cmd
	stdout, stderr output
	done           chan struct{}
}

// Pid returns the process's id.
func (p *Process) Pid() int { return p.cmd.Process.Pid }

// Stdout returns the standard output so far.
func (p *Process) Stdout() string { return p.stdout.String() }

// Stderr returns the standard error so far.
func (p *Process) Stderr() string { return p.stderr.String() }

// Exited reports whether the process has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// Signal sends a signal, unless the process has ended.
func (p *Process) Signal(signal os.Signal) {
	if err := p.cmd.Process.Signal(signal); err != nil && !errors.Is(err, os.ErrProcessDone) {
		p.t.Errorf("cannot signal %v: %v", p.cmd.Args[1:], err)
	}
}

// Kill ends the process with SIGKILL and waits until it is gone.
func (p *Process) Kill() {
	p.Signal(os.Kill)
	<-p.done
}

// Wait waits for the process to end.
func (p *Process) Wait() Result {
	p.t.Helper()
	select {
	case <-p.done:
	case <-time.After(testkit.Timeout):
		p.t.Fatalf("%v did not end", p.cmd.Args[1:])
	}
	return Result{Code: p.cmd.ProcessState.ExitCode(), Stdout: p.Stdout(), Stderr: p.Stderr()}
}

// Await polls a condition until it holds. It fails the test if the process ends
// first.
func (p *Process) Await(what string, holds func() bool) {
	p.t.Helper()
	testkit.Until(p.t, fmt.Sprintf("%s (%v)", what, p.cmd.Args[1:]), func() bool {
		began, exited := time.Now(), p.Exited()
		held := holds()
		if exited && !held {
			p.t.Fatalf("%v ended before %s", p.cmd.Args[1:], what)
		}
		if !held {
			// Many conditions run a command, and polling those without a rest would take a whole core.
			time.Sleep(min(4*time.Since(began), 200*time.Millisecond))
		}
		return held
	})
}

// output is a buffer that can be read while a process writes to it.
type output struct {
	mu     sync.Mutex
	buffer bytes.Buffer
}

func (o *output) Write(data []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.buffer.Write(data)
}

func (o *output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.buffer.String()
}
