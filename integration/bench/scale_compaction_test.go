package bench

import (
	"encoding/binary"
	"strconv"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/testkit"
)

const fullCompactedKeys = 10_000_000

var (
	compactionTime = measure{"Until a topic is compacted", "s", true}
	compactorPeak  = measure{"Most memory of a broker", "MiB", true}
	otherTopicP99  = measure{"Acknowledgement in another topic, p99", "ms", true}
)

func compactionTargets() []target {
	keys := counted(fullCompactedKeys, "keys")
	return []target{{compactorPeak, keys, "", 256}, {otherTopicP99, keys, usual(keys), 2}}
}

// BenchmarkScaleCompaction writes each key of one partition twice, and compacts it beside a steady load on another topic.
func BenchmarkScaleCompaction(b *testing.B) {
	keys := scaled(fullCompactedKeys)
	subject := counted(keys, "keys")
	eachRound(b, subject, func(c *scaleCluster) {
		c.Start()
		ctx, table := c.within(4*patience), c.createTopic(1)
		for i, m := 0, (client.Message{}); i < 2*keys; i++ {
			m.Key = strconv.AppendInt(m.Key[:0], int64(i%keys), 10)
			m.Value = kibibyte.append(binary.BigEndian.AppendUint32(m.Value[:0], uint32(i)), int64(i))[:jobBytes]
			testkit.Check(c.b, table.producer.SendAsync(ctx, m, nil))
		}
		testkit.Check(c.b, table.producer.Close(ctx))
		c.settle()
		other := c.createTopic(4)
		results.record(otherTopicP99, usual(subject), quantile(newSchedule(0, 10*time.Second).run(other), 0.99))

		took := make(chan time.Duration, 1)
		go func() {
			took <- timed(func() {
				_, err := c.client.AlterTopic(ctx, table.Name, client.TopicSettings{Compact: true})
				reportError(c.b, err)
				reportError(c.b, c.client.CompactTopic(ctx, table.Name))
			})
		}()
		var acks []time.Duration
		for len(took) == 0 {
			acks = append(acks, newSchedule(0, time.Second).run(other)...)
		}
		results.record(compactionTime, subject, (<-took).Seconds())
		results.record(otherTopicP99, subject, quantile(acks, 0.99))
		results.record(compactorPeak, subject, largest(c.Brokers, func(n *procs.Node) float64 { return resident(c.b, n, "VmHWM") }))

		next := keys
		reader := testkit.Must(c.client.NewReader(ctx, client.ReaderConfig{Topics: []string{table.Name}, UntilEnd: true}))(c.b)
		for m, err := range reader.All(ctx) {
			if err != nil || m.Offset != int64(next) || binary.BigEndian.Uint32(m.Value) != uint32(next) {
				c.b.Fatalf("read offset %d and %v in place of offset %d", m.Offset, err, next)
			}
			next++
		}
		if next != 2*keys {
			c.b.Fatalf("%d of %d keys are left", next-keys, keys)
		}
	})
}
