package client_test

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/testkit"
)

func TestRefusalsAreNotRetried(t *testing.T) {
	f := setUp(t, 1)
	c := f.connect(client.Config{Timeout: client.Forever})
	_, err := c.CreateTopic(f.ctx, "wide", client.TopicSettings{Replicas: 9})
	wantError(t, err, client.ErrNotEnoughBookies)
	status, err := c.ClusterStatus(f.ctx)
	f.check(err)
	wantError(t, c.Drain(f.ctx, status.Bookies[0].Address, nil), client.ErrNotEnoughBookies)
	_, err = c.PreviewForget(f.ctx, status.Bookies[0].Address)
	wantError(t, err, client.ErrInvalid)
}

func TestDrainOutlastsTheTimeoutAndCanBeCancelled(t *testing.T) {
	f := setUp(t, 1)
	from := f.brokers[0]
	f.check(f.client.MovePartition(f.ctx, topic, 0, from))
	draining := func() bool {
		status, err := f.client.ClusterStatus(f.ctx)
		f.check(err)
		return slices.ContainsFunc(status.Brokers, func(n client.NodeStatus) bool { return n.Draining })
	}

	var last client.DrainProgress
	pastTimeout, cancel := context.WithTimeout(f.ctx, shortTimeout)
	defer cancel()
	f.check(f.connect(client.Config{Timeout: shortTimeout}).Drain(f.ctx, from, func(p client.DrainProgress) {
		last = p
		<-pastTimeout.Done()
	}))
	if last.Role != "broker" || last.Address != from || last.Remaining != 0 || !draining() {
		t.Errorf("the drain ended with %+v", last)
	}
	if f.check(f.client.CancelDrain(f.ctx, from)); draining() {
		t.Error("the drain was not cancelled")
	}
}

func TestABackupComesInPartsAndStartsAgainAfterAFailure(t *testing.T) {
	f := setUp(t, 1)
	groups, c := len(f.createGroups(8000)), f.connect(client.Config{})
	wantBackup := func(wantStale bool) {
		t.Helper()
		data, stale, err := c.Backup(f.ctx)
		f.check(err)
		if got := testkit.Must(meta.DecodeBackup(data))(t).Totals().Groups; got != groups || stale != wantStale {
			t.Errorf("got %d groups, and stale is %t", got, stale)
		}
	}
	var replies atomic.Int32
	f.setTap(func(fr *frame) { fr.cut = fr.isReply("backup") && replies.Add(1) == 2 })
	if wantBackup(false); replies.Load() != 4 {
		t.Errorf("two attempts at two parts took %d replies", replies.Load())
	}

	f.setTap(func(fr *frame) {
		if fr.isCall("backup") {
			fr.dropArguments()
		}
	})
	wantBackup(false)

	f.heal()
	f.cluster.Kill(f.cluster.Metastores...)
	wantBackup(true)
}

func TestABrokerHoldsOnlyAFewBackups(t *testing.T) {
	f := setUp(t, 1)
	f.createGroups(8000)
	b := brokerapi.NewPagedClient(f.cluster.Brokers[0].BrokerAPI().Client_())
	wantUnavailable := func(_ *brokerapi.Backup, err error) {
		t.Helper()
		if refusal, ok := errors.AsType[*brokerapi.QuireError](err); !ok || refusal.Code != brokerapi.ErrorCode_UNAVAILABLE {
			t.Errorf("got %v", err)
		}
	}
	var first *brokerapi.Backup
	for range 4 {
		first = testkit.Must(b.Backup(f.ctx, true, 0))(t)
	}
	wantUnavailable(b.Backup(f.ctx, true, 0))
	wantUnavailable(b.Backup(f.ctx, false, 0))

	testkit.Must(b.Backup(f.ctx, true, first.Continuation))(t)
	wantUnavailable(b.Backup(f.ctx, true, first.Continuation))
	testkit.Must(b.Backup(f.ctx, false, 0))(t)
	testkit.Must(b.Backup(f.ctx, true, 0))(t)
}
