// Package queues_test checks the guarantees of work queues, on an in-process cluster under faults.
package queues_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testkit"
)

func TestMain(m *testing.M) {
	testkit.SetParallel(12, 6)
	goleak.VerifyTestMain(m)
}

const queue = "jobs"

// shortLease returns the lease for a test that waits for one to run out. It is the least that a queue allows, except
// under the race detector, which can starve a worker for that long.
func shortLease() time.Duration {
	if testkit.Race() {
		return 2 * time.Second
	}
	return time.Second
}

// A fixture is a cluster of two brokers, with one topic and a queue on it.
type fixture struct {
	*testcluster.Cluster
	t        *testing.T
	client   *client.Client
	topic    client.Topic
	producer *client.Producer
}

func start(t *testing.T, topic client.TopicSettings, settings client.QueueSettings) *fixture {
	t.Helper()
	return startWith(t, testcluster.Config{}, topic, settings)
}

func startWith(
	t *testing.T, cfg testcluster.Config, topic client.TopicSettings, settings client.QueueSettings,
) *fixture {
	t.Helper()
	t.Parallel()
	cfg.Brokers = 2
	f := &fixture{Cluster: testcluster.Start(t, cfg), t: t}
	f.client, f.topic = f.Client(), f.CreateTopic("orders", topic)
	settings.Topic = f.topic.Name
	_, err := f.client.CreateQueue(t.Context(), queue, settings)
	f.check(err)
	f.producer, err = f.client.NewProducer(t.Context(), f.topic.Name, client.ProducerConfig{})
	f.check(err)
	return f
}

func (f *fixture) check(err error) {
	f.t.Helper()
	testkit.Check(f.t, err)
}

// send stores a message for each number from first up to limit, with the key that it is given.
func (f *fixture) send(first, limit int, key func(int) string) {
	f.t.Helper()
	for i := first; i < limit; i++ {
		m := client.Message{Value: fmt.Append(nil, i)}
		if key != nil {
			m.Key = []byte(key(i))
		}
		f.check(f.producer.SendAsync(f.t.Context(), m, nil))
	}
	f.check(f.producer.Flush(f.t.Context()))
}

// work starts a worker, and returns what stops it.
func (f *fixture) work(concurrency int, handle func(context.Context, client.Job) error) (stop func()) {
	ctx, cancel := context.WithCancel(f.t.Context())
	var wg sync.WaitGroup
	wg.Go(func() {
		if err := f.client.Work(ctx, queue, client.WorkerConfig{Concurrency: concurrency}, handle); !errors.Is(err, context.Canceled) {
			f.t.Errorf("the worker ended with %v", err)
		}
	})
	stop = func() { cancel(); wg.Wait() }
	f.t.Cleanup(stop)
	return stop
}

// counts is the part of a description that tests wait for.
type counts struct{ ready, leased, waiting, dead int64 }

func (f *fixture) awaitCounts(want counts) (d client.QueueDescription) {
	f.t.Helper()
	f.Await(fmt.Sprintf("the queue has %+v", want), func() (err error) {
		d, err = f.client.DescribeQueue(f.t.Context(), queue)
		if got := (counts{d.Ready, d.Leased, d.Waiting, d.Dead}); err == nil && got != want {
			return fmt.Errorf("it has %+v (%s)", got, d.Note)
		}
		return err
	})
	return d
}

// api returns a bare client of a broker that is running.
func (f *fixture) api() *brokerapi.BrokerClient {
	if f.Brokers[0].Running() {
		return f.Brokers[0].BrokerAPI()
	}
	return f.Brokers[1].BrokerAPI()
}

// lease waits until a bare worker has some jobs.
func (f *fixture) lease(worker string, most int) (jobs []*brokerapi.Job) {
	f.t.Helper()
	f.Await(worker+" has jobs", func() error {
		leased, err := f.api().Lease(f.t.Context(), &brokerapi.LeaseRequest{Queue: queue, Worker: worker, MaxJobs: int32(most), WaitMs: 200})
		if err != nil {
			return err
		}
		if jobs = leased.Jobs; len(jobs) == 0 {
			return errors.New("there are none")
		}
		return nil
	})
	return jobs
}

// settle does the same with some jobs, and returns for how many the lease was lost.
func (f *fixture) settle(action brokerapi.Action, jobs ...*brokerapi.Job) (lost int) {
	f.t.Helper()
	request := &brokerapi.SettleRequest{Queue: queue}
	for _, job := range jobs {
		request.Settlements = append(request.Settlements, &brokerapi.Settlement{Ticket: job.Ticket, Action: action})
	}
	f.Await("the jobs are settled", func() error {
		failures, err := f.api().Settle(f.t.Context(), request)
		lost = len(failures)
		return err
	})
	return lost
}

// A handledValues records the values that handlers have done, by key.
type handledValues struct {
	mu   sync.Mutex
	done map[string][]string
}

func (j *handledValues) add(job client.Job) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.done == nil {
		j.done = make(map[string][]string)
	}
	j.done[string(job.Key)] = append(j.done[string(job.Key)], string(job.Value))
}
