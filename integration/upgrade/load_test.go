//go:build upgrade

package upgrade

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/canary"
)

// A load is clients of both builds, which run for the whole upgrade. This build's producer
// streams to "orders", which a group of each build and a queue read. The release's
// commands write and work on "jobs", with a token that the release made.
type load struct {
	*cluster
	stream          *canary.Stream
	printer, worker *procs.Process
	consumed        valueCounts
	worked          valueCounts
	tokenFile       string
	jobs            int64
}

// A valueCounts counts how often each value has come.
type valueCounts struct {
	mu     sync.Mutex
	counts map[string]int
}

func (t *valueCounts) add(value []byte) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.counts == nil {
		t.counts = make(map[string]int)
	}
	t.counts[string(value)]++
}

func (t *valueCounts) values() (all []string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for value, count := range t.counts {
		all = append(all, slices.Repeat([]string{value}, count)...)
	}
	return all
}

func (c *cluster) startLoad() *load {
	l := &load{cluster: c}
	c.run(c.release, "topic create orders --partitions 2")
	c.run(c.release, "topic create jobs --partitions 2")
	c.run(c.release, "queue create fulfil --topic orders --lease 10s")
	c.run(c.release, "queue create chores --topic jobs --lease 10s")
	// In the release, a name in a token's rights is a prefix.
	l.tokenFile = filepath.Join(c.t.TempDir(), "shop.token")
	c.check(os.WriteFile(l.tokenFile, []byte(c.run(c.release, "token create shop --produce job")), 0o600))

	l.printer = c.command(c.release, "consume orders --group printer").Start()
	l.worker = c.command(c.release, "queue work chores --concurrency 2 -- /bin/cat").Start()
	ctx := c.t.Context()
	consumer, err := c.client.NewConsumer(ctx, client.ConsumerConfig{Group: "library", Topics: []string{"orders"}})
	c.check(err)
	l.background(func() error {
		return consumer.Run(ctx, func(_ context.Context, m client.Message) error {
			l.consumed.add(m.Value)
			return nil
		})
	})
	l.background(func() error {
		return c.client.Work(ctx, "fulfil", client.WorkerConfig{Concurrency: 8}, func(_ context.Context, j client.Job) error {
			l.worked.add(j.Value)
			return nil
		})
	})
	l.stream, err = canary.Start(ctx, c.client, "orders", 0)
	c.check(err)
	c.t.Cleanup(l.stream.Close)
	return l
}

// background runs what must not stop before the test ends.
func (l *load) background(run func() error) {
	var running sync.WaitGroup
	l.t.Cleanup(running.Wait)
	running.Go(func() {
		if err := run(); l.t.Context().Err() == nil || err != nil && !errors.Is(err, context.Canceled) {
			l.t.Errorf("a client stopped: %v", err)
		}
	})
}

// flow returns once more messages and jobs have been stored.
func (l *load) flow() {
	l.t.Helper()
	var input strings.Builder
	for range 5 {
		l.jobs++
		fmt.Fprintf(&input, "job-%d,\n", l.jobs)
	}
	produce := l.command(l.release, "produce jobs").Input(input.String())
	produce.Env = append(produce.Env, "QUIRE_TOKEN_FILE="+l.tokenFile)
	produce.Output()
	l.check(l.stream.RunFor(0))
}

// finish requires every reader to have had each message exactly once.
func (l *load) finish() {
	total, err := l.stream.Finish()
	l.check(err)
	printed := func() []string { return slices.Collect(strings.Lines(l.printer.Stdout())) }
	chores := func() []string { return strings.Fields(strings.ReplaceAll(l.worker.Stdout(), ",", " ")) }
	l.printer.Await("the groups and queues have finished", func() bool {
		return l.caughtUp("printer") && l.caughtUp("library") && l.drained("fulfil") && l.drained("chores")
	})
	for _, p := range []*procs.Process{l.printer, l.worker} {
		p.Signal(syscall.SIGTERM)
		if result := p.Wait(); result.Code != 0 {
			l.t.Errorf("a command of the release ended with %d: %s", result.Code, result.Stderr)
		}
	}
	l.wantOnce("the release's group", printed(), total)
	l.wantOnce("this build's group", l.consumed.values(), total)
	l.wantOnce("this build's worker", l.worked.values(), total)
	l.wantOnce("the release's worker", chores(), l.jobs)
	l.t.Logf("%d messages and %d jobs went through", total, l.jobs)
}

func (l *load) caughtUp(group string) bool {
	d, err := l.client.DescribeGroup(l.t.Context(), group)
	return err == nil && !slices.ContainsFunc(d.Partitions, func(p client.GroupPartition) bool { return p.Committed != p.End })
}

func (l *load) drained(queue string) bool {
	d, err := l.client.DescribeQueue(l.t.Context(), queue)
	return err == nil && d.Note == "" && d.Ready+d.Leased+d.Waiting == 0
}

func (l *load) wantOnce(who string, got []string, total int64) {
	distinct := len(slices.Compact(slices.Sorted(slices.Values(got))))
	if int64(len(got)) != total || int64(distinct) != total {
		l.t.Errorf("%s had %d messages, %d of them distinct, of %d", who, len(got), distinct, total)
	}
}
