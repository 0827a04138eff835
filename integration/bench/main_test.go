// Package bench compares Quire, on real processes, with NATS JetStream and with the
// least that a replicated log can do. Rivals take turns within each round. A missed
// target is reported and is no failure; a lost, repeated or altered message is.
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
	quireFlag   = flag.String("quire", "../../bin/quire", "the binary to measure")
	roundsFlag  = flag.Int("rounds", 3, "how many turns each system gets")
	systemsFlag = flag.String("systems", "", "measure only the systems whose names match")
	turnFlag    = flag.Duration("turn", 5*time.Second, "how long each system writes in each round")
	chartFlag   = flag.String("chart", "", "draw the comparison in this SVG file")
)

func TestMain(m *testing.M) {
	_ = flag.Set("test.benchtime", "1x") // Each benchmark counts its own rounds.
	m.Run()
	board.print(os.Stdout)
	if *chartFlag != "" {
		if err := os.WriteFile(*chartFlag, board.chart(), 0o644); err != nil {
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

// A rival is a system in the comparison.
type rival struct {
	system
	name string
}

// shapes lists the numbers of partitions to flood. Which suits NATS better varies, so it
// gets both, and the better counts.
func (r rival) shapes() []int {
	if r.name == natsSynced || r.name == natsUnsynced {
		return []int{1, 4}
	}
	return []int{4}
}

const (
	quire        = "Quire"
	quireTLS     = "Quire with TLS"
	ceiling      = "ceiling"
	natsSynced   = "NATS synced"
	natsUnsynced = "NATS unsynced"
)

// start starts those of the named systems that are to be measured.
func start(b *testing.B, names ...string) (rivals []rival) {
	b.Helper()
	for _, name := range names {
		switch {
		case !regexp.MustCompile(*systemsFlag).MatchString(name):
		case name == quire:
			rivals = append(rivals, rival{startQuire(b), name})
		case name == quireTLS:
			c := newQuire(b)
			c.Secure()
			rivals = append(rivals, rival{c.start(), name})
		case name == ceiling:
			rivals = append(rivals, rival{startCeiling(b), name})
		default:
			rivals = append(rivals, rival{startNATS(b, name == natsSynced), name})
		}
	}
	return rivals
}

func build(b *testing.B, pkg string) procs.Binary {
	b.Helper()
	path := filepath.Join(b.TempDir(), "server")
	if out, err := exec.CommandContext(b.Context(), "go", "build", "-o", path, pkg).CombinedOutput(); err != nil {
		b.Fatalf("cannot build %s: %v\n%s", pkg, err, out)
	}
	return procs.Binary(path)
}

func check(b *testing.B, err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

// note is check for any goroutine. The benchmark fails, but goes on.
func note(b *testing.B, err error) {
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
