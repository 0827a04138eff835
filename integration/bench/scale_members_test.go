package bench

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/testkit"
)

const (
	partitionsPerMember = 2
	// joinInterval is the time between the starts of two members.
	joinInterval = 10 * time.Millisecond
)

// BenchmarkScaleMembers has members join one group in quick succession, and measures what that costs the metastore.
func BenchmarkScaleMembers(b *testing.B) {
	members := scaled(limits.Members)
	subject := counted(members, "members")
	eachRound(b, subject, func(c *scaleCluster) {
		c.Start()
		topic, group := c.newTopic(c.newName(), members*partitionsPerMember), c.newName()
		c.settle()
		before := c.metastoreWrites()

		ctx, cancel := context.WithTimeout(c.b.Context(), patience)
		var running sync.WaitGroup
		defer running.Wait()
		defer cancel()
		var withShare atomic.Int64
		began := time.Now()
		for range members {
			cl := c.patientClient(c.Brokers...)
			running.Go(func() { runMember(ctx, cl, group, topic.Name, &withShare) })
			time.Sleep(joinInterval)
		}
		for withShare.Load() < int64(members) && ctx.Err() == nil {
			time.Sleep(joinInterval)
		}
		results.record(allJoined, subject, time.Since(began).Seconds())
		results.record(joinWrites, subject, c.metastoreWrites()-before)
		plans := largest(c.Brokers, func(n *procs.Node) float64 { return n.Metric("quire_broker_group_plans_total") })
		results.record(joinPlans, subject, plans)
	})
}

// runMember consumes until ctx ends, and is counted in withShare while it holds exactly its share of the partitions.
func runMember(ctx context.Context, cl *client.Client, group, topic string, withShare *atomic.Int64) {
	held := 0
	change := func(by int) {
		if held == partitionsPerMember {
			withShare.Add(-1)
		}
		held += by
		if held == partitionsPerMember {
			withShare.Add(1)
		}
	}
	consumer, err := cl.NewConsumer(ctx, client.ConsumerConfig{
		Group: group, Topics: []string{topic},
		OnGained: func(_ context.Context, gained []client.Cursor) error { change(len(gained)); return nil },
		OnLost:   func(_ context.Context, lost []client.Cursor, _ bool) error { change(-len(lost)); return nil },
	})
	if err == nil {
		// A member that fails never has its share.
		_ = consumer.Run(ctx, func(context.Context, client.Message) error { return nil })
	}
}

// metastoreWrites returns what the metastore's nodes have written to files and sockets, in mebibytes.
func (c *scaleCluster) metastoreWrites() (sum float64) {
	for _, n := range c.Metastore {
		counters := testkit.Must(os.ReadFile(fmt.Sprintf("/proc/%d/io", n.Pid())))(c.b)
		_, rest, _ := strings.Cut(string(counters), "wchar:")
		var bytes float64
		testkit.Must(fmt.Sscan(rest, &bytes))(c.b)
		sum += bytes / (1 << 20)
	}
	return sum
}
