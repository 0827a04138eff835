package bookie

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
	"github.com/quire-mq/quire/metastore"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const testDir = "/var/bookie"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	for pause := new(backoff.Backoff); !holds(); {
		if !pause.Wait(ctx) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func wantCode(t *testing.T, err error, want bookieapi.Code) {
	t.Helper()
	if refused, ok := errors.AsType[*bookieapi.BookieError](err); !ok || refused.Code != want {
		t.Fatalf("got %v, want %v", err, want)
	}
}

// A cluster is a real metastore, and a caller of it and its bookies.
type cluster struct {
	t         *testing.T
	metastore *metastore.Server
	meta      *meta.Client
	pool      *rpc.Pool
	// relay is the address at which bookies reach the metastore.
	relay string
}

func newCluster(t *testing.T) *cluster {
	t.Helper()
	server, err := metastore.Start(t.Context(), metastore.Config{Dir: t.TempDir(), ID: "m"})
	must(t, err)
	t.Cleanup(func() { _ = server.Close() })
	pool := node.Env{}.NewPool()
	t.Cleanup(pool.Close)
	listener, addr, err := node.Env{}.WithDefaults().Bind(t.Context(), "", "")
	must(t, err)
	client := meta.NewClient(pool, []string{server.Addr()}, "")
	relaying := rpcserver.Serve(listener, rpcserver.Config{
		Processor: metaapi.NewMetastoreProcessor(relay{client: client}),
		Logger:    slog.New(slog.DiscardHandler),
	})
	t.Cleanup(relaying.Close)
	return &cluster{t, server, client, pool, addr}
}

// A relay passes on the calls that a bookie makes, but leaves its last ledger out of its heartbeats.
// These tests make up ledger ids, and a metastore that hears of one stops as having gone back in time.
type relay struct {
	metaapi.Metastore
	client *meta.Client
}

func (r relay) Standing(ctx context.Context, cluster, id string) (*metaapi.ClusterInfo, error) {
	return meta.Call(ctx, r.client, func(api *metaapi.MetastoreClient, _ string) (*metaapi.ClusterInfo, error) {
		return api.Standing(ctx, cluster, id)
	})
}

func (r relay) Watch(ctx context.Context, cluster string, after int64, waitMs int32) (*metaapi.Update, error) {
	return meta.Call(ctx, r.client, func(api *metaapi.MetastoreClient, _ string) (*metaapi.Update, error) {
		return api.Watch(ctx, cluster, after, waitMs)
	})
}

func (r relay) Heartbeat(ctx context.Context, cluster string, beat *metaapi.Heartbeat) (*metaapi.HeartbeatResponse, error) {
	beat.LastLedger = 0
	return meta.Call(ctx, r.client, func(api *metaapi.MetastoreClient, _ string) (*metaapi.HeartbeatResponse, error) {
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
	*Server
	t    *testing.T
	pool *rpc.Pool
	disk *disktest.Disk
}

func (c *cluster) config(d *disktest.Disk) Config {
	return Config{Dir: testDir, Metastore: []string{c.relay}, SegmentSize: minSegmentSize, Env: node.Env{FS: d.Mount()}}
}

// launch does not wait for the bookie to join.
func (c *cluster) launch(d *disktest.Disk, cfg Config) *testBookie {
	c.t.Helper()
	server, err := Start(c.t.Context(), cfg)
	must(c.t, err)
	c.t.Cleanup(func() { _ = server.Close() })
	return &testBookie{server, c.t, c.pool, d}
}

func (c *cluster) start(d *disktest.Disk) *testBookie {
	c.t.Helper()
	return c.launch(d, c.config(d)).ready()
}

func (c *cluster) add() *testBookie { return c.start(disktest.New(1)) }

func (b *testBookie) ready() *testBookie {
	b.t.Helper()
	eventually(b.t, "the bookie is ready", func() bool { return b.Ready() == nil })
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
	outcomes, err := meta.Call(c.t.Context(), c.meta, func(api *metaapi.MetastoreClient, cluster string) (*metaapi.Outcomes, error) {
		return api.Propose(c.t.Context(), cluster, []*metaapi.Command{&command})
	})
	must(c.t, err)
	if refusal := outcomes.Outcomes[0].Refusal; refusal != nil {
		return 0, refusal
	}
	return outcomes.Outcomes[0].Value, nil
}

func (c *cluster) state() *meta.State {
	update, err := meta.Call(c.t.Context(), c.meta, func(api *metaapi.MetastoreClient, cluster string) (*metaapi.Update, error) {
		return api.Watch(c.t.Context(), cluster, 0, 0)
	})
	must(c.t, err)
	state := meta.NewState()
	state.Merge(update)
	return state
}

// openLedger plays a broker, for long enough to open a ledger of a new topic.
func (c *cluster) openLedger() (topic, ledger int64) {
	topic, err := c.propose(metaapi.Command{CreateTopic: &metaapi.CreateTopic{
		Topic: &metaapi.Topic{Name: "t", Partitions: 1, Replicas: 1, Quorum: 1, MaxMessageBytes: 1 << 20},
	}})
	must(c.t, err)
	broker := &metaapi.Node{ID: "broker", Role: metaapi.Role_BROKER, Address: c.metastore.Addr(), Format: node.Format}
	eventually(c.t, "a ledger is open", func() bool {
		_, err := c.meta.Heartbeat(c.t.Context(), func() *metaapi.Heartbeat { return &metaapi.Heartbeat{Node: broker} })
		must(c.t, err)
		claim := &metaapi.Claim{Topic: topic, Epoch: c.state().Partition(meta.PartitionKey{Topic: topic}).Epoch}
		ledger, err = c.propose(metaapi.Command{OpenLedger: &metaapi.OpenLedger{Claim: claim, OffsetLimit: 100}})
		return err == nil
	})
	return topic, ledger
}

const firstSegment = testDir + "/000000000001.segment"
