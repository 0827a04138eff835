// Package audit counts and reads the stored copies of ledgers, rather than take the
// cluster's word for its health.
package audit

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
	"github.com/quire-mq/quire/integration/chaos/internal/nemesis"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/rpc"
)

// callTimeout ends a wait on a dead link.
const callTimeout = 5 * time.Second

// An Auditor looks into one cluster.
type Auditor struct {
	pool      *rpc.Pool
	metastore *meta.Client
	log       *history.Recorder
}

// New returns an auditor, which must be closed.
func New(cluster nemesis.Cluster, log *history.Recorder) *Auditor {
	pool := node.Env{Dial: cluster.DialAsNode}.WithDefaults().NewPool()
	var addrs []string
	for _, n := range cluster.Nodes() {
		if n.Role == nemesis.Metastore {
			addrs = append(addrs, n.Addr)
		}
	}
	return &Auditor{pool, meta.NewClient(pool, addrs, ""), log}
}

// Close releases the auditor's connections.
func (a *Auditor) Close() { a.pool.Close() }

func (a *Auditor) state(ctx context.Context) (*meta.State, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return a.metastore.Load(ctx)
}

// Replicated returns nil if each ledger of some topics is on record as having its
// replicas on live bookies. It reads no copy, since that would show them their damage.
func (a *Auditor) Replicated(ctx context.Context, topics []string) error {
	state, err := a.state(ctx)
	if err != nil {
		return err
	}
	for l := range state.Ledgers() {
		topic := state.Topic(l.Topic)
		if !slices.Contains(topics, topic.Name) || l.Extent != nil && l.Extent.Length == 0 {
			continue
		}
		var held int32
		for _, c := range l.Copies {
			if bookie := state.Node(c.Bookie); bookie != nil && bookie.Live && (c.Whole || l.Extent == nil) {
				held++
			}
		}
		if held < topic.Replicas {
			return fmt.Errorf("ledger %d of %s has %d copies", l.ID, topic.Name, held)
		}
	}
	return nil
}

// Inspect reads a bookie's copies, and records only hidden damage. By the end of a trial,
// compaction would have come upon what the scrub missed. Other faults may keep it from
// reading anything.
func (a *Auditor) Inspect(ctx context.Context, bookie nemesis.Node) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	state, err := a.state(ctx)
	if err != nil {
		return
	}
	for _, f := range a.examineAll(ctx, state, func(n *metaapi.Node) bool { return n != nil && n.Address == bookie.Addr }) {
		if f.hidden != nil {
			a.record(f)
		}
	}
}

// Run reads every copy of every closed ledger from its bookie. Copies may be on the
// move, so it records the first pass that finds enough of them, or else the last. A
// pass that meets hidden damage is the last, since its own reads set off the repair.
func (a *Auditor) Run(ctx context.Context, patience time.Duration) {
	var findings []finding
	_ = history.Retry(ctx, patience, func(ctx context.Context) error {
		state, err := a.state(ctx)
		if err != nil {
			return err
		}
		if pass := a.examineAll(ctx, state, func(*metaapi.Node) bool { return true }); ctx.Err() == nil {
			findings = pass
		}
		if slices.ContainsFunc(findings, func(f finding) bool { return f.hidden != nil }) {
			return nil
		}
		if len(findings) == 0 || slices.ContainsFunc(findings, func(f finding) bool { return f.short }) {
			return errors.New("copies are missing")
		}
		return nil
	})
	for _, f := range findings {
		a.record(f)
	}
}

func (a *Auditor) record(f finding) {
	f.Start, f.Outcome = a.log.Now(), history.Failed
	a.log.Record(f.Event, f.hidden)
}

// A finding is the result of reading one ledger's copies.
type finding struct {
	history.Event
	// short says that fewer copies could be read than the topic has replicas.
	short bool
	// hidden is damage to a copy that is on record as whole.
	hidden error
}

// examineAll reads the copies of closed ledgers that the chosen bookies hold.
func (a *Auditor) examineAll(ctx context.Context, state *meta.State, chosen func(*metaapi.Node) bool) (findings []finding) {
	for l := range state.Ledgers() {
		if l.Extent != nil && l.Extent.EndOffset > l.Extent.FirstOffset && len(surviving(l)) > 0 {
			findings = append(findings, a.examine(ctx, state, l, chosen))
		}
	}
	return findings
}

func (a *Auditor) examine(ctx context.Context, state *meta.State, l *metaapi.Ledger, chosen func(*metaapi.Node) bool) finding {
	topic := state.Topic(l.Topic)
	f := finding{Event: history.Event{
		Op: history.Audit, Ledger: l.ID, Topic: topic.Name, Partition: int(l.Partition),
		Offset: l.Extent.FirstOffset, Next: l.Extent.EndOffset,
	}}
	for _, c := range l.Copies {
		bookie := state.Node(c.Bookie)
		if !chosen(bookie) {
			continue
		}
		sum, err := a.readCopy(ctx, bookie, l)
		if err == nil {
			f.Copies = append(f.Copies, sum)
			continue
		}
		f.Note += fmt.Sprintf("bookie %s: %v; ", c.Bookie, err)
		if refusal, ok := errors.AsType[*bookieapi.BookieError](err); ok && refusal.Code == bookieapi.Code_DAMAGED && c.Whole {
			f.hidden = fmt.Errorf("the copy at %s is on record as whole: %s", bookie.Address, refusal.Message)
		}
	}
	f.short = len(f.Copies) < int(topic.Replicas)
	return f
}

// surviving returns the entries of a closed ledger that are not on record as lost.
// Lost entries show as gaps, which the checker judges.
func surviving(l *metaapi.Ledger) (ranges []metaapi.Range) {
	var next int64
	for _, lost := range l.Lost {
		if lost.First > next {
			ranges = append(ranges, metaapi.Range{First: next, Limit: lost.First})
		}
		next = lost.Limit
	}
	if next < l.Extent.Length {
		ranges = append(ranges, metaapi.Range{First: next, Limit: l.Extent.Length})
	}
	return ranges
}

// readCopy returns the checksum of a ledger as one bookie has it.
func (a *Auditor) readCopy(ctx context.Context, bookie *metaapi.Node, l *metaapi.Ledger) (sum uint32, err error) {
	if bookie == nil || !bookie.Live {
		return 0, errors.New("it is gone")
	}
	api := bookieapi.NewBookieClient(a.pool.Conn(bookie.Address))
	for _, r := range surviving(l) {
		request := &bookieapi.ReadRequest{Bookie: bookie.ID, Ledger: l.ID, First: r.First, Limit: r.Limit, MaxBytes: 1 << 20}
		for request.First < request.Limit {
			entries, err := api.Read(ctx, request)
			if err != nil {
				return 0, err
			}
			if len(entries) == 0 {
				return 0, fmt.Errorf("it ends at entry %d", request.First)
			}
			for _, entry := range entries {
				sum = crc32.Update(sum, crc32.IEEETable, entry)
			}
			request.First += int64(len(entries))
		}
	}
	return sum, nil
}
