package e2e

import (
	"context"
	"net"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/testkit"
)

func TestAServerOutlastsAFloodOfConnectionsAndAShortageOfDescriptors(t *testing.T) {
	t.Parallel()
	const (
		descriptors = 128
		// A round fills several segments.
		round   = 40
		waiting = "waiting for file descriptors"
	)
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	c := newServer(t).Start()
	server := c.Brokers[0]
	limit := func(n uint64) {
		t.Helper()
		check(unix.Prlimit(server.Pid(), unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: n, Max: descriptors}, nil))
	}
	c.Command(t, "topic", "create", "orders").Output()
	ctx, cancel := context.WithTimeout(t.Context(), testkit.Timeout)
	defer cancel()
	cl, err := client.New(c.ClientConfig())
	check(err)
	defer cl.Close()
	producer, err := cl.NewProducer(ctx, "orders", client.ProducerConfig{Compression: client.CompressionNone})
	check(err)
	send := func() {
		t.Helper()
		for range round {
			check(producer.SendAsync(ctx, client.Message{Value: make([]byte, 100<<10)}, nil))
		}
	}
	send()
	check(producer.Flush(ctx))

	limit(descriptors)
	for range descriptors {
		for _, addr := range []string{server.Addr, server.HTTP} {
			conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
			check(err)
			t.Cleanup(func() { _ = conn.Close() })
		}
	}
	send()
	check(producer.Flush(ctx))
	server.AwaitReady()
	if strings.Contains(server.Stderr(), waiting) {
		t.Fatal("connections took the descriptors that storage needed")
	}

	// With a limit of 0 the server can open nothing, as when the whole machine has run out.
	limit(0)
	send()
	server.Await("it waits", func() bool { return strings.Contains(server.Stderr(), waiting) })
	limit(descriptors)
	check(producer.Close(ctx))
	c.Command(t, "cluster", "status", "--wait").Output()
	if got := strings.Count(c.Command(t, "consume", "orders", "--until-end").Output(), "\n"); got != 3*round {
		t.Errorf("the topic has %d messages, want %d", got, 3*round)
	}
}
