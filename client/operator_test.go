package client_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
)

func TestAlterChangesOnlyWhatIsGivenAndCanLiftLimits(t *testing.T) {
	f := setUp(t, 1)
	want := f.create("logs", client.TopicSettings{})
	if want.Retention != 7*24*time.Hour || want.RetentionBytes != client.Unlimited {
		t.Errorf("the defaults are %+v", want)
	}
	alter := func(changes client.TopicSettings) {
		t.Helper()
		got, err := f.client.AlterTopic(f.ctx, "logs", changes)
		if f.check(err); got != want {
			t.Errorf("%+v gave %+v, want %+v", changes, got, want)
		}
	}
	want.RetentionBytes = 1 << 40
	alter(client.TopicSettings{RetentionBytes: 1 << 40})
	want.Retention = client.Forever
	alter(client.TopicSettings{Retention: client.Forever})
	want.Retention, want.RetentionBytes = time.Minute, client.Unlimited
	alter(want.TopicSettings)

	// The first three would reach the broker as "no limit" or "no change".
	for _, bad := range []client.TopicSettings{{Retention: -time.Millisecond}, {Retention: 60}, {RetentionBytes: -1}, {Partitions: 2}} {
		_, err := f.client.AlterTopic(f.ctx, "logs", bad)
		wantError(t, err, client.ErrInvalid)
	}
}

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
	from := f.cluster.Brokers()[0]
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
