package partition

import (
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/wake"
)

// A task is a job that has a goroutine only while it has something to do, so that an idle partition costs no stack. At
// most one goroutine runs it at a time.
type task struct {
	scheduler *scheduler
	// work looks at the state and acts on it, and returns once it can only wait to be woken. To wait without returning, it
	// receives from woken.
	work  func()
	woken wake.Signal

	mu              sync.Mutex
	running, queued bool
}

func newTask(s *scheduler, work func()) *task {
	return &task{scheduler: s, work: work, woken: wake.NewSignal()}
}

// wakeNow makes the task look at the state again, at once. It is for what a client waits for.
func (t *task) wakeNow() {
	t.woken.Notify()
	if t.claim() {
		go t.run()
	}
}

// wakeInTurn is wakeNow for what may happen to every partition at once. A task that is not running waits for its turn.
func (t *task) wakeInTurn() {
	t.woken.Notify()
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.running && !t.queued {
		t.queued = true
		t.scheduler.add(t)
	}
}

// claim reports whether the caller is to run the task, because it has been woken and is not running.
func (t *task) claim() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.running || len(t.woken) == 0 {
		return false
	}
	t.running = true
	return true
}

func (t *task) run() {
	for t.takeWakeUp() {
		t.work()
	}
}

// takeWakeUp reports whether the task has been woken. If it has not, it is no longer running.
func (t *task) takeWakeUp() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	select {
	case <-t.woken:
	default:
		t.running = false
	}
	return t.running
}

func (t *task) takeTurn() {
	t.mu.Lock()
	t.queued = false
	t.mu.Unlock()
	if t.claim() {
		t.run()
	}
}

// maxTurns bounds the tasks that run at once although no client is waiting for them. It is enough to fill the
// metastore's batches, and few enough that a client's takeover does not queue for long behind the others.
const maxTurns = 256

// A scheduler gives tasks their turns, in order.
type scheduler struct {
	// turnLimit is when a turn stops counting towards maxTurns, so that tasks which cannot finish do not hold up those
	// which can.
	turnLimit time.Duration

	mu      sync.Mutex
	waiting []*task
	turns   int
}

func (s *scheduler) add(t *task) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.waiting = append(s.waiting, t)
	if s.turns < maxTurns {
		s.turns++
		go s.serve()
	}
}

// serve runs one task after another. If one outlasts its turn, another goroutine goes on with the rest.
func (s *scheduler) serve() {
	for t := s.next(); t != nil; t = s.next() {
		successor := time.AfterFunc(s.turnLimit, s.serve)
		t.takeTurn()
		if !successor.Stop() {
			return
		}
	}
}

// next returns nil if no task is waiting, and the caller must then stop serving.
func (s *scheduler) next() *task {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.waiting) == 0 {
		s.waiting = nil
		s.turns--
		return nil
	}
	t := s.waiting[0]
	s.waiting[0], s.waiting = nil, s.waiting[1:]
	return t
}
