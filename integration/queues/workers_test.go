package queues_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
)

func (f *fixture) deadLetters() []client.Message {
	f.t.Helper()
	return f.ReadAll(client.Topic{Name: queue + ".dead"})
}

func header(m client.Message, name string) string {
	i := slices.IndexFunc(m.Headers, func(h client.Header) bool { return h.Key == "quire-dead-"+name })
	return string(m.Headers[i].Value)
}

func TestAHandlersResultDecidesItsJobsFate(t *testing.T) {
	f := start(t, client.TopicSettings{}, client.QueueSettings{MaxAttempts: 3, Backoff: time.Millisecond})
	names := []string{"ack", "fail", "panic", "reject", "untried", "later"}
	f.send(0, len(names), func(i int) string { return names[i] })
	var attempts handledValues
	var handedBack atomic.Bool
	stop := f.work(2, func(_ context.Context, job client.Job) error {
		job.Value = fmt.Append(nil, job.Attempt)
		attempts.add(job)
		switch string(job.Key) {
		case "fail":
			return errors.New("no luck")
		case "panic":
			panic("a bug")
		case "reject":
			return fmt.Errorf("wrapped: %w", client.Reject(errors.New("nonsense")))
		case "untried":
			if !handedBack.Swap(true) {
				return client.ErrUntried
			}
		case "later":
			return client.RetryAfter(time.Hour, nil)
		}
		return nil
	})
	if d := f.awaitCounts(counts{waiting: 1, dead: 3}); d.Oldest <= 0 {
		t.Errorf("the oldest is %v old", d.Oldest)
	}
	stop()
	want := map[string][]string{"ack": {"1"}, "fail": {"1", "2", "3"}, "panic": {"1", "2", "3"}, "reject": {"1"}, "untried": {"1", "1"}, "later": {"1"}}
	if !reflect.DeepEqual(attempts.done, want) {
		t.Errorf("the attempts were %v", attempts.done)
	}
	for _, m := range f.deadLetters() {
		key := string(m.Key)
		got := fmt.Sprintln(header(m, "queue"), header(m, "topic"), header(m, "partition"), header(m, "offset"), header(m, "attempts"), header(m, "reason"))
		reason := map[string]string{"fail": "no luck", "panic": "panic: a bug", "reject": "wrapped: nonsense"}[key]
		if want := fmt.Sprint("jobs orders 0 ", slices.Index(names, key), " ", len(want[key]), " ", reason); !strings.HasPrefix(got, want) {
			t.Errorf("the headers say %q, want %q", got, want)
		}
	}
}

func TestALeaseIsExtendedWhileItsHandlerRuns(t *testing.T) {
	f := start(t, client.TopicSettings{}, client.QueueSettings{Lease: shortLease(), Backoff: time.Millisecond})
	f.send(0, 1, nil)
	began, finish := make(chan struct{}, 2), make(chan struct{})
	var runs atomic.Int32
	stop := f.work(1, func(ctx context.Context, job client.Job) error {
		if string(job.Value) != "0" {
			return nil
		}
		runs.Add(1)
		began <- struct{}{}
		select {
		case <-finish:
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	})
	<-began
	// The clock is a lease that nobody extends, and that runs out twice.
	f.send(1, 2, nil)
	for attempt := int32(1); attempt <= 3; attempt++ {
		if job := f.lease(fmt.Sprint("idler-", attempt), 1)[0]; number(job) != 1 || job.Attempt != attempt {
			t.Fatalf("got attempt %d of message %d", job.Attempt, number(job))
		}
	}
	close(finish)
	f.awaitCounts(counts{})
	stop()
	if runs.Load() != 1 {
		t.Errorf("the job ran %d times", runs.Load())
	}
}

func TestALateAckCannotReleaseANewerLease(t *testing.T) {
	settings := client.QueueSettings{Ordered: true, Lease: shortLease(), Backoff: time.Millisecond}
	f := start(t, client.TopicSettings{}, settings)
	f.send(0, 2, func(int) string { return "key" })
	late, newer := f.lease("late", 2), f.lease("newer", 2)
	if len(late) != 1 || len(newer) != 1 || number(newer[0]) != 0 {
		t.Fatalf("the leases are of %v and %v", late, newer)
	}
	if f.settle(brokerapi.Action_ACK, late...) != 1 {
		t.Fatal("the late ack was taken")
	}
	if next := f.lease("next", 2)[0]; number(next) != 0 {
		t.Errorf("message %d has overtaken", number(next))
	}
}

func TestALateAckOfADeadLetterIsRefusedAndARepeatedAckIsNot(t *testing.T) {
	f := start(t, client.TopicSettings{}, client.QueueSettings{Lease: time.Hour})
	f.send(0, 1, nil)
	late := f.lease("late", 1)
	f.settle(brokerapi.Action_RELEASE, late...)
	f.settle(brokerapi.Action_REJECT, f.lease("newer", 1)...)
	f.awaitCounts(counts{dead: 1})
	if f.settle(brokerapi.Action_ACK, late...) != 1 {
		t.Error("the late ack was confirmed")
	}
	_, err := f.client.RedriveQueue(t.Context(), queue)
	f.check(err)
	redriven := f.lease("newer", 1)
	if lost := f.settle(brokerapi.Action_ACK, redriven[0], redriven[0]); lost > 0 {
		t.Errorf("%d of an ack and its repeat were refused", lost)
	}
}

func TestASlowCallbackCostsNoLease(t *testing.T) {
	f := start(t, client.TopicSettings{}, client.QueueSettings{Lease: shortLease(), Backoff: time.Millisecond})
	f.send(0, 3, nil)
	ctx, cancel := context.WithCancel(t.Context())
	var working sync.WaitGroup
	defer working.Wait()
	defer cancel()
	busy, finish := make(chan struct{}, 3), make(chan struct{})
	release := sync.OnceFunc(func() { close(finish) })
	defer release()
	occupy := func() {
		busy <- struct{}{}
		<-finish
	}
	var told []error
	cfg := client.WorkerConfig{Concurrency: 2, OnSettled: func(_ client.Job, _, err error) {
		if told = append(told, err); len(told) == 1 {
			occupy()
		}
	}}
	working.Go(func() {
		// The first job is done at once, and the next two keep both handlers.
		var begun atomic.Int32
		_ = f.client.Work(ctx, queue, cfg, func(context.Context, client.Job) error {
			if n := begun.Add(1); n == 2 || n == 3 {
				occupy()
			}
			return nil
		})
	})
	for range cap(busy) {
		<-busy
	}
	// The clock is a lease that nobody extends, and that runs out twice.
	f.send(3, 4, nil)
	for attempt := int32(1); attempt < 3; {
		job := f.lease("idler", 1)[0]
		attempt = job.Attempt
		if number(job) != 3 {
			t.Fatalf("the worker has lost message %d", number(job))
		}
	}
	release()
	cancel()
	working.Wait()
	if len(told) < 3 || errors.Join(told...) != nil {
		t.Errorf("by the end of Work the callback was told %v", told)
	}
}

func TestAWorkerThatIsCutOffStopsItsHandler(t *testing.T) {
	f := start(t, client.TopicSettings{}, client.QueueSettings{Lease: time.Second})
	f.send(0, 1, nil)
	isolated, host, _ := f.IsolatedClient()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var cause error
	err := isolated.Work(ctx, queue, client.WorkerConfig{}, func(ctx context.Context, _ client.Job) error {
		for _, broker := range f.Brokers {
			f.Net.Cut(host, broker.Host)
		}
		<-ctx.Done()
		cause = context.Cause(ctx)
		f.Net.Heal()
		cancel()
		return cause
	})
	if !errors.Is(cause, client.ErrLeaseLost) || !errors.Is(err, context.Canceled) {
		t.Errorf("the handler was stopped by %v, and the worker ended with %v", cause, err)
	}
}

func TestTheLargestMessageIsDeadLetteredWholeAndRedrivenToItsQueueAlone(t *testing.T) {
	f := start(t, client.TopicSettings{}, client.QueueSettings{})
	_, err := f.client.CreateQueue(t.Context(), "other", client.QueueSettings{Topic: f.topic.Name})
	f.check(err)
	sent := client.Message{
		Value: bytes.Repeat([]byte{7}, limits.MessageBytes-limits.Headers), Timestamp: time.UnixMilli(1234),
		Headers: slices.Repeat([]client.Header{{Key: "h"}}, limits.Headers),
	}
	f.send(0, 1, nil)
	_, err = f.producer.Send(t.Context(), sent)
	f.check(err)
	f.settle(brokerapi.Action_ACK, f.lease("worker", 1)...)
	for range 2 {
		job := f.lease("worker", 1)[0]
		if m := job.Message; !bytes.Equal(m.Value, sent.Value) || len(m.Headers) != limits.Headers || m.Key != nil || *m.Timestamp != 1234 || job.Offset != 1 || job.Attempt != 1 {
			t.Fatalf("got attempt %d of offset %d, with %d bytes and %d headers", job.Attempt, job.Offset, len(m.Value), len(m.Headers))
		}
		f.settle(brokerapi.Action_REJECT, job)
		f.awaitCounts(counts{dead: 1})
		if count, err := f.client.RedriveQueue(t.Context(), queue); count != 1 || err != nil {
			t.Fatalf("redrove %d, with %v", count, err)
		}
		f.awaitCounts(counts{ready: 1})
	}
	if d, err := f.client.DescribeQueue(t.Context(), "other"); err != nil || d.Ready != 2 || len(f.ReadAll(f.topic)) != 2 {
		t.Errorf("the topic's other readers see %d messages, and %v", d.Ready, err)
	}
	if dead := f.deadLetters(); len(dead) != 2 || !bytes.Equal(dead[1].Value, sent.Value) || header(dead[1], "offset") != "1" {
		t.Errorf("there are %d dead letters", len(dead))
	}
}

func TestADeadLetterTopicThatWasThereTakesAnyLetter(t *testing.T) {
	f := start(t, client.TopicSettings{}, client.QueueSettings{})
	f.check(f.client.DeleteQueue(t.Context(), queue))
	small := client.TopicSettings{MaxMessageBytes: 1 << 10}
	deadLetters := f.CreateTopic("graves", small)
	_, err := f.client.CreateQueue(t.Context(), queue, client.QueueSettings{Topic: f.topic.Name, DeadLetter: deadLetters.Name})
	f.check(err)
	if _, err := f.client.AlterTopic(t.Context(), deadLetters.Name, small); !errors.Is(err, client.ErrInvalid) {
		t.Errorf("lowering its limit gave %v", err)
	}
	_, err = f.producer.Send(t.Context(), client.Message{Value: make([]byte, limits.MessageBytes)})
	f.check(err)
	f.settle(brokerapi.Action_REJECT, f.lease("worker", 1)...)
	f.awaitCounts(counts{dead: 1})
}

func TestATopicWithRoomForLettersTakesNoMessageTooLargeToBecomeOne(t *testing.T) {
	f := start(t, client.TopicSettings{}, client.QueueSettings{})
	f.CreateTopic("upstream", client.TopicSettings{})
	_, err := f.client.CreateQueue(t.Context(), "first", client.QueueSettings{Topic: "upstream", DeadLetter: f.topic.Name})
	f.check(err)
	// The fixture's producer knows only the old limit.
	producer, err := f.client.NewProducer(t.Context(), f.topic.Name, client.ProducerConfig{})
	f.check(err)
	defer func() { f.check(producer.Close(t.Context())) }()
	_, err = producer.Send(t.Context(), client.Message{Value: make([]byte, limits.MessageBytes+limits.DeadLetterBytes)})
	if !errors.Is(err, client.ErrTooLarge) {
		t.Errorf("a message whose own letter would fit nowhere gave %v", err)
	}
	_, err = producer.Send(t.Context(), client.Message{Value: make([]byte, limits.MessageBytes)})
	f.check(err)
	f.settle(brokerapi.Action_REJECT, f.lease("worker", 1)...)
	f.awaitCounts(counts{dead: 1})
}

func TestAgeRemovesOnlyWhatTheQueueIsDoneWith(t *testing.T) {
	f := start(t, client.TopicSettings{Retention: time.Second}, client.QueueSettings{})
	startsAt := func(want int64) {
		t.Helper()
		f.Await(fmt.Sprint("the topic starts at ", want), func() error {
			offsets, err := f.client.Offsets(t.Context(), f.topic.Name)
			if err == nil && offsets[0].Start > want {
				t.Fatalf("the topic starts at %d", offsets[0].Start)
			} else if err == nil && offsets[0].Start < want {
				return errors.New("it does not yet")
			}
			return err
		})
	}
	for i := range 3 {
		f.send(i, i+1, nil)
	}
	first, second, third := f.lease("worker", 1), f.lease("worker", 1), f.lease("worker", 1)
	f.settle(brokerapi.Action_ACK, first[0], third[0])
	startsAt(1)
	f.Kill(f.Owner(f.topic, 0))
	f.settle(brokerapi.Action_RELEASE, second...)
	startsAt(1)
	f.settle(brokerapi.Action_ACK, f.lease("worker", 1)...)
	startsAt(3)
	if d := f.awaitCounts(counts{}); d.Skipped != 0 {
		t.Errorf("%d messages were skipped", d.Skipped)
	}
}

func TestQueuesAreRefusedAndRemovedClearly(t *testing.T) {
	f := start(t, client.TopicSettings{}, client.QueueSettings{})
	create := func(name string, settings client.QueueSettings) error {
		_, err := f.client.CreateQueue(t.Context(), name, settings)
		return err
	}
	for i, c := range []struct{ got, want error }{
		{create(queue, client.QueueSettings{Topic: "orders"}), client.ErrQueueExists},
		{create("q", client.QueueSettings{Topic: "missing"}), client.ErrTopicNotFound},
		{create("q", client.QueueSettings{Topic: "orders", DeadLetter: "orders"}), client.ErrInvalid},
		{create("q", client.QueueSettings{Topic: "orders", DeadLetter: queue + ".dead"}), client.ErrInvalid},
		{create("q", client.QueueSettings{Topic: "orders", Lease: time.Millisecond}), client.ErrInvalid},
		{create("q", client.QueueSettings{Topic: "orders", Backoff: time.Minute, MaxBackoff: time.Second}), client.ErrInvalid},
		{f.client.DeleteTopic(t.Context(), queue+".dead"), client.ErrInvalid},
		{f.client.DeleteQueue(t.Context(), "q"), client.ErrQueueNotFound},
	} {
		if !errors.Is(c.got, c.want) {
			t.Errorf("case %d gave %v, want %v", i, c.got, c.want)
		}
	}
	f.send(0, 1, nil)
	err := f.client.Work(t.Context(), queue, client.WorkerConfig{}, func(context.Context, client.Job) error {
		return f.client.DeleteTopic(t.Context(), f.topic.Name)
	})
	if queues, _ := f.client.ListQueues(t.Context()); !errors.Is(err, client.ErrQueueNotFound) || len(queues) > 0 {
		t.Errorf("with its topic deleted the worker ended with %v, and the queues are %v", err, queues)
	}
}

func TestANewQueueInheritsNoDeadLettersFromItsNamesake(t *testing.T) {
	f := start(t, client.TopicSettings{}, client.QueueSettings{})
	f.send(0, 1, nil)
	f.settle(brokerapi.Action_REJECT, f.lease("worker", 1)...)
	f.awaitCounts(counts{dead: 1})
	f.check(f.client.DeleteQueue(t.Context(), queue))
	_, err := f.client.CreateQueue(t.Context(), queue, client.QueueSettings{Topic: f.topic.Name})
	f.check(err)
	if count, err := f.client.RedriveQueue(t.Context(), queue); count != 0 || err != nil {
		t.Fatalf("redrove %d, with %v", count, err)
	}
	f.awaitCounts(counts{ready: 1})
}
