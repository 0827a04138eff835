//go:build mutants

// Package mutants shows that the tests can fail. It breaks the product one way
// at a time, through a build overlay, and requires a named test to catch it.
package mutants

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// A mutant replaces text that occurs exactly once in a file.
type mutant struct {
	name           string
	file, old, new string
	// The test in this package must pass without the change, and fail with it.
	pkg, test string
}

const guarantees = "./integration/guarantees"

func mutants() []mutant {
	return []mutant{
		{
			"no fence",
			"bookie/service.go", "s.journal.Fence(req.Ledger)", "s.journal.Fence(req.Ledger + 1<<40)",
			guarantees, "TestDelayedAppendIsNotAcknowledgedPastTheRecoveredEnd",
		},
		{
			"fence quorum one short",
			"ledger/internal/quorum/verdict.go", "len(answers)-quorum+1", "len(answers)-quorum",
			guarantees, "TestRecoveryWaitsForTheOtherHolderWhenOneIsWiped",
		},
		{
			"fence quorum one short, in simulation",
			"ledger/internal/quorum/verdict.go", "len(answers)-quorum+1", "len(answers)-quorum",
			"./ledger/internal/quorum", "TestNoScheduleLosesAnAcknowledgedEntryWithoutSayingSo",
		},
		{
			"acknowledge after stopping",
			"ledger/internal/quorum/tally.go", "t.stopped = true", "",
			"./ledger/internal/quorum", "TestNoScheduleLosesAnAcknowledgedEntryWithoutSayingSo",
		},
		{
			"confirm before sync",
			"bookie/service.go", "err = commit.Wait(ctx)", "_ = commit",
			guarantees, "TestNothingIsAcknowledgedBeforeItIsSynced",
		},
		{
			"no copy before close",
			"ledger/recovery.go", "err := r.reachQuorum(ctx, short); err != nil", "_, err := short, error(nil); err != nil",
			guarantees, "TestRecoveryCopiesAnEntryThatOneBookieHasBeforeServingIt",
		},
		{
			"no floor",
			"bookie/internal/journal/gate.go", "e.Ledger <= j.floor || j.table.dropped(e.Ledger)", "false",
			guarantees, "TestOldOwnerIsRefusedAfterItsLedgerIsFencedAndDeleted",
		},
		{
			"unsure counted as sure",
			"ledger/recovery.go", "Kind: quorum.Unsure", "Kind: quorum.Sure",
			guarantees, "TestLossOfTheOnlyCopyIsAGapAndReusesNoOffset",
		},
		{
			"no offset limit after doubt",
			"metastore/internal/machine/ledgers.go", "max(p.NextOffset, l.OffsetLimit)", "max(p.NextOffset, 0)",
			guarantees, "TestLedgerRecoveredInDoubtChangesNoOffsetOfTheNext",
		},
		{
			"any tombstone deletes any copy",
			"bookie/internal/journal/copies.go", "g.stamp < t.Stamp", "true",
			"./bookie/internal/journal", "Tombstone",
		},
		{
			"a copy is dropped before its successor is whole",
			"metastore/internal/control/jobs.go", "case j.result.err != nil:", "case false:",
			"./metastore/internal/control", "TestNoScheduleDropsANeededCopyOrLeaksOne",
		},
		{
			"a lost tombstone goes unnoticed",
			"bookie/internal/journal/manifest.go", "j.distrustAll()", "",
			guarantees, "TestLedgersThatALostTombstoneBringsBackAreDeletedAgain",
		},
		{
			"no deduplication after takeover",
			"broker/internal/partition/takeover.go", "o.stored.producers, err = o.loadProducers(ctx, chain)", "o.stored.producers = dedup.NewTable(0)",
			guarantees, "TestRetryAfterTheOwnerDiesBeforeAnsweringGetsTheFirstOffset",
		},
		{
			"no grant check on commit",
			"metastore/internal/machine/cursors.go", "case c.Grant != old.Grant:", "case false:",
			guarantees, "TestGroupOutlivesKilledAndFrozenMembersAndCoordinators",
		},
		{
			"a group passes a cut at once",
			"broker/internal/group/survey.go", "return cut.Layout - 1", "return p.Layout",
			guarantees, "TestKeysStayInOrderThroughResizesAndABrokersDeath",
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
			t.Parallel()
			if output, err := m.run(t, root); err != nil || !strings.Contains(output, "--- PASS") {
				t.Fatalf("%s does not pass on the product as it is: %v\n%s", m.test, err, output)
			}
			// A mutant that does not compile fails too, and shows nothing.
			if output, _ := m.run(t, root, "-overlay", m.overlay(t, root)); !strings.Contains(output, "--- FAIL") {
				t.Fatalf("%s did not catch it:\n%s", m.test, output)
			}
		})
	}
}

func (m mutant) run(t *testing.T, root string, flags ...string) (string, error) {
	t.Helper()
	test := exec.CommandContext(t.Context(), "go", append(append([]string{"test", "-count=1", "-v", "-run", m.test}, flags...), m.pkg)...)
	test.Dir = root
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
