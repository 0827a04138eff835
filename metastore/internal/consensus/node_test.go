package consensus

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"math/rand/v2"
	"net"
	"strconv"
	"sync"
	"testing"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/versioned"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// newConfig returns the settings of a node of cluster "ours", and a context
// that ends with its fatal error.
func newConfig(t *testing.T) (Config, context.Context) {
	t.Helper()
	dir, err := node.OpenDir(disk.OS{}, t.TempDir(), "metastore")
	must(t, err)
	t.Cleanup(func() { must(t, dir.Close()) })
	return configIn(t, dir)
}

func configIn(t *testing.T, dir *node.Dir) (Config, context.Context) {
	t.Helper()
	running, fail := context.WithCancelCause(t.Context())
	return Config{
		Dir: dir, Directory: NewDirectory(metaapi.Greeting{Cluster: "ours", ID: dir.Identity.ID}, nil),
		SnapshotEvery: 1000, Fail: fail, Env: node.Env{}.WithDefaults(), Logger: slog.New(slog.DiscardHandler),
	}, running
}

func open(t *testing.T, cfg Config) *Node {
	t.Helper()
	n, err := Open(cfg)
	must(t, err)
	t.Cleanup(func() { must(t, n.Close()) })
	return n
}

// lead makes a node the leader of a group of one.
func lead(t *testing.T, n *Node) {
	t.Helper()
	must(t, n.Bootstrap(t.Context(), []string{n.id}))
	ctx, elected := context.WithCancel(t.Context())
	n.Lead(ctx, func(context.Context) { elected() })
}

func TestAnEntryFromANewerReleaseStopsTheNode(t *testing.T) {
	cfg, running := newConfig(t)
	n := open(t, cfg)
	lead(t, n)
	newer := versioned.Format{Magic: [4]byte{'Q', 'C', 'M', 'D'}, Version: node.Format + 1}
	must(t, n.raft.Apply(newer.Wrap(nil), 0).Error())

	_, proposal := n.Propose(t.Context(), []*metaapi.Command{{LeaseProducers: &metaapi.LeaseProducers{Count: 1}}})
	for _, err := range []error{context.Cause(running), proposal, n.Barrier(t.Context())} {
		if !errors.Is(err, versioned.ErrNewer) {
			t.Errorf("got %v", err)
		}
	}
	if version, _ := n.Version(); version != 0 || n.raft.Snapshot().Error() == nil {
		t.Error("the node went on past the entry")
	}
}

func TestABarrierIsSharedOnlyByThoseWhoCameBeforeIt(t *testing.T) {
	cfg, _ := newConfig(t)
	n := open(t, cfg)
	lead(t, n)
	var wg sync.WaitGroup
	for range 50 {
		wg.Go(func() {
			before := n.barriersBegun.Load()
			if err := n.Barrier(t.Context()); err != nil || n.barriersBegun.Load() == before {
				t.Errorf("no barrier began during the call, which returned %v", err)
			}
		})
	}
	wg.Wait()
}

// On a slow disk, the caller that begins a barrier has waited longest, and is the first to give up.
func TestABarrierPassesForTheOthersWhenTheCallerThatBeganItGivesUp(t *testing.T) {
	slow := disktest.New(1)
	cfg, _ := configOn(t, slow)
	n := open(t, cfg)
	lead(t, n)
	must(t, n.Barrier(t.Context()))

	hold := slow.HoldSyncs("")
	defer hold.Release()
	ctx, giveUp := context.WithCancel(t.Context())
	go func() {
		<-hold.Reached()
		giveUp()
	}()
	if err := n.Barrier(ctx); !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v, want a cancellation", err)
	}
	hold.Release()
	n.barrierTurn <- struct{}{}
	if n.barrierPassed != 2 {
		t.Errorf("the latest barrier to pass is number %d, want 2", n.barrierPassed)
	}
}

func TestOnlyTheIntendedNodeOfTheSameClusterShakesHands(t *testing.T) {
	cfg, _ := newConfig(t)
	n := open(t, cfg)
	for _, tc := range []struct {
		cluster, receiver string
		welcome           bool
	}{{"ours", n.id, true}, {"", n.id, true}, {"theirs", n.id, false}, {"ours", "its former self", false}} {
		near, far := net.Pipe()
		var wg sync.WaitGroup
		wg.Go(func() {
			_, _ = io.ReadFull(far, make([]byte, 1))
			n.Accept(t.Context(), far)
		})
		err := offerHandshake(near, &metaapi.Handshake{Sender: &metaapi.Greeting{Cluster: tc.cluster}, Receiver: tc.receiver})
		if (err == nil) != tc.welcome {
			t.Errorf("%+v: got %v", tc, err)
		}
		wg.Wait()
		must(t, near.Close())
	}
}

// offered returns the bytes of a handshake, after the first.
func offered(h *metaapi.Handshake) []byte {
	var wire bytes.Buffer
	_ = offerHandshake(struct {
		io.Reader
		io.Writer
	}{new(bytes.Buffer), &wire}, h)
	return wire.Bytes()[1:]
}

func TestHandshakesSurviveTheWire(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 0))
	word := func() string { return strconv.FormatUint(r.Uint64()>>r.IntN(64), 36) }
	for range 100 {
		sent := &metaapi.Handshake{Receiver: word(), Sender: &metaapi.Greeting{Cluster: word(), ID: word(), Address: word(), Peers: []string{word()}}}
		if got, err := readHandshake(bytes.NewReader(offered(sent))); err != nil || !got.Equals(sent) {
			t.Fatalf("sent %v, got %v, %v", sent, got, err)
		}
	}
}

func FuzzNoHandshakePanics(f *testing.F) {
	f.Add(offered(&metaapi.Handshake{Sender: &metaapi.Greeting{ID: "a"}, Receiver: "b"}))
	f.Fuzz(func(_ *testing.T, wire []byte) { _, _ = readHandshake(bytes.NewReader(wire)) })
}
