package bench

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/testkit"
	"github.com/quire-mq/quire/internal/xslices"
)

const (
	fullWaitingJobs = 1_000_000
	jobBytes        = 100
	// ratedJobs is how many jobs a rate is measured with, and oneKeyJobs how many if they have one key.
	ratedJobs, oneKeyJobs = 300_000, 1000
	troubledQueue         = "jobs"
)

var (
	newJobStart     = measure{"Until a new job of another key has run, longest of 20", "ms", true}
	otherJobs       = measure{"Jobs of other keys", "/s", false}
	coordinatorPeak = measure{"Most memory of the coordinator", "MiB", true}
	metastoreGrowth = measure{"Growth of a metastore node's most memory", "MiB", true}
	jobsFlowAgain   = measure{"Until jobs flow after the coordinator is killed", "s", true}
	oneKeyRate      = measure{"Jobs of one key", "/s", false}
	freedRate       = measure{"The backlog once it is freed", "/s", false}
)

// A trouble is a backlog of jobs that cannot run.
type trouble struct {
	// what follows the number of blocked things in the name of the subject.
	what    string
	ordered bool
	// jobsPerKey is how many of the jobs have each key, or 0 if all have one.
	jobsPerKey int
}

var troubles = []trouble{
	{"jobs behind one key", true, 0},
	{"retries, unordered", false, 1},
	{"retries, ordered", true, 1},
	{"blocked keys", true, 10},
}

func (t trouble) subject(jobs int) string { return counted(jobs/max(t.jobsPerKey, 1), t.what) }

func usual(subject string) string { return "before " + subject }

// BenchmarkScaleQueues fills a queue with jobs that cannot run, and measures what that costs the others. Each failure has
// a reason of its own, and a job that runs lies between any two that cannot, so that the metastore can join none.
func BenchmarkScaleQueues(b *testing.B) {
	for _, t := range troubles {
		jobs := scaled(fullWaitingJobs)
		subject := t.subject(jobs)
		eachRound(b, subject, func(c *scaleCluster) {
			c.Start()
			q := c.startQueue(t.ordered)
			results.record(otherJobs, usual(subject), q.medianRate())
			if t.jobsPerKey == 0 {
				results.record(oneKeyRate, usual(subject), q.rate(oneKeyJobs, func(int) []byte { return []byte("one") }))
			}
			peak := func(n *procs.Node) float64 { return resident(c.b, n, "VmHWM") }
			metastoreBefore := xslices.Map(c.Metastore, peak)

			q.addTrouble(t, jobs)
			slowest := 0.0
			for range 20 {
				slowest = max(slowest, milliseconds(q.runOne()))
			}
			results.record(newJobStart, subject, slowest)
			results.record(otherJobs, subject, q.medianRate())

			coordinator := q.coordinator()
			most := peak(coordinator)
			coordinator.Kill()
			results.record(jobsFlowAgain, subject, q.runOne().Seconds())
			results.record(coordinatorPeak, subject, max(most, peak(q.coordinator())))
			results.record(metastoreGrowth, subject, largest(c.Metastore, func(n *procs.Node) float64 {
				return peak(n) - metastoreBefore[slices.Index(c.Metastore, n)]
			}))
			switch {
			case t.jobsPerKey == 0:
				results.record(oneKeyRate, subject, q.free(oneKeyJobs))
			case t.jobsPerKey > 1:
				results.record(freedRate, subject, q.free(jobs))
			}
		})
	}
}

// A workedQueue is a queue with one worker. A job's value begins with 0 if it can run, and else with its number among
// those of its key, from 1.
type workedQueue struct {
	*scaleCluster
	producer *client.Producer
	serial   int
	// freed lets every job run. acked counts those that have.
	freed atomic.Bool
	acked atomic.Int64
	// latest has the number of each key's last freed job. Only the worker's one handler uses it.
	latest map[string]uint32
}

func (c *scaleCluster) startQueue(ordered bool) *workedQueue {
	ctx, topic := c.within(patience), c.newTopic("orders", 4)
	testkit.Must(c.client.CreateQueue(ctx, troubledQueue, client.QueueSettings{Topic: topic.Name, Ordered: ordered}))(c.b)
	q := &workedQueue{scaleCluster: c, latest: make(map[string]uint32)}
	q.producer = testkit.Must(c.client.NewProducer(ctx, topic.Name, client.ProducerConfig{}))(c.b)
	cfg := client.WorkerConfig{OnWait: func(error) {}, OnSettled: func(_ client.Job, result, err error) {
		if result == nil && err == nil {
			q.acked.Add(1)
		}
	}}
	ctx, stop := context.WithCancel(ctx)
	var working sync.WaitGroup
	working.Go(func() {
		if err := c.client.Work(ctx, troubledQueue, cfg, q.handle); !errors.Is(err, context.Canceled) {
			reportError(c.b, err)
		}
	})
	c.b.Cleanup(func() { stop(); working.Wait() })
	return q
}

func (q *workedQueue) handle(_ context.Context, job client.Job) error {
	switch number := binary.BigEndian.Uint32(job.Value); {
	case number == 0:
	case !q.freed.Load():
		return client.RetryAfter(time.Hour, fmt.Errorf("order %d:%d cannot be shipped to its address", job.Partition, job.Offset))
	case number != q.latest[string(job.Key)]+1:
		reportError(q.b, fmt.Errorf("job %d of key %s came after job %d", number, job.Key, q.latest[string(job.Key)]))
	default:
		q.latest[string(job.Key)] = number
	}
	return nil
}

func (q *workedQueue) send(key []byte, number int) {
	value := kibibyte.append(binary.BigEndian.AppendUint32(nil, uint32(number)), int64(q.serial))[:jobBytes]
	q.serial++
	if err := q.producer.SendAsync(q.b.Context(), client.Message{Key: key, Value: value}, nil); err != nil {
		q.b.Fatal(err)
	}
}

func (q *workedQueue) newKey(int) []byte { return fmt.Append(nil, "other-", q.serial) }

// awaitAcks sends what has been given to send, and waits until the worker has acked so many jobs in all.
func (q *workedQueue) awaitAcks(total int64) {
	ctx, cancel := context.WithTimeout(q.b.Context(), patience)
	defer cancel()
	testkit.Check(q.b, q.producer.Flush(ctx))
	for q.acked.Load() < total {
		if !backoff.Sleep(ctx, time.Millisecond) {
			q.b.Fatalf("%d of %d jobs have been acked", q.acked.Load(), total)
		}
	}
}

// whilePaused prepares some jobs, and returns the rate at which they then run.
func (q *workedQueue) whilePaused(jobs int, prepare func()) float64 {
	ctx, total := q.within(patience), q.acked.Load()+int64(jobs)
	testkit.Check(q.b, q.client.PauseQueue(ctx, troubledQueue))
	prepare()
	testkit.Check(q.b, q.producer.Flush(ctx))
	testkit.Check(q.b, q.client.ResumeQueue(ctx, troubledQueue))
	// The queue loads again when it is resumed, which is no part of its rate.
	q.awaitAcks(total - int64(jobs) + 1)
	first := q.acked.Load()
	return float64(total-first) / timed(func() { q.awaitAcks(total) }).Seconds()
}

func (q *workedQueue) rate(jobs int, key func(int) []byte) float64 {
	return q.whilePaused(jobs, func() {
		for i := range jobs {
			q.send(key(i), 0)
		}
	})
}

func (q *workedQueue) medianRate() float64 {
	return median([]float64{q.rate(ratedJobs, q.newKey), q.rate(ratedJobs, q.newKey), q.rate(ratedJobs, q.newKey)})
}

// runOne times a new job, from its send until its ack is confirmed.
func (q *workedQueue) runOne() time.Duration {
	total := q.acked.Load() + 1
	return timed(func() {
		q.send(q.newKey(0), 0)
		q.awaitAcks(total)
	})
}

// addTrouble sends jobs that cannot run, and waits until the queue has caught up with them.
func (q *workedQueue) addTrouble(t trouble, jobs int) {
	keys, total := 1, q.acked.Load()+int64(jobs)
	if t.jobsPerKey > 0 {
		keys = jobs / t.jobsPerKey
	}
	for i := range jobs {
		q.send(fmt.Append(nil, "stuck-", i%keys), 1+i/keys)
		q.send(q.newKey(0), 0)
	}
	q.awaitAcks(total)
	for ctx := q.within(patience); q.describe().Waiting != int64(jobs); {
		if !backoff.Sleep(ctx, 100*time.Millisecond) {
			q.b.Fatalf("the queue has not caught up: %+v", q.describe())
		}
	}
}

func (q *workedQueue) describe() client.QueueDescription {
	return testkit.Must(q.client.DescribeQueue(q.b.Context(), troubledQueue))(q.b)
}

func (q *workedQueue) coordinator() *procs.Node {
	addr := q.describe().Coordinator
	return q.Brokers[slices.IndexFunc(q.Brokers, func(n *procs.Node) bool { return n.Addr == addr })]
}

// free retries every job that waits for that, and returns the rate of the first so many jobs that then run.
func (q *workedQueue) free(jobs int) float64 {
	return q.whilePaused(jobs, func() {
		ctx := q.within(patience)
		q.freed.Store(true)
		waiting := testkit.Must(q.client.ListJobs(ctx, troubledQueue, client.JobFilter{Limit: math.MaxInt32}))(q.b)
		for some := range slices.Chunk(waiting, limits.NamedJobs) {
			ids := xslices.Map(some, func(job client.JobSummary) client.JobID { return job.ID })
			testkit.Check(q.b, q.client.RetryJobs(ctx, troubledQueue, ids...))
		}
	})
}

func queueTargets() (all []target) {
	for _, t := range troubles {
		subject := t.subject(fullWaitingJobs)
		all = append(all,
			target{newJobStart, subject, "", 1000}, target{otherJobs, subject, usual(subject), 0.7},
			target{coordinatorPeak, subject, "", 256}, target{metastoreGrowth, subject, "", 64},
			target{jobsFlowAgain, subject, "", 5}, target{oneKeyRate, subject, usual(subject), 0.9})
	}
	return all
}
