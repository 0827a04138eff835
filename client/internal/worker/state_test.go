package worker

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/wake"
)

func newTestWorker(s *state, onSettled func(int, error, error)) *worker[int] {
	return &worker[int]{
		state: s, queue: &brokerapi.Queue{Settings: new(brokerapi.QueueSettings)},
		callbacks: wake.NewMailbox[func()](wake.NewSignal()),
		cfg:       Config[int]{OnSettled: onSettled, Decode: func(string, *brokerapi.Job) int { return 0 }},
	}
}

// runCallbacks runs those that have been posted.
func (w *worker[J]) runCallbacks() { w.callbacks.Serve(func(callback func()) { callback() })() }

func TestNoJobsAreTakenWhileCallbacksAreFarBehind(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newState(1, time.Minute)
		w := newTestWorker(s, func(int, error, error) {})
		s.addLease(t.Context(), []*brokerapi.Job{{Message: &brokerapi.Message{Value: make([]byte, maxFinishedBytes)}}}, time.Now())
		s.finish(s.next(), nil, 0)
		w.report(s.takeSettlements())
		room := make(chan int, 1)
		go func() { room <- s.reserve() }()
		if synctest.Wait(); len(room) > 0 {
			t.Error("the worker asks for jobs")
		}
		w.runCallbacks()
		<-room
	})
}

func TestEveryFinishedJobIsFreedOnce(t *testing.T) {
	for _, onSettled := range []func(int, error, error){nil, func(int, error, error) {}} {
		s, now := newState(1, time.Minute), time.Now()
		w := newTestWorker(s, onSettled)
		job := &brokerapi.Job{Message: &brokerapi.Message{Key: []byte("key")}}
		s.addLease(t.Context(), []*brokerapi.Job{job, job}, now)
		running := s.next()
		// One job is released, and the other extended.
		s.checkLeases(now.Add(time.Minute / 2))
		w.report(s.takeSettlements())
		s.finish(running, nil, 0)
		w.report(s.takeSettlements())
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
			"a call":    func(s *state) { s.finish(s.next(), nil, 0) },
			"a reply":   func(s *state) { s.finish(s.next(), nil, 0); s.takeSettlements() },
		} {
			s := newState(1, time.Minute)
			s.handledJobs = limits.Jobs
			for taken := 0; s.room() > 0; taken++ {
				if taken == most {
					t.Errorf("%d jobs with a %s of 1 MiB wait for %s, and it asks for more", taken, part, stage)
					break
				}
				s.addLease(t.Context(), []*brokerapi.Job{{Message: message}}, time.Now())
				advance(s)
			}
		}
	}
}

func TestOneLeaseWakesAHandlerForEachJobAndStoppingWakesTheRest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const handlers = 5
		s := newState(handlers, time.Minute)
		woken := make(chan *job, handlers)
		for range handlers {
			go func() { woken <- s.next() }()
		}
		synctest.Wait()
		leased := &brokerapi.Job{Message: new(brokerapi.Message)}
		s.addLease(t.Context(), []*brokerapi.Job{leased, leased, leased}, time.Now())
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
