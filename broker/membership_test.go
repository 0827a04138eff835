package broker_test

import (
	"context"
	"log/slog"
	"testing"
	"time"

	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testkit"
)

// A slowLoader stands between a broker and the metastore, and delays each watch as large metadata would. It answers no
// heartbeat or proposal.
type slowLoader struct {
	metaapi.Metastore
	client *meta.Client
	beats  chan *metaapi.Heartbeat
}

func (l slowLoader) Standing(ctx context.Context, _, node string) (*metaapi.ClusterInfo, error) {
	return l.client.ClusterInfo(ctx, node)
}

func (l slowLoader) Watch(ctx context.Context, cluster string, after int64, waitMs int32) (*metaapi.Update, error) {
	backoff.Sleep(ctx, 200*time.Millisecond)
	return meta.CallLeader(ctx, l.client, func(api *metaapi.MetastoreClient, _ string) (*metaapi.Update, error) {
		return api.Watch(ctx, cluster, after, waitMs)
	})
}

func (l slowLoader) Heartbeat(ctx context.Context, _ string, beat *metaapi.Heartbeat) (*metaapi.HeartbeatResponse, error) {
	select {
	case l.beats <- beat:
	default:
	}
	<-ctx.Done()
	return nil, ctx.Err()
}

func (slowLoader) Propose(ctx context.Context, _ string, _ []*metaapi.Command) (*metaapi.Outcomes, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

func TestABrokerOffersItselfForWorkOnlyOnceItHasTheMetadata(t *testing.T) {
	t.Parallel()
	c := testcluster.Start(t, testcluster.Config{Bookies: testcluster.None, Brokers: testcluster.None})
	host, loader := c.NewHost(), slowLoader{client: c.MetaClient(c.NewPool()), beats: make(chan *metaapi.Heartbeat, 1)}
	server := rpcserver.Serve(testkit.Must(host.NewProcess().Listen(t.Context(), "", ""))(t), rpcserver.Config{
		Processor: metaapi.NewMetastoreProcessor(loader), Logger: slog.New(slog.DiscardHandler),
	})
	defer server.Close()
	started := testkit.Must(broker.Start(t.Context(), broker.Config{Metastore: []string{host.Addr()}, Env: c.Env()}))(t)
	defer func() { _ = started.Close() }()
	c.Until("the broker sends a heartbeat", func() bool { return len(loader.beats) > 0 })
	if beat := <-loader.beats; beat.Applied == 0 {
		t.Error("the first heartbeat came before the metadata")
	}
}
