package client_test

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
)

// closedPort returns an address that refuses connections. It is the near end of a
// connection, so the kernel gives the port to no listener while the test lasts.
func closedPort(t *testing.T) string {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = l.Close() })
	conn, err := net.Dial("tcp", l.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return conn.LocalAddr().String()
}

func TestUnreachableClusterGivesTheAddressAndCause(t *testing.T) {
	t.Parallel()
	addr := closedPort(t)
	c, err := client.New(client.Config{Brokers: []string{addr}, Timeout: shortTimeout})
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	_, err = c.ListTopics(t.Context())
	wantError(t, err, client.ErrUnavailable)
	if want := "gave up after 2s: cannot reach " + addr + ": connection refused"; err.Error() != want {
		t.Errorf("got %q, want %q", err, want)
	}
}

func TestCallWithoutTimeoutEndsWithItsContextOrItsClient(t *testing.T) {
	n := newNetwork(t)
	n.unplug()
	c, err := client.New(client.Config{Timeout: client.Forever, Dial: n.dial})
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err = c.ClusterStatus(ctx)
	wantError(t, err, context.DeadlineExceeded)

	go c.Close()
	_, err = c.ClusterStatus(t.Context())
	wantError(t, err, client.ErrClosed)
}

func TestBadSettingsAreRefused(t *testing.T) {
	f := setUp(t, 2)
	second := func(_ any, err error) error { return err }
	for name, err := range map[string]error{
		"address":          second(client.New(client.Config{Brokers: []string{"nowhere"}})),
		"timeout":          second(client.New(client.Config{Timeout: -1})),
		"topic name":       second(f.client.CreateTopic(f.ctx, "a b", client.TopicSettings{})),
		"partitions":       second(f.client.CreateTopic(f.ctx, "a", client.TopicSettings{Partitions: 10_001})),
		"wrapping setting": second(f.client.CreateTopic(f.ctx, "a", client.TopicSettings{Partitions: 1<<32 + 1})),
		"acks":             second(f.client.NewProducer(f.ctx, topic, client.ProducerConfig{Acks: 9})),
		"batch size":       second(f.client.NewProducer(f.ctx, topic, client.ProducerConfig{BatchBytes: 9 << 20})),
		"no topics":        second(f.client.NewReader(f.ctx, client.ReaderConfig{})),
		"partition":        second(f.client.NewReader(f.ctx, client.ReaderConfig{Topics: []string{topic}, Partitions: []int{2}})),
		"offset":           second(f.client.NewReader(f.ctx, client.ReaderConfig{Topics: []string{topic}, From: client.AtOffset(-1)})),
	} {
		t.Run(name, func(t *testing.T) { wantError(t, err, client.ErrInvalid) })
	}
}
