//go:build containers

package containers

import (
	"context"
	"errors"
	"flag"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
	"github.com/quire-mq/quire/integration/chaos/internal/nemesis"
)

var image = flag.String("image", "quire:local", "the image to test")

// A counter shows only that a rule matched. This shows that the packets are gone.
func TestCutHoldsThroughRestartAndCloseLeavesNothing(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	ctx, stop := signal.NotifyContext(t.Context(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	c, err := Start(ctx, *image)
	must(err)
	defer func() { must(c.Close()) }()

	broker := c.nodes[len(c.nodes)-1]
	await := func(try func(context.Context) error) {
		t.Helper()
		must(history.Retry(ctx, time.Minute, try))
	}
	ready := func(ctx context.Context) error { return c.Ready(ctx, broker.Node) }
	connect := func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		conn, err := c.dial(ctx, "tcp", broker.Addr)
		if err != nil {
			return err
		}
		return conn.Close()
	}
	inject := func(fault nemesis.Fault) nemesis.Effect {
		t.Helper()
		fault.Nodes = []nemesis.Node{broker.Node}
		effect, err := c.Inject(ctx, fault)
		must(err)
		return effect
	}

	await(ready)
	await(connect)
	cut := inject(nemesis.Fault{Kind: nemesis.Partition, Clients: true})
	if evidence, err := cut.Confirm(ctx); err == nil {
		t.Fatalf("a cut that no packet has met is confirmed: %s", evidence)
	}
	for range 2 {
		if connect(ctx) == nil {
			t.Fatal("a client got through the cut")
		}
		_, err = cut.Confirm(ctx)
		must(err)
		must(inject(nemesis.Fault{Kind: nemesis.Kill}).Heal(ctx))
		await(ready)
	}
	must(cut.Heal(ctx))
	await(connect)

	// Idle brokers do not talk to each other.
	quiet := inject(nemesis.Fault{Kind: nemesis.Partial, Peers: []nemesis.Node{c.nodes[len(c.nodes)-2].Node}})
	await(func(ctx context.Context) error {
		_, err := quiet.Confirm(ctx)
		return err
	})

	inject(nemesis.Fault{Kind: nemesis.Pause})
	must(c.Close())
	for _, list := range []string{"ps --all", "network ls"} {
		left, err := docker(ctx, append(strings.Fields(list), "--quiet", "--filter", "name="+c.name)...)
		must(err)
		if left != "" {
			t.Errorf("docker %s shows %s", list, left)
		}
	}
	if _, err := os.Stat(c.dir); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("%s is left: %v", c.dir, err)
	}
}
