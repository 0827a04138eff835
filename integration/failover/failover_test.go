// Package failover measures, on real processes, the longest pause that a steadily
// sending producer sees when a node fails or a partition moves. A pause over its
// target is reported and is no failure; a lost, repeated or reordered message is.
package failover

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/canary"
)

var backlogFlag = flag.String("backlog", "1GB", "how much the full partition holds")

const (
	topic = "failover"
	// aftermath is how long the stream is watched after an event, so that pauses
	// which come later, from a roll or a verdict, count too.
	aftermath = 3 * time.Second
)

// An event disturbs a cluster. It returns the node, if any, that must be started
// again afterwards.
type event struct {
	name   string
	target time.Duration
	cause  func(*rig) *procs.Node
}

func events() []event {
	signal := func(n *procs.Node, s os.Signal) *procs.Node {
		n.Signal(s)
		return n
	}
	return []event{
		{"broker killed", time.Second, func(r *rig) *procs.Node { return signal(r.owner(), syscall.SIGKILL) }},
		{"broker frozen", 5 * time.Second, func(r *rig) *procs.Node { return signal(r.owner(), syscall.SIGSTOP) }},
		{"planned move", 250 * time.Millisecond, (*rig).move},
		{"broker terminated", 250 * time.Millisecond, func(r *rig) *procs.Node { return signal(r.owner(), syscall.SIGTERM) }},
		{"bookie killed", 250 * time.Millisecond, func(r *rig) *procs.Node { return signal(r.Bookies[0], syscall.SIGKILL) }},
	}
}

func BenchmarkLongestPause(b *testing.B) {
	backlog, err := humanize.ParseBytes(*backlogFlag)
	if err != nil {
		b.Fatalf("-backlog: %v", err)
	}
	quire, err := procs.Build(b.TempDir())
	if err != nil {
		b.Fatal(err)
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "EVENT\tBACKLOG\tROUNDS\tMEDIAN\tLONGEST\tTARGET\tRESULT")
	for _, e := range events() {
		for _, size := range []uint64{0, backlog} {
			b.Run(e.name+"/"+humanize.Bytes(size), func(b *testing.B) {
				pauses := newRig(b, quire, int64(size)).measure(e)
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

// A rig is a new cluster with a stream flowing through one partition.
type rig struct {
	*procs.Cluster
	b      *testing.B
	client *client.Client
	stream *canary.Stream
}

func newRig(b *testing.B, quire procs.Binary, backlog int64) *rig {
	b.Helper()
	r := &rig{Cluster: quire.NewCluster(b, 3, 3, 2), b: b}
	for _, n := range r.Bookies {
		n.Args = append(n.Args, "--segment-size", "64MiB") // the default, which tests lower
	}
	r.Start()
	var err error
	r.client, err = client.New(client.Config{Brokers: strings.Split(procs.Addrs(r.Brokers), ",")})
	r.check(err)
	b.Cleanup(r.client.Close)
	_, err = r.client.CreateTopic(b.Context(), topic, client.TopicSettings{})
	r.check(err)
	r.stream, err = canary.Start(b.Context(), r.client, topic, backlog)
	r.check(err)
	b.Cleanup(r.stream.Close)
	return r
}

// measure returns the pause of each round, shortest first.
func (r *rig) measure(e event) (pauses []time.Duration) {
	var down *procs.Node
	for r.b.Loop() {
		if down != nil {
			down.Kill()
			down.Start()
			down.AwaitReady()
		}
		r.Command(r.b, "cluster", "status", "--wait").Output()
		r.check(r.stream.RunFor(time.Second))
		r.stream.LongestPause()
		down = e.cause(r)
		r.check(r.stream.RunFor(0))
		r.check(r.stream.RunFor(aftermath))
		pauses = append(pauses, r.stream.LongestPause())
	}
	_, err := r.stream.Finish()
	r.check(err)
	slices.Sort(pauses)
	return pauses
}

func (r *rig) owner() *procs.Node {
	found, err := r.client.DescribeTopic(r.b.Context(), topic)
	r.check(err)
	i := slices.IndexFunc(r.Brokers, func(n *procs.Node) bool { return n.Addr == found.Partitions[0].Owner })
	if i < 0 {
		r.b.Fatalf("the partition has no owner: %+v", found)
	}
	return r.Brokers[i]
}

func (r *rig) move() *procs.Node {
	heir := r.Brokers[1-slices.Index(r.Brokers, r.owner())]
	r.check(r.client.MovePartition(r.b.Context(), topic, 0, heir.Addr))
	return nil
}

func (r *rig) check(err error) {
	r.b.Helper()
	if err != nil {
		r.b.Fatal(err)
	}
}
