package bench

import (
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/testkit"
)

const (
	fullPartitions = 100_000
	// probedPartitions is about how many idle partitions are written to when their broker dies. The first is written
	// to at once, and the others one by one while the takeovers go on.
	probedPartitions = 20
	fullProbeGapMs   = 1000
)

// BenchmarkScalePartitions creates many partitions, writes to each once, and leaves them idle.
func BenchmarkScalePartitions(b *testing.B) {
	partitions := scaled(fullPartitions)
	subject := counted(partitions, "partitions")
	eachRound(b, subject, func(c *scaleCluster) {
		c.Start()
		term := c.raftTerm()
		topics, sent := c.writeEachOnce(partitions)
		results.record(failedSends, subject, float64(partitions-sent.acked()))
		// A cluster that does not settle is measured all the same, since nobody is using it.
		c.settle()
		results.record(idleCluster, subject, c.coresUsed(c.Nodes()...))
		results.record(memory, subject, c.peakMemory())
		results.record(falseDeaths, subject, c.deaths())
		results.record(elections, subject, c.raftTerm()-term)
		c.checkTopics(subject, sent, topics...)
	})
}

// BenchmarkScaleBrokerDeath kills the broker that owns one busy partition and half of many idle ones.
func BenchmarkScaleBrokerDeath(b *testing.B) {
	partitions := scaled(fullPartitions)
	for _, event := range []struct {
		name    string
		restart bool
	}{{"killed", false}, {"restarted", true}} {
		subject := counted(partitions, "partitions, broker "+event.name)
		eachRound(b, event.name, func(c *scaleCluster) { c.measureBrokerDeath(subject, partitions, event.restart) })
	}
}

func (c *scaleCluster) measureBrokerDeath(subject string, partitions int, restart bool) {
	c.Start()
	topics, sent := c.writeEachOnce(partitions)
	if !c.settle() {
		results.record(allSettled, subject, never)
		c.checkTopics(subject, sent, topics...)
		return
	}
	busy := c.startBusyPartition()
	probes := c.chooseProbes(topics, busy.owner)
	results.record(busyPause, subject, busy.longestPause(func() {
		began := time.Now()
		busy.owner.Kill()
		if restart {
			busy.owner.Start()
		}
		var probing sync.WaitGroup
		answers := make([]float64, len(probes))
		ctx := c.within(patience)
		for i, p := range probes {
			probing.Go(func() {
				time.Sleep(time.Duration(i*scaled(fullProbeGapMs)) * time.Millisecond)
				answers[i] = p.millisecondsToAnswer(ctx, sent)
			})
		}
		results.record(allSettled, subject, c.secondsUntilSettled(began))
		probing.Wait()
		results.record(idleAnswerP50, subject, median(answers))
		results.record(idleAnswerMost, subject, slices.Max(answers))
	}))
	c.checkTopics(subject, sent, topics...)
}

// writeEachOnce creates so many partitions, in as few topics as it can. It then sends each a message, from a client
// that has every default.
func (c *scaleCluster) writeEachOnce(partitions int) (topics []client.Topic, sent *sendLog) {
	for left := partitions; left > 0; left -= limits.Partitions {
		topics = append(topics, c.newTopic(c.newName(), min(left, limits.Partitions)))
	}
	ctx, cl := c.within(patience), c.Client()
	sent = &sendLog{b: c.b, payloads: kibibyte}
	var sending sync.WaitGroup
	for _, t := range topics {
		sending.Go(func() {
			producer, err := cl.NewProducer(ctx, t.Name, client.ProducerConfig{})
			if err == nil {
				for partition := range t.Partitions {
					sent.send(ctx, producer, partition, nil)
				}
				err = producer.Close(ctx)
			}
			if err != nil {
				c.b.Logf("sending to %s: %v", t.Name, err)
			}
		})
	}
	sending.Wait()
	return topics, sent
}

// deaths counts the nodes that any leader has taken for dead.
func (c *scaleCluster) deaths() (count float64) {
	for _, n := range c.Metastore {
		count += n.Metric("quire_metastore_node_failures_total")
	}
	return count
}

// raftTerm grows by one with each election, whether or not anybody wins it.
func (c *scaleCluster) raftTerm() float64 {
	return largest(c.Metastore, func(n *procs.Node) float64 { return n.Metric("quire_metastore_raft_term") })
}

// A probe is an idle partition, and a producer that is ready to write to it.
type probe struct {
	producer  *client.Producer
	partition int
}

// chooseProbes spreads the probes evenly over a broker's partitions, since those may be taken over in order.
func (c *scaleCluster) chooseProbes(topics []client.Topic, owner *procs.Node) (probes []probe) {
	ctx := c.within(patience)
	var all []probe
	for _, t := range topics {
		producer := testkit.Must(c.client.NewProducer(ctx, t.Name, client.ProducerConfig{}))(c.b)
		c.b.Cleanup(func() { _ = producer.Close(ctx) }) // Each send's outcome is known already.
		for _, p := range testkit.Must(c.client.DescribeTopic(ctx, t.Name))(c.b).Partitions {
			if p.Owner == owner.Addr {
				all = append(all, probe{producer, p.ID})
			}
		}
	}
	if len(all) == 0 {
		c.b.Fatal("the broker owns no idle partition: raise -scale")
	}
	for part := range slices.Chunk(all, max(len(all)/probedPartitions, 1)) {
		probes = append(probes, part[len(part)/2])
	}
	slices.Reverse(probes) // Those that would be taken over last are asked for first.
	return probes
}

func (p probe) millisecondsToAnswer(ctx context.Context, sent *sendLog) float64 {
	began, outcome := time.Now(), make(chan error, 1)
	sent.send(ctx, p.producer, p.partition, func(err error) { outcome <- err })
	select {
	case err := <-outcome:
		if err == nil {
			return milliseconds(time.Since(began))
		}
		sent.b.Logf("probing partition %d: %v", p.partition, err)
	case <-ctx.Done():
	}
	return never
}
