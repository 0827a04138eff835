// Package trial runs a workload on a cluster through a schedule of faults, heals
// it, judges the history and leaves the evidence in a directory.
package trial

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/admin"
	"github.com/quire-mq/quire/integration/chaos/internal/audit"
	"github.com/quire-mq/quire/integration/chaos/internal/history"
	"github.com/quire-mq/quire/integration/chaos/internal/nemesis"
	"github.com/quire-mq/quire/integration/chaos/internal/report"
	"github.com/quire-mq/quire/integration/chaos/internal/workload"
)

// saveTimeout bounds the fetching of logs, which is done even after an interrupt.
const saveTimeout = 30 * time.Second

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
	// Slowdown, if it is over 1, divides the producers' rates.
	Slowdown int

	// Dir is made, and gets verdict.txt, history.jsonl, report.html, repeat.sh and logs/.
	Dir string
	// Command is the shell command that repeats the trial.
	Command string
	// Progress, unless nil, is given a line as each fault begins and ends.
	Progress func(line string)
}

// Run runs one trial on a cluster that has no topics. An error means that the trial
// could not be run, or was interrupted; what there is of its evidence is still saved.
func Run(ctx context.Context, cluster nemesis.Cluster, opts Options) (Verdict, error) {
	opts.Hold, opts.Patience = cmp.Or(opts.Hold, 3*time.Second), cmp.Or(opts.Patience, 90*time.Second)
	if opts.Duration <= 0 || opts.Hold < 10*time.Millisecond {
		return Verdict{}, errors.New("a trial needs a duration above 0, and a hold of at least 10ms")
	}
	if opts.Progress == nil {
		opts.Progress = func(string) {}
	}
	if err := os.MkdirAll(filepath.Join(opts.Dir, "logs"), 0o755); err != nil {
		return Verdict{}, err
	}
	log := history.NewRecorder()
	scheduleErr, err := drive(ctx, cluster, opts, log)
	events := log.Events()
	verdict := Verdict{Summary: summarise(opts.Seed, events)}
	if err = cmp.Or(ctx.Err(), err); err != nil {
		verdict.Violations = []string{"the trial was not completed: " + err.Error()}
	} else {
		verdict.judge(events, opts, scheduleErr)
	}
	verdict.Notes = append(verdict.Notes, logNotes(log.Began(), events)...)
	return verdict, errors.Join(err, save(ctx, cluster, opts, verdict, events))
}

// drive fills the history. scheduleErr is what cut the faults short, such as a node that
// would not start again: the trial fails, but is still finished and judged.
func drive(ctx context.Context, cluster nemesis.Cluster, opts Options, log *history.Recorder) (scheduleErr, err error) {
	auditor := audit.New(cluster, log)
	defer auditor.Close()
	operator, err := admin.New(cluster, log, opts.Seed)
	if err != nil {
		return nil, err
	}
	defer operator.Close()
	faults, err := nemesis.New(cluster, nemesis.Config{
		Seed: opts.Seed, Duration: opts.Duration, Kinds: opts.Kinds, EachKind: opts.EachKind,
		Hold: opts.Hold, Patience: opts.Patience, Topic: workload.Topic, Progress: opts.Progress,
		Durable: durableTopics(), Auditor: auditor, Operator: operator,
	}, log)
	if err != nil {
		return nil, err
	}
	defer faults.Close()
	if err := faults.AwaitHealthy(ctx); err != nil {
		return nil, err
	}
	if err := faults.RecordBuild(ctx); err != nil {
		return nil, err
	}
	load, err := workload.Start(ctx, workload.Config{
		Client: cluster.ClientConfig(), Seed: opts.Seed, Pace: opts.Hold, Patience: opts.Patience, Slowdown: opts.Slowdown,
	}, log)
	if err != nil {
		return nil, err
	}
	defer load.Close()
	if err := operator.Start(ctx, opts.Hold/10, opts.Patience); err != nil {
		return nil, err
	}

	scheduleErr = faults.Run(ctx)
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	log.Record(history.Event{Op: history.Healed, Start: log.Now()}, nil)
	operator.Finish(ctx, opts.Patience)
	load.Finish(ctx)
	_ = faults.AwaitHealthy(ctx) // The history has the outcome.
	auditor.Run(ctx, opts.Patience)
	return scheduleErr, nil
}

// durableTopics names those that no schedule of faults may cost a message.
func durableTopics() (names []string) {
	for _, t := range workload.Topics() {
		if t.Quorum > 1 && t.SyncInterval == 0 {
			names = append(names, t.Name)
		}
	}
	return names
}

func save(ctx context.Context, cluster nemesis.Cluster, opts Options, verdict Verdict, events []history.Event) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), saveTimeout)
	defer cancel()
	page := report.Page{Summary: verdict.Summary, Notes: verdict.Notes, Violations: verdict.Violations, Command: opts.Command, Events: events}
	return errors.Join(
		os.WriteFile(filepath.Join(opts.Dir, "verdict.txt"), []byte(verdict.String()+"\n"), 0o644),
		os.WriteFile(filepath.Join(opts.Dir, "repeat.sh"), []byte("#!/bin/sh\n# Run this from the root of the repository.\n"+opts.Command+"\n"), 0o755),
		create(filepath.Join(opts.Dir, "history.jsonl"), func(w io.Writer) error { return history.Encode(w, events) }),
		create(filepath.Join(opts.Dir, "report.html"), page.Render),
		cluster.SaveLogs(ctx, filepath.Join(opts.Dir, "logs")),
	)
}

func create(path string, write func(io.Writer) error) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(write(file), file.Close())
}
