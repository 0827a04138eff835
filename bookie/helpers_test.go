package bookie_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"sync/atomic"
	"testing"

	"go.uber.org/goleak"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testcluster/assembly"
	"github.com/quire-mq/quire/internal/testcluster/faultnet"
	"github.com/quire-mq/quire/internal/testkit"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const testDir = "/bookie"

func must(t *testing.T, err error) {
	t.Helper()
	testkit.Check(t, err)
}

func wantCode(t *testing.T, err error, want bookieapi.Code) {
	t.Helper()
	if refused, ok := errors.AsType[*bookieapi.BookieError](err); !ok || refused.Code != want {
		t.Fatalf("got %v, want %v", err, want)
	}
}

// A cluster is a metastore node, and a caller of it and of the bookies that a test adds.
type cluster struct {
	*testcluster.Cluster
	t    *testing.T
	meta *meta.Client
	pool *rpc.Pool
	// relay is the host through which bookies reach the metastore.
	relay *faultnet.Host
	// extraBeats is added to the count in each heartbeat.
	extraBeats atomic.Int64
}

func newCluster(t *testing.T) *cluster {
	t.Helper()
	c := &cluster{t: t}
	c.Cluster = testcluster.Start(t, testcluster.Config{Bookies: testcluster.None, Brokers: testcluster.None})
	c.pool, c.relay = c.NewPool(), c.NewHost()
	c.meta = c.MetaClient(c.pool)
	listener := testkit.Must(c.relay.NewProcess().Listen(t.Context(), "", ""))(t)
	relaying := rpcserver.Serve(listener, rpcserver.Config{
		Processor: metaapi.NewMetastoreProcessor(relay{client: c.meta, extraBeats: &c.extraBeats}),
		Logger:    slog.New(slog.DiscardHandler),
	})
	t.Cleanup(relaying.Close)
	return c
}

// A relay passes on the calls that a bookie makes, but leaves its last ledger out of its heartbeats.
// These tests make up ledger ids, and a metastore that hears of one stops as having gone back in time.
type relay struct {
	metaapi.Metastore
	client     *meta.Client
	extraBeats *atomic.Int64
}

func (r relay) Standing(ctx context.Context, cluster, id string) (*metaapi.ClusterInfo, error) {
	return meta.CallLeader(ctx, r.client, func(api *metaapi.MetastoreClient, _ string) (*metaapi.ClusterInfo, error) {
		return api.Standing(ctx, cluster, id)
	})
}

func (r relay) Watch(ctx context.Context, cluster string, after int64, waitMs int32) (*metaapi.Update, error) {
	return meta.CallLeader(ctx, r.client, func(api *metaapi.MetastoreClient, _ string) (*metaapi.Update, error) {
		return api.Watch(ctx, cluster, after, waitMs)
	})
}

func (r relay) Heartbeat(ctx context.Context, cluster string, beat *metaapi.Heartbeat) (*metaapi.HeartbeatResponse, error) {
	beat.LastLedger = 0
	beat.Count.Sent += r.extraBeats.Load()
	return meta.CallLeader(ctx, r.client, func(api *metaapi.MetastoreClient, _ string) (*metaapi.HeartbeatResponse, error) {
		return api.Heartbeat(ctx, cluster, beat)
	})
}

// record returns what the metastore knows of a bookie.
func (c *cluster) record(b *testBookie) *metaapi.Node {
	c.t.Helper()
	info, err := c.meta.ClusterInfo(c.t.Context(), b.id)
	must(c.t, err)
	return info.Node
}

type testBookie struct {
	*bookie.Server
	t    *testing.T
	id   string
	pool *rpc.Pool
	disk *disktest.Disk
}

// redirect has a node dial one address in place of another.
func redirect(cfg *assembly.Config, from, to string) {
	dial := cfg.Env.Dial
	cfg.Env.Dial = func(ctx context.Context, network, addr string) (net.Conn, error) {
		if addr == from {
			addr = to
		}
		return dial(ctx, network, addr)
	}
}

// launch starts a bookie on a new host, and does not wait for it to join. configure may be nil.
func (c *cluster) launch(d *disktest.Disk, configure func(*assembly.Config)) *testBookie {
	c.t.Helper()
	return c.launchOn(c.NewBookie(), d, configure)
}

func (c *cluster) launchOn(n *testcluster.Node, d *disktest.Disk, configure func(*assembly.Config)) *testBookie {
	c.t.Helper()
	n.Dir, n.Disk = testDir, d
	n.Configure = func(cfg *assembly.Config) {
		redirect(cfg, c.Metastores[0].Addr(), c.relay.Addr())
		if configure != nil {
			configure(cfg)
		}
	}
	server := n.Start().Server().(*bookie.Server)
	// Many tests break their bookie, so the cluster is not left to expect a clean stop.
	c.t.Cleanup(func() {
		_ = server.Close()
		_ = n.AwaitExit()
	})
	return &testBookie{server, c.t, server.ID(), c.pool, d}
}

func (c *cluster) start(d *disktest.Disk) *testBookie {
	c.t.Helper()
	return c.launch(d, nil).ready()
}

func (c *cluster) add() *testBookie { return c.start(disktest.New(1)) }

func (b *testBookie) ready() *testBookie {
	b.t.Helper()
	testkit.Until(b.t, "the bookie is ready", func() bool { return b.Ready() == nil })
	return b
}

func (b *testBookie) cutPower() {
	b.disk.CutPower()
	_ = b.Close()
}

func (b *testBookie) api() *bookieapi.BookieClient {
	return bookieapi.NewBookieClient(b.pool.Conn(b.Addr()))
}

func (b *testBookie) source() *bookieapi.Source {
	return &bookieapi.Source{Bookie: b.id, Address: b.Addr()}
}

// payload is large enough that a few dozen fill a segment, and that request
// frames are recycled.
func payload(ledger, entry int64) []byte {
	return bytes.Repeat(fmt.Appendf(nil, "<%d:%d>", ledger, entry), 6000)
}

func (b *testBookie) appendRequest(run, ledger, first, limit int64) *bookieapi.AppendRequest {
	req := &bookieapi.AppendRequest{Bookie: b.id, Run: run}
	for entry := first; entry < limit; entry++ {
		req.Entries = append(req.Entries, &bookieapi.Entry{Ledger: ledger, ID: entry, Data: payload(ledger, entry)})
	}
	return req
}

// append returns the first refusal, if any.
func (b *testBookie) append(run, ledger, first, limit int64) error {
	refusals, err := b.api().Append(b.t.Context(), b.appendRequest(run, ledger, first, limit))
	if len(refusals) > 0 {
		return refusals[0].Error
	}
	return err
}

func (b *testBookie) read(ledger, first, limit int64) ([][]byte, error) {
	return b.api().Read(b.t.Context(), &bookieapi.ReadRequest{Bookie: b.id, Ledger: ledger, First: first, Limit: limit, MaxBytes: 1 << 20})
}

func (b *testBookie) copy(ledger, stamp, length int64, sources ...*bookieapi.Source) error {
	return b.api().Copy(b.t.Context(), &bookieapi.CopyRequest{Bookie: b.id, Ledger: ledger, Stamp: stamp, Length: length, Sources: sources})
}

func (b *testBookie) wantFence(run, ledger, length int64, sure bool) {
	b.t.Helper()
	got, err := b.api().Fence(b.t.Context(), &bookieapi.FenceRequest{Bookie: b.id, Run: run, Ledger: ledger})
	if err != nil || got.Length != length || got.Sure != sure {
		b.t.Fatalf("fence of ledger %d gave %v, %v; want length %d and sure %v", ledger, got, err, length, sure)
	}
}

func (b *testBookie) wantEntries(ledger, length int64) {
	b.t.Helper()
	for entry := int64(0); entry < length; {
		entries, err := b.read(ledger, entry, length)
		must(b.t, err)
		for _, data := range entries {
			if !slices.Equal(data, payload(ledger, entry)) {
				b.t.Fatalf("entry %d of ledger %d is wrong", entry, ledger)
			}
			entry++
		}
	}
}

// propose applies a command, and returns its result or its refusal.
func (c *cluster) propose(command metaapi.Command) (int64, error) {
	outcome := c.Propose(&command)
	if outcome.Refusal != nil {
		return 0, outcome.Refusal
	}
	return outcome.Value, nil
}

// openLedger plays a broker, for long enough to open a ledger of a new topic.
func (c *cluster) openLedger() (topic, ledger int64) {
	topic, err := c.propose(metaapi.Command{CreateTopic: &metaapi.CreateTopic{
		Topic: &metaapi.Topic{Name: "t", Partitions: 1, Replicas: 1, Quorum: 1, MaxMessageBytes: 1 << 20},
	}})
	must(c.t, err)
	defer c.JoinAs(testcluster.FakeRecord(metaapi.Role_BROKER, "broker"))()
	testkit.Until(c.t, "a ledger is open", func() bool {
		claim := &metaapi.Claim{Topic: topic, Epoch: c.State().Partition(meta.PartitionKey{Topic: topic}).Epoch}
		ledger, err = c.propose(metaapi.Command{OpenLedger: &metaapi.OpenLedger{Claim: claim, OffsetLimit: 100}})
		return err == nil
	})
	return topic, ledger
}

const firstSegment = testDir + "/000000000001.segment"
