// Package client produces to, reads from and administers a Quire cluster.
//
// Make one [Client], and from it a [Producer] for each topic written to and a
// [Consumer] to read as a member of a group, or a [Reader] to keep your own
// offsets. They find each partition's owner, follow it when it moves and retry by
// themselves, so an error is one that waiting for
// [Config.Timeout] did not cure, or could not.
//
// A producer's retries create no duplicates, and its messages keep their order
// in a partition. A reader gives each partition's messages in order and skips
// none without returning a [Gap].
// Test errors with [errors.Is].
package client

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"math"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/tlsconn"
)

// Forever is the timeout that never passes, and the retention that never ends.
const Forever time.Duration = math.MaxInt64

const (
	defaultBroker  = "127.0.0.1:7650"
	defaultTimeout = 30 * time.Second

	// silence is how long a connection may be mute before it is dropped. It can
	// be generous because failover does not wait for it.
	silence = 10 * time.Second
	// stall is how late an answer may be before other brokers are consulted.
	stall = time.Second
	// tick is how often work in progress is checked for stalls and timeouts.
	tick = 100 * time.Millisecond
)

// Config says how to reach a cluster. The zero value suits a local server.
type Config struct {
	// Brokers holds the host:port of one or more brokers, or of a load balancer.
	// Others are learned from them and used if they can be reached. The default
	// is 127.0.0.1:7650.
	Brokers []string

	// Timeout is the longest that a call, or one partition of a producer or
	// reader, goes without being able to reach or use the cluster. It then fails
	// with ErrUnavailable. Waiting on a quiet topic does not count, nor does time
	// for which the process is suspended. Forever leaves the matter to contexts.
	//
	// The default is 30 seconds, except for what is meant to run for ever: Work,
	// and a reader or consumer without UntilEnd. Once those have connected, they
	// wait out any outage. A Timeout that is set applies to them too.
	Timeout time.Duration

	// TLS is for a secure cluster. Put the cluster's ca.crt in its RootCAs. Unless
	// it has a ServerName, brokers are checked for the name that every node's
	// certificate has, so they may be reached at any address.
	TLS *tls.Config

	// Token is the secret of the token that the client acts under. It needs TLS.
	// It is hidden when the Config is printed.
	Token string

	// Dial opens connections, beneath any TLS, and must return when its context
	// ends. The default is a net.Dialer's DialContext.
	Dial func(ctx context.Context, network, addr string) (net.Conn, error)
}

// Format prints the Config as package fmt would, but for its token.
func (cfg Config) Format(f fmt.State, verb rune) {
	type config Config // which lacks this method
	if cfg.Token != "" {
		cfg.Token = "(hidden)"
	}
	_, _ = fmt.Fprintf(f, fmt.FormatString(f, verb), config(cfg))
}

// pools returns a maker of pools whose connections are secured and authenticated.
func (cfg Config) pools() func() *rpc.Pool {
	dial := rpc.DialFunc(cfg.Dial)
	if cfg.TLS != nil {
		dial = tlsconn.Dial(dial, cfg.TLS)
	}
	return func() *rpc.Pool {
		pool := rpc.NewPool(dial, silence)
		if cfg.Token != "" {
			pool.OnConnect("authenticate", &brokerapi.BrokerAuthenticateArgs{Token: cfg.Token})
		}
		return pool
	}
}

// A Client is a handle on one cluster, safe for concurrent use.
//
// Its methods that take a context block until they have an answer, trying each
// broker in turn. They give up when the context ends, with an error that matches
// the context's, or after Config.Timeout.
type Client struct {
	timeout time.Duration
	// endlessTimeout takes its place for what is meant to run for ever.
	endlessTimeout time.Duration
	// awaitsMetastore has calls wait for the metastore as long as for anything else.
	awaitsMetastore bool
	// producerIdle is how long a producer keeps an id that it does not use.
	producerIdle time.Duration

	newPool func() *rpc.Pool
	// pool carries only short calls. Producers and readers have pools of their
	// own, so that a backlog of messages never delays news of a move.
	pool *rpc.Pool
	// held is how long a broker may rightly keep one of the pool's calls waiting.
	held    time.Duration
	brokers *brokers
	tasks   *tasks
}

// New checks cfg and returns a client. It does not connect: the first call does.
func New(cfg Config) (*Client, error) {
	given := slices.Clone(cfg.Brokers)
	if len(given) == 0 {
		given = []string{defaultBroker}
	}
	for _, addr := range given {
		if _, port, err := net.SplitHostPort(addr); err != nil || port == "" {
			return nil, errorf(ErrInvalid, "broker address %q is not host:port", addr)
		}
	}
	if cfg.Timeout < 0 {
		return nil, errorf(ErrInvalid, "timeout %v is negative", cfg.Timeout)
	}
	if err := cfg.checkToken(); err != nil {
		return nil, err
	}
	pools, id := cfg.pools(), 1+rand.Int64N(math.MaxInt64)
	c := &Client{timeout: cmp.Or(cfg.Timeout, defaultTimeout), pool: pools().OfClient(id, true), tasks: newTasks()}
	c.newPool = func() *rpc.Pool { return pools().OfClient(id, false) }
	c.endlessTimeout, c.producerIdle = cmp.Or(cfg.Timeout, Forever), limits.ProducerIdle
	c.brokers = &brokers{given: given, pool: c.pool, tasks: c.tasks, peers: make(map[string]*peer)}
	return c, nil
}

// Close ends every call, producer and reader of the client with ErrClosed, and
// waits for their callbacks. It does not flush: close producers first. It may be
// called more than once.
func (c *Client) Close() {
	c.tasks.stop()
	c.pool.Close()
}

// tasks owns a client's goroutines.
type tasks struct {
	ctx    context.Context
	cancel context.CancelFunc
	mu     sync.Mutex
	wg     sync.WaitGroup
}

func newTasks() *tasks {
	ctx, cancel := context.WithCancel(context.Background())
	return &tasks{ctx: ctx, cancel: cancel}
}

// start runs f, which must return soon after t.ctx ends. It reports false if
// that has happened already.
func (t *tasks) start(f func()) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.ctx.Err() != nil {
		return false
	}
	t.wg.Go(f)
	return true
}

func (t *tasks) stop() {
	t.mu.Lock()
	t.cancel()
	t.mu.Unlock()
	t.wg.Wait()
}
