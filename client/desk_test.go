package client

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
)

func TestNoJobsAreTakenWhileCallbacksAreFarBehind(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newDesk(1, time.Minute)
		callbacks := newMailbox[func()]()
		w := &worker{desk: d, callbacks: callbacks, cfg: WorkerConfig{OnSettled: func(Job, error, error) {}}}
		d.put(t.Context(), []*brokerapi.Job{{Message: &brokerapi.Message{Value: make([]byte, spentBytes)}}}, time.Now())
		d.finish(d.next(), nil, 0)
		w.tell(d.takeAnswers())
		room := make(chan int, 1)
		go func() { room <- d.awaitRoom() }()
		if synctest.Wait(); len(room) > 0 {
			t.Error("the worker asks for jobs")
		}
		runCallbacks(callbacks)()
		<-room
	})
}

func TestEveryFinishedJobIsLetGoOnce(t *testing.T) {
	for _, onSettled := range []func(Job, error, error){nil, func(Job, error, error) {}} {
		d, now := newDesk(1, time.Minute), time.Now()
		w := &worker{desk: d, callbacks: newMailbox[func()](), cfg: WorkerConfig{OnSettled: onSettled}}
		job := &brokerapi.Job{Message: &brokerapi.Message{Key: []byte("key")}}
		d.put(t.Context(), []*brokerapi.Job{job, job}, now)
		running := d.next()
		// One job is handed back, and the other extended.
		d.tend(now.Add(time.Minute / 2))
		w.tell(d.takeAnswers())
		d.finish(running, nil, 0)
		w.tell(d.takeAnswers())
		if runCallbacks(w.callbacks)(); d.spent != 0 || d.bytes != 0 {
			t.Errorf("%d bytes of finished jobs are still counted, and %d of others", d.spent, d.bytes)
		}
	}
}

func TestAWorkerHoldsBoundedBytesOfJobs(t *testing.T) {
	const size, most = 1 << 20, 70
	large := make([]byte, size)
	for part, message := range map[string]*brokerapi.Message{
		"value": {Value: large}, "key": {Key: large}, "header": {Headers: []*brokerapi.Header{{Value: large}}},
	} {
		for stage, advance := range map[string]func(*desk){
			"a handler": func(*desk) {},
			"a call":    func(d *desk) { d.finish(d.next(), nil, 0) },
			"a reply":   func(d *desk) { d.finish(d.next(), nil, 0); d.takeAnswers() },
		} {
			d := newDesk(1, time.Minute)
			d.done = limits.Jobs
			for taken := 0; d.wanted() > 0; taken++ {
				if taken == most {
					t.Errorf("%d jobs with a %s of 1 MiB wait for %s, and it asks for more", taken, part, stage)
					break
				}
				d.put(t.Context(), []*brokerapi.Job{{Message: message}}, time.Now())
				advance(d)
			}
		}
	}
}
