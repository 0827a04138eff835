package trial

import (
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/nemesis"
)

// Options say which trial to run.
type Options struct {
	Seed uint64
	// Duration is how long new faults keep coming.
	Duration time.Duration
	// Kinds chooses the faults. The default is all that the cluster supports.
	Kinds []nemesis.Kind
	// EachKind goes on past Duration until each of Kinds has been confirmed.
	EachKind bool
	// Hold is how long a typical fault lasts; some last three times that. The
	// default, 3 seconds, is what it takes for a silent node to be found dead.
	Hold time.Duration
	// Patience bounds each wait for what a sound cluster does unaided, such as a
	// repair. The default is 90 seconds.
	Patience time.Duration

	// Dir is made, and gets verdict.txt, history.jsonl, report.html, repeat.sh and logs/.
	Dir string
	// Command is the shell command that repeats the trial.
	Command string
	// Progress, unless nil, is given a line as each fault begins and ends.
	Progress func(line string)
}
