// Package simtest lets the tests of the leader's decisions run a real state machine and a real liveness tracker under a
// made-up clock, with no goroutines and no I/O.
package simtest

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/metastore/internal/liveness"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

const (
	// Tick is the step in which time passes.
	Tick = 50 * time.Millisecond
	// LedgerBytes is the size of each ledger that Ledger closes.
	LedgerBytes = 100
	// DiskBytes is a bookie's usual free space.
	DiskBytes = 1 << 30
)

// A World is the metadata and what its leader has heard.
type World struct {
	testing.TB
	Machine *machine.Machine
	State   *meta.State
	Live    *liveness.Tracker
	Now     time.Time
	// Beating holds the heartbeats that are repeated as time passes.
	Beating map[string]*metaapi.Heartbeat
	// Topic is the one that Open and Ledger write to, in its partition 0. It is the latest to be created.
	Topic int64
	conns map[string]chan struct{}
}

// New returns a world in which some nodes have joined.
func New(tb testing.TB, nodes ...*metaapi.Node) *World {
	tb.Helper()
	w := &World{
		TB: tb, Machine: machine.New(), Now: time.Unix(0, 0),
		Beating: make(map[string]*metaapi.Heartbeat), conns: make(map[string]chan struct{}),
	}
	w.State = w.Machine.State()
	w.NewLeader()
	w.Apply(&metaapi.Command{RaiseFormat: &metaapi.RaiseFormat{Format: node.Format}})
	w.Join(nodes...)
	return w
}

// WithBookies returns a world with one topic, and bookies that are named for their racks, such as x1, x2 and y1.
func WithBookies(tb testing.TB, replicas int32, ids ...string) *World {
	tb.Helper()
	w := New(tb)
	for _, id := range ids {
		w.AddBookie(id, DiskBytes)
	}
	w.Create(1, replicas)
	return w
}

// Broker returns a broker whose address is its id.
func Broker(id string) *metaapi.Node {
	return &metaapi.Node{ID: id, Role: metaapi.Role_BROKER, Address: id, Format: node.Format}
}

// Bookie returns a bookie in its first run, whose address is its id.
func Bookie(id, rack string) *metaapi.Node {
	return &metaapi.Node{ID: id, Role: metaapi.Role_BOOKIE, Address: id, Rack: rack, Run: 1, Format: node.Format}
}

// Apply returns the result of the last of some commands, which must all be accepted.
func (w *World) Apply(commands ...*metaapi.Command) (result int64) {
	w.Helper()
	for _, outcome := range w.Machine.Apply(commands).Outcomes {
		if outcome.Refusal != nil {
			w.Fatal(outcome.Refusal)
		}
		result = outcome.Value
	}
	return result
}

// NewLeader forgets every heartbeat.
func (w *World) NewLeader() { w.Live = liveness.New(w.Now, 0) }

// Join has nodes start to send heartbeats. A metastore node keeps up with the log until told otherwise.
func (w *World) Join(nodes ...*metaapi.Node) {
	w.Helper()
	for _, n := range nodes {
		w.Beating[n.ID], w.conns[n.ID] = &metaapi.Heartbeat{Node: n, Applied: 1 << 40}, make(chan struct{})
		w.Apply(&metaapi.Command{RegisterNode: &metaapi.Register{Node: n}})
		w.Beat(n.ID)
	}
}

// AddBookie has a bookie join, in the rack that its id's first letter names.
func (w *World) AddBookie(id string, free int64) {
	w.Helper()
	w.Join(Bookie(id, id[:1]))
	w.Beating[id].FreeBytes = free
}

// Beat delivers one heartbeat.
func (w *World) Beat(id string) { w.Live.Record(w.Beating[id], w.conns[id], w.State.Version(), w.Now) }

// Freeze stops a node's heartbeats, and leaves its connection open.
func (w *World) Freeze(id string) { delete(w.Beating, id) }

// Kill stops a node's heartbeats, and closes its connection.
func (w *World) Kill(id string) {
	w.Freeze(id)
	close(w.conns[id])
}

// Drain starts or cancels a node's drain.
func (w *World) Drain(id string, cancel bool) {
	w.Helper()
	w.Apply(&metaapi.Command{Drain: &metaapi.Drain{Node: id, Cancel: cancel}})
}

// Pass lets time go by, tick by tick, and returns the nodes found dead meanwhile.
func (w *World) Pass(d time.Duration) (dead []string) {
	w.Helper()
	for end := w.Now.Add(d); w.Now.Before(end); {
		w.Now = w.Now.Add(Tick)
		for id := range w.Beating {
			w.Beat(id)
		}
		for _, n := range w.Live.FindDead(w.State.AllNodes(), w.Now) {
			w.Apply(&metaapi.Command{MarkDead: &metaapi.MarkDead{Node: n.ID}})
			dead = append(dead, n.ID)
		}
	}
	return dead
}

// Create creates a topic, named t0, t1 and so on, and returns its id.
func (w *World) Create(partitions, replicas int32) int64 {
	w.Helper()
	name := fmt.Sprint("t", len(w.State.Topics()))
	topic := &metaapi.Topic{Name: name, Partitions: partitions, Replicas: replicas, Quorum: replicas/2 + 1}
	w.Topic = w.Apply(&metaapi.Command{CreateTopic: &metaapi.CreateTopic{Topic: topic}})
	return w.Topic
}

func (w *World) partition() *metaapi.Partition {
	return w.State.Partition(meta.PartitionKey{Topic: w.Topic})
}

// Claim returns the current claim to partition 0 of Topic.
func (w *World) Claim() *metaapi.Claim {
	return &metaapi.Claim{Topic: w.Topic, Epoch: w.partition().Epoch}
}

// Open opens a ledger on some bookies, and returns its id.
func (w *World) Open(bookies ...string) int64 {
	w.Helper()
	open := &metaapi.OpenLedger{Claim: w.Claim(), After: w.partition().LastLedger, OffsetLimit: 1 << 30}
	for _, id := range bookies {
		open.WriteSet = append(open.WriteSet, &metaapi.Member{Bookie: strings.TrimSuffix(id, "?"), Run: 1})
	}
	return w.Apply(&metaapi.Command{OpenLedger: open})
}

// Close closes a ledger, whole on the given holders.
func (w *World) Close(ledger int64, extent metaapi.Extent, holders ...string) {
	w.Helper()
	closing := &metaapi.CloseLedger{Claim: w.Claim(), Ledger: ledger, Extent: &extent, Holders: holders}
	w.Apply(&metaapi.Command{CloseLedger: closing})
}

// Ledger adds a closed ledger of 10 messages on some bookies. Those marked "?" hold only part of it.
func (w *World) Ledger(bookies ...string) int64 {
	w.Helper()
	id, first := w.Open(bookies...), w.partition().NextOffset
	holders := slices.DeleteFunc(slices.Clone(bookies), func(id string) bool { return strings.HasSuffix(id, "?") })
	w.Close(id, metaapi.Extent{Length: 10, Bytes: LedgerBytes, FirstOffset: first, EndOffset: first + 10}, holders...)
	return id
}

// Want checks a list of strings.
func (w *World) Want(what string, got []string, want ...string) {
	w.Helper()
	if !slices.Equal(got, want) {
		w.Errorf("%s: got %q, want %q", what, got, want)
	}
}
