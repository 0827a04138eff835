package mutants

import (
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

var which = flag.String("mutants", "", `run "all" the mutants, or the "sample" and compile the rest`)

// A mutant is one way to break the product.
type mutant struct {
	name    string
	changes []change
	catcher catcher
	sample  bool
}

// A catcher is a run of "go test" that must pass on the product, and fail on the mutant.
type catcher struct {
	args []string
	// symptom is what the output has when the run fails for the right reason.
	symptom string
	// alone is set if the run takes all the processors. A starved metastore keeps no leader.
	alone bool
}

func test(pkg, name string) catcher {
	return catcher{args: []string{pkg, "-run", name}, symptom: "--- FAIL"}
}

// trials are chaos trials in one process, of which one must fail a check. A seed does
// not fix the timing, so there are several, each of which is likely to.
func trials(faults, seeds, check string) catcher {
	args := []string{"./integration/chaos/internal/inprocess", "-faults", faults, "-seeds", seeds, "-duration", "5s"}
	// A mutant that stalls is given up on early, but a metastore with slow disks rightly takes that long over a change.
	if !strings.Contains(faults, "slow-sync") {
		args = append(args, "-patience", "20s")
	}
	return catcher{args: args, symptom: "  " + check + " (", alone: true}
}

func TestEveryChangeFitsItsMarkAndEveryMarkIsUsed(t *testing.T) {
	product := findMarks(t)
	used := make(map[string]bool)
	for _, m := range catalog {
		t.Run(m.name, func(t *testing.T) { product.apply(t, m.changes) })
		for _, c := range m.changes {
			used[c.mark] = true
		}
	}
	for mark, path := range product.files {
		if !used[mark] {
			t.Errorf("no mutant uses the mark %q in %s", mark, path)
		}
	}
}

func TestEachMutantIsCaught(t *testing.T) {
	if *which != "all" && *which != "sample" {
		t.Skip(`"make mutants" runs this`)
	}
	product := findMarks(t)
	for _, m := range catalog {
		t.Run(m.name, func(t *testing.T) {
			if !m.catcher.alone {
				t.Parallel()
			}
			overlay := "-overlay=" + product.overlay(t, m.changes)
			for _, c := range m.changes {
				if output, err := product.goCommand(t, "build", overlay, filepath.Dir(product.files[c.mark])); err != nil {
					t.Fatalf("the mutant does not compile: %v\n%s", err, output)
				}
			}
			if *which == "all" || m.sample {
				m.catcher.check(t, product, overlay)
			}
		})
	}
}

func (c catcher) check(t *testing.T, product source, overlay string) {
	t.Helper()
	goTest := []string{"test", "-count=1", "-v"}
	output, err := product.goCommand(t, slices.Concat(goTest, c.args)...)
	if err != nil || !strings.Contains(output, "--- PASS") {
		t.Fatalf("%q does not pass on the product as it is: %v\n%s", c.args, err, output)
	}
	output, _ = product.goCommand(t, slices.Concat(goTest, []string{overlay}, c.args)...)
	sightings := strings.Count(output, c.symptom)
	if sightings == 0 {
		t.Fatalf("%q did not catch it:\n%s", c.args, output)
	}
	t.Logf("sightings of %q: %d", c.symptom, sightings)
}

func (s source) goCommand(t *testing.T, args ...string) (string, error) {
	t.Helper()
	command := exec.CommandContext(t.Context(), "go", args...)
	command.Dir = s.root
	// A trial that fails leaves its evidence in the temporary directory. The trials are in a module of their own.
	command.Env = append(os.Environ(), "TMPDIR="+t.TempDir(), "GOWORK="+filepath.Join(s.root, "integration/chaos/go.work"))
	output, err := command.CombinedOutput()
	return string(output), err
}
