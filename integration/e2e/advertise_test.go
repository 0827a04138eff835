package e2e

import (
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/quire-mq/quire/integration/internal/procs"
)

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
