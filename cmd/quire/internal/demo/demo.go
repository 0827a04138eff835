// Package demo shows a cluster of real processes losing and gaining nodes under load. It says only what it has checked,
// and leaves nothing behind unless it succeeds and was asked to.
package demo

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/canary"
	"github.com/quire-mq/quire/internal/xslices"
)

const (
	topic      = "demo"
	partitions = 6
	// timeLimit leaves time to clean up within a minute.
	timeLimit = 55 * time.Second
	// stepInterval is how long messages flow between two events.
	stepInterval = time.Second
)

// A demo is one run of the demonstration.
type demo struct {
	cluster *cluster
	client  *client.Client
	stream  *canary.Stream
	out     io.Writer
	began   time.Time
}

// Run reports each step on out as it happens. With keep, the cluster goes on running after this process has ended.
func Run(ctx context.Context, out io.Writer, keep bool) error {
	ctx, cancel := context.WithTimeoutCause(ctx, timeLimit, fmt.Errorf("the demo did not finish in %v", timeLimit))
	defer cancel()
	running, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	c, err := newCluster(keep, fail)
	if err != nil {
		return err
	}
	d := &demo{cluster: c, out: out, began: time.Now()}
	if err = d.runSteps(running); err == nil && keep {
		if err = d.printNextSteps(); err == nil {
			return nil
		}
	}
	if removal := c.remove(); err != nil || removal != nil {
		// A terminal interrupts the servers too, so a server that has ended may not be the cause.
		return errors.Join(cmp.Or(context.Cause(ctx), context.Cause(running), err), removal)
	}
	return d.sayf("Stopped the cluster and removed its files.")
}

func (d *demo) runSteps(ctx context.Context) (err error) {
	if err := d.cluster.addMetastore(3); err != nil {
		return err
	}
	if err := d.cluster.add("bookie", "bookie", "bookie", "broker", "broker"); err != nil {
		return err
	}
	if d.client, err = client.New(client.Config{Brokers: d.cluster.addrs("broker")}); err != nil {
		return err
	}
	defer d.client.Close()
	if err := d.awaitHealth(ctx); err != nil {
		return err
	}
	err = d.sayf("Started 3 metastore nodes, 3 bookies and 2 brokers, each a process, in %s.", d.cluster.dir)
	if err != nil {
		return err
	}
	if _, err := d.client.CreateTopic(ctx, topic, client.TopicSettings{Partitions: partitions}); err != nil {
		return err
	}
	if d.stream, err = canary.Start(ctx, d.client, topic, 0); err != nil {
		return err
	}
	defer d.stream.Close()
	if err := d.sayf("Streaming messages through %d partitions, with 3 replicas of each.", partitions); err != nil {
		return err
	}
	for _, step := range []func(context.Context) error{d.killBroker, d.killBookie, d.grow, d.verify} {
		if err := d.stream.RunFor(stepInterval); err != nil {
			return err
		}
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (d *demo) killBroker(ctx context.Context) error {
	found, err := d.client.DescribeTopic(ctx, topic)
	if err != nil {
		return err
	}
	owner := found.Partitions[0].Owner
	pause, err := d.killAndMeasure(owner)
	if err != nil {
		return err
	}
	return d.sayf("Killed the broker at %s. The other took its partitions; the longest pause was %d ms.",
		owner, pause.Milliseconds())
}

func (d *demo) killBookie(context.Context) error {
	addr := d.cluster.addrs("bookie")[0]
	pause, err := d.killAndMeasure(addr)
	if err != nil {
		return err
	}
	return d.sayf("Killed the bookie at %s. Writes went on to the other two; the longest pause was %d ms.",
		addr, pause.Milliseconds())
}

// killAndMeasure kills a server, and returns the longest pause in the stream that followed.
func (d *demo) killAndMeasure(addr string) (time.Duration, error) {
	d.stream.LongestPause()
	if err := d.cluster.kill(addr); err != nil {
		return 0, err
	}
	err := d.stream.RunFor(stepInterval)
	return d.stream.LongestPause(), err
}

func (d *demo) grow(ctx context.Context) error {
	if err := d.cluster.add("broker", "bookie"); err != nil {
		return err
	}
	newBroker, newBookie := d.cluster.addrs("broker")[1], d.cluster.addrs("bookie")[2]
	if err := d.sayf("Added a broker at %s and a bookie at %s.", newBroker, newBookie); err != nil {
		return err
	}
	for pause := new(backoff.Backoff); ; pause.Wait(ctx) {
		found, err := d.client.DescribeTopic(ctx, topic)
		if err != nil {
			return err
		}
		others := slices.DeleteFunc(found.Partitions, func(p client.PartitionDescription) bool {
			return p.Owner == newBroker
		})
		if len(others) == partitions/2 {
			break
		}
	}
	if err := d.awaitHealth(ctx); err != nil {
		return err
	}
	return d.sayf("Unaided, the broker took half of the partitions and the bookie copied what was short of a replica.")
}

func (d *demo) verify(context.Context) error {
	count, err := d.stream.Finish()
	if err != nil {
		return err
	}
	return d.sayf("All %s messages arrived once and in order, and no client saw an error.", humanize.Comma(count))
}

// awaitHealth waits until the cluster is healthy, with every running server live.
func (d *demo) awaitHealth(ctx context.Context) error {
	for pause := new(backoff.Backoff); ; pause.Wait(ctx) {
		status, err := d.client.ClusterStatus(ctx)
		if err != nil {
			return err
		}
		nodes := slices.Concat(status.Brokers, status.Bookies, status.Metastore)
		live := slices.DeleteFunc(nodes, func(n client.NodeStatus) bool { return !n.Live })
		if status.Healthy && len(live) == len(d.cluster.running()) {
			return nil
		}
	}
}

func (d *demo) printNextSteps() error {
	pids := xslices.Map(d.cluster.running(), func(s *server) string { return fmt.Sprint(s.process.Pid) })
	_, err := fmt.Fprintf(d.out, `
The cluster is still running. Try:

  export QUIRE_BROKERS=%[1]s
  %[2]s cluster status
  %[2]s consume %[3]s --from -2 --until-end

To stop it and remove its files:

  kill -9 %[4]s; rm -r %[5]s
`, strings.Join(d.cluster.addrs("broker"), ","), quoted(os.Args[0]), topic,
		strings.Join(pids, " "), quoted(d.cluster.dir))
	return err
}

// quoted makes a path one word to a shell.
func quoted(path string) string {
	if !strings.ContainsAny(path, " \t\n\"'`$&;|<>()[]{}*?!#~\\") {
		return path
	}
	return "'" + strings.ReplaceAll(path, "'", `'\''`) + "'"
}

func (d *demo) sayf(format string, args ...any) error {
	_, err := fmt.Fprintf(d.out, "%4.1fs  %s\n", time.Since(d.began).Seconds(), fmt.Sprintf(format, args...))
	return err
}
