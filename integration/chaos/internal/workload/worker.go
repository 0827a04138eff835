package workload

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/chaos/internal/history"
	"github.com/quire-mq/quire/internal/backoff"
)

// The ways for a worker to go.
const (
	stopped = "stopped"
	// One that has vanished leaves its leases to expire.
	vanished = "vanished"
	// One that has stalled answers for its jobs after their leases have expired.
	stalled   = "stalled"
	stallTime = lease + lease/2
)

// A worker is one call of Work.
type worker struct {
	log         *history.Recorder
	name, queue string
	born        time.Duration
	script      *script

	mu sync.Mutex
	// given is when the handler first gave each answer.
	given map[answer]time.Duration
}

type answer struct {
	id      history.ID
	attempt int
	verdict string
}

// fillBench keeps one worker after another on a queue.
func (w *Workload) fillBench(ctx context.Context, s *script, seat int, random *rand.Rand) {
	for life := 0; ctx.Err() == nil; life++ {
		k := &worker{
			log: w.log, name: fmt.Sprintf("%s-%d.%d", s.queue, seat, life), queue: s.queue,
			born: w.log.Now(), script: s, given: make(map[answer]time.Duration),
		}
		stay := w.cfg.Pace/4 + time.Duration(random.Int64N(int64(2*w.cfg.Pace)))
		exit := []string{stopped, stopped, vanished, stalled}[random.IntN(4)]
		err := w.employ(ctx, k, 1<<(2*random.IntN(3)+1), stay, exit)
		e := history.Event{Op: history.Quit, Start: k.born, Actor: k.name, Queue: k.queue, Note: exit}
		if errors.Is(err, context.Canceled) {
			err = nil
		} else if ctx.Err() == nil && !passing(err) && !errors.Is(err, client.ErrClosed) {
			e.Outcome = history.Failed
		}
		w.log.Record(e, err)
		backoff.Sleep(ctx, time.Duration(random.Int64N(int64(w.cfg.Pace/4))))
	}
}

// employ has a worker work for a while and then go, unless the faults have ended.
func (w *Workload) employ(ctx context.Context, k *worker, concurrency int, stay time.Duration, exit string) error {
	cfg := w.cfg.Client
	line := newLine(ctx, cfg.Dial)
	cfg.Dial, cfg.Timeout = line.dial, memberTimeout
	var going sync.WaitGroup
	defer going.Wait()
	defer line.cut()
	c, err := client.New(cfg)
	if err != nil {
		return err
	}
	defer c.Close()
	// Its last answers would otherwise be tried until the timeout.
	context.AfterFunc(line.up, func() { c.Close() })

	ctx, stop := context.WithCancel(line.up)
	defer stop()
	going.Go(func() {
		if !backoff.Sleep(ctx, stay) || w.faulty.Err() != nil {
			return
		}
		switch exit {
		case vanished:
			line.cut()
		case stalled:
			line.stalled.Lock()
			backoff.Sleep(w.faulty, stallTime)
			line.stalled.Unlock()
		}
		stop()
	})
	return c.Work(ctx, k.queue, client.WorkerConfig{Name: k.name, Concurrency: concurrency, OnSettled: k.settled}, k.handle)
}

func (k *worker) event(op history.Op, job client.Job) history.Event {
	e := about(history.Event{Op: op, Actor: k.name, Queue: k.queue, Attempt: job.Attempt}, job.Message)
	// The client does not say when it took a lease, which may be long before its job begins.
	e.Start = k.born
	return e
}

func (k *worker) handle(_ context.Context, job client.Job) error {
	e := k.event(history.Work, job)
	k.log.Record(e, nil)
	result := k.script.perform(e.ID, job.Attempt)
	a := answer{e.ID, job.Attempt, verdictOf(result)}
	k.mu.Lock()
	defer k.mu.Unlock()
	if _, ok := k.given[a]; !ok {
		k.given[a] = k.log.Now()
	}
	return result
}

func (k *worker) settled(job client.Job, result, err error) {
	e := k.event(history.Settle, job)
	e.Note = verdictOf(result)
	k.mu.Lock()
	e.Start = k.given[answer{e.ID, job.Attempt, e.Note}]
	k.mu.Unlock()
	if errors.Is(err, client.ErrLeaseLost) && !errors.Is(err, client.ErrOutcomeUnknown) {
		e.Outcome = history.Failed
	}
	k.log.Record(e, err)
}
