package bench

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"
)

const kibibyte payloads = 1024

// BenchmarkThroughput floods each system, and then has a group read the backlog.
func BenchmarkThroughput(b *testing.B) {
	competitors := start(b, quire, franz, baseline, quireTLS, ceiling, natsSynced, natsUnsynced)
	for range *roundsFlag {
		for _, p := range []payloads{kibibyte, 100} {
			for _, r := range competitors {
				for _, partitions := range r.partitionCounts() {
					variant := fmt.Sprint("x", partitions)
					t := r.create(partitions)
					count, rate := saturate(t, p)
					results.recordVariant(acknowledged(p), r.name, variant, rate)
					if r.name != ceiling {
						results.recordVariant(backlog(p), r.name, variant, readBack(b, t, p, count, nil))
					}
					t.remove()
				}
			}
		}
	}
}

// A workable is a topic that can be read as a queue: as consume does, but with an ack for each message.
type workable interface {
	topic
	work(ctx context.Context, handle func(payload []byte))
}

// BenchmarkQueue floods each system, and then has one worker ack the backlog.
func BenchmarkQueue(b *testing.B) {
	competitors := start(b, quire, baseline, natsSynced, natsUnsynced)
	for range *roundsFlag {
		for _, r := range competitors {
			for _, partitions := range r.partitionCounts() {
				t := r.create(partitions).(workable)
				count, _ := saturate(t, kibibyte)
				results.recordVariant(worked, r.name, fmt.Sprint("x", partitions), readWith(b, t.work, kibibyte, count, nil))
				t.remove()
			}
		}
	}
}

// BenchmarkOrderedQueue is BenchmarkQueue for keys that each have a backlog, and for keys that each have one job.
func BenchmarkOrderedQueue(b *testing.B) {
	const jobs = 500_000
	competitors := start(b, quire, baseline)
	for range *roundsFlag {
		for _, keys := range []int{1000, jobs} {
			for _, r := range competitors {
				t := r.create(4).(*quireTopic)
				t.keys = int64(keys)
				t.flood(kibibyte, upTo(jobs))
				results.record(workedInOrder, r.name+", "+counted(keys, "keys"), readWith(b, t.work, kibibyte, jobs, nil))
				t.remove()
			}
		}
	}
}

func BenchmarkOneInFlight(b *testing.B) {
	competitors := start(b, quire, baseline, quireTLS, ceiling, natsSynced, natsUnsynced)
	for range *roundsFlag {
		for _, r := range competitors {
			results.record(oneInFlight, r.name, timeOneInFlight(b, r.create(1), r.name != ceiling))
		}
	}
}

// timeOneInFlight returns the median time of a send that has a topic to itself, and removes the topic.
func timeOneInFlight(b *testing.B, t topic, readable bool) float64 {
	b.Helper()
	acked := make(chan struct{})
	var times []time.Duration
	for end := time.Now().Add(*turnFlag / 2); time.Now().Before(end); {
		payload := kibibyte.append(nil, int64(len(times)))
		times = append(times, timed(func() {
			t.send(payload, func() { acked <- struct{}{} })
			<-acked
		}))
	}
	if readable {
		readBack(b, t, kibibyte, int64(len(times)), nil)
	}
	t.remove()
	return quantile(times, 0.5)
}

// BenchmarkEndToEnd times a steady load from its schedule to a group's handler.
func BenchmarkEndToEnd(b *testing.B) {
	competitors := start(b, quire, baseline, quireTLS, natsSynced, natsUnsynced)
	for range *roundsFlag {
		for _, r := range competitors {
			// The lead is for the group to join.
			t, load := r.create(1), newSchedule(time.Second, 2**turnFlag)
			times := make([]time.Duration, load.count)
			var reading sync.WaitGroup
			reading.Go(func() {
				readBack(b, t, kibibyte, load.count, func(serial int64) { times[serial] = load.late(serial) })
			})
			load.run(t)
			reading.Wait()
			results.record(endToEndP50, r.name, quantile(times, 0.5))
			results.record(endToEndP99, r.name, quantile(times, 0.99))
			t.remove()
		}
	}
}
