//go:build mutants

// Package mutants shows that the tests can fail. It breaks the product one way
// at a time, through a build overlay, and requires a named test to catch it.
package mutants

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// A mutant replaces text that occurs exactly once in a file.
type mutant struct {
	name           string
	file, old, new string
	catcher        catcher
}

// A catcher is a run of "go test" that must pass without a change, and fail with it.
type catcher struct {
	args []string
	// symptom is what its output has when it fails for the right reason.
	symptom string
}

func named(pkg, test string) catcher { return catcher{[]string{pkg, "-run", test}, "--- FAIL"} }

// trials are chaos trials in one process, of which one must fail a check. A seed does
// not fix the timing, so there are several, each of which is likely to.
func trials(faults, seeds, check string) catcher {
	args := []string{"./integration/chaos/internal/inprocess", "-faults", faults, "-seeds", seeds, "-duration", "5s", "-patience", "20s"}
	return catcher{args, "  " + check + " ("}
}

const (
	guarantees = "./integration/guarantees"
	board      = "broker/internal/queue/internal/board/"
)

func mutants() []mutant {
	return []mutant{
		{
			"no fence",
			"bookie/service.go", "s.journal.Fence(req.Ledger)", "s.journal.Fence(req.Ledger + 1<<40)",
			named(guarantees, "TestDelayedAppendIsNotAcknowledgedPastTheRecoveredEnd"),
		},
		{
			"fence quorum one short",
			"ledger/internal/quorum/verdict.go", "len(answers)-quorum+1", "len(answers)-quorum",
			named(guarantees, "TestRecoveryWaitsForTheOtherHolderWhenOneIsWiped"),
		},
		{
			"fence quorum one short, in simulation",
			"ledger/internal/quorum/verdict.go", "len(answers)-quorum+1", "len(answers)-quorum",
			named("./ledger/internal/quorum", "TestNoScheduleLosesAnAcknowledgedEntryWithoutSayingSo"),
		},
		{
			"acknowledge after stopping",
			"ledger/internal/quorum/tally.go", "t.stopped = true", "",
			named("./ledger/internal/quorum", "TestNoScheduleLosesAnAcknowledgedEntryWithoutSayingSo"),
		},
		{
			"confirm before sync",
			"bookie/service.go", "err = commit.Wait(ctx)", "_ = commit",
			named(guarantees, "TestNothingIsAcknowledgedBeforeItIsSynced"),
		},
		{
			"confirm before sync, in trials",
			"bookie/service.go", "err = commit.Wait(ctx)", "_ = commit",
			trials("blackout", "1-4", "lost"),
		},
		{
			"sure of buffered entries after a reboot",
			"bookie/internal/journal/manifest.go", "return run > j.history.Rebooted", "return true",
			named(guarantees, "TestPowerCutThatErasesABufferedLedgerIsAGapAndReusesNoOffset"),
		},
		{
			"sure of buffered entries after a reboot, in trials",
			"bookie/internal/journal/manifest.go", "return run > j.history.Rebooted", "return true",
			trials("blackout", "1-8", "two values at one offset"),
		},
		{
			"no sync at a fence",
			"bookie/internal/journal/gate.go", "return j.flush(j.shut(ledger))", "return j.shut(ledger).last",
			named(guarantees, "TestBufferedLedgerIsSyncedWhenItIsClosed"),
		},
		{
			"a blind scrub, in trials",
			"bookie/internal/journal/scrub.go", "c.confirm(r.ledger, entries)", "_ = entries",
			trials("flip-bits", "1-10", "damage went unnoticed"),
		},
		{
			"retention keeps too little, in trials",
			"broker/internal/partition/retention.go", "p.log.bytes() - topic.RetentionBytes", "p.log.bytes() - topic.RetentionBytes/2",
			trials("reset", "1-2", "lost"),
		},
		{
			"no copy before close",
			"ledger/replication.go", "err := r.reachQuorum(ctx, short); err != nil", "_, err := short, error(nil); err != nil",
			named(guarantees, "TestRecoveryCopiesAnEntryThatOneBookieHasBeforeServingIt"),
		},
		{
			"no floor",
			"bookie/internal/journal/gate.go", "e.Ledger <= j.floor || j.table.dropped(e.Ledger)", "false",
			named(guarantees, "TestOldOwnerIsRefusedAfterItsLedgerIsFencedAndDeleted"),
		},
		{
			"unsure counted as sure",
			"ledger/recovery.go", "Kind: quorum.Unsure", "Kind: quorum.Sure",
			named(guarantees, "TestLossOfTheOnlyCopyIsAGapAndReusesNoOffset"),
		},
		{
			"a crashed bookie is taken at its word",
			"ledger/recovery.go", "Kind: quorum.Crashed", "Kind: quorum.Sure",
			named(guarantees, "TestRecoveryAfterAPowerCutWaitsForTheSoundHolder"),
		},
		{
			"a start trusts its disk",
			"bookie/membership.go", "audit.begin(run)", "",
			named(guarantees, "TestDiskPutBackWithinARunIsRepaired"),
		},
		{
			"a restore ends a ledger at its longest copy",
			"broker/internal/partition/origins.go", "return next.PreviousLength, nil", "return math.MaxInt64, nil",
			named(guarantees, "TestRestoreDoesNotReviveARefusedWriteAtAnOffsetThatWasSeen"),
		},
		{
			"no offset limit after doubt",
			"metastore/internal/machine/ledgers.go", "max(p.NextOffset, l.OffsetLimit)", "max(p.NextOffset, 0)",
			named(guarantees, "TestLedgerRecoveredInDoubtChangesNoOffsetOfTheNext"),
		},
		{
			"any tombstone deletes any copy",
			"bookie/internal/journal/copies.go", "g.stamp < t.Stamp", "true",
			named("./bookie/internal/journal", "Tombstone"),
		},
		{
			"a copy is dropped before its successor is whole",
			"metastore/internal/control/jobs.go", "case j.result.err != nil:", "case false:",
			named("./metastore/internal/control", "TestNoScheduleDropsANeededCopyOrLeaksOne"),
		},
		{
			"a lost tombstone goes unnoticed",
			"bookie/internal/journal/manifest.go", "j.distrustAll()", "",
			named(guarantees, "TestLedgersThatALostTombstoneBringsBackAreDeletedAgain"),
		},
		{
			"no deduplication after takeover",
			"broker/internal/partition/takeover.go", "o.stored.producers, err = o.loadProducers(ctx, chain)", "o.stored.producers = dedup.NewTable(0)",
			named(guarantees, "TestRetryAfterTheOwnerDiesBeforeAnsweringGetsTheFirstOffset"),
		},
		{
			"no deduplication after takeover, in trials",
			"broker/internal/partition/takeover.go", "o.stored.producers, err = o.loadProducers(ctx, chain)", "o.stored.producers = dedup.NewTable(0)",
			// Producers are told of a loss that never was.
			trials("orphan,kill", "1-4", "gap"),
		},
		{
			"a handover forgets a commit, in trials",
			"metastore/internal/machine/cursors.go", "cursor.Released = c.Grant", "cursor.Released, cursor.Offset = c.Grant, cursor.Offset/2",
			trials("reset", "1-2", "a cursor went back"),
		},
		{
			"a late call undoes a later one",
			"metastore/internal/machine/calls.go", "len(d.changes) > 0 &&", "false &&",
			named(guarantees, "TestALateCallUndoesNoLaterOne"),
		},
		{
			"a retry is applied again",
			"internal/meta/calls.go", "r.ID == call.ID && r.Subject == call.Subject", "false && r.ID == call.ID",
			named(guarantees, "TestARetryGetsTheFirstResult"),
		},
		{
			"no grant check on commit",
			"metastore/internal/machine/cursors.go", "case c.Grant != old.Grant:", "case false:",
			named(guarantees, "TestGroupOutlivesKilledAndFrozenMembersAndCoordinators"),
		},
		{
			"a group passes a cut at once",
			"internal/meta/records.go", "return cut.Layout - 1", "return p.Layout",
			named(guarantees, "TestKeysStayInOrderThroughResizesAndABrokersDeath"),
		},
		{
			"a queue accepts a late ack",
			board + "settle.go", "m.state != leased || m.lease.number != t.Lease", "m.state != leased",
			named("./integration/queues", "TestALateAckCannotReleaseANewerLease"),
		},
		{
			"a queue writes a dead letter without its condition",
			"broker/internal/queue/letters.go", ", ReadTo: &burial.ReadTo}", "}",
			named("./integration/queues", "TestADeposedCoordinatorsLateDeadLetterIsRefused"),
		},
		{
			"a queue confirms an ack before it is recorded, in trials",
			"broker/internal/queue/workers.go", "return failures, c.await(ctx, mark)", "return failures, c.await(ctx, min(mark, 0))",
			trials("orphan,kill", "1-6", "a confirmed ack did not hold"),
		},
		{
			"a queue ignores a key's line, in trials",
			board + "intake.go", "b.queue.Ordered && m.body.Key != nil", "false",
			trials("reset", "1", "a key was worked out of order"),
		},
		{
			"a queue gives up an attempt early, in trials",
			board + "settle.go", "m.failures >= b.queue.MaxAttempts", "m.failures+1 >= b.queue.MaxAttempts",
			trials("reset", "1", "dead-lettered without cause"),
		},
		{
			"a start trusts its disk, in trials",
			"bookie/membership.go", "audit.begin(run)", "",
			trials("old-disk", "1-6", "missing copies"),
		},
		{
			"retention goes by the owner's clock, in trials",
			"broker/internal/clock/clock.go", "bySteps := c.at(now).Add(-age)", "bySteps := c.wall().Add(-age)",
			trials("wrong-clock", "1-6", "lost"),
		},
		{
			"a late call undoes a later one, in trials",
			"metastore/internal/machine/calls.go", "first := d.state.Receipt(c); first != nil {",
			"first := d.state.Receipt(c); c.Command != nil {\nreturn d.decide(c.Command)\n} else if first != nil {",
			trials("late-calls", "1-2", "a confirmed change did not hold"),
		},
		{
			"offsets do not jump at a restore, in trials",
			"metastore/internal/machine/era.go", "p.Epoch, p.NextOffset = base, base", "p.Epoch = base",
			trials("restore", "1-2", "two values at one offset"),
		},
	}
}

func TestEachBreakIsCaught(t *testing.T) {
	root, err := filepath.Abs("../..")
	if err != nil {
		t.Fatal(err)
	}
	for _, m := range mutants() {
		t.Run(m.name, func(t *testing.T) {
			// Trials take all the processors, and starved metastores keep no leader.
			if !strings.Contains(m.catcher.args[0], "chaos") {
				t.Parallel()
			}
			if output, err := m.run(t, root); err != nil || !strings.Contains(output, "--- PASS") {
				t.Fatalf("%q does not pass on the product as it is: %v\n%s", m.catcher.args, err, output)
			}
			// A mutant that does not compile fails too, and shows nothing.
			output, _ := m.run(t, root, "-overlay", m.overlay(t, root))
			sightings := strings.Count(output, m.catcher.symptom)
			if sightings == 0 {
				t.Fatalf("%q did not catch it:\n%s", m.catcher.args, output)
			}
			t.Logf("sightings of %q: %d", m.catcher.symptom, sightings)
		})
	}
}

func (m mutant) run(t *testing.T, root string, flags ...string) (string, error) {
	t.Helper()
	test := exec.CommandContext(t.Context(), "go", slices.Concat([]string{"test", "-count=1", "-v"}, flags, m.catcher.args)...)
	// A trial that fails leaves its evidence in the temporary directory.
	test.Dir, test.Env = root, append(os.Environ(), "TMPDIR="+t.TempDir())
	output, err := test.CombinedOutput()
	return string(output), err
}

// overlay writes the broken file, and returns the path of the overlay that puts it in place.
func (m mutant) overlay(t *testing.T, root string) string {
	t.Helper()
	original, dir := filepath.Join(root, m.file), t.TempDir()
	source, err := os.ReadFile(original)
	if err != nil {
		t.Fatal(err)
	}
	if n := strings.Count(string(source), m.old); n != 1 {
		t.Fatalf("%s has %q %d times, not once", m.file, m.old, n)
	}
	broken, overlay := filepath.Join(dir, "broken.go"), filepath.Join(dir, "overlay.json")
	contents, err := json.Marshal(map[string]map[string]string{"Replace": {original: broken}})
	if err == nil {
		err = os.WriteFile(overlay, contents, 0o600)
	}
	if err == nil {
		err = os.WriteFile(broken, []byte(strings.Replace(string(source), m.old, m.new, 1)), 0o600)
	}
	if err != nil {
		t.Fatal(err)
	}
	return overlay
}
