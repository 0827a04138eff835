// Package conn is the one way in which the client reaches brokers. It owns the connections, knows which addresses work,
// routes calls to owners and coordinators, and retries them.
//
// [Client.Call] and [Client.Change] block, and try one broker after another. A [Coordinator] routes the calls of a
// group's member or a queue's worker. A [Loop] makes a producer's or reader's calls without blocking, and a [Router]
// says where those go.
//
// The invariants: no message waits on an address that is not known to work while another is; an older route never
// replaces a newer one; and time for which the process is suspended counts towards no timeout.
package conn

import (
	"cmp"
	"context"
	"crypto/tls"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/tlsconn"
)

const (
	// Forever is the timeout that never passes.
	Forever time.Duration = math.MaxInt64
	// CheckInterval is how often work in progress is checked for stalls and timeouts.
	CheckInterval = 100 * time.Millisecond
	// StallTimeout is how late an answer may be before other brokers are consulted.
	StallTimeout = time.Second
	// KeepaliveTimeout is how long after one keepalive of a held poll they are consulted, if the next has not come.
	KeepaliveTimeout = rpc.KeepaliveInterval + StallTimeout/2

	defaultTimeout = 30 * time.Second
	// closeTimeout bounds the last calls of a consumer or worker that is stopping.
	closeTimeout = 10 * time.Second
	// silenceTimeout is how long a connection may be silent before it is dropped. Failover does not wait for it.
	silenceTimeout = 10 * time.Second
)

// A Client reaches one cluster, and is safe for concurrent use. LongRunning, Dedicated and UpToDate return variants:
// copies with other settings, which share the Client's goroutines and its knowledge of the brokers.
type Client struct {
	// Timeout bounds the time for which a call, or one partition, makes no progress.
	Timeout time.Duration
	// ProducerIdle is how long a producer keeps an id that it does not use.
	ProducerIdle time.Duration
	// ReportDelay is how long a wait lasts before OnWait is told. It is longer than a partition's move or an election.
	ReportDelay time.Duration
	// MaxHoldBack is how long a producer's batch of movable messages may hold back later batches.
	MaxHoldBack time.Duration

	longRunningTimeout time.Duration
	// newPool makes a pool of authenticated connections. It is a closure so that the token is in no field, where printing
	// the client would show it.
	newPool func(control bool) *rpc.Pool
	// pool carries only short calls, so that a backlog of messages never delays a route or a heartbeat.
	pool    *rpc.Pool
	brokers *brokers
	tasks   *tasks

	// The methods Dedicated and UpToDate set these.
	longPoll          time.Duration
	stopping          <-chan struct{}
	awaitsMetastore   bool
	needsLatestChange bool
}

// New returns a client that has yet to connect. The arguments are the fields of a client.Config that has been checked.
func New(seeds []string, timeout time.Duration, dial rpc.DialFunc, secure *tls.Config, token string) *Client {
	c := &Client{
		Timeout:            cmp.Or(timeout, defaultTimeout),
		ProducerIdle:       limits.ProducerIdle,
		ReportDelay:        2 * time.Second,
		MaxHoldBack:        2 * time.Second,
		longRunningTimeout: cmp.Or(timeout, Forever),
		tasks:              new(tasks),
	}
	c.tasks.ctx, c.tasks.cancel = context.WithCancel(context.Background())
	c.brokers = &brokers{seeds: seeds, client: c, peers: make(map[string]*peer)}

	if secure != nil {
		dial = tlsconn.Dial(dial, secure)
	}
	id := NewID()
	c.newPool = func(control bool) *rpc.Pool {
		pool := rpc.NewPool(dial, silenceTimeout)
		if token != "" {
			pool.OnConnect("authenticate", &brokerapi.BrokerAuthenticateArgs{Token: token})
		}
		return pool.OfClient(id, control)
	}
	c.pool = c.newPool(true)
	return c
}

// NewID returns a random number above 0.
func NewID() int64 { return 1 + rand.Int64N(math.MaxInt64) }

// LongRunning returns the variant for something that is meant to run for ever, such as a worker. Use it only after the
// first call has succeeded: unless the user has chosen a timeout, it waits out any outage.
func (c *Client) LongRunning() *Client {
	variant := *c
	variant.Timeout = c.longRunningTimeout
	return &variant
}

// Dedicated returns the variant for a worker. It has connections of its own, on which a call may wait for longPoll
// and then be held, unless stopping is closed. It waits for the metastore for its whole timeout.
func (c *Client) Dedicated(longPoll time.Duration, stopping <-chan struct{}) (_ *Client, disconnect func()) {
	variant := *c
	variant.pool = c.newPool(false)
	variant.longPoll, variant.stopping = longPoll, stopping
	variant.awaitsMetastore = true
	return &variant, variant.pool.Close
}

// UpToDate returns the variant that calls a broker only once the broker has caught up with the metastore. Use it to
// look up what is about to be changed. A disconnected broker may give the id of an earlier topic with the same name,
// and deleting that id would succeed without deleting the present topic.
func (c *Client) UpToDate() *Client {
	variant := *c
	variant.needsLatestChange = true
	return &variant
}

// CloseTimeout bounds the last calls of a consumer or worker that is stopping.
func (c *Client) CloseTimeout() time.Duration { return min(closeTimeout, c.Timeout) }

// Context returns a context that ends when Close begins.
func (c *Client) Context() context.Context { return c.tasks.ctx }

// Close ends every call and task, and waits for the tasks.
func (c *Client) Close() {
	c.tasks.mu.Lock()
	c.tasks.cancel()
	c.tasks.mu.Unlock()
	c.tasks.wg.Wait()
	c.pool.Close()
}

type tasks struct {
	ctx    context.Context
	cancel context.CancelFunc
	// mu keeps a task from starting once Close is waiting for them.
	mu sync.Mutex
	wg sync.WaitGroup
}

// A Task is a goroutine that ends with its client.
type Task struct {
	// Ctx ends when the task is told to stop.
	Ctx    context.Context
	cancel context.CancelFunc
	done   chan struct{}
}

// Start runs a function, which must return soon after its context ends. It fails if the client is closed.
func (c *Client) Start(run func(context.Context)) (*Task, error) {
	c.tasks.mu.Lock()
	defer c.tasks.mu.Unlock()
	if c.tasks.ctx.Err() != nil {
		return nil, errs.Closed
	}
	t := &Task{done: make(chan struct{})}
	t.Ctx, t.cancel = context.WithCancel(c.tasks.ctx)
	c.tasks.wg.Go(func() {
		defer close(t.done)
		defer t.cancel()
		run(t.Ctx)
	})
	return t, nil
}

// Stop ends the task's context and waits for it to return.
func (t *Task) Stop() {
	t.cancel()
	<-t.done
}

const (
	// firstProbeWait is how long traffic waits to learn whether a new address works.
	firstProbeWait = 200 * time.Millisecond
	// maxProbeInterval bounds the time between probes of an address that is down.
	maxProbeInterval = 5 * time.Second
)

// brokers knows the cluster's addresses and which of them answer. It finds out with probes, so that messages never wait
// on an address that leads nowhere.
type brokers struct {
	client *Client
	// seeds are the addresses that the user gave, and learned are the others that routes have listed.
	seeds   []string
	mu      sync.Mutex
	learned []string
	peers   map[string]*peer
}

// A peer is what is known of one address. It is neither up nor down until the first call to it ends.
type peer struct {
	up        bool
	downSince time.Time
	// tlsMismatch is set if the last call failed over TLS.
	tlsMismatch             bool
	probingSince, nextProbe time.Time
}

type reachability int

const (
	untried reachability = iota
	reachable
	unreachable
)

// Probe checks in the background whether a broker still answers. Call it when a reply from that broker is late.
func (c *Client) Probe(addr string, now time.Time) {
	c.brokers.mu.Lock()
	defer c.brokers.mu.Unlock()
	c.brokers.probe(addr, now)
}

// Reachable reports whether a broker is known to answer.
func (c *Client) Reachable(addr string, now time.Time) bool {
	return c.brokers.reachability(addr, now) == reachable
}

// TLSMismatch reports whether err is a disagreement over TLS that no other broker will cure. An advertised address may
// reach an unrelated server, so it is true only if a seed has failed over TLS and every address is down.
func (c *Client) TLSMismatch(err error) bool {
	if !errs.TLSMismatch(err) {
		return false
	}
	b := c.brokers
	b.mu.Lock()
	defer b.mu.Unlock()
	disagrees := func(addr string) bool { return b.peer(addr).tlsMismatch }
	mayWork := func(addr string) bool { return b.peer(addr).downSince.IsZero() }
	return slices.ContainsFunc(b.seeds, disagrees) && !slices.ContainsFunc(slices.Concat(b.seeds, b.learned), mayWork)
}

// pick returns a broker for a call that any can answer. Turn 0 is the first seed that works, and later turns go round
// the other addresses.
func (b *brokers) pick(turn int, now time.Time) string {
	b.mu.Lock()
	defer b.mu.Unlock()
	all := slices.Concat(b.seeds, b.learned)
	var working []string
	for _, addr := range all {
		if b.reachabilityLocked(addr, now) == reachable {
			working = append(working, addr)
		}
		if len(working) > turn {
			return addr
		}
	}
	if len(working) == 0 {
		working = all
	}
	return working[turn%len(working)]
}

// reachability says what is known of addr, and probes it unless it is up.
func (b *brokers) reachability(addr string, now time.Time) reachability {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.reachabilityLocked(addr, now)
}

func (b *brokers) reachabilityLocked(addr string, now time.Time) reachability {
	p := b.peer(addr)
	if !p.up {
		b.probe(addr, now)
	}
	switch {
	case p.up && (p.probingSince.IsZero() || now.Sub(p.probingSince) < StallTimeout):
		return reachable
	case !p.up && p.downSince.IsZero() && now.Sub(p.probingSince) < firstProbeWait:
		return untried
	}
	return unreachable
}

// learn takes a route's list of live brokers.
func (b *brokers) learn(live []string) {
	live = slices.DeleteFunc(slices.Sorted(slices.Values(live)), func(addr string) bool {
		return slices.Contains(b.seeds, addr)
	})
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, addr := range b.learned {
		if !slices.Contains(live, addr) {
			delete(b.peers, addr)
		}
	}
	b.learned = live
}

// report notes how a call to addr ended.
func (b *brokers) report(addr string, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.peer(addr).report(err)
}

func (b *brokers) peer(addr string) *peer {
	p := b.peers[addr]
	if p == nil {
		p = new(peer)
		b.peers[addr] = p
	}
	return p
}

func (b *brokers) probe(addr string, now time.Time) {
	p := b.peer(addr)
	if !p.probingSince.IsZero() || now.Before(p.nextProbe) {
		return
	}
	p.probingSince = now
	_, _ = b.client.Start(func(ctx context.Context) {
		// A seek with no queries is the cheapest call there is.
		_, err := brokerapi.NewBrokerClient(b.client.pool.Conn(addr)).Seek(ctx, &brokerapi.SeekRequest{})
		b.mu.Lock()
		defer b.mu.Unlock()
		p.probingSince = time.Time{}
		p.report(err)
	})
}

func (p *peer) report(err error) {
	now := time.Now()
	p.tlsMismatch = errs.TLSMismatch(err)
	p.up = err == nil || errs.Refusal(err) != nil || unknownMethod(err) // a refusal is an answer too
	if p.up {
		p.downSince = time.Time{}
		p.nextProbe = now.Add(CheckInterval)
		return
	}
	if p.downSince.IsZero() {
		p.downSince = now
	}
	p.nextProbe = now.Add(min(now.Sub(p.downSince), maxProbeInterval))
}
