package bench

import (
	"context"
	"flag"
	"math"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/testkit"
)

var scaleFlag = flag.Float64("scale", 0.1, "the fraction of their full sizes at which the Scale benchmarks run")

const (
	// patience bounds a wait in the Scale benchmarks. It is long because they overload the cluster on purpose.
	patience = 10 * time.Minute
	// quietTime is how long the metadata must stay the same before a cluster counts as settled.
	quietTime = 3 * time.Second
)

// never is the figure of a wait that was given up, or of what could not be measured because of one.
var never = math.Inf(1)

// scaled returns the part of a full size that -scale asks for.
func scaled(full int) int { return max(int(math.Round(float64(full)**scaleFlag)), 1) }

// counted labels a figure with its size, as in "10,000 partitions".
func counted(n int, what string) string { return humanize.Comma(int64(n)) + " " + what }

// A scaleCluster is a cluster that may be overloaded. Its client waits out an outage for as long as patience, so what
// depends on a client's defaults is measured with another.
type scaleCluster struct {
	*quireCluster
	meta *meta.Client
}

// eachRound runs each round on a new cluster, which has yet to be started.
func eachRound(b *testing.B, name string, round func(*scaleCluster)) {
	b.Helper()
	if *scaleFlag <= 0 {
		b.Fatal("-scale must be above 0")
	}
	for range *roundsFlag {
		b.Run(name, func(b *testing.B) {
			c := &scaleCluster{quireCluster: newQuire(b, *quireFlag)}
			pool := rpc.NewPool(nil, testkit.Timeout)
			b.Cleanup(pool.Close)
			c.meta = meta.NewClient(pool, strings.Split(procs.Addrs(c.Metastore), ","), "")
			c.client = c.patientClient(c.Brokers...)
			round(c)
		})
	}
}

// patientClient returns a client that asks the first of some brokers, if that one answers.
func (c *scaleCluster) patientClient(brokers ...*procs.Node) *client.Client {
	cl := testkit.Must(client.New(client.Config{Brokers: strings.Split(procs.Addrs(brokers), ","), Timeout: patience}))(c.b)
	c.b.Cleanup(cl.Close)
	return cl
}

// within returns a context that ends after d, or with the round.
func (c *scaleCluster) within(d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(c.b.Context(), d)
	c.b.Cleanup(cancel)
	return ctx
}

func (c *scaleCluster) newTopic(name string, partitions int) client.Topic {
	return testkit.Must(c.client.CreateTopic(c.within(patience), name, client.TopicSettings{Partitions: partitions}))(c.b)
}

// giveUp logs why a figure is missing, and returns never.
func (c *scaleCluster) giveUp(what string, why any) float64 {
	c.b.Logf("gave up on %s: %v", what, why)
	return never
}

// secondsUntilReady starts a node, and times it until it says that it is ready.
func (c *scaleCluster) secondsUntilReady(n *procs.Node) float64 {
	began := time.Now()
	n.Start()
	for {
		status, body := n.Get("/readyz")
		switch {
		case status == http.StatusOK:
			return time.Since(began).Seconds()
		case n.Exited():
			c.b.Fatalf("%v ended before it was ready", n.Args)
		case time.Since(began) > patience:
			return c.giveUp("a node's start", body)
		}
		time.Sleep(10 * time.Millisecond)
	}
}

// secondsUntilSettled waits until the metadata has stopped changing and nothing is left to do, and returns how long
// after began that was. It polls only the metadata's version while that changes, since the report of an unhealthy
// cluster costs the leader a pass over the partitions.
func (c *scaleCluster) secondsUntilSettled(began time.Time) float64 {
	ctx := c.within(patience)
	var version int64
	var busyAt time.Time
	var why any
	for backoff.Sleep(ctx, 100*time.Millisecond) {
		info, err := c.meta.ClusterInfo(ctx, "")
		switch {
		case err != nil:
			busyAt, why = time.Now(), err
		case info.Version != version:
			version, busyAt, why = info.Version, time.Now(), "the metadata keeps changing"
		case time.Since(busyAt) >= quietTime:
			problems := c.problems(ctx)
			if len(problems) == 0 {
				return busyAt.Sub(began).Seconds()
			}
			busyAt, why = time.Now(), problems
		}
	}
	return c.giveUp("the cluster settling", why)
}

// problems lists what makes the cluster unhealthy, and the brokers that are running without their share of the work.
func (c *scaleCluster) problems(ctx context.Context) []string {
	health, err := c.meta.Health(ctx)
	if err != nil {
		return []string{err.Error()}
	}
	problems := health.Problems
	for _, n := range c.Brokers {
		hasShare := func(h *metaapi.NodeHealth) bool {
			return h.Node.Address == n.Addr && h.Node.Live && !h.Node.Rebalancing
		}
		if !n.Exited() && !slices.ContainsFunc(health.Nodes, hasShare) {
			problems = append(problems, "broker "+n.Addr+" is not live, or is rebalancing")
		}
	}
	return problems
}

// settle reports whether the cluster settled in time.
func (c *scaleCluster) settle() bool { return c.secondsUntilSettled(time.Now()) != never }

// coresUsed watches some processes. At full size, that is for as long as an idle process goes between two collections
// of its garbage, which are much of what it costs.
func (c *scaleCluster) coresUsed(nodes ...*procs.Node) float64 {
	before := cpuTime(c.b, nodes)
	watched := timed(func() { time.Sleep(time.Duration(scaled(120)) * time.Second) })
	return (cpuTime(c.b, nodes) - before).Seconds() / watched.Seconds()
}

// largest returns the greatest figure of some nodes.
func largest(nodes []*procs.Node, figureOf func(*procs.Node) float64) float64 {
	most := math.Inf(-1)
	for _, n := range nodes {
		most = max(most, figureOf(n))
	}
	return most
}

// peakMemory returns the most that any server has ever held, in mebibytes.
func (c *quireCluster) peakMemory() float64 {
	return largest(c.Nodes(), func(n *procs.Node) float64 { return resident(c.b, n, "VmHWM") })
}
