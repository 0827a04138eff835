package client_test

import (
	"context"
	"slices"
	"testing"

	"github.com/quire-mq/quire/client"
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
