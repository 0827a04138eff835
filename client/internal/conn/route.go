package conn

import (
	"context"
	"sync"
	"time"

	"github.com/apache/thrift/lib/go/thrift"

	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/wake"
)

// Partitions and coordinators are reached in the same way. A call goes straight to the broker that serves it while that
// broker's address works, and otherwise to a proxy: any other broker, which forwards it. From the client's network, a
// broker's advertised address may reach some other server, even one of another cluster. So a refusal on the direct path
// does not prove that the topic, group or queue is gone.

const (
	// proxyPeriod is how long calls go through a proxy once the direct path has failed.
	proxyPeriod = 5 * time.Second
	// maxMisroutes is how many of a partition's direct calls may fail to reach its owner in a row, before a proxy is
	// used. A few fail at every move, until the route is refreshed. Calls to a coordinator use a proxy after one failure,
	// because only a proxy can find the new coordinator.
	maxMisroutes = 4

	// The pause between refreshes of a route is an eighth of the time for which the route has been stale, within these
	// bounds, so it adds little to any failover.
	minRefreshPause = 5 * time.Millisecond
	maxRefreshPause = 200 * time.Millisecond
	// A route names every partition, and all may fail at once, so a pause is at least this long per partition.
	pausePerPartition = 20 * time.Microsecond
)

// A Path is where a call is sent: to the broker that serves it, or to a proxy.
type Path struct {
	Addr   string
	Direct bool
}

// A directPath decides whether calls may go straight to the broker that serves them.
type directPath struct {
	misroutes  int
	avoidUntil time.Time
}

func (d *directPath) reachability(b *brokers, addr string, now time.Time) reachability {
	if addr == "" || now.Before(d.avoidUntil) {
		return unreachable
	}
	return b.reachability(addr, now)
}

func (d *directPath) avoid(now time.Time) { d.avoidUntil = now.Add(proxyPeriod) }

// A proxy chooses the broker that forwards calls. It picks once for all the partitions that ask at one instant.
type proxy struct {
	addr     string
	pickedAt time.Time
	turn     int
}

func (p *proxy) path(b *brokers, now time.Time) Path {
	if !now.Equal(p.pickedAt) {
		p.addr, p.pickedAt = b.pick(p.turn, now), now
	}
	return Path{Addr: p.addr}
}

func (p *proxy) next() { *p = proxy{turn: p.turn + 1} }

// A Coordinator routes calls to the coordinator of one group or queue. It is safe for concurrent use.
type Coordinator struct {
	client *Client
	mu     sync.Mutex
	addr   string
	direct directPath
	proxy  proxy
}

// NewCoordinator returns a Coordinator that uses a proxy until it is given an address.
func (c *Client) NewCoordinator() *Coordinator { return &Coordinator{client: c} }

// Call tries the direct path once, if that is open, and then makes the call as Client.Call does. It tells f whether an
// attempt is direct.
func (c *Coordinator) Call(ctx context.Context, f func(context.Context, *brokerapi.BrokerClient, bool) error) error {
	if via := c.Path(time.Now()); via.Direct {
		err := f(ctx, brokerapi.NewBrokerClient(watchedConn{c.client, via.Addr, silenceTimeout}), true)
		if err == nil {
			return nil
		}
		c.Failed(via, err)
	}
	return c.client.Call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) error { return f(ctx, b, false) })
}

// Path says where to send the next call.
func (c *Coordinator) Path(now time.Time) Path {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.direct.reachability(c.client.brokers, c.addr, now) == reachable {
		return Path{c.addr, true}
	}
	return c.proxy.path(c.client.brokers, now)
}

// Answered notes the address that a reply gave for the coordinator. stale means that the reply came from a broker that
// may be deposed or disconnected. The next calls then avoid the direct path, and use a different proxy.
func (c *Coordinator) Answered(addr string, stale bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.addr = addr
	if stale {
		c.direct.avoid(time.Now())
		c.proxy.next()
	}
}

// Failed notes a call that failed along a path.
func (c *Coordinator) Failed(via Path, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if via.Direct {
		c.direct.avoid(time.Now())
	} else if errs.Retriable(err) {
		c.proxy.next()
	}
}

// A Topic is a topic as a route describes it, in a form that can be compared.
type Topic struct {
	Name   string
	ID     int64
	Layout int32
	// Partitions is how many take writes.
	Partitions int
	Settings   brokerapi.TopicSettings
}

// TopicFrom converts a broker's topic, or returns zero if that is incomplete.
func TopicFrom(t *brokerapi.Topic) Topic {
	if t == nil || t.Settings == nil {
		return Topic{}
	}
	return Topic{t.Name, t.ID, t.Layout, int(t.Settings.Partitions), *t.Settings}
}

// A Router knows who owns the partitions of one topic, which it tracks by id and not by name. It belongs to its loop's
// goroutine, and never blocks. Its exported fields are for reading.
type Router struct {
	// Topic follows resizes. Its layout goes back only when Era rises, at a restore.
	Topic Topic
	Era   int64
	// Owners is indexed by partition, includes those that are removed, and never shrinks.
	Owners []*brokerapi.Owner
	// Existing is how many of the partitions in Owners the cluster knows, including those that a resize has removed. Any
	// beyond that were added by a resize that a restore from backup has undone.
	Existing int
	// Err is set once the topic has been deleted, or the token revoked.
	Err error
	// RateLimited is set if the client's token has a rate for producing.
	RateLimited bool

	loop  *Loop
	proxy proxy

	stale                   bool
	staleSince, refreshedAt time.Time
	// turn rotates the second broker that a refresh asks, and asking holds the brokers that have yet to answer.
	turn   int
	asking map[string]bool
}

// NewRouter looks a topic up, and returns a router that the loop keeps up to date.
func (c *Client) NewRouter(ctx context.Context, loop *Loop, topic string) (*Router, error) {
	route, err := c.LookupTopic(ctx, topic, 0)
	if err != nil {
		return nil, err
	}
	r := &Router{
		Topic: TopicFrom(route.Topic), Era: eraOf(route), Owners: route.Owners, Existing: len(route.Owners),
		RateLimited: route.ProduceRate > 0, loop: loop, asking: make(map[string]bool),
	}
	loop.Routers = append(loop.Routers, r)
	return r, nil
}

// MarkStale asks for a refresh. However many partitions ask, there is one.
func (r *Router) MarkStale() { r.stale = true }

// Stale reports whether a refresh is wanted. It is always false once Err is set.
func (r *Router) Stale() bool { return r.stale && r.Err == nil }

// MinPause is the shortest pause before a refresh, or before a producer's retry.
func (r *Router) MinPause() time.Duration {
	return min(time.Duration(len(r.Owners))*pausePerPartition, maxRefreshPause)
}

// Refresh asks for the route if it is stale and the pause since the last refresh is over.
func (r *Router) Refresh(now time.Time) {
	if !r.Stale() {
		return
	}
	if now.Sub(r.refreshedAt) > 2*maxRefreshPause {
		r.staleSince = now
	}
	pause := min(max(now.Sub(r.staleSince)/8, minRefreshPause, r.MinPause()), maxRefreshPause)
	if due := r.refreshedAt.Add(pause); now.Before(due) {
		r.loop.WakeBy(due)
		return
	}
	r.stale = false
	r.refreshedAt = now
	r.loop.WakeBy(now.Add(pause))

	// Any one broker may be frozen or disconnected, so a second is asked too, and a different one each time.
	brokers := r.loop.client.brokers
	first := brokers.pick(0, now)
	r.ask(first, true, now)
	for range 2 {
		r.turn++
		if second := brokers.pick(r.turn, now); second != first {
			r.ask(second, false, now)
			return
		}
	}
}

// ask asks one broker for the route. The reply can mark the topic as deleted, or the token as refused, only if trusted
// is set.
func (r *Router) ask(addr string, trusted bool, now time.Time) {
	client := r.loop.client
	if r.asking[addr] {
		client.Probe(addr, now)
		return
	}
	r.asking[addr] = true
	args := &brokerapi.BrokerRouteArgs{Topic: r.Topic.Name, TopicID: r.Topic.ID}
	var result brokerapi.BrokerRouteResult
	client.pool.Conn(addr).Go("route", args, &result, r.loop.onReply(addr, func(err error) {
		delete(r.asking, addr)
		switch {
		case err != nil:
		case result.Success != nil:
			r.Merge(result.Success)
		case !trusted || result.Error == nil:
		case result.Error.Code == brokerapi.ErrorCode_TOPIC_NOT_FOUND:
			r.Err = errs.New(errs.TopicNotFound, "topic %q has been deleted", r.Topic.Name)
		case errs.Denied(result.Error):
			// This may be the only sign: a broker can hang up on a large unauthenticated request without answering.
			r.Err = errs.Translate(result.Error)
		}
	}))
}

// Merge takes from a route whatever is newer than what the router knows.
func (r *Router) Merge(route *brokerapi.Route) {
	if !route.OutOfTouch {
		r.loop.client.brokers.learn(route.Brokers)
	}
	if checkRoute(route) != nil || eraOf(route) < r.Era {
		return
	}
	topic := TopicFrom(route.Topic)
	if era := eraOf(route); era > r.Era {
		// Nothing that was learned before a restore holds after it.
		r.Era, r.Topic, r.Existing = era, topic, 0
		for _, ours := range r.Owners {
			*ours = brokerapi.Owner{}
		}
	}
	r.Existing = max(r.Existing, len(route.Owners))
	upToDate := topic.Layout >= r.Topic.Layout && !route.OutOfTouch
	if upToDate || topic.Layout > r.Topic.Layout {
		r.Topic = topic
	}
	for i, theirs := range route.Owners {
		if i == len(r.Owners) {
			r.Owners = append(r.Owners, theirs)
		} else if ours := r.Owners[i]; theirs.Epoch > ours.Epoch || theirs.Epoch == ours.Epoch && upToDate {
			*ours = *theirs
		}
	}
}

func checkRoute(route *brokerapi.Route) error {
	if topic := TopicFrom(route.Topic); topic.Partitions < 1 || len(route.Owners) < topic.Partitions {
		return errs.New(errs.Unavailable, "the route to topic %q has %d of its %d partitions",
			topic.Name, len(route.Owners), topic.Partitions)
	}
	return nil
}

// eraOf returns the era of a route that has been checked. A restore raises every partition's epoch to its era, and no
// resize takes the first partition away.
func eraOf(route *brokerapi.Route) int64 { return route.Owners[0].Epoch >> limits.EraShift }

// A PartitionRoute says where one partition's calls go, and when they are retried.
type PartitionRoute struct {
	Router    *Router
	Partition int
	// Cause is why the last call failed, or nil if it did not. The next call waits until RetryAt.
	Cause   error
	RetryAt time.Time
	Backoff backoff.Backoff

	epoch  int64
	direct directPath
}

// ResetIfMoved reports whether the partition's epoch has changed since ResetIfMoved last ran. If it has, the backoff is
// cleared, so that the new owner is tried at once.
func (p *PartitionRoute) ResetIfMoved() bool {
	epoch := p.Router.Owners[p.Partition].Epoch
	if epoch == p.epoch {
		return false
	}
	*p = PartitionRoute{Router: p.Router, Partition: p.Partition, Cause: p.Cause, epoch: epoch}
	return true
}

// Ready returns the path for the next call, and reports whether that call may be made now. If it may not, Ready
// arranges for the loop to wake in time to ask again.
func (p *PartitionRoute) Ready(now time.Time) (Path, bool) {
	if p.Cause != nil {
		p.Router.MarkStale()
	}
	if now.Before(p.RetryAt) {
		p.Router.loop.WakeBy(p.RetryAt)
		return Path{}, false
	}
	via, known := p.Path(now)
	if !known {
		p.Router.loop.WakeBy(now)
	}
	return via, known
}

// Path says where the partition's calls go. It reports false until the first probe of the owner's address has ended,
// and the caller then waits. Using a proxy meanwhile would be slower: to keep their order, all batches that are sent
// through a proxy must be answered before any can go directly.
func (p *PartitionRoute) Path(now time.Time) (via Path, known bool) {
	brokers := p.Router.loop.client.brokers
	owner := p.Router.Owners[p.Partition].Address
	if r := p.direct.reachability(brokers, owner, now); r != unreachable {
		return Path{owner, true}, r == reachable
	}
	return p.Router.proxy.path(brokers, now), true
}

// Report notes how a call along a path ended.
func (p *PartitionRoute) Report(via Path, err error, now time.Time) {
	misrouted := err != nil && (errs.Refusal(err) == nil ||
		errs.HasCode(err, brokerapi.ErrorCode_NOT_OWNER, brokerapi.ErrorCode_TOPIC_NOT_FOUND))
	switch {
	case via.Direct && !misrouted:
		p.direct.misroutes = 0
	case via.Direct:
		p.direct.misroutes++
		if p.direct.misroutes >= maxMisroutes {
			p.direct.avoid(now)
		}
	case misrouted && via.Addr == p.Router.proxy.addr:
		p.Router.proxy.next()
	}
}

// ResetRetries forgets the partition's failures.
func (p *PartitionRoute) ResetRetries() {
	p.Cause, p.RetryAt, p.Backoff = nil, time.Time{}, backoff.Backoff{}
}

// Permanent reports whether the request itself was at fault, so that no retry can help.
func (p *PartitionRoute) Permanent(err error) bool {
	if errs.HasCode(err, brokerapi.ErrorCode_INVALID) {
		// A restore from backup can undo the resize that added this partition. Brokers then refuse the partition as
		// invalid, but a refreshed route will soon show the change, so the error is not permanent.
		mayBeUndone := p.Partition >= p.Router.Existing || p.Partition > 0 && p.Router.Topic.Layout > 1
		return !mayBeUndone
	}
	return errs.Denied(err) || errs.HasCode(err,
		brokerapi.ErrorCode_TOO_LARGE, brokerapi.ErrorCode_CORRUPT_BATCH, brokerapi.ErrorCode_OFFSET_OUT_OF_RANGE)
}

// A Loop lets one goroutine have many calls in flight, on connections of its own. Replies wait until that goroutine
// handles them, so its state needs no lock. Other goroutines may use only Wake, Post and Close.
type Loop struct {
	// Wait returns once Wake is notified or Due has passed. Setting Due to the zero time makes the loop due at once.
	Wake    wake.Signal
	Due     time.Time
	Routers []*Router

	client *Client
	pool   *rpc.Pool
	events *wake.Mailbox[event]
	timer  *time.Timer
}

type event struct {
	handle func(error)
	err    error
}

// NewLoop returns a loop that has yet to connect.
func (c *Client) NewLoop() *Loop {
	l := &Loop{Wake: wake.NewSignal(), client: c, pool: c.newPool(false), timer: time.NewTimer(Forever)}
	l.events = wake.NewMailbox[event](l.Wake)
	return l
}

// Go starts a call, and returns at once. After the call ends, HandleEvents runs done. If written is not nil, it is
// called on the connection's goroutine once the arguments may be modified again.
func (l *Loop) Go(addr, method string, args, result thrift.TStruct, written func(), done func(error)) {
	l.pool.Conn(addr).GoWithWritten(method, args, result, written, l.onReply(addr, done))
}

// Poll is Go for a long poll. HandleEvents runs held each time that the broker says it is holding the poll.
func (l *Loop) Poll(addr, method string, args, result thrift.TStruct, held func(), done func(error)) {
	onKeepalive := func() { l.Post(func(error) { held() }, nil) }
	l.pool.Conn(addr).GoPoll(method, args, result, onKeepalive, l.onReply(addr, done))
}

func (l *Loop) onReply(addr string, done func(error)) func(error) {
	return func(err error) {
		l.client.brokers.report(addr, err)
		l.Post(done, err)
	}
}

// Post queues a call of handle(err) for the next HandleEvents.
func (l *Loop) Post(handle func(error), err error) { l.events.Post(event{handle, err}) }

// HandleEvents handles the replies and posts that have come, and reports whether there were any.
func (l *Loop) HandleEvents() bool {
	events := l.events.Take()
	for _, e := range events {
		e.handle(e.err)
	}
	return len(events) > 0
}

// WakeBy brings Due forward to t.
func (l *Loop) WakeBy(t time.Time) {
	if t.Before(l.Due) {
		l.Due = t
	}
}

// Wait sleeps until there may be something to do, or ctx ends.
func (l *Loop) Wait(ctx context.Context) {
	l.timer.Reset(max(time.Until(l.Due), time.Millisecond))
	select {
	case <-l.Wake:
	case <-l.timer.C:
	case <-ctx.Done():
	}
}

// Close fails the calls in flight and any later ones, and ends a Wait.
func (l *Loop) Close() {
	l.pool.Close()
	l.Wake.Notify()
}
