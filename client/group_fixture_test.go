package client_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/client"
)

const groupName = "billing"

func (f *fixture) consumer(c *client.Client, cfg client.ConsumerConfig) *client.Consumer {
	f.t.Helper()
	if cfg.Group = groupName; cfg.Topics == nil {
		cfg.Topics = []string{topic}
	}
	consumer, err := c.NewConsumer(f.ctx, cfg)
	f.check(err)
	return consumer
}

// wantNext takes as many messages as there are values, and returns the last.
func (f *fixture) wantNext(c *client.Consumer, values ...string) client.Message {
	f.t.Helper()
	var got []client.Message
	for range values {
		m, err := c.Next(f.ctx)
		f.check(err)
		got = append(got, m)
	}
	f.wantValues(got, values...)
	return got[len(got)-1]
}

// rest has a new member read to the end, and leave.
func (f *fixture) rest(cfg client.ConsumerConfig) (messages []client.Message) {
	f.t.Helper()
	cfg.UntilEnd = true
	c := f.consumer(f.client, cfg)
	for m, err := range c.All(f.ctx) {
		f.check(err)
		messages = append(messages, m)
	}
	f.check(c.Close())
	return messages
}

func (f *fixture) describeGroup() client.GroupDescription {
	f.t.Helper()
	d, err := f.client.DescribeGroup(f.ctx, groupName)
	f.check(err)
	return d
}

func (f *fixture) cursors() (offsets []int64) {
	f.t.Helper()
	for _, p := range f.describeGroup().Partitions {
		offsets = append(offsets, p.Committed)
	}
	return offsets
}

func (f *fixture) holders() (members []string) {
	f.t.Helper()
	for _, p := range f.describeGroup().Partitions {
		members = append(members, p.Member)
	}
	return members
}

func (f *fixture) wantCursors(want ...int64) {
	f.t.Helper()
	if got := f.cursors(); !slices.Equal(got, want) {
		f.t.Fatalf("the cursors are %v, want %v", got, want)
	}
}

func (f *fixture) awaitCursors(want ...int64) {
	f.t.Helper()
	f.until("the cursors", func() bool { return slices.Equal(f.cursors(), want) })
}

func (f *fixture) until(what string, holds func() bool) {
	f.t.Helper()
	for !holds() {
		select {
		case <-time.After(5 * time.Millisecond):
		case <-f.ctx.Done():
			f.t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// run runs a consumer in the background, until the function returned or the end
// of the test stops and closes it.
func (f *fixture) run(c *client.Consumer, handle func(client.Message)) (stop func()) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(f.ctx))
	var wg sync.WaitGroup
	wg.Go(func() {
		err := c.Run(ctx, func(_ context.Context, m client.Message) error { handle(m); return nil })
		if !errors.Is(err, context.Canceled) {
			f.t.Errorf("Run: %v", err)
		}
		if err := c.Close(); err != nil {
			f.t.Errorf("Close: %v", err)
		}
	})
	stop = func() { cancel(); wg.Wait() }
	f.t.Cleanup(stop)
	return stop
}

// A journal collects what several goroutines see, in order.
type journal[T any] struct {
	mu    sync.Mutex
	items []T
}

func (j *journal[T]) add(item T) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.items = append(j.items, item)
}

func (j *journal[T]) all() []T {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.items)
}

// awaitMessages waits for at least n, and returns all that there are.
func (f *fixture) awaitMessages(j *journal[client.Message], n int) []client.Message {
	f.t.Helper()
	f.until("messages", func() bool { return len(j.all()) >= n })
	return j.all()
}

// narrate has a consumer's callbacks note "gained", "released" or "lost".
func narrate(cfg client.ConsumerConfig, events *journal[string]) client.ConsumerConfig {
	cfg.OnGained = func(context.Context, []client.Cursor) error { events.add("gained"); return nil }
	cfg.OnLost = func(_ context.Context, _ []client.Cursor, clean bool) error {
		events.add(map[bool]string{true: "released", false: "lost"}[clean])
		return nil
	}
	return cfg
}

func (f *fixture) wantEvents(events *journal[string], want ...string) {
	f.t.Helper()
	if got := events.all(); !slices.Equal(got, want) {
		f.t.Fatalf("the callbacks saw %q, want %q", got, want)
	}
}
