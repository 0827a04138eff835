package e2e

import (
	"debug/elf"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/testkit"
)

// runFailing runs a server that must not last, with flags that override its own.
func runFailing(t *testing.T, n *procs.Node, flags ...string) procs.Result {
	t.Helper()
	n.Args = append(n.Args, flags...)
	n.Start()
	return n.Wait()
}

func TestServerRefusesWhatAnotherHolds(t *testing.T) {
	t.Parallel()
	first := quire.NewAllInOne(t).Start().Brokers[0]
	wantError(t, runFailing(t, quire.NewNode(t, ""), "--data", first.Dir), 1, first.Dir, "in use by another Quire server")
	wantError(t, runFailing(t, quire.NewNode(t, ""), "--listen", first.Addr), 1, first.Addr, "address already in use")
	wantError(t, runFailing(t, quire.NewNode(t, ""), "--http", first.HTTP), 1, first.HTTP, "address already in use")
	first.AwaitReady()

	first.Kill()
	nowhere := procs.ReserveAddr(t)
	wantError(t, runFailing(t, quire.NewNode(t, "bookie", "--metastore", nowhere), "--data", first.Dir), 1, first.Dir, "belongs to", "all-in-one")
	wantError(t, runFailing(t, quire.NewNode(t, "metastore", "--id", "a", "--peers", "a="+nowhere), "--data", first.Dir), 1, first.Dir, "belongs to", "all-in-one")
	wantError(t, runFailing(t, quire.NewNode(t, ""), "--data", filepath.Join(first.Dir, "bookie")), 1, "belongs to a bookie")

	foreign := quire.NewNode(t, "")
	write(t, filepath.Join(foreign.Dir, "thesis.tex"), "")
	wantError(t, runFailing(t, foreign), 1, "thesis.tex", "empty directory")
}

func TestBookieRefusesAnotherClustersDirectory(t *testing.T) {
	t.Parallel()
	ours, theirs := quire.NewCluster(t, 1, 1, 0), quire.NewCluster(t, 1, 1, 0)
	for _, n := range append(ours.Nodes(), theirs.Metastore...) {
		n.Start()
	}
	used := ours.Bookies[0]
	used.AwaitReady()
	theirs.Metastore[0].AwaitReady()
	wantError(t, runFailing(t, quire.NewNode(t, "bookie", "--metastore", ours.Metastore[0].Addr), "--data", used.Dir), 1, "in use")
	used.Kill()
	wantError(t, runFailing(t, theirs.Bookies[0], "--data", used.Dir), 1, "cluster")
}

func TestServerWithoutItsMetastoreIsAliveButNotReady(t *testing.T) {
	t.Parallel()
	for _, role := range []string{"broker", "bookie"} {
		n := quire.NewNode(t, role, "--metastore", procs.ReserveAddr(t))
		n.Start()
		n.Await("it is alive", func() bool {
			code, _ := n.Get("/healthz")
			return code == http.StatusOK
		})
		wantError(t, quire.Command(t, "health", "--http", n.HTTP).Run(), 1, n.HTTP, "not ready")
		checkStopsCleanly(t, []*procs.Node{n})
		wantError(t, quire.Command(t, "health", "--http", n.HTTP).Run(), 1, n.HTTP, "connection refused")
	}
}

func TestFlagBeatsVariableWhichBeatsFile(t *testing.T) {
	t.Parallel()
	n := quire.NewNode(t, "")
	unused := procs.ReserveAddr(t)
	config := filepath.Join(t.TempDir(), "quire.yaml")
	write(t, config, fmt.Sprintf("\ufeffdata: %s\r\nlisten: %s\r\nhttp: %s\r\n", n.Dir, unused, unused))
	cmd := quire.Command(t, "serve", "--listen", n.Addr)
	cmd.Env = append(cmd.Env, "QUIRE_CONFIG="+config, "QUIRE_LISTEN="+unused, "QUIRE_HTTP="+n.HTTP)
	n.Process = cmd.Start()
	n.AwaitReady()
	quire.Command(t, "topic", "list", "--brokers", n.Addr).Output()
	if _, err := os.Stat(filepath.Join(n.Dir, "bookie")); err != nil {
		t.Error(err)
	}

	write(t, config, "# Settings\ndta: here\n")
	wantError(t, runFailing(t, quire.NewNode(t, ""), "--config", config), 2, config, "line 2", `"dta"`)
}

func TestTildeInSettingsIsTheHomeDirectory(t *testing.T) {
	t.Parallel()
	n, home := quire.NewNode(t, ""), t.TempDir()
	write(t, filepath.Join(home, "quire.yaml"), "data: ~/kept\n")
	cmd := quire.Command(t, "serve", "--listen", n.Addr, "--http", n.HTTP)
	cmd.Env = append(cmd.Env, "HOME="+home, "QUIRE_CONFIG=~/quire.yaml")
	n.Process = cmd.Start()
	n.AwaitReady()
	if _, err := os.Stat(filepath.Join(home, "kept", "bookie")); err != nil {
		t.Error(err)
	}
}

func TestMetastoreListensWhereItsPeersExpectIt(t *testing.T) {
	t.Parallel()
	n := quire.NewNode(t, "metastore")
	n.Args = []string{"serve", "metastore", "--data", n.Dir, "--http", n.HTTP, "--id", "a", "--peers", "a=" + n.Addr}
	n.Start()
	bookie := quire.NewNode(t, "bookie", "--metastore", n.Addr)
	bookie.Start()
	bookie.AwaitReady()
}

func TestRubbishOnTheThriftPortHarmsNoOtherConnection(t *testing.T) {
	t.Parallel()
	c := quire.NewAllInOne(t).Start()
	c.Command(t, "topic", "create", "t").Output()
	c.Command(t, "produce", "t").Input("before\n").Output()
	consumer := c.Command(t, "consume", "t", "--count", "2").Start()
	consumer.Await("it has read", func() bool { return consumer.Stdout() != "" })

	for _, rubbish := range []string{"GET / HTTP/1.1\r\nHost: quire\r\n\r\n", "\x7f\xff\xff\xff", "\x00\x00\x00\x04junk"} {
		conn, err := net.Dial("tcp", c.Brokers[0].Addr)
		if err != nil {
			t.Fatal(err)
		}
		_ = conn.SetDeadline(time.Now().Add(testkit.Timeout))
		_, _ = io.WriteString(conn, rubbish)
		if _, err := conn.Read(make([]byte, 1)); os.IsTimeout(err) {
			t.Errorf("%q was neither answered nor cut off", rubbish)
		}
		_ = conn.Close()
	}

	c.Command(t, "produce", "t").Input("after\n").Output()
	wantText(t, consumer.Wait().Stdout, "before\nafter\n")
}

func TestBinaryFromMakeRunsAlone(t *testing.T) {
	t.Parallel()
	alone := procs.Binary(filepath.Join(t.TempDir(), "quire"))
	tool(t, "../..", "make", "build", "BINARY="+string(alone), "VERSION=v1.2.3-test")
	if runtime.GOOS == "linux" {
		f, err := elf.Open(string(alone))
		if err != nil {
			t.Fatal(err)
		}
		defer func() { _ = f.Close() }()
		if slices.ContainsFunc(f.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
			t.Error("the binary needs a dynamic linker")
		}
	}
	if checkout, _ := filepath.Abs("../.."); strings.Contains(read(t, string(alone)), checkout+"/cmd/") {
		t.Error("the binary names the checkout")
	}
	wantParts(t, alone.Command(t, "version").Output(), "v1.2.3-test")

	c := alone.NewAllInOne(t).Start()
	c.Command(t, "topic", "create", "t").Output()
	c.Command(t, "produce", "t").Input("hello\n").Output()
	wantText(t, c.Command(t, "consume", "t", "--until-end").Output(), "hello\n")
}

// relay makes one address lead to another, until the test ends.
func relay(t *testing.T, from, to string) {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", from)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	pipe := func(dst, src net.Conn) {
		_, _ = io.Copy(dst, src)
		_ = dst.Close()
	}
	go func() {
		for {
			in, err := listener.Accept()
			if err != nil {
				return
			}
			out, err := new(net.Dialer).DialContext(t.Context(), "tcp", to)
			if err != nil {
				_ = in.Close()
				continue
			}
			go pipe(in, out)
			go pipe(out, in)
		}
	}()
}

// A pod that has moved can call out at once, while DNS still gives its old address to others.
func TestABookieIsReadyOnlyOnceItsAdvertisedAddressLeadsToIt(t *testing.T) {
	t.Parallel()
	c := quire.NewCluster(t, 1, 1, 0)
	bookie, advertised := c.Bookies[0], procs.ReserveAddr(t)
	bookie.Args = append(bookie.Args, "--advertise", advertised)
	c.Metastore[0].Start()
	bookie.Start()

	var status int
	var reason string
	bookie.Await("it has joined", func() bool {
		status, reason = bookie.Get("/readyz")
		return status != 0 && !strings.Contains(reason, "waiting for the metastore") && !strings.Contains(reason, "starting")
	})
	if status != http.StatusServiceUnavailable || !strings.Contains(reason, advertised) {
		t.Fatalf("nothing can reach the bookie, and it answers %d %q", status, reason)
	}
	relay(t, advertised, bookie.Addr)
	bookie.AwaitReady()
}

// Kubernetes expands $(POD_IP):7650 without brackets.
func TestABrokerCanAdvertiseAnIPv6AddressWithoutBrackets(t *testing.T) {
	t.Parallel()
	c := quire.NewAllInOne(t)
	broker := c.Brokers[0]
	_, port, _ := net.SplitHostPort(broker.Addr)
	// This IPv6 address leads to IPv4's loopback, so the test needs no IPv6 network.
	broker.Args = append(broker.Args, "--advertise", "::ffff:127.0.0.1:"+port)
	c.Start()
	wantParts(t, c.Command(t, "cluster", "status").Output(), "[::ffff:127.0.0.1]:"+port)

	// Only the port that it listens on tells a port from the last group of an address.
	wantError(t, quire.Command(t, "serve", "--data", t.TempDir(), "--advertise", "::ffff:7f00:1").Run(), 2, "HOST:PORT")
}
