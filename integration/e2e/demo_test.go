package e2e

import (
	"errors"
	"net"
	"os"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/testkit"
)

// demo starts the demo with a temporary directory of its own.
func demo(t *testing.T, flags ...string) (p *procs.Process, tmp string) {
	t.Helper()
	cmd := quire.Command(t, append([]string{"demo"}, flags...)...)
	// The variable is for the user's own servers, and would stop any that read it.
	cmd.Env = append(cmd.Env, "TMPDIR="+cmd.Dir, "QUIRE_CONFIG=absent.yaml")
	return cmd.Start(), cmd.Dir
}

func wantEmpty(t *testing.T, dir string) {
	t.Helper()
	if entries, err := os.ReadDir(dir); err != nil || len(entries) > 0 {
		t.Errorf("%s holds %v (%v)", dir, entries, err)
	}
}

func TestDemoRunsEveryStepAndCleansUp(t *testing.T) {
	t.Parallel()
	p, tmp := demo(t)
	result := p.Wait()
	if result.Code != 0 || result.Stderr != "" {
		t.Fatalf("got %+v", result)
	}
	wantParts(t, result.Stdout, "Killed the broker", "Killed the bookie", "Added a broker", "once and in order", "removed its files")
	wantEmpty(t, tmp)
}

func TestInterruptedDemoCleansUpEvenIfToldToKeep(t *testing.T) {
	t.Parallel()
	p, tmp := demo(t, "--keep")
	// A killed demo could not end the servers that it has detached.
	t.Cleanup(func() { p.Signal(syscall.SIGINT); p.Wait() })
	p.Await("it is streaming", func() bool { return strings.Contains(p.Stdout(), "Streaming") })
	p.Signal(syscall.SIGINT)
	wantError(t, p.Wait(), 1, "interrupted")
	wantEmpty(t, tmp)
}

func TestKeptDemoRunsUntilStoppedAsItSays(t *testing.T) {
	t.Parallel()
	p, tmp := demo(t, "--keep")
	result := p.Wait()
	said := regexp.MustCompile(`(?s)(QUIRE_BROKERS=(\S+?),\S+)\n.*\n +(kill .*)\n`).FindStringSubmatch(result.Stdout)
	if result.Code != 0 || said == nil {
		t.Fatalf("got %+v", result)
	}
	variable, broker := said[1], said[2]
	stop := sync.OnceFunc(func() { tool(t, tmp, "sh", "-c", said[3]) })
	defer stop()

	consume := quire.Command(t, "consume", "demo", "--partition", "0", "--count", "1")
	consume.Env = append(consume.Env, variable)
	wantText(t, consume.Output(), "message 0 of partition 0\n")

	conn, err := net.Dial("tcp", broker)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = conn.Close() }()
	stop()
	if err := conn.SetReadDeadline(time.Now().Add(testkit.Timeout)); err != nil {
		t.Fatal(err)
	}
	if _, err := conn.Read(make([]byte, 1)); errors.Is(err, os.ErrDeadlineExceeded) {
		t.Error("the broker is still running")
	}
	wantEmpty(t, tmp)
}
