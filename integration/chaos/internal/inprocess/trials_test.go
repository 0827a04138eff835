package inprocess_test

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/quire-mq/quire/integration/chaos/internal/inprocess"
	"github.com/quire-mq/quire/integration/chaos/internal/nemesis"
	"github.com/quire-mq/quire/integration/chaos/internal/trial"
	"github.com/quire-mq/quire/internal/testkit"
)

var (
	seeds    = flag.String("seeds", "", "run this seed, or range such as 1-1000, in place of the quick set")
	faults   = flag.String("faults", "all", "with -seeds: the kinds of fault, with commas")
	each     = flag.Bool("each", false, "with -seeds: go on until each kind of fault has come")
	duration = flag.Duration("duration", 3*time.Second, "how long new faults keep coming in each trial")
	patience = flag.Duration("patience", time.Minute, "how long to wait for a cluster that makes no progress")
	out      = flag.String("out", "", "keep every trial's files in this directory; by default only a failure's are kept, in a temporary one")
)

func TestMain(m *testing.M) {
	// A trial's clients keep their pace whatever they get, and need about a third of a core. With more trials than
	// the cores can serve, every call outlasts its timeout.
	testkit.SetParallel(2*runtime.GOMAXPROCS(0), runtime.GOMAXPROCS(0))
	// sarama's metrics have one goroutine, which lasts as long as the process.
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("github.com/rcrowley/go-metrics.(*meterArbiter).tick"))
}

// slowdown keeps the producers from outrunning the queues under the race detector.
func slowdown() int {
	if testkit.Race() {
		return 4
	}
	return 1
}

type plan struct {
	seed   uint64
	faults string
	each   bool
}

// quickSet has every kind of fault. The seeds of its blackouts lose all that was not
// synced. There are three, since the last write before one may hold no message.
func quickSet() []plan {
	return []plan{
		{1, "orphan,kill,late-calls", true},
		{2, "resize,reset,kill,repeated-calls", true},
		{3, "pause,restart,delay,wrong-clock", true},
		{4, "partition,power-cut,slow-sync", true},
		{5, "one-way,partial,scale", true},
		{6, "wipe,flip-bits", true},
		{7, "shorten,full-disk", true},
		{10, "blackout,old-disk", true},
		{12, "blackout,torn-write", true},
		{13, "blackout,restore", true},
	}
}

// shortSeeds are the trials of the quick set that "make test" has time for. "make test-race" runs them all.
var shortSeeds = []uint64{3, 4, 6, 13}

func plans(t *testing.T) (list []plan) {
	t.Helper()
	if *seeds == "" && testing.Short() {
		return slices.DeleteFunc(quickSet(), func(p plan) bool { return !slices.Contains(shortSeeds, p.seed) })
	}
	if *seeds == "" {
		return quickSet()
	}
	from, to, isRange := strings.Cut(*seeds, "-")
	if !isRange {
		to = from
	}
	first, errFirst := strconv.ParseUint(from, 10, 32)
	last, errLast := strconv.ParseUint(to, 10, 32)
	if errFirst != nil || errLast != nil || last < first {
		t.Fatalf("-seeds %s is neither a number nor a range such as 1-1000", *seeds)
	}
	for seed := first; seed <= last; seed++ {
		list = append(list, plan{seed, *faults, *each})
	}
	return list
}

func TestTrials(t *testing.T) {
	for _, p := range plans(t) {
		t.Run(fmt.Sprint("seed-", p.seed), func(t *testing.T) {
			t.Parallel()
			cluster := inprocess.Start(t, p.seed)
			kinds, err := nemesis.ParseKinds(p.faults, cluster.Kinds())
			if err != nil {
				t.Fatal(err)
			}
			verdict, err := trial.Run(t.Context(), cluster, trial.Options{
				Seed: p.seed, Duration: *duration, Kinds: kinds, EachKind: p.each,
				Hold: 1400 * time.Millisecond, Patience: *patience, Slowdown: slowdown(),
				Dir: directory(t, p.seed),
				Command: fmt.Sprintf("go -C integration/chaos test ./internal/inprocess -count=1 -v -seeds %d -faults %s -each=%t -duration %v",
					p.seed, p.faults, p.each, *duration),
				Progress: func(line string) { t.Log(line) },
			})
			if err != nil {
				t.Fatal(err)
			}
			t.Log(verdict)
			if !verdict.Passed() {
				t.Fail()
			}
		})
	}
}

func directory(t *testing.T, seed uint64) string {
	t.Helper()
	name := fmt.Sprint("seed-", seed)
	dir := filepath.Join(*out, name)
	if *out == "" {
		var err error
		if dir, err = os.MkdirTemp("", "quire-chaos-"+name+"-"); err != nil { //nolint:usetesting // It must outlast a test that fails.
			t.Fatal(err)
		}
	}
	t.Cleanup(func() {
		if t.Failed() {
			t.Log("the verdict, history, logs and report are in", dir)
		} else if *out == "" {
			_ = os.RemoveAll(dir)
		}
	})
	return dir
}
