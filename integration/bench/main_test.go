// Package bench holds every benchmark of a whole cluster, each on real processes. "make bench BENCH=..." selects them.
//
// Throughput, Queue, OneInFlight and EndToEnd compare Quire with NATS JetStream, and with the least that a replicated
// log can do. Those systems take turns within each round, so that they meet the same noise. Throughput also compares
// Quire's own client with franz-go, a Kafka client. The other benchmarks measure Quire alone. A missed target is
// reported and is no failure; a lost, repeated or altered message is.
//
// The benchmarks whose names begin with Scale measure large clusters, at the fraction of their full sizes that -scale
// gives. A figure of ∞ means that a wait was given up, and the benchmark's log says why.
//
// It is a module of its own so that users of Quire's client do not depend on NATS or franz-go.
package bench

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"github.com/quire-mq/quire/integration/internal/procs"
)

var (
	quireFlag    = flag.String("quire", "../../bin/quire", "the binary to measure")
	baselineFlag = flag.String("baseline", "", "another build of quire, to take turns with the first")
	roundsFlag   = flag.Int("rounds", 3, "how many turns each system gets")
	systemsFlag  = flag.String("systems", "", "measure only the systems whose names match")
	turnFlag     = flag.Duration("turn", 5*time.Second, "how long each system writes in each round")
	chartFlag    = flag.String("chart", "", "draw the comparison in this SVG file")
)

func TestMain(m *testing.M) {
	_ = flag.Set("test.benchtime", "1x") // Each benchmark counts its own rounds.
	m.Run()
	results.print(os.Stdout)
	if *chartFlag != "" {
		if err := os.WriteFile(*chartFlag, results.chart(), 0o644); err != nil {
			panic(err)
		}
	}
}

// A system is a running cluster.
type system interface {
	// create makes a topic that has three replicas of so many partitions.
	create(partitions int) topic
}

// A topic fails its benchmark at any error.
type topic interface {
	// flood sends messages 0 and on, as fast as it can and for as long as more says,
	// and returns how many once all are acknowledged.
	flood(p payloads, more func(serial int64) bool) int64
	// send sends one message at once, and calls done when it is acknowledged.
	send(payload []byte, done func())
	// consume reads from the beginning as a new group, with cumulative acks, until ctx
	// ends. It may call handle from several goroutines.
	consume(ctx context.Context, handle func(payload []byte))
	// remove returns once the space is free.
	remove()
}

// A competitor is a system in the comparison.
type competitor struct {
	system
	name string
}

// partitionCounts lists the numbers of partitions to flood. Which suits NATS better varies, so it
// gets both, and the better counts.
func (r competitor) partitionCounts() []int {
	if r.name == natsSynced || r.name == natsUnsynced {
		return []int{1, 4}
	}
	return []int{4}
}

const (
	quire        = "Quire"
	baseline     = "Quire baseline"
	quireTLS     = "Quire with TLS"
	franz        = "Quire with franz-go"
	ceiling      = "ceiling"
	natsSynced   = "NATS synced"
	natsUnsynced = "NATS unsynced"
)

// start starts those of the named systems that are to be measured.
func start(b *testing.B, names ...string) (competitors []competitor) {
	b.Helper()
	for _, name := range names {
		switch {
		case !regexp.MustCompile(*systemsFlag).MatchString(name):
		case name == quire:
			competitors = append(competitors, competitor{startQuire(b), name})
		case name == baseline:
			if *baselineFlag != "" {
				competitors = append(competitors, competitor{newQuire(b, *baselineFlag).start(), name})
			}
		case name == quireTLS:
			c := newQuire(b, *quireFlag)
			c.Secure()
			competitors = append(competitors, competitor{c.start(), name})
		case name == franz:
			competitors = append(competitors, competitor{franzCluster{startQuire(b)}, name})
		case name == ceiling:
			competitors = append(competitors, competitor{startCeiling(b), name})
		default:
			competitors = append(competitors, competitor{startNATS(b, name == natsSynced), name})
		}
	}
	return competitors
}

func build(b *testing.B, pkg string) procs.Binary {
	b.Helper()
	path := filepath.Join(b.TempDir(), "server")
	if out, err := exec.CommandContext(b.Context(), "go", "build", "-o", path, pkg).CombinedOutput(); err != nil {
		b.Fatalf("cannot build %s: %v\n%s", pkg, err, out)
	}
	return procs.Binary(path)
}

// reportError is testkit.Check for any goroutine. The benchmark fails, but goes on.
func reportError(b *testing.B, err error) {
	b.Helper()
	if err != nil && !b.Failed() {
		b.Error(err)
	}
}

func sizeName(size int) string {
	if size%1024 == 0 {
		return fmt.Sprint(size/1024, " KiB")
	}
	return fmt.Sprint(size, " B")
}
