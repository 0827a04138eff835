package client_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
)

// A follower handles the topic's messages until ctx ends or it gives up.
type follower func(ctx context.Context, f *fixture, c *client.Client, onWait func(error), handle func([]byte)) error

func consuming(mode client.CommitMode) follower {
	return func(ctx context.Context, _ *fixture, c *client.Client, onWait func(error), handle func([]byte)) error {
		cfg := client.ConsumerConfig{Group: groupName, Topics: []string{topic}, Commit: mode, OnWait: onWait}
		consumer, err := c.NewConsumer(ctx, cfg)
		if err != nil {
			return err
		}
		return consumer.Run(ctx, func(_ context.Context, m client.Message) error { handle(m.Value); return nil })
	}
}

func reading(ctx context.Context, _ *fixture, c *client.Client, onWait func(error), handle func([]byte)) error {
	r, err := c.NewReader(ctx, client.ReaderConfig{Topics: []string{topic}, OnWait: onWait})
	for err == nil {
		var m client.Message
		if m, err = r.Next(ctx); err == nil {
			handle(m.Value)
		}
	}
	return err
}

func working(ctx context.Context, f *fixture, c *client.Client, onWait func(error), handle func([]byte)) error {
	if _, err := f.client.CreateQueue(ctx, "jobs", client.QueueSettings{Topic: topic}); err != nil {
		return err
	}
	cfg := client.WorkerConfig{OnWait: onWait}
	return c.Work(ctx, "jobs", cfg, func(_ context.Context, job client.Job) error { handle(job.Value); return nil })
}

func TestWhatRunsForEverWaitsOutAnOutageByDefaultAndSaysWhy(t *testing.T) {
	t.Parallel()
	loseCommits := func(n *network) { n.setTap(func(fr *frame) { fr.cut = fr.isCall("commit") }) }
	for name, c := range map[string]struct {
		follow follower
		outage func(*network)
	}{
		"reader":        {reading, (*network).unplug},
		"consumer":      {consuming(client.CommitAfter), (*network).unplug},
		"commit before": {consuming(client.CommitBefore), loseCommits},
		"worker":        {working, (*network).unplug},
	} {
		t.Run(name, func(t *testing.T) {
			f := setUp(t, 1)
			patient := f.connect(client.Config{})
			patient.ShortenDefaultTimeout(shortTimeout)
			ctx, cancel := context.WithCancel(f.ctx)
			var handled recorder[[]byte]
			var reasons recorder[error]
			ended := make(chan error, 1)
			go func() { ended <- c.follow(ctx, f, patient, reasons.add, handled.add) }()
			await := func(what string, holds func() bool) {
				t.Helper()
				f.until(what, func() bool { return holds() || len(ended) > 0 })
				if len(ended) > 0 {
					t.Fatalf("it ended before %s: %v", what, <-ended)
				}
			}
			f.fill(0, "before")
			await("the first message", func() bool { return len(handled.all()) == 1 })

			c.outage(f.network)
			began := time.Now()
			f.fill(0, "during")
			await("the timeout had long passed", func() bool { return time.Since(began) > 2*shortTimeout })
			await("it said why it waits", func() bool { return len(reasons.all()) > 0 })
			f.heal()
			f.fill(0, "after")
			// The queue is unordered, so a worker may get these two either way round.
			for _, value := range []string{"during", "after"} {
				await("the message "+value, func() bool {
					return slices.ContainsFunc(handled.all(), func(got []byte) bool { return string(got) == value })
				})
			}
			cancel()
			if err := <-ended; !errors.Is(err, context.Canceled) {
				t.Errorf("it ended with %v", err)
			}
		})
	}
}

func TestWhatHasAnEndOrHasYetToConnectStillTimesOutByDefault(t *testing.T) {
	f := setUp(t, 1)
	f.fill(0, "unread")
	c := f.connect(client.Config{})
	c.ShortenDefaultTimeout(shortTimeout)
	r := f.reader(c, client.ReaderConfig{UntilEnd: true})
	f.unplug()
	ended := make(chan error, 1)
	go func() {
		ended <- c.Work(f.ctx, "jobs", client.WorkerConfig{}, func(context.Context, client.Job) error { return nil })
	}()
	_, err := r.Next(f.ctx)
	wantError(t, err, client.ErrUnavailable)
	wantError(t, <-ended, client.ErrUnavailable)
}
