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

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/ledger"
	"github.com/quire-mq/quire/metastore"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	brokerID = "broker"
	noLimit  = math.MaxInt64
)

// A cluster is a real metastore and three real bookies, with one open ledger. The test plays the broker.
type cluster struct {
	t *testing.T
	// ctx bounds every wait, so that a test which fails does not hang.
	ctx       context.Context
	metastore string
	mirror    *meta.Mirror
	claim     *metaapi.Claim
	ledger    *metaapi.Ledger
	// bookies has the ledger's write set, in order, and then any spare.
	bookies []*testBookie
}

type testBookie struct {
	*bookie.Server
	id   string
	disk *disktest.Disk
}

// newCluster opens a ledger with a quorum of 2, and with a topic's replicas and durability.
func newCluster(t *testing.T, topic metaapi.Topic) *cluster {
	t.Helper()
	t.Parallel()
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	t.Cleanup(cancel)
	store, err := metastore.Start(ctx, metastore.Config{Dir: t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = store.Close() })
	c := &cluster{t: t, ctx: ctx, metastore: store.Addr()}
	c.joinAsBroker()
	for seed := range uint64(3) {
		c.bookies = append(c.bookies, &testBookie{disk: disktest.New(seed)})
	}
	c.start(c.bookies...)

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

// joinAsBroker follows the metadata and sends heartbeats until the test ends.
func (c *cluster) joinAsBroker() {
	pool := node.Env{}.NewPool()
	client := meta.NewClient(pool, []string{c.metastore}, "")
	c.mirror = meta.NewMirror(client)
	var running sync.WaitGroup
	c.t.Cleanup(pool.Close)
	c.t.Cleanup(running.Wait)
	if _, err := client.ClusterInfo(c.ctx, ""); err != nil {
		c.t.Fatal(err)
	}
	running.Go(func() { _ = c.mirror.Run(c.ctx, func(*meta.State, *metaapi.Update) {}) })
	running.Go(func() {
		// Nothing dials a broker here, so it gives the address of the test's own metastore.
		self := &metaapi.Node{ID: brokerID, Role: metaapi.Role_BROKER, Address: c.metastore, Format: node.Format}
		for c.ctx.Err() == nil {
			_, _ = client.Heartbeat(c.ctx, func() *metaapi.Heartbeat { return &metaapi.Heartbeat{Node: self} })
			backoff.Sleep(c.ctx, meta.HeartbeatInterval)
		}
	})
}

// start starts bookies on their disks, and waits until the mirror has each one's new run.
func (c *cluster) start(bookies ...*testBookie) {
	c.t.Helper()
	lastRuns := make(map[string]int64)
	c.mirror.View(func(s *meta.State) {
		for _, n := range s.Nodes(metaapi.Role_BOOKIE) {
			lastRuns[n.ID] = n.Run
		}
	})
	for _, b := range bookies {
		server, err := bookie.Start(c.ctx, bookie.Config{
			Dir: "/data", Metastore: []string{c.metastore}, SegmentSize: 1 << 20, Env: node.Env{FS: b.disk.Mount()},
		})
		if err != nil {
			c.t.Fatal(err)
		}
		c.t.Cleanup(func() { _ = server.Close() })
		b.Server = server
	}
	for _, b := range bookies {
		c.await("a bookie to join", func(s *meta.State) bool {
			for _, n := range s.Nodes(metaapi.Role_BOOKIE) {
				if n.Address == b.Addr() && n.Run > lastRuns[n.ID] && meta.TakesWrites(n) {
					b.id = n.ID
					return true
				}
			}
			return false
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
	hold := b.disk.HoldSyncs("")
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
	dial := func(ctx context.Context, network, addr string) (net.Conn, error) {
		if cl.faultAt(addr) == cut {
			return nil, errCut
		}
		conn, err := new(net.Dialer).DialContext(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		return faultyConn{conn, cl, addr}, nil
	}
	cl.Client = ledger.NewClient(node.Env{Dial: dial}, c.mirror, 0)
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
