package meta_test

import (
	"context"
	"log/slog"
	"net"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
)

// A leader answers heartbeats, and nothing else.
type leader struct{ metaapi.Metastore }

func (leader) Heartbeat(context.Context, string, *metaapi.Heartbeat) (*metaapi.HeartbeatResponse, error) {
	return &metaapi.HeartbeatResponse{Era: 7}, nil
}

func listen(t *testing.T) net.Listener {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func TestHeartbeatLeavesASilentNodeBeforeItsConnectionGivesUp(t *testing.T) {
	silent, live := listen(t), listen(t)
	server := rpcserver.Serve(live, rpcserver.Config{Processor: metaapi.NewMetastoreProcessor(leader{}), Logger: slog.New(slog.DiscardHandler)})
	defer server.Close()
	pool := rpc.NewPool(nil, time.Hour)
	defer pool.Close()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()

	client := meta.NewClient(pool, []string{silent.Addr().String(), live.Addr().String()}, "")
	orders, err := client.Heartbeat(ctx, func() *metaapi.Heartbeat { return &metaapi.Heartbeat{Node: &metaapi.Node{}} })
	if err != nil || orders.Era != 7 {
		t.Fatalf("got %v and %v", orders, err)
	}
}
