package bench

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/testkit"
)

// gigabyte is how many messages of a kibibyte make one.
const gigabyte = 1_000_000_000 / 1024

// BenchmarkColdBacklog has a group read from the disk as fast as it can, beside a
// steady producer of another topic.
func BenchmarkColdBacklog(b *testing.B) {
	needSpace(b, 3*6)
	c := startQuire(b)
	old := c.createTopic(4)
	stored := old.flood(kibibyte, upTo(5*gigabyte))
	for range *roundsFlag {
		for _, name := range []string{alone, besideReader} {
			t := c.createTopic(1)
			// Giving back gigabytes of memory stalls a virtual machine for a while.
			c.evict()
			time.Sleep(*turnFlag)
			ctx, stop := context.WithCancel(b.Context())
			var reading sync.WaitGroup
			var read atomic.Int64
			if name == besideReader {
				reading.Go(func() { old.consume(ctx, func([]byte) { read.Add(1) }) })
			}
			load := newSchedule(0, *turnFlag)
			results.record(coldP99, name, quantile(load.run(t), 0.99))
			stop()
			reading.Wait()
			if read.Load() == stored {
				b.Fatal("the backlog ran out before the turn did")
			} else if name == besideReader {
				results.record(coldRead, quire, float64(read.Load())/turnFlag.Seconds())
			}
			readBack(b, t, kibibyte, load.count, nil)
			t.remove()
		}
	}
}

// BenchmarkMemory gives the most that any server has ever held, in a new cluster.
func BenchmarkMemory(b *testing.B) {
	for range *roundsFlag {
		for _, name := range []string{fullLoad, stalledConsumer, stalledBookie} {
			b.Run(name, func(b *testing.B) {
				c := startQuire(b)
				t := c.createTopic(4)
				ctx, release := context.WithCancel(b.Context())
				var reading sync.WaitGroup
				switch name {
				case stalledConsumer:
					reading.Go(func() { t.consume(ctx, func([]byte) { <-ctx.Done() }) })
				case stalledBookie:
					c.Bookies[0].Signal(syscall.SIGSTOP)
				}
				count, _ := saturate(t, kibibyte)
				release()
				reading.Wait()
				c.Bookies[0].Signal(syscall.SIGCONT)
				readBack(b, t, kibibyte, count, nil)
				results.record(memory, name, c.peakMemory())
			})
		}
	}
}

// BenchmarkStoredData measures one cluster as it fills, so its sizes cannot take turns.
func BenchmarkStoredData(b *testing.B) {
	needSpace(b, 3*11)
	c := startQuire(b)
	t, bookie := c.createTopic(4), c.Bookies[0]
	var stored int64
	for _, size := range []int64{1, 10} {
		name := fmt.Sprint(size, " GB")
		stored += t.flood(kibibyte, upTo(size*gigabyte-stored))
		for range *roundsFlag {
			// A start reads what was written since the last full segment.
			bookie.Kill()
			bookie.Start()
			bookie.AwaitReady()
			c.awaitHealthy()
			stored += t.flood(kibibyte, upTo(gigabyte/32))
			bookie.Kill()
			results.record(restart, name, milliseconds(timed(func() {
				bookie.Start()
				bookie.AwaitReady()
			})))
			c.awaitHealthy()
			c.evict()
			results.record(seek, name, t.seekAround(stored))
			results.record(bookieMemory, name, resident(b, bookie, "VmRSS"))
		}
	}
}

// seekAround returns the median time to get a message from a random offset.
func (t *quireTopic) seekAround(stored int64) float64 {
	ctx := t.b.Context()
	ranges, err := t.client.Offsets(ctx, t.Name)
	testkit.Check(t.b, err)
	for _, r := range ranges {
		stored -= r.End - r.Start
	}
	if stored != 0 {
		t.b.Fatalf("the topic is %d messages short", stored)
	}
	times := make([]time.Duration, 40)
	for i := range times {
		r := ranges[i%len(ranges)]
		offset := rand.Int64N(r.End)
		times[i] = timed(func() {
			reader, err := t.client.NewReader(ctx, client.ReaderConfig{Topics: []string{t.Name}, Partitions: []int{r.Partition}, From: client.AtOffset(offset)})
			testkit.Check(t.b, err)
			defer reader.Close()
			if m, err := reader.Next(ctx); err != nil || m.Offset != offset || kibibyte.serial(m.Value) < 0 {
				t.b.Fatalf("at offset %d, got that of %d and %v", offset, m.Offset, err)
			}
		})
	}
	return quantile(times, 0.5)
}

// evict takes the bookies' files out of the page cache.
func (c *quireCluster) evict() {
	for _, n := range c.Bookies {
		paths, err := filepath.Glob(filepath.Join(n.Dir, "*"))
		testkit.Check(c.b, err)
		for _, path := range paths {
			if file, err := (disk.OS{}).Open(path); err == nil {
				file.Evict()
				testkit.Check(c.b, file.Close())
			}
		}
	}
}

func needSpace(b *testing.B, gigabytes int64) {
	b.Helper()
	if free, err := (disk.OS{}).Free(b.TempDir()); err != nil || free < gigabytes*1e9 {
		b.Fatalf("this needs %d GB in %s, which has %d (%v)", gigabytes, os.TempDir(), free/1e9, err)
	}
}

// resident returns a figure of a process's status, in mebibytes.
func resident(b *testing.B, n *procs.Node, field string) float64 {
	b.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", n.Pid()))
	testkit.Check(b, err)
	_, rest, _ := strings.Cut(string(status), field+":")
	var kibibytes float64
	_, err = fmt.Sscan(rest, &kibibytes)
	testkit.Check(b, err)
	return kibibytes / 1024
}

// cpuTime returns how long the threads of some processes have run.
func cpuTime(b *testing.B, nodes []*procs.Node) (sum time.Duration) {
	b.Helper()
	for _, n := range nodes {
		paths, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", n.Pid()))
		testkit.Check(b, err)
		for _, path := range paths {
			stat, err := os.ReadFile(path)
			testkit.Check(b, err)
			var ran int64
			_, err = fmt.Sscan(string(stat), &ran)
			testkit.Check(b, err)
			sum += time.Duration(ran)
		}
	}
	return sum
}
