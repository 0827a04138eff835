package ledger_test

import (
	"context"
	"errors"
	"math"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testkit"
	"github.com/quire-mq/quire/ledger"
)

func TestMain(m *testing.M) {
	testkit.SetParallel(8, 4)
	goleak.VerifyTestMain(m)
}

const (
	brokerID = "broker"
	noLimit  = math.MaxInt64
)

// A cluster is a metastore and three bookies, with one open ledger. The test plays the broker.
type cluster struct {
	*testcluster.Cluster
	t *testing.T
	// ctx bounds every wait, so that a test which fails does not hang.
	ctx    context.Context
	mirror *meta.Mirror
	claim  *metaapi.Claim
	ledger *metaapi.Ledger
	// bookies has the ledger's write set, in order, and then any spare.
	bookies []*testBookie
}

type testBookie struct {
	*testcluster.Node
	id string
}

// newCluster opens a ledger with a quorum of 2, and with a topic's replicas and durability.
func newCluster(t *testing.T, topic metaapi.Topic) *cluster {
	t.Helper()
	t.Parallel()
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	t.Cleanup(cancel)
	c := &cluster{Cluster: testcluster.Start(t, testcluster.Config{Brokers: testcluster.None}), t: t, ctx: ctx}
	c.JoinAs(testcluster.FakeRecord(metaapi.Role_BROKER, brokerID))
	c.mirror = c.Mirror()
	for _, n := range c.Bookies {
		c.bookies = append(c.bookies, &testBookie{n, n.Record().ID})
	}

	topic.Name, topic.Partitions, topic.Quorum = "t", 1, 2
	key := meta.PartitionKey{Topic: c.propose(metaapi.Command{CreateTopic: &metaapi.CreateTopic{Topic: &topic}})}
	c.await("the partition to be assigned", func(s *meta.State) bool {
		c.claim = &metaapi.Claim{Topic: key.Topic, Epoch: s.Partition(key).Epoch}
		return s.Partition(key).Owner == brokerID
	})
	id := c.propose(metaapi.Command{OpenLedger: &metaapi.OpenLedger{Claim: c.claim, OffsetLimit: 1 << 32}})
	c.mirror.View(func(s *meta.State) { c.ledger = s.Ledger(id) })
	if len(c.ledger.WriteSet) != int(topic.Replicas) {
		t.Fatalf("the write set is %v", c.ledger.WriteSet)
	}
	for i, member := range c.ledger.WriteSet {
		j := slices.IndexFunc(c.bookies, func(b *testBookie) bool { return b.id == member.Bookie })
		c.bookies[i], c.bookies[j] = c.bookies[j], c.bookies[i]
	}
	return c
}

// restart starts stopped bookies, and waits until the mirror has each one's new run.
func (c *cluster) restart(bookies ...*testBookie) {
	c.t.Helper()
	for _, b := range bookies {
		var lastRun int64
		c.mirror.View(func(s *meta.State) { lastRun = s.Node(b.id).Run })
		b.Start()
		c.await("a bookie to join", func(s *meta.State) bool {
			return s.Node(b.id).Run > lastRun && meta.TakesWrites(s.Node(b.id))
		})
	}
}

func (c *cluster) await(what string, ready func(*meta.State) bool) {
	c.t.Helper()
	if c.mirror.Await(c.ctx, ready) != nil {
		c.t.Fatalf("timed out waiting for %s", what)
	}
}

func (c *cluster) propose(command metaapi.Command) int64 {
	c.t.Helper()
	result, err := c.mirror.Propose(c.ctx, &command)
	if err != nil {
		c.t.Fatal(err)
	}
	return result
}

// holdSyncs keeps a bookie from confirming entries until the hold is released.
func (c *cluster) holdSyncs(b *testBookie) *disktest.Hold {
	hold := b.Disk.HoldSyncs("")
	c.t.Cleanup(hold.Release)
	return hold
}

func (c *cluster) wantHolders(got []string, want ...*testBookie) {
	c.t.Helper()
	var ids []string
	for _, b := range want {
		ids = append(ids, b.id)
	}
	if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(ids))) {
		c.t.Fatalf("the holders are %v, want %v", got, ids)
	}
}

// A client is one broker's ledger.Client, with a network of its own that the test can break.
type client struct {
	*ledger.Client
	*cluster

	mu     sync.Mutex
	faults map[string]fault
}

type fault int

const (
	// cut fails every dial and write to a bookie. mute discards the writes.
	cut fault = iota + 1
	mute
)

var errCut = errors.New("the link is cut")

// newClient returns a client whose recovery wait is over by a recovery's second attempt.
func (c *cluster) newClient() *client {
	cl := &client{cluster: c, faults: make(map[string]fault)}
	env := c.Env()
	dial := func(ctx context.Context, network, addr string) (net.Conn, error) {
		if cl.faultAt(addr) == cut {
			return nil, errCut
		}
		conn, err := env.Dial(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		return faultyConn{conn, cl, addr}, nil
	}
	cl.Client = ledger.NewClient(node.Env{Dial: dial}, c.mirror, time.Nanosecond)
	c.t.Cleanup(cl.Close)
	return cl
}

func (cl *client) inject(f fault, bookies ...*testBookie) *client {
	cl.mu.Lock()
	defer cl.mu.Unlock()
	for _, b := range bookies {
		cl.faults[b.Addr()] = f
	}
	return cl
}

func (cl *client) faultAt(addr string) fault {
	cl.mu.Lock()
	defer cl.mu.Unlock()
	return cl.faults[addr]
}

type faultyConn struct {
	net.Conn
	client *client
	addr   string
}

func (c faultyConn) Write(data []byte) (int, error) {
	switch c.client.faultAt(c.addr) {
	case cut:
		return 0, errCut
	case mute:
		return len(data), nil
	}
	return c.Conn.Write(data)
}

// wantEntries reads the ledger from its start, and checks that it has these entries.
func (cl *client) wantEntries(want ...string) {
	cl.t.Helper()
	var got []string
	for len(got) < len(want) {
		entries, err := cl.Read(cl.ctx, cl.ledger.ID, int64(len(got)), int64(len(want)), 1<<20)
		if err != nil {
			cl.t.Fatal(err)
		}
		for _, e := range entries {
			got = append(got, string(e))
		}
	}
	if !slices.Equal(got, want) {
		cl.t.Fatalf("read %q, want %q", got, want)
	}
}

// A writer writes the cluster's ledger.
type writer struct {
	*ledger.Writer
	*client
	changed chan struct{}
}

func (c *cluster) newWriter() *writer {
	w := &writer{client: c.newClient(), changed: make(chan struct{}, 1)}
	w.Writer = w.NewWriter(c.ledger, func() {
		select {
		case w.changed <- struct{}{}:
		default:
		}
	})
	return w
}

func (w *writer) append(entries ...string) {
	for _, e := range entries {
		w.Append([]byte(e), time.Hour)
	}
}

// appendToAll appends entries, and waits until every remaining member has confirmed them. They must be the first.
func (w *writer) appendToAll(entries ...string) *writer {
	w.t.Helper()
	w.append(entries...)
	w.awaitMembers(int64(len(entries)))
	return w
}

func (w *writer) awaitMembers(length int64) {
	w.t.Helper()
	if err := w.AwaitMembers(w.ctx, length); err != nil {
		w.t.Fatalf("%v, at %+v", err, w.Progress())
	}
}

// awaitProgress relies on the writer's notifications, and so tests them too.
func (w *writer) awaitProgress(want ledger.Progress) {
	w.t.Helper()
	for w.Progress() != want {
		select {
		case <-w.changed:
		case <-w.ctx.Done():
			w.t.Fatalf("the progress is %+v, want %+v", w.Progress(), want)
		}
	}
}

func (w *writer) wantProgress(want ledger.Progress) {
	w.t.Helper()
	if got := w.Progress(); got != want {
		w.t.Fatalf("the progress is %+v, want %+v", got, want)
	}
}
