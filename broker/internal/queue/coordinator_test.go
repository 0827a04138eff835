package queue

import (
	"context"
	"log/slog"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/quire-mq/quire/broker/internal/queue/internal/dispatch"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/metastore"
)

// A watched context tells when it is first waited on, by which time a proposal is queued.
type watched struct {
	context.Context
	waiting func()
}

func (w watched) Done() <-chan struct{} {
	w.waiting()
	return w.Context.Done()
}

func TestAnotherCommandsRefusalDeposesNoCoordinator(t *testing.T) {
	store, err := metastore.Start(t.Context(), metastore.Config{Dir: t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = store.Close() }()
	pool := rpc.NewPool(new(net.Dialer).DialContext, time.Minute)
	defer pool.Close()
	mirror := meta.NewMirror(meta.NewClient(pool, []string{store.Addr()}, ""))
	c := &coordinator{service: &Service{Mirror: mirror, Logger: slog.New(slog.DiscardHandler)}}

	var queued, running sync.WaitGroup
	defer running.Wait()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	queued.Add(2)
	// The metastore refuses the whole batch for a command that it does not take.
	running.Go(func() {
		_, _ = mirror.Propose(watched{ctx, sync.OnceFunc(queued.Done)}, &metaapi.Command{MarkDead: &metaapi.MarkDead{}})
	})
	running.Go(func() {
		queued.Wait()
		_ = mirror.Run(ctx, func(*meta.State, *metaapi.Update) {})
	})
	err = c.propose(watched{ctx, sync.OnceFunc(queued.Done)}, &metaapi.AdvanceQueue{Claim: &metaapi.Claim{Topic: 1}})
	if !meta.Refused(err, metaapi.Code_STALE_EPOCH) {
		t.Errorf("it gave up with %v, before its own answer", err)
	}
}

func TestTheTimeBeforeAQueuesFirstLeaseIsNoPause(t *testing.T) {
	c := &coordinator{dispatcher: new(dispatch.Dispatcher), expiryChecked: time.Now()}
	leasedAt := c.expiryChecked.Add(time.Minute)
	c.serveWaiters(leasedAt)
	if c.missedChecks(leasedAt.Add(expiryInterval)) || !c.missedChecks(leasedAt.Add(2*stallTime)) {
		t.Error("only a gap after the lease is a pause")
	}
}
