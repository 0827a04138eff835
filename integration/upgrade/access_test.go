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
	"github.com/quire-mq/quire/internal/tlsconn"
)

// Only the release can store such tokens and header keys.
func TestWhatOnlyTheReleaseAllowedStaysUsable(t *testing.T) {
	release := buildRelease(t)
	build, err := procs.Build(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	r := &rig{Cluster: release.NewAllInOne(t).Secure().Start(), t: t, release: release, build: build}
	r.client, err = client.New(r.ClientConfig())
	r.check(err)
	t.Cleanup(r.client.Close)

	r.run(release, "token create shop --produce orders")
	r.run(release, "topic create orders")
	r.run(release, "queue create jobs --topic orders --max-attempts 1")
	r.command(release, "produce orders --header caf\xe9=1").Input("lamp\n").Output()
	for _, right := range [][]string{{"orders"}, {"orders", "billing*"}} {
		_, err := r.client.CreateToken(t.Context(), "exact", client.TokenSettings{Produce: right})
		if !errors.Is(err, client.ErrInvalid) {
			t.Errorf("a broker of the release answers %v to a right on %q", err, right)
		}
	}

	r.Brokers[0].Binary = build
	r.restart(r.Brokers[0], syscall.SIGTERM)
	if list := r.run(build, "token list"); !strings.Contains(list, " orders* ") || strings.Contains(list, "exact") {
		t.Errorf("the tokens are\n%s", list)
	}
	r.checkStoredHeaderKey()
}

func (r *rig) checkStoredHeaderKey() {
	ctx, cfg := r.t.Context(), r.ClientConfig()
	pool := rpc.NewPool(tlsconn.Dial(nil, cfg.TLS), procs.Patience)
	defer pool.Close()
	pool.OnConnect("authenticate", &brokerapi.BrokerAuthenticateArgs{Token: cfg.Token})
	received, err := brokerapi.NewBrokerClient(pool.Conn(r.Brokers[0].Addr)).Receive(ctx,
		&brokerapi.FetchRequest{Positions: []*brokerapi.Position{{Topic: "orders"}}})
	r.check(err)
	if key := received[0].Messages[0].Message.Headers[0].Key; key != "caf?" {
		r.t.Errorf("receive gives the key %q", key)
	}
	printed := r.run(r.build, "consume orders --until-end --json")
	if !strings.Contains(printed, `"key_base64":"Y2Fm6Q=="`) {
		r.t.Errorf("consume prints %s", printed)
	}

	(&load{rig: r}).keep(func() error {
		return r.client.Work(ctx, "jobs", client.WorkerConfig{}, func(_ context.Context, job client.Job) error {
			if !slices.ContainsFunc(job.Headers, func(h client.Header) bool { return h.Key == "caf?" }) {
				r.t.Errorf("the job has the headers %q", job.Headers)
			}
			return errors.New("it fails")
		})
	})
	r.Brokers[0].Await("the job is dead-lettered", func() bool {
		return strings.Contains(r.run(r.build, "consume jobs.dead --until-end --json"), `"key":"caf?"`)
	})
}
