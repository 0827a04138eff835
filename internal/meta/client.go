package meta

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/rpc"
)

// ErrUnreachable matches the error of a call that found no leader before its context ended. A command may or may not
// have been applied.
var ErrUnreachable = errors.New("the metastore is out of reach")

// A Client finds the metastore's leader and calls it. Every call is repeated until it has a definite answer or its
// context ends. A refusal is a *metaapi.MetaError.
type Client struct {
	pool    *rpc.Pool
	speedup backoff.Speedup
	// heartbeatWait bounds one attempt at a heartbeat.
	heartbeatWait backoff.Timeout
	heartbeats    HeartbeatCounter

	mu      sync.Mutex
	cluster string
	// joined is set once the cluster has answered. From then on, a node of another cluster must have taken over an old
	// address, so it is skipped and its refusal is not returned.
	joined bool
	// addrs holds the configured addresses, and then those learned. The configured ones are never forgotten, since they
	// may be names that come to mean other nodes.
	addrs      []string
	configured int
	leader     string
	// lastErr is why the last node tried did not answer as the leader.
	lastErr error
}

// NewClient returns a client for the metastore that has a node at any of addrs. If cluster is empty, the client adopts
// the cluster of the first metastore to answer ClusterInfo.
func NewClient(pool *rpc.Pool, addrs []string, cluster string) *Client {
	return &Client{
		pool: pool, cluster: cluster, addrs: slices.Clone(addrs), configured: len(addrs), leader: addrs[0],
		heartbeatWait: backoff.Timeout{Min: usualHeartbeatWait, Max: longestHeartbeatWait},
	}
}

// WithSpeedup shortens the timeouts of the client and of its mirror. Call it before the client is used.
func (c *Client) WithSpeedup(speedup backoff.Speedup) *Client {
	c.speedup = speedup
	c.heartbeatWait.Min = speedup.ShortenInTests(usualHeartbeatWait)
	return c
}

// ClusterInfo reads the cluster's id and version, and a node's record, consistently.
func (c *Client) ClusterInfo(ctx context.Context, node string) (*metaapi.ClusterInfo, error) {
	info, err := CallLeader(ctx, c, func(api *metaapi.MetastoreClient, cluster string) (*metaapi.ClusterInfo, error) {
		return api.Standing(ctx, cluster, node)
	})
	if err == nil {
		c.mu.Lock()
		c.cluster, c.joined = info.Cluster, true
		c.mu.Unlock()
	}
	return info, err
}

// Watch returns the changes after a version, and waits some time for one. If the leader cannot give those, and for
// version 0, it loads all of the metadata instead. It then returns that, and an update that is full but lists nothing.
func (c *Client) Watch(ctx context.Context, after int64, wait time.Duration) (_ *metaapi.Update, all *State, _ error) {
	update, all, _, err := c.watch(ctx, after, wait)
	return update, all, err
}

// watch is Watch, and also returns when the attempt that was answered began.
func (c *Client) watch(
	ctx context.Context, after int64, wait time.Duration,
) (_ *metaapi.Update, all *State, askedAt time.Time, _ error) {
	update, err := CallLeader(ctx, c, func(api *metaapi.MetastoreClient, cluster string) (*metaapi.Update, error) {
		all, askedAt = nil, time.Now()
		page, err := api.Watch(ctx, cluster, after, int32(wait.Milliseconds()))
		if err != nil || !page.Full {
			return page, err
		}
		for loaded := NewState(); err == nil; page, err = api.NextPage(ctx, page.Token) {
			if loaded.Merge(page); !page.More {
				all = loaded
				return &metaapi.Update{Version: page.Version, Full: true}, nil
			}
		}
		return nil, err
	})
	return update, all, askedAt, err
}

// Load returns all of the leader's metadata.
func (c *Client) Load(ctx context.Context) (*State, error) {
	_, all, err := c.Watch(ctx, 0, 0)
	return all, err
}

// Health asks the controller how the cluster is.
func (c *Client) Health(ctx context.Context) (*metaapi.Health, error) {
	return CallLeader(ctx, c, func(api *metaapi.MetastoreClient, cluster string) (*metaapi.Health, error) {
		return api.Health(ctx, cluster)
	})
}

// CallLeader makes a call to the leader, and repeats it at other nodes until one answers as the leader. The call must
// be safe to repeat.
func CallLeader[T any](
	ctx context.Context, c *Client, call func(api *metaapi.MetastoreClient, cluster string) (T, error),
) (T, error) {
	var pause backoff.Backoff
	for tries := 1; ; tries++ {
		c.mu.Lock()
		addr, cluster, joined, known := c.leader, c.cluster, c.joined, len(c.addrs)
		c.mu.Unlock()

		result, err := call(metaapi.NewMetastoreClient(c.pool.Conn(addr)), cluster)
		refusal, refused := errors.AsType[*metaapi.MetaError](err)
		elsewhere := Refused(err, metaapi.Code_NOT_LEADER) || joined && Refused(err, metaapi.Code_WRONG_CLUSTER)
		if err == nil || refused && !elsewhere {
			return result, err
		}
		hint := ""
		if refused {
			hint = refusal.Leader
			err = fmt.Errorf("%s: %s", addr, refusal.Message)
		}
		if ctx.Err() == nil {
			c.tryNext(addr, hint, err)
		}
		// Pause only after trying every node, so that one dead node costs no time.
		if ctx.Err() != nil || tries%known == 0 && !pause.Wait(ctx) {
			return result, fmt.Errorf("%w: %w", ErrUnreachable, err)
		}
	}
}

// Refuse returns a refusal with a formatted message.
func Refuse(code metaapi.Code, format string, args ...any) *metaapi.MetaError {
	return &metaapi.MetaError{Code: code, Message: fmt.Sprintf(format, args...)}
}

// Invalid returns a refusal with the code INVALID.
func Invalid(format string, args ...any) *metaapi.MetaError {
	return Refuse(metaapi.Code_INVALID, format, args...)
}

// Refused reports whether err is the metastore's refusal with the given code.
func Refused(err error, code metaapi.Code) bool {
	refusal, ok := errors.AsType[*metaapi.MetaError](err)
	return ok && refusal.Code == code
}

// tryNext moves on from a node that did not answer as the leader.
func (c *Client) tryNext(addr, hint string, why error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lastErr = why
	switch {
	case c.leader != addr:
	case hint != "" && hint != addr:
		c.leader = hint
		if !slices.Contains(c.addrs, hint) {
			c.addrs = append(c.addrs, hint)
		}
	default:
		c.leader = c.addrs[(slices.Index(c.addrs, addr)+1)%len(c.addrs)]
	}
}

// LastError says why a call that is waiting has found no leader.
func (c *Client) LastError() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.lastErr == nil {
		return fmt.Errorf("no answer from %s", c.leader)
	}
	return c.lastErr
}

// HeartbeatInterval is how often a node tells the controller that it is alive.
const HeartbeatInterval = 250 * time.Millisecond

// These bound one attempt at a heartbeat. The connection's own timeout is too long: by the time it gave up on a
// metastore node that is down, a new leader would be about to declare this node dead. An attempt waits longer only
// while answers are slow, when the leader waits longer too.
const (
	usualHeartbeatWait   = 1500 * time.Millisecond
	longestHeartbeatWait = 5 * time.Second
)

// Heartbeat sends one heartbeat. It calls report for each attempt, so that what arrives is fresh.
func (c *Client) Heartbeat(ctx context.Context, report func() *metaapi.Heartbeat) (*metaapi.HeartbeatResponse, error) {
	send := func(api *metaapi.MetastoreClient, cluster string) (*metaapi.HeartbeatResponse, error) {
		beat := report()
		beat.Count = c.heartbeats.Next()
		return c.awaitHeartbeat(func() (*metaapi.HeartbeatResponse, error) { return api.Heartbeat(ctx, cluster, beat) })
	}
	response, err := CallLeader(ctx, c, send)
	if err == nil {
		c.Learn(response.Metastore)
	}
	return response, err
}

// A HeartbeatCounter numbers the heartbeats of one process, so that the leader can tell if the process's memory has
// been put back from a snapshot. It is for one goroutine at a time.
type HeartbeatCounter struct{ last metaapi.HeartbeatCount }

// Next returns the count for a heartbeat that is about to be sent.
func (c *HeartbeatCounter) Next() *metaapi.HeartbeatCount {
	if c.last.Sent++; c.last.Sent == 1 {
		c.last.Process = rand.Int64()
	}
	return new(c.last)
}

// awaitHeartbeat waits for one heartbeat's answer, for a bounded time. The call goes on until it is answered or its
// connection fails, since a late answer shows how long to wait for the next.
func (c *Client) awaitHeartbeat(call func() (*metaapi.HeartbeatResponse, error)) (*metaapi.HeartbeatResponse, error) {
	var response *metaapi.HeartbeatResponse
	done := make(chan error, 1)
	began := time.Now()
	wait := c.heartbeatWait.Get(began)
	go func() {
		var err error
		response, err = call()
		if err == nil {
			c.heartbeatWait.Observe(began, time.Now())
		}
		done <- err
	}()
	select {
	case err := <-done:
		return response, err
	case <-time.After(wait):
		return nil, fmt.Errorf("no answer to a heartbeat in %v", wait)
	}
}

// Learn replaces the learned addresses of the metastore's nodes, so that the client still works once the configured
// nodes are gone.
func (c *Client) Learn(addrs []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.addrs = c.addrs[:c.configured]
	for _, addr := range addrs {
		if !slices.Contains(c.addrs, addr) {
			c.addrs = append(c.addrs, addr)
		}
	}
}
