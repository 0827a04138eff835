package client

import (
	"context"
	"errors"
	"io"
	"iter"
	"sync"
	"time"

	"github.com/quire-mq/quire/client/internal/group"
)

// A Consumer is a member of a group. It reads the partitions that the group
// gives it, each in order, and moves the group's cursors as its CommitMode says.
// Heartbeats and commits go on in the background, however long a message takes.
//
// Run, All, Next and Buffered are for one goroutine at a time. The other methods
// are safe for concurrent use.
type Consumer struct {
	cfg ConsumerConfig
	// client is for the calls that the user makes. Those of Next go through the fetcher's, which may wait for ever.
	client  *Client
	member  *group.Member
	session *session
	// topics does not change once the consumer is made.
	topics map[string]*subscription

	// reading ends when Close begins.
	reading     context.Context
	stopReading context.CancelFunc
	closeOnce   sync.Once
	closeErr    error

	// turn keeps Close and its callback apart from Next, and guards the rest.
	turn    sync.Mutex
	fetcher *fetcher
	sources map[*group.Claim]*source
	// outage measures how long Next has waited for the coordinator, in the outage that began at outageSince.
	outage      stopwatch
	outageSince time.Time
	// nextSurvey is when to ask again whether the group has reached its ends.
	nextSurvey time.Time
	// idleSince is when UntilEnd left the consumer nothing to do but wait for others.
	idleSince time.Time
}

// NewConsumer joins a group. ctx bounds only this call. Partitions may be given
// to the consumer from then on, so read from it or close it.
func (c *Client) NewConsumer(ctx context.Context, cfg ConsumerConfig) (*Consumer, error) {
	if err := cfg.settle(); err != nil {
		return nil, err
	}
	reading := c
	if !cfg.UntilEnd {
		reading = c.endless()
	}
	f := newFetcher(reading, cfg.BufferBytes, cfg.OnWait)
	co := &Consumer{cfg: cfg, client: c, fetcher: f, topics: make(map[string]*subscription), sources: make(map[*group.Claim]*source)}
	for _, topic := range cfg.Topics {
		if err := co.subscribe(ctx, topic); err != nil {
			return nil, err
		}
	}
	if err := co.recordStarts(ctx); err != nil {
		return nil, err
	}
	co.session = newSession(c, cfg, func() { f.events.post(func() {}) })
	co.member = co.session.member
	if err := co.session.join(ctx, f.pool.Close); err != nil {
		return nil, err
	}
	co.reading, co.stopReading = context.WithCancel(co.session.life)
	return co, nil
}

// Run calls handle with each message in turn. With CommitAfter, a message is
// committed once handle has returned nil for it.
//
// It returns nil at the end that UntilEnd set, and otherwise the first error
// from handle or from Next, which includes a *Gap unless OnGap is set. It may
// then be called again. A message that handle failed or panicked on is not
// committed and comes again, except with CommitBefore.
func (c *Consumer) Run(ctx context.Context, handle func(context.Context, Message) error) error {
	for {
		m, err := c.Next(ctx)
		if err == io.EOF { //nolint:errorlint // a callback's error that wraps it is not the end
			return nil
		}
		if err == nil {
			err = c.process(ctx, m, handle)
		}
		if err != nil {
			return err
		}
	}
}

func (c *Consumer) process(ctx context.Context, m Message, handle func(context.Context, Message) error) error {
	done := c.cfg.Commit == CommitBefore
	defer func() {
		if done {
			c.member.Finish()
			return
		}
		c.turn.Lock()
		defer c.turn.Unlock()
		c.putBack()
	}()
	err := handle(ctx, m)
	done = done || err == nil
	return err
}

// All yields what Next returns. It goes on after a *Gap, and ends after any
// other error, or quietly at io.EOF.
//
// A loop that breaks has not asked for another message, so its last one is not
// committed. If that one was processed, Mark it.
func (c *Consumer) All(ctx context.Context) iter.Seq2[Message, error] {
	return messages(ctx, c.Next)
}

// Next returns the next message, waiting for one if need be. With CommitAfter,
// calling it says that the last message has been processed, even if ctx has ended.
//
// After these errors, call Next again to go on; no message is lost:
//   - a *Gap, which the cursor moves past as it would a message;
//   - the context's error, or a callback's;
//   - ErrUnavailable, when a partition or the coordinator could not be reached
//     for Config.Timeout, which by default applies only with UntilEnd;
//   - ErrTLS, when no broker can be trusted;
//   - ErrInvalid, when the coordinator refused the plan and made its own.
//
// Any other is returned again at every call: io.EOF at the end that UntilEnd set,
// ErrMemberReplaced, ErrTopicNotFound, ErrUnauthenticated, ErrForbidden, ErrClosed,
// or a partition's fault such as ErrCorrupt, which lasts until the partition is sought or lost.
func (c *Consumer) Next(ctx context.Context) (Message, error) {
	c.turn.Lock()
	defer c.turn.Unlock()
	if c.reading.Err() != nil {
		return Message{}, errConsumerClosed()
	}
	c.member.Finish()
	for {
		if err := ctx.Err(); err != nil {
			return Message{}, err
		}
		m, ok, err := c.take(ctx)
		if !ok && err == nil {
			err = c.replenish(ctx)
		}
		if ok || err != nil {
			return m, err
		}
	}
}

// take hands out the message or gap at the head of the fetcher, if it may.
func (c *Consumer) take(ctx context.Context) (Message, bool, error) {
	from, next, isGap := c.fetcher.peek()
	if from == nil || !c.member.Take(from.claim, next, isGap, time.Now()) {
		return Message{}, false, nil
	}
	m, gap := c.fetcher.pop()
	switch {
	case gap != nil && c.cfg.OnGap == nil:
		return Message{}, false, gap
	case gap != nil:
		err := c.cfg.OnGap(ctx, gap)
		if err != nil {
			c.putBack()
		}
		c.member.Finish()
		return Message{}, false, err
	case c.cfg.Commit == CommitBefore:
		if err := c.commitHand(ctx); err != nil {
			c.putBack()
			if errors.Is(err, ErrNotHeld) {
				err = nil
			}
			return Message{}, false, err
		}
	}
	return m, true, nil
}

// commitHand outlasts ctx for a moment. Otherwise an orderly stop would often
// skip a message that had just been committed.
func (c *Consumer) commitHand(ctx context.Context) error {
	b := c.member.FlushHand()
	select {
	case <-b.Done:
	case <-time.After(stall):
	}
	ctx, cancel := c.whileReading(ctx)
	defer cancel()
	return c.orClosed(c.session.await(c.fetcher.notices.attach(ctx), c.fetcher.client.timeout, b))
}

// Buffered reports whether Next has something at hand, and so will not wait for
// messages. When it is false, it is time to flush any output and mark it.
func (c *Consumer) Buffered() bool {
	return c.fetcher.atHand() && c.member.Calm(time.Now())
}

// Mark says that a message has been processed, as have all before it in its
// partition. It does not block: the commit follows within about 100 ms, and is
// retried for as long as the partition is held. After that, Mark does nothing.
func (c *Consumer) Mark(m Message) {
	c.member.Mark(group.Key{Topic: m.Topic, Partition: m.Partition}, m.Offset+1)
}

// MarkAll marks every message that has been handed out, the last one included.
func (c *Consumer) MarkAll() { c.member.MarkAll() }

// Commit commits what has been marked, by the user or by CommitAfter, and waits
// until that is in the metastore. It fails with ErrNotHeld if a partition was
// taken away first, unless Next has dealt with that loss already. After
// ErrUnavailable or cancellation the consumer goes on trying.
func (c *Consumer) Commit(ctx context.Context) error {
	return c.session.await(ctx, c.client.timeout, c.member.Flush())
}

// Pause stops a partition's messages until Resume, and discards what had been
// fetched from it. The member keeps the partition, and the pause outlasts a
// rebalance. To pause them all, just stop asking for messages.
func (c *Consumer) Pause(topic string, partition int) {
	c.member.SetPaused(group.Key{Topic: topic, Partition: partition}, true)
}

// Resume undoes Pause, and wakes a Next that is waiting.
func (c *Consumer) Resume(topic string, partition int) {
	c.member.SetPaused(group.Key{Topic: topic, Partition: partition}, false)
}

// Seek moves the group's cursor in a partition that this member holds, forwards
// or back, and blocks until the next message of it will come from there. It calls
// neither OnLost nor OnGained. It fails with ErrNotHeld if the partition is
// another's. After ErrUnavailable or cancellation the cursor may yet move.
func (c *Consumer) Seek(ctx context.Context, topic string, partition int, to Position) error {
	if c.session.life.Err() != nil {
		return errConsumerClosed()
	}
	sub, key := c.topics[topic], group.Key{Topic: topic, Partition: partition}
	if sub == nil || !c.member.Holds(key) {
		return errNotHeld(key)
	}
	spans, err := c.client.locate(ctx, sub.topic, []int{partition}, to)
	if err != nil {
		return err
	}
	return c.session.seek(ctx, c.client, key, spans[0].from)
}

// Close calls OnLost, commits what has been marked and leaves the group, unless
// the member's id is fixed. It gives up on the cluster after 10 seconds, or
// Config.Timeout if that is less. Its errors are those of OnLost and Commit.
//
// A message still in hand is not committed unless it was marked, so to stop Run
// without a repeat, end its context and let it return first. A waiting Next
// returns ErrClosed. Close may be called more than once, but not from a callback.
func (c *Consumer) Close() error {
	c.closeOnce.Do(func() {
		c.stopReading()
		c.turn.Lock()
		defer c.turn.Unlock()
		c.member.Leave()
		told := c.depart(c.session.life)
		if c.closeErr = c.session.close(); told != nil {
			c.closeErr = told
		}
	})
	return c.closeErr
}

// whileReading returns a context that Close ends too.
func (c *Consumer) whileReading(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(c.reading, cancel)
	return ctx, func() { stop(); cancel() }
}

// orClosed blames Close for an error that it may have caused.
func (c *Consumer) orClosed(err error) error {
	if err != nil && c.reading.Err() != nil {
		return errConsumerClosed()
	}
	return err
}

func errConsumerClosed() error { return errorf(ErrClosed, "consumer is closed") }

func errNotHeld(key group.Key) error {
	return errorf(ErrNotHeld, "this member does not hold topic %q partition %d", key.Topic, key.Partition)
}
