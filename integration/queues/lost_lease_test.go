package queues_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
)

func TestAJobWhoseLeaseReplyIsLostComesAgainWithoutUsingAnAttempt(t *testing.T) {
	t.Parallel()
	for name, between := range map[string]func(*fixture){"in place": func(*fixture) {}, "after a move": (*fixture).moveQueue} {
		t.Run(name, func(t *testing.T) {
			f := start(t, client.TopicSettings{}, client.QueueSettings{Lease: time.Hour, MaxAttempts: 1})
			f.send(0, 1, nil)
			// The worker knows only the coordinator, so that it has no connection to make during the cut.
			_, host, boot := f.IsolatedClient()
			lone, err := client.New(client.Config{Brokers: []string{f.Owner(f.topic, 0).Addr()}, Dial: boot.Dial})
			f.must(err)
			defer lone.Close()
			ctx, cancel := context.WithCancel(t.Context())
			var working sync.WaitGroup
			defer working.Wait()
			defer cancel()
			busy, cut := make(chan struct{}), make(chan struct{})
			working.Go(func() {
				_ = lone.Work(ctx, queue, client.WorkerConfig{}, func(ctx context.Context, job client.Job) error {
					if string(job.Value) == "0" {
						close(busy)
						select {
						case <-cut:
						case <-ctx.Done():
						}
					}
					return nil
				})
			})
			<-busy
			f.send(1, 2, nil)
			f.awaitCounts(counts{ready: 1, leased: 1})
			for _, broker := range f.Brokers {
				f.Net.Cut(broker.Host, host)
			}
			close(cut)
			f.awaitCounts(counts{leased: 1})
			between(f)
			for _, broker := range f.Brokers {
				f.Net.Reset(broker.Host, host)
			}
			f.Net.Heal()
			f.awaitCounts(counts{})
		})
	}
}
