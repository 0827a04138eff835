//go:build upgrade

package upgrade

import (
	"context"
	"errors"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/testkit"
	"github.com/quire-mq/quire/internal/tlsconn"
)

// Only the release can store such tokens and header keys.
func TestWhatOnlyTheReleaseAllowedStaysUsable(t *testing.T) {
	release := buildRelease(t)
	build := procs.Build(t)
	c := &cluster{Cluster: release.NewAllInOne(t).Secure().Start(), t: t, release: release, build: build}
	c.client = c.Client()

	c.run(release, "token create shop --produce orders")
	c.run(release, "topic create orders")
	c.run(release, "queue create jobs --topic orders --max-attempts 1")
	c.command(release, "produce orders --header caf\xe9=1").Input("lamp\n").Output()
	for _, right := range [][]string{{"orders"}, {"orders", "billing*"}} {
		_, err := c.client.CreateToken(t.Context(), "exact", client.TokenSettings{Produce: right})
		if !errors.Is(err, client.ErrInvalid) {
			t.Errorf("a broker of the release answers %v to a right on %q", err, right)
		}
	}

	c.Brokers[0].Binary = build
	c.restart(c.Brokers[0], syscall.SIGTERM)
	if list := c.run(build, "token list"); !strings.Contains(list, " orders* ") || strings.Contains(list, "exact") {
		t.Errorf("the tokens are\n%s", list)
	}
	c.checkStoredHeaderKey()
}

func (c *cluster) checkStoredHeaderKey() {
	ctx, cfg := c.t.Context(), c.ClientConfig()
	pool := rpc.NewPool(tlsconn.Dial(nil, cfg.TLS), testkit.Timeout)
	defer pool.Close()
	pool.OnConnect("authenticate", &brokerapi.BrokerAuthenticateArgs{Token: cfg.Token})
	received, err := brokerapi.NewBrokerClient(pool.Conn(c.Brokers[0].Addr)).Receive(ctx,
		&brokerapi.FetchRequest{Positions: []*brokerapi.Position{{Topic: "orders"}}})
	c.check(err)
	if key := received[0].Messages[0].Message.Headers[0].Key; key != "caf?" {
		c.t.Errorf("receive gives the key %q", key)
	}
	printed := c.run(c.build, "consume orders --until-end --json")
	if !strings.Contains(printed, `"key_base64":"Y2Fm6Q=="`) {
		c.t.Errorf("consume prints %s", printed)
	}

	(&load{cluster: c}).background(func() error {
		return c.client.Work(ctx, "jobs", client.WorkerConfig{}, func(_ context.Context, job client.Job) error {
			if !slices.ContainsFunc(job.Headers, func(h client.Header) bool { return h.Key == "caf?" }) {
				c.t.Errorf("the job has the headers %q", job.Headers)
			}
			return errors.New("it fails")
		})
	})
	c.Brokers[0].Await("the job is dead-lettered", func() bool {
		return strings.Contains(c.run(c.build, "consume jobs.dead --until-end --json"), `"key":"caf?"`)
	})
}
