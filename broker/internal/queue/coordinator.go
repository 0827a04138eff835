package queue

import (
	"context"
	"sync"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/queue/internal/dispatch"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/wake"
)

const (
	// expiryInterval is how often a queue with leases is checked for expired leases.
	expiryInterval = 100 * time.Millisecond
	// A command, or a pause of this process, that lasts stallTime may have kept workers from extending their leases.
	stallTime = 500 * time.Millisecond
	// topicTimeout bounds one read or write of a topic, so that a frozen broker holds up no queue for long.
	topicTimeout = 10 * time.Second
)

// A coordinator serves one queue for one epoch, and one revision of the queue. Its goroutine does no I/O: it starts
// reads, dead-letter writes and commands as tasks, which report back through update.
type coordinator struct {
	service *Service
	// claim names this epoch of the topic's partition 0, whose owner coordinates the topic's queues.
	claim *metaapi.Claim
	// These records are from when the coordinator started. The queue's settings hold for as long as it runs, but of the
	// topics only the fields that never change may be used.
	queue                  *metaapi.Queue
	public                 *brokerapi.Queue
	topic, deadLetterTopic *metaapi.Topic

	wake  wake.Signal
	stop  context.CancelFunc
	done  <-chan struct{}
	tasks sync.WaitGroup

	// mu guards the rest. It may be held around a view of the mirror, and is never taken inside one.
	mu          sync.Mutex
	dispatcher  *dispatch.Dispatcher
	reader      reader
	deadLetters deadLetterWriter
	waiters     waiters

	// recorded is how many of the dispatcher's changes the metastore has. See Dispatcher.Sequence.
	recorded int64
	// commandBegan is zero unless a command is in flight. commandDone is closed when the command has been applied.
	commandBegan time.Time
	commandDone  chan struct{}
	// expiryChecked is when leases were last checked. stalledAt is the last time at which a pause of this process, or a
	// slow or unreachable metastore, may have kept workers from extending their leases.
	expiryChecked, stalledAt time.Time
	// idleAt is the last time at which there was no lease, and so no need for checks.
	idleAt time.Time
}

// newCoordinator returns a coordinator, and the body of its goroutine. state must be the first that has the epoch and
// the queue's revision. previous is the coordinator of the last revision in this epoch, or nil.
func newCoordinator(
	ctx context.Context, service *Service, state *meta.State, q *metaapi.Queue, epoch int64, previous *coordinator,
) (*coordinator, func()) {
	ctx, stop := context.WithCancel(ctx)
	c := &coordinator{
		service: service, claim: &metaapi.Claim{Topic: q.Topic, Epoch: epoch},
		queue: q, public: publicQueueIn(state, q), topic: state.Topic(q.Topic), deadLetterTopic: state.Topic(q.DeadLetter),
		wake: wake.NewSignal(), stop: stop, done: ctx.Done(), commandDone: make(chan struct{}),
	}
	c.reader.coordinator = c
	c.deadLetters.coordinator = c
	cfg := dispatch.Config{
		Queue: q, Cursors: state.QueueCursors(q.ID), Receipts: state.QueueReceipts(q.ID),
		ClusterTime: service.Clock.At, Observer: service.Metrics.observer(q.Name),
	}
	// A large queue takes too long to load while the mirror is locked. Calls wait for that on the mutex.
	c.mu.Lock()
	return c, func() {
		c.load(cfg, previous)
		c.mu.Unlock()
		c.run(ctx)
	}
}

func (c *coordinator) load(cfg dispatch.Config, previous *coordinator) {
	c.dispatcher = dispatch.New(cfg, time.Now())
	if previous != nil {
		previous.mu.Lock()
		defer previous.mu.Unlock()
		c.dispatcher.ContinueFrom(previous.dispatcher)
		c.expiryChecked, c.stalledAt, c.idleAt = previous.expiryChecked, previous.stalledAt, previous.idleAt
	}
}

func (c *coordinator) run(ctx context.Context) {
	defer c.tasks.Wait()
	timer := time.NewTimer(0)
	defer timer.Stop()
	for ctx.Err() == nil {
		if wait, timed := c.step(ctx); timed {
			timer.Reset(wait)
		}
		select {
		case <-c.wake:
		case <-timer.C:
		case <-ctx.Done():
		}
	}
}

// step starts all that can be started now. If timed is true, it must be called again after wait, even if nothing wakes
// the coordinator.
func (c *coordinator) step(ctx context.Context) (wait time.Duration, timed bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	c.expireLeases(now)
	next := c.dispatcher.Advance(now)
	wakeWithin := func(needed bool, d time.Duration) {
		if needed && (next.IsZero() || next.Sub(now) > d) {
			next = now.Add(d)
		}
	}
	c.serveWaiters(now)
	wakeWithin(c.waiters.recall(c.dispatcher.Jobs(), now), recallInterval)
	c.deadLetters.start(ctx)
	wakeWithin(c.reader.startFetches(ctx, now) || c.dispatcher.HasLeases(), expiryInterval)
	c.startCommand(ctx, now)
	return next.Sub(now), !next.IsZero()
}

func (c *coordinator) serveWaiters(now time.Time) {
	if !c.dispatcher.HasLeases() {
		c.idleAt = now
	}
	c.waiters.serve(c.dispatcher, now)
}

// update makes a change under the lock, and wakes the coordinator's goroutine. It is for other goroutines.
func (c *coordinator) update(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
	c.wake.Notify()
}

// expireLeases fails the attempts whose leases have run out. No lease expires while workers may be unable to extend it,
// so an outage of the metastore or a pause of this process costs no attempt.
func (c *coordinator) expireLeases(now time.Time) {
	if now.Sub(c.expiryChecked) < expiryInterval/2 {
		return
	}
	slowCommand := !c.commandBegan.IsZero() && now.Sub(c.commandBegan) > stallTime
	if c.missedChecks(now) || slowCommand || !c.service.Mirror.Connected() {
		c.stalledAt = now
	}
	c.expiryChecked = now
	c.dispatcher.ExpireLeases(c.stalledAt, now)
}

// missedChecks reports whether leases have gone unchecked for so long that this process must have been paused.
func (c *coordinator) missedChecks(now time.Time) bool {
	return min(now.Sub(c.expiryChecked), now.Sub(c.idleAt)) > stallTime
}

// startCommand sends the dispatcher's next changes to the metastore, unless a command is in flight.
func (c *coordinator) startCommand(ctx context.Context, now time.Time) {
	if !c.commandBegan.IsZero() {
		return
	}
	command, sequence := c.dispatcher.NextCommand()
	if command == nil {
		return
	}
	command.Claim = c.claim
	c.commandBegan = now
	c.tasks.Go(func() {
		if c.propose(ctx, command) != nil {
			// The epoch or the revision has passed, or the queue is gone.
			c.stop()
			return
		}
		c.update(func() {
			c.recorded = sequence
			c.commandBegan = time.Time{}
			close(c.commandDone)
			c.commandDone = make(chan struct{})
		})
	})
}

// propose repeats a command until it is applied or its epoch has passed. Other refusals are retried, because the leader
// refuses a whole batch if it does not know one of the batch's commands. If the coordinator stopped instead, nothing
// would start another until the epoch changed.
func (c *coordinator) propose(ctx context.Context, command *metaapi.AdvanceQueue) error {
	var pause backoff.Backoff
	for {
		_, err := c.service.Mirror.Propose(ctx, &metaapi.Command{AdvanceQueue: command})
		if err == nil || meta.Refused(err, metaapi.Code_STALE_EPOCH) || !pause.Wait(ctx) {
			return err
		}
		c.service.Logger.Warn("the metastore refused a queue's changes", "queue_id", command.Queue, "error", err)
	}
}

// awaitRecorded returns once the metastore has the dispatcher's changes up to a sequence.
func (c *coordinator) awaitRecorded(ctx context.Context, sequence int64) *fault.Error {
	for {
		c.mu.Lock()
		recorded, commandDone := c.recorded, c.commandDone
		c.mu.Unlock()
		if recorded >= sequence {
			return nil
		}
		select {
		case <-commandDone:
		case <-c.done:
			return fault.Unknown(c.errMoved())
		case <-ctx.Done():
			return fault.Unknown(fault.NoMetastore())
		}
	}
}

func (c *coordinator) errMoved() *fault.Error {
	return fault.New(fault.NotOwner, "queue %q is changing coordinator", c.queue.Name)
}

// position names an offset in one of the queue's sources.
func (c *coordinator) position(partition int32, offset int64, layout int32) *brokerapi.Position {
	position := foundQueue{Queue: c.queue, public: c.public}.position(partition, offset)
	if partition != meta.DeadLetters {
		position.Layout = layout
	}
	return position
}
