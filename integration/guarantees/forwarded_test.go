package guarantees_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/rpc"
)

// A deaf connection reads nothing until it is told to.
type deaf struct {
	net.Conn
	until <-chan struct{}
}

func (d deaf) Read(p []byte) (int, error) {
	<-d.until
	return d.Conn.Read(p)
}

func TestForwardedPollsFetchNoMoreThanTheirClientReads(t *testing.T) {
	const polls, size = 200, 1 << 20
	f := startAlone(t, config{Brokers: 2}, client.TopicSettings{})
	owner := f.owner()
	forwarder := f.otherBroker(owner)
	boot := f.Clients.NewProcess()
	pool := rpc.NewPool(func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := boot.Dial(ctx, network, addr)
		return deaf{conn, t.Context().Done()}, err
	}, time.Hour)
	t.Cleanup(pool.Close)
	request := &brokerapi.FetchRequest{Positions: []*brokerapi.Position{{Topic: f.topic.Name}}, WaitMs: 30_000}
	for range polls {
		pool.Conn(forwarder.Addr()).Go("fetch", &brokerapi.BrokerFetchArgs{Request: request}, new(brokerapi.BrokerFetchResult), func(error) {})
	}
	answered := func(least float64) func() error {
		return func() error {
			if got := owner.Metric("quire_broker_request_duration_seconds"); got < least {
				return fmt.Errorf("it has answered %v calls", got)
			}
			return nil
		}
	}
	// Each poll looks once, and then waits in short polls of its own.
	f.Await("the owner has had the polls", answered(owner.Metric("quire_broker_request_duration_seconds")+2*polls))

	f.store(owner, batch(0, 0, string(noise(size))))
	f.Await("the forwarder has read for its client", func() error {
		if owner.Metric("quire_broker_read_bytes_total") < 8*size {
			return errors.New("it has yet to")
		}
		return nil
	})
	forwarder.Stop()
	if read := owner.Metric("quire_broker_read_bytes_total"); read > polls/4*size {
		t.Errorf("%.0f MiB were fetched for a client that reads nothing", read/size)
	}
}
