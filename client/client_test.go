package client_test

import (
	"context"
	"net"
	"slices"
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

func TestTopicsAreCreatedListedDescribedAndDeleted(t *testing.T) {
	f := setUp(t, 2)
	f.fill(1, "a", "b")
	other := f.create("another", client.TopicSettings{MaxMessageBytes: 99})
	if other.Partitions != 1 || other.Quorum == 0 || other.MaxMessageBytes != 99 {
		t.Errorf("created %+v", other)
	}
	_, err := f.client.CreateTopic(f.ctx, topic, client.TopicSettings{})
	wantError(t, err, client.ErrTopicExists)

	d, err := f.client.DescribeTopic(f.ctx, topic)
	f.check(err)
	if p := d.Partitions[1]; p.ID != 1 || p.End != 2 || p.Err != nil || !slices.Contains(f.cluster.Brokers(), p.Owner) {
		t.Errorf("partition 1 is described as %+v", p)
	}
	topics, err := f.client.ListTopics(f.ctx)
	f.check(err)
	if !slices.Equal(topics, []client.Topic{other, d.Topic}) {
		t.Errorf("listed %+v", topics)
	}
	offsets, err := f.client.Offsets(f.ctx, topic)
	f.check(err)
	if !slices.Equal(offsets, []client.Offsets{{Partition: 0}, {Partition: 1, End: 2}}) {
		t.Errorf("offsets are %+v", offsets)
	}
	status, err := f.client.ClusterStatus(f.ctx)
	f.check(err)
	if len(status.Brokers) != len(f.cluster.Brokers()) || !status.Bookies[0].Writable || status.Metastore[0].Address == "" {
		t.Errorf("status is %+v", status)
	}

	f.check(f.client.DeleteTopic(f.ctx, topic))
	wantError(t, f.client.DeleteTopic(f.ctx, topic), client.ErrTopicNotFound)
}

func TestCreateAndDeleteSucceedThoughTheirRepliesAreLost(t *testing.T) {
	f := setUp(t, 1)
	c := f.connect(client.Config{})
	seen := map[string]bool{}
	f.setTap(func(fr *frame) {
		if fr.isReply("createTopic") || fr.isReply("deleteTopic") {
			fr.cut, seen[fr.method] = !seen[fr.method], true
		}
	})
	_, err := c.CreateTopic(f.ctx, "once", client.TopicSettings{})
	f.check(err)
	f.check(c.DeleteTopic(f.ctx, "once"))
}

func TestRemadeTopicIsNotFoundByRunningProducersAndReaders(t *testing.T) {
	f := setUp(t, 1)
	p, r := f.producer(f.client, client.ProducerConfig{}), f.reader(f.client, client.ReaderConfig{})
	f.send(p, "old")
	f.next(r)
	f.check(f.client.DeleteTopic(f.ctx, topic))
	f.create(topic, client.TopicSettings{})
	f.fill(0, "new", "newer")
	for range 2 {
		_, err := r.Next(f.ctx)
		wantError(t, err, client.ErrTopicNotFound)
		_, err = p.Send(f.ctx, text("late"))
		wantError(t, err, client.ErrTopicNotFound, client.ErrNotStored)
	}
	f.wantValues(f.stored(), "new", "newer")
}
