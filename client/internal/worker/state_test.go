package worker

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/wake"
)

func newTestWorker(s *state, onSettled func(int, error, error)) *worker[int] {
	return &worker[int]{
		state:     s,
		callbacks: wake.NewMailbox[func()](wake.NewSignal()),
		cfg:       Config[int]{OnSettled: onSettled, Decode: func(*brokerapi.Queue, *brokerapi.Job) int { return 0 }},
	}
}

// receive gives a state some jobs of a queue, with a lease of a minute and a timeout of an hour.
func (s *state) receive(t *testing.T, queue int, now time.Time, jobs ...*brokerapi.Job) {
	t.Helper()
	settings := &brokerapi.QueueSettings{LeaseMs: time.Minute.Milliseconds(), JobTimeoutMs: time.Hour.Milliseconds()}
	s.addLease(t.Context(), s.queues[queue], &brokerapi.Leased{Queue: &brokerapi.Queue{Settings: settings}, Jobs: jobs}, now)
}

// runCallbacks runs those that have been posted.
func (w *worker[J]) runCallbacks() { w.callbacks.Serve(func(callback func()) { callback() })() }

func TestNoJobsAreTakenWhileCallbacksAreFarBehind(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newState(1, 1)
		w := newTestWorker(s, func(int, error, error) {})
		s.receive(t, 0, time.Now(), []*brokerapi.Job{{Message: &brokerapi.Message{Value: make([]byte, maxFinishedBytes)}}}...)
		s.finish(s.next(nil), nil, 0)
		w.report(s.takeSettlements(s.queues[0]))
		room := make(chan int, 1)
		go func() { _, n := s.reserve(); room <- n }()
		if synctest.Wait(); len(room) > 0 {
			t.Error("the worker asks for jobs")
		}
		w.runCallbacks()
		<-room
	})
}

func TestEveryFinishedJobIsFreedOnce(t *testing.T) {
	for _, onSettled := range []func(int, error, error){nil, func(int, error, error) {}} {
		s, now := newState(1, 1), time.Now()
		w := newTestWorker(s, onSettled)
		job := &brokerapi.Job{Message: &brokerapi.Message{Key: []byte("key")}}
		s.receive(t, 0, now, []*brokerapi.Job{job, job}...)
		running := s.next(nil)
		// One job is released, and the other extended.
		s.checkLeases(now.Add(time.Minute / 2))
		w.report(s.takeSettlements(s.queues[0]))
		s.finish(running, nil, 0)
		w.report(s.takeSettlements(s.queues[0]))
		w.runCallbacks()
		if s.finishedBytes != 0 || s.unfinishedBytes != 0 {
			t.Errorf("%d bytes of finished jobs are still counted, and %d of others", s.finishedBytes, s.unfinishedBytes)
		}
	}
}

func TestAWorkerHoldsBoundedBytesOfJobs(t *testing.T) {
	const size, most = 1 << 20, 70
	large := make([]byte, size)
	for part, message := range map[string]*brokerapi.Message{
		"value": {Value: large}, "key": {Key: large}, "header": {Headers: []*brokerapi.Header{{Value: large}}},
	} {
		for stage, advance := range map[string]func(*state){
			"a handler": func(*state) {},
			"a call":    func(s *state) { s.finish(s.next(nil), nil, 0) },
			"a reply":   func(s *state) { s.finish(s.next(nil), nil, 0); s.takeSettlements(s.queues[0]) },
		} {
			s := newState(1, 1)
			s.handledJobs = limits.Jobs
			for taken := 0; s.room() > 0; taken++ {
				if taken == most {
					t.Errorf("%d jobs with a %s of 1 MiB wait for %s, and it asks for more", taken, part, stage)
					break
				}
				s.receive(t, 0, time.Now(), []*brokerapi.Job{{Message: message}}...)
				advance(s)
			}
		}
	}
}

func TestOneLeaseWakesAHandlerForEachJobAndStoppingWakesTheRest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const handlers = 5
		s := newState(handlers, 1)
		woken := make(chan *job, handlers)
		for range handlers {
			go func() { woken <- s.next(nil) }()
		}
		synctest.Wait()
		leased := &brokerapi.Job{Message: new(brokerapi.Message)}
		s.receive(t, 0, time.Now(), []*brokerapi.Job{leased, leased, leased}...)
		synctest.Wait()
		if len(woken) != 3 {
			t.Errorf("%d handlers have begun 3 jobs", len(woken))
		}
		s.stop()
		synctest.Wait()
		if len(woken) != handlers {
			t.Errorf("%d of %d handlers have been woken", len(woken), handlers)
		}
	})
}

func TestCallsForJobsOverlapOnlyWhileTheQueueHasSome(t *testing.T) {
	s := newState(limits.Jobs, 1)
	s.reserved = 1
	if s.receive(t, 0, time.Now()); s.room() != 0 {
		t.Error("a second call is made to an empty queue")
	}
	if s.receive(t, 0, time.Now(), []*brokerapi.Job{{Message: new(brokerapi.Message)}}...); s.room() == 0 {
		t.Error("no second call is made to a queue that has jobs")
	}
}

func TestALostJobEndsNoOtherJobOfItsLease(t *testing.T) {
	s, job := newState(2, 1), &brokerapi.Job{Message: new(brokerapi.Message)}
	s.receive(t, 0, time.Now(), job, job, job, job)
	lost, kept := s.next(nil), s.next(nil)
	s.extended(lost, false)
	s.extended(&kept.lease.jobs[2], false)
	if !errors.Is(context.Cause(lost.run.ctx), errs.LeaseLost) || kept.run.ctx.Err() != nil {
		t.Errorf("the handlers' contexts have ended with %v and %v", lost.run.ctx.Err(), kept.run.ctx.Err())
	}
	s.finish(lost, nil, 0)
	if next := s.next(lost.run); next != &kept.lease.jobs[3] || next.run.ctx.Err() != nil {
		t.Error("the handler's next job is one that is lost, or has a context that has ended")
	}
}

func TestAHandlerThatOutlivesItsTimeoutFailsItsJobAndIsNotReplaced(t *testing.T) {
	s, now := newState(1, 1), time.Now()
	s.receive(t, 0, now, &brokerapi.Job{Message: new(brokerapi.Message)})
	hung := s.next(nil)
	s.checkTimeouts(now.Add(59 * time.Minute))
	if hung.run.ctx.Err() != nil {
		t.Fatal("the handler was cancelled early")
	}
	s.checkTimeouts(now.Add(61 * time.Minute))
	if !errors.Is(context.Cause(hung.run.ctx), errs.JobTimedOut) || s.unsent != 0 {
		t.Fatalf("its context has ended with %v, and %d settlements are sent", context.Cause(hung.run.ctx), s.unsent)
	}
	s.checkTimeouts(now.Add(62 * time.Minute))
	if sent := s.takeSettlements(s.queues[0]); len(sent) != 1 || sent[0].Action != brokerapi.Action_RETRY || s.room() > 0 {
		t.Fatalf("the settlements are %v, and there is room for %d jobs", sent, s.room())
	}
	s.finish(hung, nil, time.Hour)
	if s.unsent != 0 || s.room() != 1 {
		t.Errorf("once it has returned, %d settlements are sent, and there is room for %d jobs", s.unsent, s.room())
	}
}

func TestAnUrgentJobPassesThoseThatWerePrefetched(t *testing.T) {
	s, now, job := newState(1, 2), time.Now(), &brokerapi.Job{Message: &brokerapi.Message{}}
	s.receive(t, 0, now)
	s.receive(t, 1, now, job, job, job)
	if n := s.room(); n != 0 {
		t.Fatalf("the worker asks for %d more jobs", n)
	}
	s.addLease(t.Context(), s.queues[0], &brokerapi.Leased{HasJobs: true}, now)
	if queue, n := s.reserve(); queue != 0 || n != 1 {
		t.Fatalf("the worker asks queue %d for %d jobs", queue, n)
	}
	s.receive(t, 0, now, job)
	if s.next(nil).lease.queue != s.queues[0] {
		t.Error("a less urgent job begins first")
	}
}
