package bench

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/testkit"
)

const manyPartitions = 10_000

// BenchmarkWideTopic gives each message to the next partition, which is the worst
// for batching.
func BenchmarkWideTopic(b *testing.B) {
	c := startQuire(b)
	for range *roundsFlag {
		for _, partitions := range []int{4, 1000} {
			t := c.createTopic(partitions)
			t.scattered = true
			count, rate := saturate(t, kibibyte)
			results.record(scattered, fmt.Sprint(partitions, " partitions"), rate)
			readBack(b, t, kibibyte, count, nil)
			t.remove()
		}
	}
}

// BenchmarkManyPartitions has one broker own them all, and starts the other only as
// that one dies.
func BenchmarkManyPartitions(b *testing.B) {
	for range *roundsFlag {
		b.Run("Quire", manyQuirePartitions)
		b.Run("NATS", func(b *testing.B) {
			for _, r := range start(b, natsUnsynced) {
				results.record(creation, r.name, timed(func() { r.create(manyPartitions / 10) }).Seconds())
			}
		})
	}
}

func manyQuirePartitions(b *testing.B) {
	b.Helper()
	c := startQuire(b)
	owner, standby := c.Brokers[0], c.Brokers[1]
	standby.Kill()
	var t *quireTopic
	results.record(creation, quire, timed(func() {
		t = c.createTopic(manyPartitions)
		owner.Await("every partition has a ledger", func() bool {
			d, err := c.client.DescribeTopic(b.Context(), t.Name)
			return err == nil && !slices.ContainsFunc(d.Partitions, func(p client.PartitionDescription) bool { return len(p.Bookies) == 0 })
		})
	}).Seconds())
	t.scattered = true
	t.flood(kibibyte, upTo(manyPartitions))

	time.Sleep(*turnFlag / 2)
	nodes := slices.Concat(c.Metastore, c.Bookies, c.Brokers[:1])
	before := cpuTime(b, nodes)
	time.Sleep(2 * *turnFlag)
	results.record(idleCores, quire, (cpuTime(b, nodes)-before).Seconds()/(2**turnFlag).Seconds())

	results.record(takeover, quire, timed(func() {
		owner.Kill()
		standby.Start()
		for serial := int64(manyPartitions); serial < 2*manyPartitions; serial++ {
			testkit.Check(b, t.producer.SendToAsync(b.Context(), int(serial%manyPartitions), client.Message{Value: kibibyte.append(nil, serial)}, nil))
		}
		testkit.Check(b, t.producer.Flush(b.Context()))
	}).Seconds())
	readBack(b, t, kibibyte, 2*manyPartitions, nil)
}
