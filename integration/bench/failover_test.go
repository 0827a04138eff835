package bench

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"syscall"
	"testing"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/canary"
	"github.com/quire-mq/quire/internal/testkit"
)

var backlogFlag = flag.String("backlog", "1GB", "how much the full partition holds")

const (
	failoverTopic = "failover"
	// watchAfterEvent is how long the stream is watched after an event, so that pauses
	// which come later, from a roll or from a node being found dead, count too.
	watchAfterEvent = 3 * time.Second
)

// A failoverEvent disturbs a cluster. It returns the node, if any, that must be started
// again afterwards.
type failoverEvent struct {
	name   string
	target time.Duration
	cause  func(*failoverCluster) *procs.Node
}

func failoverEvents() []failoverEvent {
	signal := func(n *procs.Node, s os.Signal) *procs.Node {
		n.Signal(s)
		return n
	}
	return []failoverEvent{
		{"broker killed", time.Second, func(c *failoverCluster) *procs.Node { return signal(c.owner(), syscall.SIGKILL) }},
		{"broker frozen", 5 * time.Second, func(c *failoverCluster) *procs.Node { return signal(c.owner(), syscall.SIGSTOP) }},
		{"planned move", 250 * time.Millisecond, (*failoverCluster).move},
		{"broker terminated", 250 * time.Millisecond, func(c *failoverCluster) *procs.Node { return signal(c.owner(), syscall.SIGTERM) }},
		{"bookie killed", 250 * time.Millisecond, func(c *failoverCluster) *procs.Node { return signal(c.Bookies[0], syscall.SIGKILL) }},
	}
}

// BenchmarkFailover measures the longest pause that a steadily sending producer sees when a node fails or a partition
// moves.
func BenchmarkFailover(b *testing.B) {
	backlogSize, err := humanize.ParseBytes(*backlogFlag)
	if err != nil {
		b.Fatalf("-backlog: %v", err)
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "EVENT\tBACKLOG\tROUNDS\tMEDIAN\tLONGEST\tTARGET\tRESULT")
	for _, e := range failoverEvents() {
		for _, size := range []uint64{0, backlogSize} {
			b.Run(e.name+"/"+humanize.Bytes(size), func(b *testing.B) {
				pauses := startFailover(b, int64(size)).measure(e)
				median, longest, result := pauses[len(pauses)/2], pauses[len(pauses)-1], "met"
				if longest > e.target {
					result = "missed"
				}
				b.ReportMetric(0, "ns/op")
				b.ReportMetric(float64(longest.Milliseconds()), "ms-paused")
				_, _ = fmt.Fprintf(table, "%s\t%s\t%d\t%d ms\t%d ms\t%d ms\t%s\n", e.name, humanize.Bytes(size), len(pauses),
					median.Milliseconds(), longest.Milliseconds(), e.target.Milliseconds(), result)
			})
		}
	}
	fmt.Println()
	_ = table.Flush()
}

// A failoverCluster is a new cluster with a stream flowing through one partition.
type failoverCluster struct {
	*quireCluster
	stream *canary.Stream
}

func startFailover(b *testing.B, backlogSize int64) *failoverCluster {
	b.Helper()
	c := &failoverCluster{quireCluster: startQuire(b)}
	testkit.Must(c.client.CreateTopic(b.Context(), failoverTopic, client.TopicSettings{}))(b)
	c.stream = testkit.Must(canary.Start(b.Context(), c.client, failoverTopic, backlogSize))(b)
	b.Cleanup(c.stream.Close)
	return c
}

// measure returns the pause of each round, shortest first.
func (c *failoverCluster) measure(e failoverEvent) (pauses []time.Duration) {
	var down *procs.Node
	for range *roundsFlag {
		if down != nil {
			down.Kill()
			down.Start()
			down.AwaitReady()
		}
		c.awaitHealthy()
		testkit.Check(c.b, c.stream.RunFor(time.Second))
		c.stream.LongestPause()
		down = e.cause(c)
		testkit.Check(c.b, c.stream.RunFor(0))
		testkit.Check(c.b, c.stream.RunFor(watchAfterEvent))
		pauses = append(pauses, c.stream.LongestPause())
	}
	_, err := c.stream.Finish()
	testkit.Check(c.b, err)
	slices.Sort(pauses)
	return pauses
}

func (c *failoverCluster) owner() *procs.Node {
	found, err := c.client.DescribeTopic(c.b.Context(), failoverTopic)
	testkit.Check(c.b, err)
	i := slices.IndexFunc(c.Brokers, func(n *procs.Node) bool { return n.Addr == found.Partitions[0].Owner })
	if i < 0 {
		c.b.Fatalf("the partition has no owner: %+v", found)
	}
	return c.Brokers[i]
}

func (c *failoverCluster) move() *procs.Node {
	next := c.Brokers[1-slices.Index(c.Brokers, c.owner())]
	testkit.Check(c.b, c.client.MovePartition(c.b.Context(), failoverTopic, 0, next.Addr))
	return nil
}
