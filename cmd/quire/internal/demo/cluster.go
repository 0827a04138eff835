package demo

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"

	"github.com/quire-mq/quire/internal/spawn"
)

// A cluster is a temporary directory, and the servers that run in it as processes of this same binary.
type cluster struct {
	binary, dir string
	// detached servers outlive this process and its terminal.
	detached bool
	// fail is told of a server that ends by itself.
	fail context.CancelCauseFunc

	metastore []string
	servers   []*server
	ports     []io.Closer
}

type server struct {
	role, addr string
	process    *os.Process
	killed     atomic.Bool
	ended      chan struct{}
}

func newCluster(detached bool, fail context.CancelCauseFunc) (*cluster, error) {
	binary, err := os.Executable()
	if err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp("", "quire-demo-")
	if err != nil {
		return nil, fmt.Errorf("cannot make a temporary directory: %w", err)
	}
	return &cluster{binary: binary, dir: dir, detached: detached, fail: fail}, nil
}

func (c *cluster) reserve() (string, error) {
	addr, lock, err := spawn.ReserveAddr()
	if err == nil {
		c.ports = append(c.ports, lock)
	}
	return addr, err
}

func (c *cluster) addMetastore(nodes int) error {
	var peers []string
	for i := range nodes {
		addr, err := c.reserve()
		if err != nil {
			return err
		}
		c.metastore = append(c.metastore, addr)
		peers = append(peers, fmt.Sprintf("m%d=%s", i+1, addr))
	}
	for i, addr := range c.metastore {
		// A short grace lets the cluster heal while someone is still watching.
		flags := []string{"--id", fmt.Sprint("m", i+1), "--peers", strings.Join(peers, ","), "--repair-grace", "2s"}
		if err := c.start("metastore", addr, flags...); err != nil {
			return err
		}
	}
	return nil
}

// add starts a broker or a bookie for each role named.
func (c *cluster) add(roles ...string) error {
	for _, role := range roles {
		addr, err := c.reserve()
		if err != nil {
			return err
		}
		flags := []string{"--metastore", strings.Join(c.metastore, ",")}
		if role == "bookie" {
			flags = append(flags, "--segment-size", "4MiB")
		}
		if err := c.start(role, addr, flags...); err != nil {
			return err
		}
	}
	return nil
}

func (c *cluster) start(role, addr string, flags ...string) error {
	http, err := c.reserve()
	if err != nil {
		return err
	}
	path := filepath.Join(c.dir, fmt.Sprint(len(c.servers)+1, "-", role))
	if role != "broker" {
		flags = append(flags, "--data", path)
	}
	log, err := os.Create(path + ".log")
	if err != nil {
		return err
	}
	defer func() { _ = log.Close() }()

	cmd := exec.Command(c.binary, append([]string{"serve", role, "--listen", addr, "--http", http}, flags...)...)
	// The user's variables are meant for their own servers.
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "QUIRE_") })
	cmd.Stderr = log
	cmd.SysProcAttr = spawn.DieWithParent()
	if c.detached {
		cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	s := &server{role: role, addr: addr, process: cmd.Process, ended: make(chan struct{})}
	c.servers = append(c.servers, s)
	go func() {
		defer close(s.ended)
		_ = cmd.Wait()
		if !s.killed.Load() {
			c.fail(fmt.Errorf("the %s at %s ended (%v): %s", role, addr, cmd.ProcessState, lastLine(log.Name())))
		}
	}()
	return nil
}

func lastLine(path string) []byte {
	text, _ := os.ReadFile(path)
	text = bytes.TrimSpace(text)
	return text[bytes.LastIndexByte(text, '\n')+1:]
}

func (c *cluster) running() []*server {
	return slices.DeleteFunc(slices.Clone(c.servers), func(s *server) bool { return s.killed.Load() })
}

// addrs lists the running servers of one role, oldest first.
func (c *cluster) addrs(role string) (addrs []string) {
	for _, s := range c.running() {
		if s.role == role {
			addrs = append(addrs, s.addr)
		}
	}
	return addrs
}

func (c *cluster) kill(addr string) error {
	i := slices.IndexFunc(c.servers, func(s *server) bool { return s.addr == addr })
	if i < 0 {
		return fmt.Errorf("no server of the demo's is at %q", addr)
	}
	return c.servers[i].kill()
}

func (s *server) kill() error {
	s.killed.Store(true)
	if err := s.process.Kill(); err != nil && !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	<-s.ended
	return nil
}

// remove ends every server and deletes their files.
func (c *cluster) remove() error {
	var errs []error
	for _, s := range c.servers {
		errs = append(errs, s.kill())
	}
	for _, lock := range c.ports {
		errs = append(errs, lock.Close())
	}
	return errors.Join(append(errs, os.RemoveAll(c.dir))...)
}
