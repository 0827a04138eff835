package queue

import (
	"context"
	"slices"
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
	// expiryInterval is how often a queue with leases is checked for those that have run out.
	expiryInterval = 100 * time.Millisecond
	// A command, or a pause of this process, that lasts stallTime may have kept workers from extending their leases.
	stallTime = 500 * time.Millisecond
	// topicTimeout bounds one read or write of a topic, so that a frozen broker holds up no queue for long.
	topicTimeout = 10 * time.Second
)

// A coordinator serves one queue for one epoch. Its goroutine never blocks: it
// starts reads, dead-letter writes and commands as tasks, which report back through update.
type coordinator struct {
	service *Service
	// claim is to partition 0 of the topic, whose owner coordinates the topic's queues.
	claim *metaapi.Claim
	// These records are from the start of the epoch, so only their fields that never change may be used.
	queue                  *metaapi.Queue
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
	waiters     []*waiter

	// recorded is how many of the dispatcher's changes the metastore has. See Dispatcher.Sequence.
	recorded int64
	// commandBegan is zero unless a command is in flight. commandDone is closed when that has been applied.
	commandBegan time.Time
	commandDone  chan struct{}
	// expiryChecked is when leases were last checked. stalledAt is the last time at which a pause of this process, or a
	// slow or unreachable metastore, may have kept workers from extending their leases.
	expiryChecked, stalledAt time.Time
}

// newCoordinator returns a coordinator, and the body of its goroutine. state must be the first that has the epoch.
func newCoordinator(
	ctx context.Context, service *Service, state *meta.State, q *metaapi.Queue, epoch int64,
) (*coordinator, func()) {
	ctx, stop := context.WithCancel(ctx)
	c := &coordinator{
		service: service, claim: &metaapi.Claim{Topic: q.Topic, Epoch: epoch},
		queue: q, topic: state.Topic(q.Topic), deadLetterTopic: state.Topic(q.DeadLetter),
		wake: wake.NewSignal(), stop: stop, done: ctx.Done(), commandDone: make(chan struct{}),
		dispatcher: dispatch.New(q, state.QueueCursors(q.ID), state.QueueReceipts(q.ID), time.Now(), service.Clock.At),
	}
	c.reader.coordinator = c
	c.deadLetters.coordinator = c
	return c, func() { c.run(ctx) }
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
	nextRetry, timed := c.dispatcher.PromoteRetries(now)
	c.serveWaiters(now)
	c.deadLetters.start(ctx)
	backingOff := c.reader.startFetches(ctx, now)
	c.startCommand(ctx, now)
	wait = nextRetry.Sub(now)
	if (backingOff || c.dispatcher.HasLeases()) && (!timed || wait > expiryInterval) {
		return expiryInterval, true
	}
	return wait, timed
}

// update makes a change under the lock, and wakes the coordinator's goroutine. It is for other goroutines.
func (c *coordinator) update(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
	c.wake.Notify()
}

// expireLeases fails the attempts whose leases have run out. Leases run only while workers can
// extend them, so an outage of the metastore or a pause of this process costs no attempt.
func (c *coordinator) expireLeases(now time.Time) {
	sinceCheck := now.Sub(c.expiryChecked)
	if sinceCheck < expiryInterval/2 {
		return
	}
	slowCommand := !c.commandBegan.IsZero() && now.Sub(c.commandBegan) > stallTime
	if sinceCheck > stallTime || slowCommand || !c.service.Mirror.Connected() {
		c.stalledAt = now
	}
	c.expiryChecked = now
	c.dispatcher.ExpireLeases(c.stalledAt, now)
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
			// The epoch has passed, or the queue is gone.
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

// propose repeats a command until it is applied or its epoch has passed. Other refusals are retried, because they may
// be due to another command in the same batch. If the coordinator stopped instead, nothing would start another until
// the epoch changed.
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

// position names an offset in one of the topic's partitions, or in the dead letters.
func (c *coordinator) position(partition int32, offset int64, layout int32) *brokerapi.Position {
	if partition == meta.DeadLetters {
		return &brokerapi.Position{Topic: c.deadLetterTopic.Name, TopicID: c.deadLetterTopic.ID, Offset: offset}
	}
	return &brokerapi.Position{
		Topic: c.topic.Name, TopicID: c.topic.ID, Partition: partition, Offset: offset, Layout: layout,
	}
}

// fetch returns a result for each position, which is nil if there was nothing to report.
func (c *coordinator) fetch(ctx context.Context, request *brokerapi.FetchRequest) []*brokerapi.Fetched {
	ctx, cancel := context.WithTimeout(ctx, topicTimeout)
	defer cancel()
	results := make([]*brokerapi.Fetched, len(request.Positions))
	response, err := c.service.Messages.Fetch(ctx, request)
	if err != nil {
		failed := &brokerapi.Fetched{Error: fault.New(fault.Unavailable, "%v", err)}
		return slices.Repeat([]*brokerapi.Fetched{failed}, len(results))
	}
	for _, result := range response.Results {
		results[result.Position] = result
	}
	return results
}
