package control

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

const (
	grace       = 10 * time.Second
	ledgerBytes = 100
	diskBytes   = 1 << 30
)

// A workshop is a world with a backlog, whose jobs each take one round.
type workshop struct {
	*world
	backlog *backlog
	topic   int64
	// outcome, if set, says how a job goes. Otherwise all succeed.
	outcome func(*job) result
	// attempts holds every task begun, and proposed counts the commands.
	attempts []task
	proposed int
}

// newWorkshop takes bookies named for their racks, such as x1, x2 and y1.
func newWorkshop(tb testing.TB, replicas int32, bookies ...string) *workshop {
	tb.Helper()
	w := &workshop{world: newWorld(tb), backlog: newBacklog()}
	for _, id := range bookies {
		w.add(id, diskBytes)
	}
	w.topic = w.create(1, replicas)
	return w
}

func (w *workshop) add(id string, free int64) {
	w.Helper()
	w.join(bookie(id, id[:1]))
	w.beating[id].FreeBytes = free
}

// opening opens a ledger on some bookies.
func (w *workshop) opening(bookies ...string) int64 {
	w.Helper()
	open := &metaapi.OpenLedger{Claim: w.claim(w.topic), After: w.state.Partition(meta.PartitionKey{Topic: w.topic}).LastLedger, OffsetLimit: 1 << 30}
	for _, id := range bookies {
		open.WriteSet = append(open.WriteSet, &metaapi.Member{Bookie: strings.TrimSuffix(id, "?"), Run: 1})
	}
	return w.apply(&metaapi.Command{OpenLedger: open})
}

// ledger closes one of 10 messages on some bookies. Those marked "?" are short.
func (w *workshop) ledger(bookies ...string) int64 {
	w.Helper()
	id, first := w.opening(bookies...), w.state.Partition(meta.PartitionKey{Topic: w.topic}).NextOffset
	w.apply(&metaapi.Command{CloseLedger: &metaapi.CloseLedger{
		Claim: w.claim(w.topic), Ledger: id,
		Extent:  &metaapi.Extent{Length: 10, Bytes: ledgerBytes, FirstOffset: first, EndOffset: first + 10},
		Holders: slices.DeleteFunc(slices.Clone(bookies), func(id string) bool { return strings.HasSuffix(id, "?") }),
	}})
	return id
}

func (w *workshop) run(d time.Duration) {
	w.Helper()
	for end := w.now.Add(d); w.now.Before(end); {
		w.pass(tick)
		w.backlog.observe(w.machine.Since(w.backlog.state.Version()))
		r := w.backlog.plan(surveyBookies(w.backlog.state, w.live, grace, w.now), w.now)
		w.apply(r.commands...)
		w.proposed += len(r.commands)
		for _, j := range r.started {
			if r.running(j.bookie) > laneWidth {
				w.Fatalf("too many copies are being made on %s", j.bookie)
			}
			if w.attempts, j.ended = append(w.attempts, j.task), w.now; w.outcome != nil {
				j.result = w.outcome(j)
			}
		}
	}
}

// wantCopies checks a ledger's copies, in order. Those marked "?" are not whole.
func (w *workshop) wantCopies(when string, ledger int64, want ...string) {
	w.Helper()
	var got []string
	for _, c := range w.state.Ledger(ledger).Copies {
		got = append(got, c.Bookie+map[bool]string{false: "?"}[c.Whole])
	}
	slices.Sort(got)
	w.want("the copies "+when, got, want...)
}

func (w *workshop) wantRest() {
	w.Helper()
	w.proposed, w.attempts = 0, nil
	if w.run(2 * grace); w.proposed > 0 || len(w.attempts) > 0 {
		w.Errorf("at rest, there were %d commands and %d jobs", w.proposed, len(w.attempts))
	}
}

func (w *workshop) setReplicas(replicas int32) {
	w.Helper()
	w.apply(&metaapi.Command{AlterTopic: &metaapi.AlterTopic{Topic: w.topic, Replicas: &replicas}})
}

func TestADeadBookiesCopiesAreMadeAgainAfterTheGraceAndKeptOnRecord(t *testing.T) {
	w := newWorkshop(t, 2, "x1", "x2", "y1", "y2")
	closed, open := w.ledger("x1", "y1"), w.opening("x1", "y1")
	w.kill("y1")
	w.run(grace - time.Second)
	w.wantCopies("within the grace", closed, "x1", "y1")
	w.run(2 * time.Second)
	w.wantCopies("after it", closed, "x1", "y1", "y2")
	w.wantCopies("of an open ledger", open, "x1?", "y1?")
	w.wantRest()

	w.add("y1", 1)
	w.run(time.Second)
	w.wantCopies("with the disk back, and nearly full", closed, "x1", "y2")
	w.wantRest()
}

func TestALedgerStaysUnreadableWhileRepairHasNothingToCopyFrom(t *testing.T) {
	w := newWorkshop(t, 1, "x1", "y1")
	ledger := w.ledger("x1")
	wantUnreadable := func(when string, want int) {
		t.Helper()
		if got := examine(w.state, nil, "", w.live).Unreadable; got != want {
			t.Errorf("%s, %d ledgers are unreadable, not %d", when, got, want)
		}
	}
	w.kill("x1")
	wantUnreadable("with its bookie down", 1)
	stamp := w.apply(&metaapi.Command{BeginCopy: &metaapi.BeginCopy{Ledger: ledger, Bookie: "y1"}})
	wantUnreadable("with a copy ordered", 1)
	w.apply(&metaapi.Command{ConfirmCopy: &metaapi.ConfirmCopy{Ledger: ledger, Bookie: "y1", Stamp: stamp, Run: 1}})
	wantUnreadable("with that copy made", 0)

	w.add("x1", diskBytes)
	for _, id := range []string{"x1", "y1"} {
		w.apply(&metaapi.Command{MarkDamaged: &metaapi.MarkDamaged{Ledger: ledger, Bookie: id}})
	}
	wantUnreadable("with damaged copies and no bookie to wait for", 0)
}

func TestABookieWhoseAddressIsTakenIsGoneAtOnce(t *testing.T) {
	w := newWorkshop(t, 2, "x1", "y1")
	ledger := w.ledger("x1", "y1")
	w.kill("y1")
	empty := bookie("y2", "y")
	empty.Address = "y1"
	w.join(empty)
	w.run(time.Second)
	w.wantCopies("soon after", ledger, "x1", "y1", "y2")
}

func TestShortCopiesAreFinishedInPlaceMostEndangeredFirst(t *testing.T) {
	w := newWorkshop(t, 3, "x1", "y1", "z1", "z2")
	endangered := w.ledger("x1", "y1?", "z1?")
	for range 3 * laneWidth {
		w.ledger("x1", "y1", "z1?")
	}
	w.outcome = func(j *job) result {
		if len(j.sources) != 3 || j.sources[2].ID != "z2" || !machine.CopyOn(j.record, j.sources[0].ID).Whole {
			t.Errorf("the sources for %v are %v", j.task, j.sources)
		}
		return result{}
	}
	w.run(time.Second)
	if first := w.attempts[:2]; !slices.Equal(first, []task{{endangered, "y1"}, {endangered, "z1"}}) {
		t.Errorf("the first jobs were %v", first)
	}
	for l := range w.state.Ledgers() {
		w.wantCopies("at last", l.ID, "x1", "y1", "z1")
	}
}

func TestStoredLedgersFollowTheirTopicsReplicas(t *testing.T) {
	w := newWorkshop(t, 1, "x1", "x2", "y1")
	ledger := w.ledger("x1")
	w.run(time.Second)
	w.setReplicas(2)
	w.run(time.Second)
	w.wantCopies("for two", ledger, "x1", "y1")
	w.setReplicas(3)
	w.run(time.Second)
	w.beating["x1"].FreeBytes, w.beating["y1"].FreeBytes = 1000, 1
	w.setReplicas(2)
	w.run(time.Second)
	w.wantCopies("for two again", ledger, "x2", "y1")
}

func TestATargetThatKeepsFailingIsRetriedSlowlyAndReplaced(t *testing.T) {
	w := newWorkshop(t, 2, "x1", "y1")
	ledger := w.ledger("x1", "y1?")
	w.outcome = func(j *job) result { return result{err: map[string]error{"y1": errors.New("no room")}[j.bookie]} }
	if w.run(time.Minute); len(w.attempts) < patience || len(w.attempts) > 12 {
		t.Errorf("there were %d attempts in a minute", len(w.attempts))
	}
	w.add("z1", diskBytes)
	w.run(2 * steadyTime)
	w.wantCopies("with another bookie", ledger, "x1", "z1")
	w.wantRest()
}

func TestACopyIsNotWholeWhileItsBookieReportsDamage(t *testing.T) {
	w := newWorkshop(t, 2, "x1", "y1")
	closed, open := w.ledger("x1", "y1"), w.opening("x1", "y1")
	w.beating["y1"].Damaged = []int64{closed, open, 12345}
	w.run(5 * time.Second)
	w.wantCopies("meanwhile", closed, "x1", "y1?")
	if w.proposed != 2 || len(w.attempts) < 2 || !w.state.Ledger(open).Roll {
		t.Errorf("after %d commands and %d jobs, the open ledger is %v", w.proposed, len(w.attempts), w.state.Ledger(open))
	}
	w.beating["y1"].Damaged = nil
	w.run(5 * time.Second)
	w.wantCopies("once mended", closed, "x1", "y1")
}

func TestRepairGoesOnPastLostEntries(t *testing.T) {
	w := newWorkshop(t, 2, "x1", "y1")
	ledger := w.ledger("x1?", "y1?")
	w.outcome = func(j *job) result {
		if len(j.record.Lost) == 0 {
			return result{lost: &metaapi.Range{First: 3, Limit: 5}}
		}
		return result{}
	}
	w.run(time.Second)
	w.wantCopies("at last", ledger, "x1", "y1")
	if r := examine(w.state, nil, "", w.live); r.UnderReplicated != 0 {
		t.Errorf("the report is %+v", r)
	}
}

func TestEntriesAreLostOnlyIfEveryBookieThatMightHaveThemSaysNot(t *testing.T) {
	l := &metaapi.Ledger{
		Extent: &metaapi.Extent{Length: 10}, Copies: []*metaapi.Copy{{Bookie: "a"}, {Bookie: "b"}},
		Lost: []*metaapi.Range{{First: 0, Limit: 1}},
	}
	damaged := func(next int64) error { return &bookieapi.BookieError{Code: bookieapi.Code_DAMAGED, Entry: next} }
	short, other := &bookieapi.BookieError{Code: bookieapi.Code_NO_ENTRY}, &bookieapi.BookieError{Code: bookieapi.Code_WRONG_BOOKIE}
	for _, c := range []struct {
		entry   int64
		answers map[string]error
		want    string
	}{
		{3, map[string]error{"a": damaged(7), "b": damaged(5), "c": short}, "3 to 5"},
		{3, map[string]error{"a": damaged(0), "b": short}, "3 to 10"},
		{3, map[string]error{"a": damaged(2), "b": short}, "3 to 4"},
		{3, map[string]error{"a": damaged(7)}, "waiting for bookie b"},
		{3, map[string]error{"a": damaged(7), "b": other}, "waiting for bookie b"},
		{3, map[string]error{"a": short, "b": short, "c": errors.New("timeout")}, "waiting for bookie c"},
		{3, map[string]error{"a": short, "b": short, "c": nil}, "bookie c has"},
		{0, map[string]error{"a": short, "b": short}, "not one to be copied"},
		{10, map[string]error{"a": short, "b": short}, "not one to be copied"},
	} {
		r := verdict(l, c.entry, c.answers)
		got := fmt.Sprint(r.err)
		if r.lost != nil {
			got = fmt.Sprint(r.lost.First, " to ", r.lost.Limit)
		}
		if !strings.Contains(got, c.want) || r.blameless != strings.HasPrefix(c.want, "waiting") {
			t.Errorf("entry %d, with %v: got %q (%+v), want %q", c.entry, c.answers, got, r, c.want)
		}
	}
}

// holdings returns "bookie:ledgers" for each bookie.
func (w *workshop) holdings() (counts []string) {
	for _, n := range w.state.Nodes(metaapi.Role_BOOKIE) {
		counts = append(counts, fmt.Sprint(n.ID, ":", w.backlog.held[n.ID].ledgers))
	}
	return counts
}

func TestANewBookieTakesAShareByCapacityWithoutCrowdingARack(t *testing.T) {
	for _, c := range []struct {
		id   string
		free int64
		want []string
	}{
		{"z1", diskBytes, []string{"x1:40", "y1:40", "z1:40"}},
		{"z1", diskBytes / 2, []string{"x1:48", "y1:48", "z1:24"}},
		{"y2", diskBytes, []string{"x1:60", "y1:30", "y2:30"}},
	} {
		w := newWorkshop(t, 2, "x1", "y1")
		for range 60 {
			w.ledger("x1", "y1")
		}
		// A little more room, so that no tie hangs on rounding.
		w.add(c.id, c.free+c.free/1000)
		if w.run(steadyTime - tick); w.proposed > 0 {
			t.Error("it was given ledgers before it was steady")
		}
		w.run(20 * time.Second)
		w.want("with "+c.id, w.holdings(), c.want...)
		if moved := w.backlog.held[c.id].ledgers; len(w.attempts) != int(moved) || w.state.Node(c.id).Rebalancing {
			t.Errorf("%d copies were made to move %d, and it is %v", len(w.attempts), moved, w.state.Node(c.id))
		}
		w.wantRest()
	}
}

func TestADrainedBookieIsDoneOnceItsTombstonesAreBuriedAndGoesOnceDead(t *testing.T) {
	w := newWorkshop(t, 2, "x1", "y1", "z1")
	ledger, empty := w.ledger("x1", "y1"), w.opening("x1", "y1")
	w.close(w.topic, empty, 0)
	w.drain("x1", false)
	progress := func(when, want string) {
		t.Helper()
		d := drainProgress(w.state, nil, bookie("x1", "x"), w.live)
		w.want(when, []string{fmt.Sprint(d.Done, " ", d.Remaining, " ", d.RemainingBytes, " ", d.Note)}, want)
	}
	progress("at first", "false 2 100 ")
	w.kill("z1")
	w.run(time.Second)
	progress("without a target", "false 1 100 its ledgers need 2 other bookies that take writes, and there are 1; down or read-only: z1")

	w.add("z1", diskBytes)
	w.run(time.Second)
	w.wantCopies("once moved", ledger, "y1", "z1")
	progress("with tombstones", "false 0 0 ")
	w.apply(&metaapi.Command{RemoveTombstones: &metaapi.RemoveTombstones{Tombstones: slices.Collect(w.state.Tombstones("x1"))}})
	progress("at last", "true 0 0 ")
	w.wantRest()
	w.kill("x1")
	w.run(time.Second)
	w.want("bookies", w.holdings(), "y1:2", "z1:1")
}

func TestAtRestNoLedgerIsLookedAt(t *testing.T) {
	w := newWorkshop(t, 1, "x1", "y1")
	ledger := w.ledger("x1")
	w.run(time.Second)
	// A change that the backlog has not been told of shows whether it looks.
	w.backlog.state.Merge(&metaapi.Update{Version: w.state.Version(), Changes: []*metaapi.Change{
		{Topic: &metaapi.Topic{ID: w.topic, Replicas: 2}},
	}})
	w.wantRest()
	w.backlog.distrust()
	w.run(time.Second)
	w.wantCopies("after a look", ledger, "x1", "y1")
}

// The state machine refuses an unsafe drop, and any refusal fails the test.
func TestRepairSettlesAfterAnyRunOfFaults(t *testing.T) {
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		ids := []string{"x1", "x2", "y1", "y2", "z1"}
		w := newWorkshop(t, 3, ids[:4]...)
		var ledgers []int64
		for range 12 {
			ledgers = append(ledgers, w.ledger("x1", "y1", "x2?"))
		}
		w.add("z1", diskBytes)
		w.outcome = func(*job) result { return result{err: []error{nil, nil, errors.New("failed")}[random.IntN(3)]} }
		for range 20 {
			switch id := ids[random.IntN(len(ids))]; {
			case w.beating[id] == nil:
				w.add(id, diskBytes)
			case random.IntN(3) == 0:
				w.kill(id)
			case random.IntN(2) == 0:
				w.beating[id].Damaged = ledgers[random.IntN(len(ledgers)):]
			default:
				w.setReplicas(1 + random.Int32N(4))
			}
			w.run(time.Duration(random.Int64N(int64(grace))))
		}
		w.outcome = nil
		for _, id := range ids {
			w.add(id, diskBytes)
		}
		// A task that has failed often is not tried again for a while.
		w.run(longestRetry + grace)
		for l := range w.state.Ledgers() {
			whole := !slices.ContainsFunc(l.Copies, func(c *metaapi.Copy) bool { return !c.Whole })
			if !whole || len(l.Copies) != int(w.state.Topic(w.topic).Replicas) {
				t.Fatalf("seed %d: a ledger has the copies %v", seed, l.Copies)
			}
		}
		w.wantRest()
	}
}

func BenchmarkLookingAtEveryLedger(b *testing.B) {
	w := newWorkshop(b, 3, "x1", "y1", "z1", "z2")
	for range 100_000 {
		w.ledger("x1", "y1", "z1")
	}
	w.run(tick)
	for b.Loop() {
		w.backlog.distrust()
		w.run(tick)
	}
}
