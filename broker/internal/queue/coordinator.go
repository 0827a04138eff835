// Package queue coordinates the queues that a broker has been given.
//
// A queue goes with its topic's partition 0, and that partition's epoch fences its
// coordinator. The coordinator keeps a board of the open messages, feeds it from the
// topic, and records its changes in the metastore, a command at a time. No job is
// handed out and no answer confirmed until the metastore has it, so a deposed
// coordinator can do neither, and its successor knows every lease that a worker has.
package queue

import (
	"context"
	"sync"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/queue/internal/dispatch"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	// expiryTick is how often a queue with leases is checked for those that have run out.
	expiryTick = 100 * time.Millisecond
	// A command or a pause of lapseTime may have kept workers from extending their leases.
	lapseTime = 500 * time.Millisecond
	// recordTime is how long a call waits for the metastore.
	recordTime = 5 * time.Second
)

// A Coordinator serves one queue for one epoch.
type Coordinator struct {
	host  *Host
	claim *metaapi.Claim
	// These records are as they were at first, and serve for what never changes.
	queue             *metaapi.Queue
	topic, deadLetter *metaapi.Topic

	wake   chan struct{}
	depose context.CancelFunc
	done   <-chan struct{}
	chores sync.WaitGroup

	// mu is taken around a view of the mirror, never inside one.
	mu         sync.Mutex
	dispatcher *dispatch.Dispatcher
	feeds      feeds
	takers     []*taker
	burying    bool
	// buryTrouble says why the dead letters cannot be written, while they cannot.
	buryTrouble string

	// recorded is the board's mark that the metastore has. recording is when the command
	// in progress began, and progress is closed when it ends.
	recorded  int64
	recording time.Time
	progress  chan struct{}
	// Leases have been judged up to judged, and fairly since fair.
	judged, fair time.Time
}

// newCoordinator returns a coordinator, and the body of its goroutine. The state
// must be the first that has its epoch.
func newCoordinator(ctx context.Context, host *Host, state *meta.State, q *metaapi.Queue, seat *metaapi.Partition) (*Coordinator, func()) {
	ctx, depose := context.WithCancel(ctx)
	c := &Coordinator{
		host: host, claim: &metaapi.Claim{Topic: q.Topic, Epoch: seat.Epoch},
		queue: q, topic: state.Topic(q.Topic), deadLetter: state.Topic(q.DeadLetter),
		wake: make(chan struct{}, 1), depose: depose, done: ctx.Done(), progress: make(chan struct{}),
		dispatcher: dispatch.New(q, state.QueueCursors(q.ID), state.QueueReceipts(q.ID), time.Now(), host.Clock.At),
	}
	return c, func() {
		defer c.chores.Wait()
		timer := time.NewTimer(0)
		defer timer.Stop()
		for ctx.Err() == nil {
			if wait, ok := c.step(ctx); ok {
				timer.Reset(wait)
			}
			select {
			case <-c.wake:
			case <-timer.C:
			case <-ctx.Done():
			}
		}
	}
}

func (c *Coordinator) poke() {
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

// step starts all that can be started, and returns how soon time alone will allow more.
func (c *Coordinator) step(ctx context.Context) (wait time.Duration, ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	c.expire(now)
	due, ok := c.dispatcher.PromoteRetries(now)
	c.dispatch(now)
	c.bury(ctx)
	resting := c.feed(ctx, now)
	c.record(ctx, now)
	if wait = due.Sub(now); (resting || c.dispatcher.HasLeases()) && (!ok || wait > expiryTick) {
		return expiryTick, true
	}
	return wait, ok
}

// record sends the board's next changes to the metastore, unless some are on their way.
func (c *Coordinator) record(ctx context.Context, now time.Time) {
	if !c.recording.IsZero() {
		return
	}
	command, mark := c.dispatcher.NextCommand()
	if command == nil {
		return
	}
	command.Claim, c.recording = c.claim, now
	c.chores.Go(func() {
		if c.host.advance(ctx, command) != nil {
			// The epoch has passed, or the queue is gone.
			c.depose()
			return
		}
		c.update(func() {
			c.recorded, c.recording = mark, time.Time{}
			close(c.progress)
			c.progress = make(chan struct{})
		})
	})
}

// advance proposes a command until it is applied or stale. One may be refused for another
// in its batch, and a coordinator that gave up would have no successor in its epoch.
func (h *Host) advance(ctx context.Context, command *metaapi.AdvanceQueue) error {
	for pause := (backoff.Backoff{}); ; {
		_, err := h.Mirror.Propose(ctx, &metaapi.Command{AdvanceQueue: command})
		if err == nil || meta.Refused(err, metaapi.Code_STALE_EPOCH) || !pause.Wait(ctx) {
			return err
		}
		h.Logger.Warn("the metastore refused a queue's changes", "queue_id", command.Queue, "error", err)
	}
}

// update changes the coordinator from another goroutine than its own.
func (c *Coordinator) update(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
	c.poke()
}

// await returns once the metastore has the changes up to a mark.
func (c *Coordinator) await(ctx context.Context, mark int64) *fault.Error {
	for {
		c.mu.Lock()
		recorded, progress := c.recorded, c.progress
		c.mu.Unlock()
		if recorded >= mark {
			return nil
		}
		select {
		case <-progress:
		case <-c.done:
			return fault.Unknown(c.moving())
		case <-ctx.Done():
			return fault.Unknown(errNoMetastore())
		}
	}
}

func (c *Coordinator) moving() *fault.Error {
	return fault.New(fault.NotOwner, "queue %q is changing coordinator", c.queue.Name)
}

func errNoMetastore() *fault.Error {
	return fault.New(fault.Unavailable, "the broker cannot reach the metastore")
}

// expire fails the attempts whose leases have run out. Leases run only while workers
// can extend them, so an outage of the metastore or a pause of this process costs none.
func (c *Coordinator) expire(now time.Time) {
	if now.Sub(c.judged) < expiryTick/2 {
		return
	}
	if now.Sub(c.judged) > lapseTime || !c.recording.IsZero() && now.Sub(c.recording) > lapseTime || !c.host.Mirror.Connected() {
		c.fair = now
	}
	c.judged = now
	c.dispatcher.ExpireLeases(c.fair, now)
}
