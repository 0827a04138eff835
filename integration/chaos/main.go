// Chaos runs producers and groups against a cluster of containers through a
// seeded schedule of faults, and checks that every promise was kept. "make chaos"
// builds the image and runs it.
//
// It exits 0 if the trial passed, 1 if it failed or could not be run, and 2 on bad usage.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/signal"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/containers"
	"github.com/quire-mq/quire/integration/chaos/internal/nemesis"
	"github.com/quire-mq/quire/integration/chaos/internal/trial"
)

func main() {
	seed := flag.String("seed", "", "chooses the faults (default: a random one)")
	duration := flag.String("duration", "3m", "how long new faults keep coming, or longer until each kind has come")
	faults := flag.String("faults", "all", fmt.Sprint("the kinds of fault, with commas, from ", containers.Kinds()))
	image := flag.String("image", "quire:local-chaos", "the image to test, as make chaos builds it")
	out := flag.String("out", "bin/chaos-runs", "where each run makes a directory for its evidence")
	flag.Parse()

	opts, err := options(*seed, *duration, *faults)
	if err == nil && flag.NArg() > 0 {
		err = fmt.Errorf("unexpected argument %q", flag.Arg(0))
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "chaos:", err)
		os.Exit(2)
	}
	if err := run(*image, *out, opts); err != nil {
		fmt.Fprintln(os.Stderr, "chaos:", err)
		os.Exit(1)
	}
}

func options(seed, duration, faults string) (trial.Options, error) {
	opts := trial.Options{Seed: rand.Uint64N(1e9), EachKind: true}
	var err error
	if seed != "" {
		if opts.Seed, err = strconv.ParseUint(seed, 10, 64); err != nil {
			return opts, fmt.Errorf("the seed %q is not a whole number", seed)
		}
	}
	if opts.Duration, err = time.ParseDuration(duration); err != nil || opts.Duration <= 0 {
		return opts, fmt.Errorf("the duration %q is not a number above 0 with a unit, such as 30s or 5m", duration)
	}
	if opts.Kinds, err = nemesis.ParseKinds(faults, containers.Kinds()); err != nil {
		return opts, err
	}
	opts.Command = fmt.Sprintf("make chaos SEED=%d DURATION=%s FAULTS='%s'", opts.Seed, duration, faults)
	opts.Progress = func(line string) { fmt.Println(line) }
	return opts, nil
}

func run(image, out string, opts trial.Options) (err error) {
	// These stay caught to the end, so neither a second interrupt nor a closed
	// terminal or pipe cuts the cleaning up short.
	signal.Ignore(syscall.SIGPIPE)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()

	cluster, err := containers.Start(ctx, image)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, cluster.Close()) }()

	opts.Dir = filepath.Join(out, fmt.Sprintf("seed-%d-%s", opts.Seed, cluster.Name()))
	fmt.Printf("%s\nevidence: %s\n", opts.Command, opts.Dir)
	verdict, err := trial.Run(ctx, cluster, opts)
	if ctx.Err() != nil {
		return fmt.Errorf("interrupted; the evidence so far is in %s", opts.Dir)
	} else if err != nil {
		return err
	}
	fmt.Println(verdict)
	if !verdict.Passed() {
		return fmt.Errorf("see %s; to repeat it: %s", filepath.Join(opts.Dir, "report.html"), opts.Command)
	}
	return nil
}
