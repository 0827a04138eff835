package bench

import (
	"fmt"
	"math"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/testkit"
	"github.com/quire-mq/quire/internal/xslices"
)

const (
	fullGroups   = 100_000
	listedTopics = 20_000
	listedQueues = 2000
)

var firstScrape = measure{"The first scrape of a broker", "ms", true}

// BenchmarkScaleGroups measures what an idle group costs beyond its cursors, by making groups that have none. It divides
// a node's growth by the number of groups in the cluster, of which each broker coordinates half.
func BenchmarkScaleGroups(b *testing.B) {
	groups := scaled(fullGroups)
	subject := counted(groups, "idle groups")
	eachRound(b, subject, func(c *scaleCluster) {
		c.Start()
		c.settle()
		before := make(map[*procs.Node]float64)
		for _, n := range slices.Concat(c.Brokers, c.Metastore) {
			before[n] = c.liveBytes(n)
		}
		commands := make([]*metaapi.Command, groups)
		for i := range commands {
			commands[i] = &metaapi.Command{CreateGroup: &metaapi.CreateGroup{Name: c.newName()}}
		}
		c.propose(commands)
		c.settle()
		perGroup := func(n *procs.Node) float64 { return (c.liveBytes(n) - before[n]) / float64(groups) }
		results.record(groupInBroker, subject, largest(c.Brokers, perGroup))
		results.record(groupInMetastore, subject, largest(c.Metastore, perGroup))
	})
}

// BenchmarkScaleLists measures the lists, the console and a scrape. Each group has a cursor in a topic of one partition,
// and one more has cursors in a topic of the most partitions.
func BenchmarkScaleLists(b *testing.B) {
	groups, topics, queues := scaled(fullGroups), scaled(listedTopics), scaled(listedQueues)
	subject := counted(groups, "groups")
	eachRound(b, subject, func(c *scaleCluster) {
		c.Start()
		c.createNames(groups, topics, queues)
		wide := c.newTopic("wide", scaled(limits.Partitions))
		testkit.Must(c.client.SeekGroup(c.within(patience), "wide", wide.Name, client.Earliest()))(c.b)
		c.settle()

		record := func(what string, call func()) {
			results.record(measure{what, "ms", true}, subject, milliseconds(timed(call)))
		}
		for _, args := range []string{"topic list", "group list", "queue list", "topic describe wide", "group describe wide"} {
			record("quire "+args, func() { c.Command(c.b, strings.Fields(args)...).Output() })
		}
		record("quire cluster backup", func() { c.Command(c.b, "cluster", "backup", filepath.Join(c.b.TempDir(), "b")).Output() })
		for path := range strings.FieldsSeq("topics topics?prefix=wide topics/wide groups groups?filter=none groups/wide queues") {
			record("The console's "+path, func() {
				if status, body := c.Brokers[0].Get("/api/" + path); status != http.StatusOK {
					c.b.Fatalf("%s: %s", path, body)
				}
			})
		}
		results.record(firstScrape, subject, largest(c.Brokers, c.millisecondsToScrape))
		slowest := 0.0
		for range 3 {
			time.Sleep(*turnFlag)
			slowest = max(slowest, largest(c.Brokers, c.millisecondsToScrape))
		}
		results.record(brokerScrape, subject, slowest)
		record("quire topic delete", func() { c.Command(c.b, "topic", "delete", "t-0", "--yes").Output() })
	})
}

// createNames makes topics of one partition, and spreads groups and queues over them. A tenth of the topics have a
// message, which no group has read.
func (c *scaleCluster) createNames(groups, topics, queues int) {
	newTopic := func(name string) *metaapi.Topic {
		return &metaapi.Topic{Name: name, Partitions: 1, Replicas: 3, Quorum: 2, MaxMessageBytes: limits.MessageBytes}
	}
	propose := func(count int, command func(i int) *metaapi.Command) []int64 {
		return c.propose(xslices.Map(xslices.Range(count), command))
	}
	ids := propose(topics, func(i int) *metaapi.Command {
		return &metaapi.Command{CreateTopic: &metaapi.CreateTopic{Topic: newTopic(fmt.Sprint("t-", i))}}
	})
	propose(groups, func(i int) *metaapi.Command {
		return &metaapi.Command{Seek: &metaapi.Seek{GroupName: fmt.Sprint("g-", i), Topic: ids[i%topics], After: math.MaxInt64, Moves: []*metaapi.CursorMove{{}}}}
	})
	propose(queues, func(i int) *metaapi.Command {
		q := &metaapi.Queue{Name: fmt.Sprint("q-", i), Topic: ids[i%topics], LeaseMs: 30_000, MaxAttempts: 10, BackoffMs: 1000, MaxBackoffMs: 1000}
		return &metaapi.Command{CreateQueue: &metaapi.CreateQueue{Queue: q, DeadLetter: newTopic(q.Name + ".dead")}}
	})
	c.settle()
	pool := rpc.NewPool(nil, patience)
	defer pool.Close()
	api := brokerapi.NewBrokerClient(pool.Conn(c.Brokers[0].Addr))
	for i := 0; i < topics; i += 10 {
		testkit.Must(api.Send(c.b.Context(), &brokerapi.SendRequest{Topic: fmt.Sprint("t-", i), Messages: []*brokerapi.Message{{}}}))(c.b)
	}
}

// liveBytes estimates a process's heap and stacks without their garbage, which resident memory would include.
//
// A server cannot be told to collect its garbage, so this scrapes it until the scrapes' own garbage has caused a few
// collections. Each sets the next one's goal to twice the live heap, plus the used part of the stacks. The estimate
// therefore counts up to half of the stacks twice, and takes a heap of under 2 MiB for 2 MiB.
func (c *scaleCluster) liveBytes(n *procs.Node) float64 {
	const collections = "go_gc_duration_seconds_count"
	least, first := never, n.Metric(collections)
	for done, began := 0.0, time.Now(); done < 4 && time.Since(began) < patience; {
		// The first collection to end may have begun before this call.
		if done = n.Metric(collections) - first; done >= 2 {
			least = min(least, n.Metric("go_memstats_next_gc_bytes")/2+n.Metric("go_memstats_stack_inuse_bytes"))
		}
	}
	return least
}
