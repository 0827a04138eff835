package client_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/testcluster"
)

// An idleFollower is a reader or a worker whose long poll is being held.
type idleFollower struct {
	handled recorder[[]byte]
	// calls counts its calls since the first keepalive, and keepalives those that it has had.
	calls, keepalives atomic.Int64
	// leases counts its calls for jobs that have had no answer.
	leases atomic.Int64
	stop   func()
}

func (f *fixture) startIdle(follow follower, cfg client.Config) *idleFollower {
	f.t.Helper()
	idle := new(idleFollower)
	f.setTap(func(fr *frame) {
		switch {
		case fr.isReply(""):
			idle.keepalives.Add(1)
		case !fr.reply && idle.keepalives.Load() > 0:
			idle.calls.Add(1)
		}
		if fr.isCall("lease") {
			idle.leases.Add(1)
		} else if fr.isReply("lease") {
			idle.leases.Add(-1)
		}
	})
	c := f.connect(cfg)
	ctx, cancel := context.WithCancel(f.ctx)
	var running sync.WaitGroup
	running.Go(func() {
		if err := follow(ctx, f, c, func(error) {}, idle.handled.add); ctx.Err() == nil {
			f.t.Errorf("it ended with %v", err)
		}
	})
	idle.stop = func() { cancel(); running.Wait() }
	f.t.Cleanup(idle.stop)
	f.until("a keepalive", func() bool { return idle.keepalives.Load() > 0 })
	return idle
}

// wantHandledSoon allows less time than it takes for a hold to end, or for a silent connection to be dropped.
func (f *fixture) wantHandledSoon(idle *idleFollower, since time.Time) {
	f.t.Helper()
	f.until("the message", func() bool { return len(idle.handled.all()) > 0 || time.Since(since) > 9*time.Second })
	if len(idle.handled.all()) == 0 {
		f.t.Fatal("the message has not been handled")
	}
}

var idleFollowers = map[string]follower{"reader": reading, "worker": working}

func TestAnIdleReaderOrWorkerMakesNoCallsAndFollowsAResize(t *testing.T) {
	t.Parallel()
	for name, follow := range idleFollowers {
		t.Run(name, func(t *testing.T) {
			f := setUp(t, 1)
			idle := f.startIdle(follow, client.Config{Timeout: shortTimeout})
			f.until("another keepalive", func() bool { return idle.keepalives.Load() > 1 })
			// A reader checks once for a resize that came before its poll, by asking both brokers.
			if calls := idle.calls.Load(); calls > 2 {
				t.Errorf("it has made %d calls", calls)
			}
			f.resizeTo(2)
			f.fill(1, "v")
			f.wantHandledSoon(idle, time.Now())
		})
	}
}

func TestAWorkerThatStopsHasItsHeldCallAnswered(t *testing.T) {
	f := setUp(t, 1)
	idle := f.startIdle(working, client.Config{})
	if idle.stop(); idle.leases.Load() != 0 {
		t.Error("it gave up on its call")
	}
}

func TestAnIdleReaderOrWorkerLeavesABrokerThatFails(t *testing.T) {
	t.Parallel()
	for fault, fail := range map[string]func(*testcluster.Cluster, *testcluster.Node){
		"frozen":       (*testcluster.Cluster).Freeze,
		"disconnected": func(c *testcluster.Cluster, n *testcluster.Node) { c.Cut(n, c.Nodes()...) },
	} {
		for name, follow := range idleFollowers {
			t.Run(fault+" "+name, func(t *testing.T) {
				t.Parallel()
				cluster := testcluster.Start(t, testcluster.Config{Brokers: 2, ShortTimeouts: true})
				ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
				t.Cleanup(cancel)
				f := &fixture{network: newNetwork(t), t: t, ctx: ctx, client: cluster.Client()}
				f.brokers = testcluster.Addrs(cluster.Brokers)
				created := f.create(topic, client.TopicSettings{})
				old := cluster.Owner(created, 0)
				idle := f.startIdle(follow, client.Config{})

				failedAt := time.Now()
				fail(cluster, old)
				f.client = cluster.Client(cluster.Owner(created, 0, old))
				f.fill(0, "v")
				f.wantHandledSoon(idle, failedAt)
				cluster.Net.Heal()
			})
		}
	}
}
