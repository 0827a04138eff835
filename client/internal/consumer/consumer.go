// Package consumer reads as a member of a group. It connects a fetcher (package fetch) to the member's state (package
// group), whose invariants it inherits.
//
// The caller's goroutine delivers messages and runs the user's callbacks. A session's goroutines send the heartbeats,
// commits and plans, and share nothing with it but the member's state.
package consumer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/client/internal/conn"
	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/client/internal/fetch"
	"github.com/quire-mq/quire/client/internal/group"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/xslices"
)

// endCheckInterval is how often a consumer with UntilEnd asks whether the other members have reached the ends.
const endCheckInterval = 2 * conn.CheckInterval

var errClosed = errs.New(errs.Closed, "consumer is closed")

// Config is client.ConsumerConfig, checked and with its defaults filled in.
type Config struct {
	fetch.Config
	Group, Member              string
	CommitBefore, CommitManual bool
	SessionTimeout             time.Duration

	// Plan and OnGap may be nil. OnGained returns the offsets at which the user wants to start.
	Plan     func(*brokerapi.PlanRequest) []*brokerapi.Share
	OnGained func(context.Context, []group.View) (map[group.Key]int64, error)
	OnLost   func(ctx context.Context, lost []group.View, clean bool) error
	OnGap    func(context.Context, fetch.Item) error
}

// A Consumer is one member of a group. Next, Finish and Buffered are for one goroutine at a time.
type Consumer struct {
	Member *group.Member
	cfg    Config
	// client is for the calls that the user makes. The calls that Next makes use the fetcher's client, which may have no
	// timeout.
	client  *conn.Client
	session *session
	topics  map[string]*subscription

	// reading ends when Close begins.
	reading     context.Context
	stopReading context.CancelFunc
	closeOnce   sync.Once
	closeErr    error
	// claimed is set while a transaction has a Claim on the consumer.
	claimed atomic.Bool

	// nextMu is held for the whole of Next, so that Close and its callback cannot run meanwhile. It guards the fields
	// below.
	nextMu  sync.Mutex
	fetcher *fetch.Fetcher
	streams map[*group.Holding]*fetch.Stream
	// deliveredFrom is the holding of the latest delivery.
	deliveredFrom *group.Holding
	// outage measures how long Next has waited for the coordinator, in the outage that began at outageSince.
	outage      conn.Stopwatch
	outageSince time.Time
	// With UntilEnd, idleSince is when the consumer began to wait for other members, and nextEndCheck is when it will next
	// check their progress.
	idleSince, nextEndCheck time.Time
}

// A subscription is one of a consumer's topics, as it was when the consumer was made.
type subscription struct {
	topic  conn.Topic
	router *conn.Router
	// bounds holds each partition's start and end. It is nil if From is Earliest and UntilEnd is not set.
	bounds []fetch.Bounds
}

// New joins a group. ctx bounds only this call.
func New(ctx context.Context, client *conn.Client, cfg Config) (c *Consumer, err error) {
	c = &Consumer{cfg: cfg, client: client, fetcher: fetch.New(client, cfg.Config), topics: map[string]*subscription{}}
	c.Member = group.New(cfg.SessionTimeout, cfg.CommitManual, c.fetcher.Loop.Wake)
	for _, topic := range cfg.Topics {
		if c.topics[topic], err = c.subscribe(c.fetcher.Waits.Attach(ctx), topic); err != nil {
			return nil, err
		}
	}
	if err := c.recordStarts(ctx); err != nil {
		return nil, err
	}
	if c.session, err = join(ctx, client, cfg, c.Member, c.fetcher.Loop.Close); err != nil {
		return nil, err
	}
	c.reading, c.stopReading = context.WithCancel(c.session.task.Ctx)
	context.AfterFunc(c.reading, c.fetcher.Loop.Wake.Notify)
	return c, nil
}

func (c *Consumer) subscribe(ctx context.Context, topic string) (*subscription, error) {
	router, err := c.client.NewRouter(ctx, c.fetcher.Loop, topic)
	if err != nil {
		return nil, err
	}
	sub := &subscription{topic: router.Topic, router: router}
	if c.cfg.UntilEnd || c.cfg.From != fetch.Earliest {
		sub.bounds, err = fetch.LocateUnchecked(ctx, c.client, sub.topic, xslices.Range(len(router.Owners)), c.cfg.From)
	}
	if err != nil || !c.cfg.UntilEnd {
		return sub, err
	}
	// The layout is read after the ends, so that no message before an end has a later layout than this.
	route, err := c.client.LookupTopic(ctx, topic, 0)
	if err == nil {
		sub.topic.Layout = route.Topic.Layout
	}
	return sub, err
}

// recordStarts gives the group cursors where it has none, before joining. If a cursor were recorded only when its
// partition was read, the partition could first pass to another member whose From is a later offset, and messages would
// be skipped.
func (c *Consumer) recordStarts(ctx context.Context) error {
	if c.cfg.From == fetch.Earliest {
		return nil
	}
	for topic, sub := range c.topics {
		var moves []*brokerapi.CursorMove
		for partition, b := range sub.bounds {
			// A start that is out of range is an error only if it comes to be used.
			if b.Check(topic, partition) == nil {
				moves = append(moves, &brokerapi.CursorMove{Partition: int32(partition), Offset: b.From, Initial: true})
			}
		}
		err := c.client.Change(ctx, func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) error {
			return a.SeekGroup(ctx, c.cfg.Group, topic, sub.topic.ID, moves, call)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// Next finishes the last delivery, and fills in the next item, waiting for one if need be.
func (c *Consumer) Next(ctx context.Context, item *fetch.Item) error {
	c.nextMu.Lock()
	defer c.nextMu.Unlock()
	return c.next(ctx, item)
}

func (c *Consumer) next(ctx context.Context, item *fetch.Item) error {
	if c.reading.Err() != nil {
		return errClosed
	}
	c.Member.Finish()
	for ctx.Err() == nil {
		ok, err := c.deliver(ctx, item)
		if !ok && err == nil {
			err = c.advance(ctx)
		}
		if ok || err != nil {
			return err
		}
	}
	return ctx.Err()
}

// Finish ends a delivery. A message that was not processed comes again, unless it was committed beforehand.
func (c *Consumer) Finish(processed bool) {
	if processed || c.cfg.CommitBefore {
		c.Member.Finish()
		return
	}
	c.nextMu.Lock()
	defer c.nextMu.Unlock()
	c.redeliver()
}

// Buffered reports whether Next has something to return without waiting for messages.
func (c *Consumer) Buffered() bool { return c.fetcher.Buffered() && c.Member.CanDeliver(time.Now()) }

// deliver fills in the fetcher's next item, if it has one that the user may be given.
func (c *Consumer) deliver(ctx context.Context, item *fetch.Item) (bool, error) {
	from, next, gap := c.fetcher.Peek()
	if from == nil || !c.Member.Deliver(from.Holding, next, gap, time.Now()) {
		return false, nil
	}
	c.fetcher.Pop(item)
	c.deliveredFrom = from.Holding
	switch {
	case item.IsCompacted():
		c.Member.Finish()
		return false, nil
	case gap && c.cfg.OnGap != nil:
		err := c.cfg.OnGap(ctx, *item)
		if err != nil {
			c.redeliver()
		}
		c.Member.Finish()
		return false, err
	case !gap && c.cfg.CommitBefore:
		if err := c.commitDelivery(ctx); err != nil {
			c.redeliver()
			if errors.Is(err, errs.NotHeld) {
				err = nil
			}
			return false, err
		}
	}
	return true, nil
}

// commitDelivery commits the message that is about to be returned, for CommitBefore. It ignores ctx for the first
// second. Otherwise cancelling ctx would often leave a message committed but never returned.
func (c *Consumer) commitDelivery(ctx context.Context) error {
	b := c.Member.FlushDelivery()
	select {
	case <-b.Done:
	case <-time.After(conn.StallTimeout):
	}
	return c.whileReading(c.fetcher.Waits.Attach(ctx), func(ctx context.Context) error {
		return c.session.awaitCommit(ctx, c.fetcher.Client.Timeout, b)
	})
}

// redeliver undoes the last delivery, so that its item is fetched again.
func (c *Consumer) redeliver() { c.discardStream(c.Member.Redeliver()) }

func (c *Consumer) discardStream(holding *group.Holding) {
	if s := c.streams[holding]; s != nil {
		c.fetcher.Discard(s)
		delete(c.streams, holding)
	}
}

// advance does the next thing that a consumer with nothing to deliver should: rebalance, decode a batch, or wait.
func (c *Consumer) advance(ctx context.Context) error {
	if c.reading.Err() != nil {
		return errClosed
	}
	now := time.Now()
	status := c.Member.Status(now)
	if status.Changed {
		if err := c.whileReading(ctx, c.rebalance); err != nil {
			c.Member.RepeatChange()
			return err
		}
	}
	if status.Err != nil || status.Changed {
		return status.Err
	}
	if err := c.checkOutage(status.Outage, now); err != nil {
		return err
	}
	// A member that may have expired must deliver nothing, so it waits below even if a batch is loaded.
	loaded, err := c.fetcher.Load()
	if err != nil || loaded && !status.MayHaveExpired {
		return err
	}
	if c.cfg.UntilEnd && !loaded {
		if err := c.checkEnds(ctx); err != nil {
			return err
		}
	}
	c.fetcher.Loop.Wait(ctx)
	return nil
}

// whileReading runs f with a context that Close ends too. Once Close has begun, any error from f becomes errClosed.
func (c *Consumer) whileReading(ctx context.Context, f func(context.Context) error) error {
	ctx, cancel := conn.EndingWith(ctx, c.reading)
	defer cancel()
	err := f(ctx)
	if err != nil && c.reading.Err() != nil {
		return errClosed
	}
	return err
}

// checkOutage reports why the coordinator cannot be reached, and returns an error once for each timeout.
func (c *Consumer) checkOutage(o group.Outage, now time.Time) error {
	if o.Cause == nil {
		return nil
	}
	c.fetcher.Waits.ReportIfDue(o.Since, o.Cause)
	if !o.Since.Equal(c.outageSince) {
		c.outage, c.outageSince = conn.Stopwatch{}, o.Since
	}
	if c.outage.Read(now) <= c.fetcher.Client.Timeout {
		return nil
	}
	c.outage = conn.Stopwatch{}
	return errs.TimedOut(c.fetcher.Client.Timeout, o.Cause)
}

// rebalance tells the user what has changed, and then the fetcher.
func (c *Consumer) rebalance(ctx context.Context) error {
	for _, step := range []func(context.Context) error{c.reportLost, c.reportGained, c.findStarts} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	c.updateStreams()
	return nil
}

func (c *Consumer) reportLost(ctx context.Context) (err error) {
	for _, clean := range []bool{false, true} {
		lost := c.Member.Lost(clean)
		if len(lost) > 0 {
			err = cmp.Or(err, c.cfg.OnLost(ctx, lost, clean))
		}
		c.Member.AckLost(lost)
	}
	return err
}

func (c *Consumer) reportGained(ctx context.Context) (err error) {
	gained := c.Member.Gained()
	for _, v := range gained {
		if sub := c.topics[v.Topic]; sub == nil || sub.topic.ID != v.TopicID {
			err := errs.New(errs.TopicNotFound, "topic %q has been deleted", v.Topic)
			c.Member.Fail(err)
			return err
		}
	}
	var chosen map[group.Key]int64
	if len(gained) > 0 {
		if chosen, err = c.cfg.OnGained(ctx, gained); err != nil {
			return err
		}
	}
	for _, v := range gained {
		offset, ok := chosen[v.Key]
		if !ok {
			offset = v.Next
		}
		c.Member.AckGained(v.Holding, offset)
	}
	return nil
}

// findStarts finds the start of each partition that has no cursor. It checks the starts that the user chose, since a
// cursor committed past the end would stay there.
func (c *Consumer) findStarts(ctx context.Context) error {
	ctx = c.fetcher.Waits.Attach(ctx)
	byTopic := make(map[string][]group.View)
	for _, v := range c.Member.Unstarted() {
		byTopic[v.Topic] = append(byTopic[v.Topic], v)
	}
	for topic, views := range byTopic {
		sub := c.topics[topic]
		bounds, err := c.startBounds(ctx, sub.topic, views)
		if err != nil {
			return err
		}
		for i, v := range views {
			b := bounds[i]
			if v.Next != group.None {
				b.From = v.Next
			} else if c.cfg.From != fetch.Earliest && v.Partition < len(sub.bounds) {
				b.From = sub.bounds[v.Partition].From
			}
			if err := b.Check(topic, v.Partition); err != nil {
				return err
			}
			// Commits only go forward, so a start below the cursor takes a seek.
			if b.From < v.Committed {
				if err := c.session.seek(ctx, c.fetcher.Client, v.Key, b.From); err != nil && !errors.Is(err, errs.NotHeld) {
					return err
				}
			}
			c.Member.Start(v.Holding, b.From)
		}
	}
	return nil
}

// startBounds returns the offsets that holdings may start between. It waits for the partitions' ends only if there is a
// start to check against them.
func (c *Consumer) startBounds(ctx context.Context, topic conn.Topic, views []group.View) ([]fetch.Bounds, error) {
	partitions := xslices.Map(views, func(v group.View) int { return v.Partition })
	chosen := slices.ContainsFunc(views, func(v group.View) bool { return v.Next != group.None })
	if c.cfg.From == fetch.Earliest && !chosen {
		return fetch.LocateEarliest(ctx, c.fetcher.Client, topic, partitions)
	}
	return fetch.LocateUnchecked(ctx, c.fetcher.Client, topic, partitions, fetch.Earliest)
}

// updateStreams gives the fetcher a stream for each readable holding, and no others. Those that have not changed keep
// what they have fetched.
func (c *Consumer) updateStreams() {
	old := c.streams
	c.streams = make(map[*group.Holding]*fetch.Stream, len(old))
	for _, v := range c.Member.Readable() {
		if s := old[v.Holding]; s != nil && s.Layout == v.Layout {
			c.streams[v.Holding] = s
			delete(old, v.Holding)
			continue
		}
		sub := c.topics[v.Topic]
		route := conn.PartitionRoute{Router: sub.router, Partition: v.Partition}
		s := &fetch.Stream{PartitionRoute: route, Holding: v.Holding, Layout: v.Layout, End: math.MaxInt64}
		// A stream of an earlier layout ignores its end, and reads up to the cut, where the next layout begins. The cut may
		// lie past that end, and the group's other partitions wait until it is reached.
		if c.cfg.UntilEnd && v.Layout >= sub.topic.Layout {
			s.End = sub.end(v.Partition)
		}
		c.streams[v.Holding] = s
		c.fetcher.Seek(s, v.Next)
	}
	for _, s := range old {
		c.fetcher.Discard(s)
	}
}

// end is where UntilEnd stops. A partition that was added later had nothing.
func (s *subscription) end(partition int) int64 {
	if partition >= len(s.bounds) {
		return 0
	}
	return s.bounds[partition].End
}

// checkEnds returns io.EOF if the group has reached the consumer's ends. It is not enough to have read this member's
// partitions. Others may be held by a dead member, such as an earlier run of the same program, and pass to this member
// when that one expires.
func (c *Consumer) checkEnds(ctx context.Context) error {
	assigned, allStarted := c.Member.Assigned()
	read := make(map[group.Key]bool)
	for _, v := range assigned {
		if sub := c.topics[v.Topic]; sub == nil || v.Next < sub.end(v.Partition) {
			c.idleSince = time.Time{}
			return nil
		}
		read[v.Key] = true
	}
	switch {
	case !allStarted:
		c.reportIdle("group %q has yet to give this member its partitions; another may have to hand them over or expire",
			c.cfg.Group)
		return nil
	case time.Now().Before(c.nextEndCheck):
		return nil
	case c.coversAll(read):
		return io.EOF
	}
	var d *brokerapi.GroupDescription
	err := c.whileReading(ctx, func(ctx context.Context) error {
		return c.client.Call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) (err error) {
			d, err = b.DescribeGroup(ctx, c.cfg.Group, false)
			return err
		})
	})
	if err != nil {
		return err
	}
	for _, p := range d.Partitions {
		key := group.Key{Topic: p.Topic, Partition: int(p.Partition)}
		if sub := c.topics[p.Topic]; sub != nil && !read[key] && p.Lag != 0 && max(p.Committed, 0) < sub.end(key.Partition) {
			c.nextEndCheck = time.Now().Add(endCheckInterval)
			c.reportIdle("other members of group %q have yet to commit their partitions of topic %q to the end",
				c.cfg.Group, p.Topic)
			return nil
		}
	}
	return io.EOF
}

// reportIdle tells the user why a consumer that has nothing to read has not ended, if it has been idle long enough.
func (c *Consumer) reportIdle(format string, args ...any) {
	c.idleSince = cmp.Or(c.idleSince, time.Now())
	c.fetcher.Waits.ReportIfDue(c.idleSince, fmt.Errorf(format, args...))
}

// coversAll reports whether a set has every partition that had ever held a message when the consumer was made.
func (c *Consumer) coversAll(set map[group.Key]bool) bool {
	for topic, sub := range c.topics {
		for partition, b := range sub.bounds {
			if b.End > 0 && !set[group.Key{Topic: topic, Partition: partition}] {
				return false
			}
		}
	}
	return true
}

// Commit commits what has been marked, and waits for the metastore to have it.
func (c *Consumer) Commit(ctx context.Context) error {
	return c.session.awaitCommit(ctx, c.client.Timeout, c.Member.Flush())
}

// Seek moves the group's cursor in a partition that the member holds.
func (c *Consumer) Seek(ctx context.Context, key group.Key, to fetch.Position) error {
	if c.session.task.Ctx.Err() != nil {
		return errClosed
	}
	sub := c.topics[key.Topic]
	if sub == nil || !c.Member.Holds(key) {
		return errNotHeld(key)
	}
	bounds, err := fetch.Locate(ctx, c.client, sub.topic, []int{key.Partition}, to)
	if err != nil {
		return err
	}
	return c.session.seek(ctx, c.client, key, bounds[0].From)
}

// Close reports every partition as lost, commits, and leaves the group. Later calls return the same error.
func (c *Consumer) Close() error {
	c.closeOnce.Do(func() { c.closeErr = c.close() }) // sync.OnceValue would repeat a callback's panic at every call
	return c.closeErr
}

func (c *Consumer) close() error {
	c.stopReading()
	c.nextMu.Lock()
	defer c.nextMu.Unlock()
	c.Member.Leave()
	return cmp.Or(c.reportLost(c.session.task.Ctx), c.session.close())
}

func errNotHeld(key group.Key) error {
	return errs.New(errs.NotHeld, "this member does not hold topic %q partition %d", key.Topic, key.Partition)
}
