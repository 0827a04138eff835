package workload

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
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
	started     time.Duration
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

// runWorkers keeps one worker after another on a queue.
func (w *Workload) runWorkers(ctx context.Context, s *script, slot int, random *rand.Rand) {
	for generation := 0; ctx.Err() == nil; generation++ {
		k := &worker{
			log: w.log, name: fmt.Sprintf("%s-%d.%d", s.queue, slot, generation), queue: s.queue,
			started: w.log.Now(), script: s, given: make(map[answer]time.Duration),
		}
		stay := w.cfg.Pace/4 + time.Duration(random.Int64N(int64(2*w.cfg.Pace)))
		exit := []string{stopped, stopped, vanished, stalled}[random.IntN(4)]
		err := w.runWorker(ctx, k, 1<<(2*random.IntN(3)+1), stay, exit)
		e := history.Event{Op: history.Quit, Start: k.started, Actor: k.name, Queue: k.queue, Note: exit}
		if errors.Is(err, context.Canceled) {
			err = nil
		} else if ctx.Err() == nil && !transient(err) && !errors.Is(err, client.ErrClosed) {
			e.Outcome = history.Failed
		}
		w.log.Record(e, err)
		backoff.Sleep(ctx, time.Duration(random.Int64N(int64(w.cfg.Pace/4))))
	}
}

// runWorker has a worker work for a while and then go, unless the faults have ended.
func (w *Workload) runWorker(ctx context.Context, k *worker, concurrency int, stay time.Duration, exit string) error {
	cfg := w.cfg.Client
	network := newWorkerNetwork(ctx, cfg.Dial)
	cfg.Dial, cfg.Timeout = network.dial, memberTimeout
	var going sync.WaitGroup
	defer going.Wait()
	defer network.cut()
	c, err := client.New(cfg)
	if err != nil {
		return err
	}
	defer c.Close()
	// Its last answers would otherwise be tried until the timeout.
	context.AfterFunc(network.up, func() { c.Close() })

	ctx, stop := context.WithCancel(network.up)
	defer stop()
	going.Go(func() {
		if !backoff.Sleep(ctx, stay) || w.duringFaults.Err() != nil {
			return
		}
		switch exit {
		case vanished:
			network.cut()
		case stalled:
			network.stalled.Lock()
			backoff.Sleep(w.duringFaults, stallTime)
			network.stalled.Unlock()
		}
		stop()
	})
	return c.Work(ctx, k.queue, client.WorkerConfig{Name: k.name, Concurrency: concurrency, OnSettled: k.settled}, k.handle)
}

func (k *worker) event(op history.Op, job client.Job) history.Event {
	e := withMessage(history.Event{Op: op, Actor: k.name, Queue: k.queue, Attempt: job.Attempt}, job.Message)
	// The client does not say when it took a lease, which may be long before its job begins.
	e.Start = k.started
	return e
}

func (k *worker) handle(ctx context.Context, job client.Job) error {
	e := k.event(history.Work, job)
	k.log.Record(e, nil)
	result := k.script.perform(ctx, e.ID, job.Attempt)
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

// massFailure is how many of a producer's messages in a row all fail, now and then.
const massFailure = 64

// A script says what the handlers of a queue do with each message.
type script struct {
	queue        string
	seed         uint64
	duringFaults context.Context
	// handedBack holds the messages that a handler has handed back, since that happens only once to each.
	handedBack sync.Map
}

// perform gives a handler's result. An error's text is its verdict, which a dead
// letter then has for its reason.
func (s *script) perform(ctx context.Context, id history.ID, attempt int) error {
	actor := uint64(checksum([]byte(s.queue + id.Producer)))
	steered := s.queue == SteeredQueue && s.duringFaults.Err() == nil
	switch draw := rand.New(rand.NewPCG(s.seed, actor<<32|uint64(id.Sequence))).IntN(100); {
	case attempt == 1 && id.Sequence/massFailure%8 == 1:
		return errors.New(history.Fail)
	case steered && draw >= 96 && attempt <= 1+draw%2:
		return client.RetryAfter(postponement, errors.New(history.Postpone))
	case steered && draw == 95 && attempt == 1 && id.Sequence%4 == 0:
		<-ctx.Done() // It hangs until its timeout.
		return errors.New(history.Fail)
	case draw == 0, draw < maxAttempts && attempt <= draw:
		return errors.New(history.Fail)
	case draw < maxAttempts:
	case draw == maxAttempts:
		return client.Reject(errors.New(history.Reject))
	case draw <= maxAttempts+2:
		if _, again := s.handedBack.LoadOrStore(id, true); !again {
			return client.ErrUntried
		}
	case attempt > 1 && draw%2 == 0:
		// A lease has expired. If its worker has stalled, that worker's late ack arrives during this attempt.
		backoff.Sleep(s.duringFaults, stallTime-lease+lease/4)
	}
	return nil
}

func verdictOf(result error) string {
	switch {
	case result == nil:
		return history.Ack
	case errors.Is(result, client.ErrUntried):
		return history.HandBack
	case errors.Is(result, client.ErrJobTimedOut):
		return history.Fail
	}
	return result.Error()
}

// A workerNetwork lets a trial cut or stall one worker's connections. The cluster's faults seldom cost a worker its
// lease, since leases stand still while the cluster is at fault.
type workerNetwork struct {
	next func(ctx context.Context, network, addr string) (net.Conn, error)
	// up ends when the network is cut, which is for good.
	up  context.Context
	cut context.CancelFunc
	// stalled is held to keep back all that the worker sends.
	stalled sync.RWMutex
}

func newWorkerNetwork(ctx context.Context, next func(context.Context, string, string) (net.Conn, error)) *workerNetwork {
	l := &workerNetwork{next: next}
	l.up, l.cut = context.WithCancel(ctx)
	return l
}

func (l *workerNetwork) dial(ctx context.Context, network, addr string) (net.Conn, error) {
	if l.up.Err() != nil {
		return nil, net.ErrClosed
	}
	conn, err := l.next(ctx, network, addr)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(l.up, func() { _ = conn.Close() })
	return workerConn{conn, l}, nil
}

type workerConn struct {
	net.Conn
	network *workerNetwork
}

func (c workerConn) Write(p []byte) (int, error) {
	// The lock is not held for the write, which a fault may block for long.
	c.network.stalled.RLock()
	cut := c.network.up.Err() != nil
	c.network.stalled.RUnlock()
	if cut {
		return 0, net.ErrClosed
	}
	return c.Conn.Write(p)
}
