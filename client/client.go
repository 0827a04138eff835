// Package client produces to, reads from and administers a Quire cluster.
//
// Make one [Client] for a cluster, and from it:
//
//   - a [Producer] for each topic that you write to;
//   - a [Consumer] to read as a member of a group, which keeps your offsets;
//   - a [Reader] to read chosen partitions and keep your own offsets;
//   - a worker, with [Client.Work], to take a queue's jobs one by one.
//
// [Client.Transact] and a [Transactor] send messages and move a group's cursors atomically.
//
// The client's other methods administer topics, groups, queues, tokens and nodes.
//
// All of these find each partition's owner, follow it when it moves, and retry by themselves. They return an error only
// if retrying cannot help, or has not helped within [Config.Timeout]. Test errors with [errors.Is].
//
// A producer's retries create no duplicates, and its messages keep their order in a partition. Readers and consumers
// return each partition's messages in order, and skip none without returning a [Gap].
package client

import (
	"context"
	"crypto/tls"
	"fmt"
	"math"
	"net"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/quire-mq/quire/client/internal/conn"
	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/client/internal/transactor"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// Forever is the timeout that never passes, and the retention that never ends.
const Forever time.Duration = math.MaxInt64

const (
	defaultBroker = "127.0.0.1:7650"
	// maxTokenBytes is far more than any secret takes, and less than a broker reads before it has authenticated.
	maxTokenBytes = 512
)

// Config says how to reach a cluster. The zero value suits a local server.
type Config struct {
	// Brokers holds the host:port of one or more brokers, or of a load balancer. Others are learned from them and used if
	// they can be reached. The default is 127.0.0.1:7650.
	Brokers []string

	// Timeout is the longest that a call, or one partition of a producer or reader, goes without being able to reach or
	// use the cluster. It then fails with ErrUnavailable. Waiting on a quiet topic does not count, nor does time for
	// which the process is suspended. With Forever, only the caller's context ends the wait.
	//
	// The default is 30 seconds. But if Timeout is not set, workers wait out any outage once they have connected, and so
	// do readers and consumers without UntilEnd.
	Timeout time.Duration

	// TLS is for a secure cluster. Put the cluster's ca.crt in its RootCAs. Unless it has a ServerName, brokers are
	// checked for the name that every node's certificate has, so they may be reached at any address.
	TLS *tls.Config

	// Token is the secret of the token that the client acts under. It needs TLS. It is hidden when the Config is printed.
	Token string

	// Dial opens connections, beneath any TLS, and must return when its context ends. The default is a net.Dialer's
	// DialContext.
	Dial func(ctx context.Context, network, addr string) (net.Conn, error)
}

// Format prints the Config as package fmt would, except that it hides the token.
func (cfg Config) Format(f fmt.State, verb rune) {
	type config Config // which lacks this method
	if cfg.Token != "" {
		cfg.Token = "(hidden)"
	}
	_, _ = fmt.Fprintf(f, fmt.FormatString(f, verb), config(cfg))
}

func (cfg Config) check() error {
	for _, addr := range cfg.Brokers {
		if _, port, err := net.SplitHostPort(addr); err != nil || port == "" {
			return errs.New(ErrInvalid, "broker address %q is not host:port", addr)
		}
	}
	switch {
	case cfg.Timeout < 0:
		return errs.New(ErrInvalid, "timeout %v is negative", cfg.Timeout)
	case cfg.Token != "" && cfg.TLS == nil:
		return errs.New(ErrInvalid, "a token needs TLS, or anybody on the network could read it")
	case len(cfg.Token) > maxTokenBytes || strings.ContainsFunc(cfg.Token, unicode.IsSpace):
		return errs.New(ErrInvalid, "a token is one word of at most %d bytes; trim the line ending from a file's",
			maxTokenBytes)
	}
	return nil
}

// A Client is a handle on one cluster, safe for concurrent use.
//
// Its methods that take a context block until they have an answer, trying each broker in turn. They give up when the
// context ends, with an error that matches the context's, or after Config.Timeout.
type Client struct {
	conn        *conn.Client
	transactors *transactor.Pool
}

// New checks cfg and returns a client. It does not connect: the first call does.
func New(cfg Config) (*Client, error) {
	if err := cfg.check(); err != nil {
		return nil, err
	}
	seeds := slices.Clone(cfg.Brokers)
	if len(seeds) == 0 {
		seeds = []string{defaultBroker}
	}
	c := conn.New(seeds, cfg.Timeout, cfg.Dial, cfg.TLS, cfg.Token)
	return &Client{c, transactor.NewPool(c, ProducerConfig{}.settings())}, nil
}

// Close ends the client's calls, producers, readers, consumers and workers with ErrClosed, and waits for the producers'
// callbacks. It does not flush: close producers first. It may be called more than once.
func (c *Client) Close() { c.conn.Close() }

type (
	brokerClient = *brokerapi.BrokerClient
	pagedClient  = *brokerapi.PagedClient
)

// get makes a call that has no arguments, such as brokerClient.ClusterStatus.
func get[T any](ctx context.Context, c *conn.Client, call func(brokerClient, context.Context) (T, error)) (T, error) {
	var result T
	err := c.Call(ctx, func(ctx context.Context, b brokerClient) (err error) {
		result, err = call(b, ctx)
		return err
	})
	return result, err
}

// listPageSize is how many topics, groups or queues one call asks for.
const listPageSize = 1000

// list fetches a whole list with a call such as pagedClient.ListTopics. Each page is retried by itself.
func list[T interface{ GetName() string }](
	ctx context.Context, c *conn.Client, call func(pagedClient, context.Context, *brokerapi.ListPage) ([]T, error),
) (all []T, _ error) {
	for after := ""; ; after = all[len(all)-1].GetName() {
		page, err := get(ctx, c, func(b brokerClient, ctx context.Context) ([]T, error) {
			return call(brokerapi.NewPagedClient(b.Client_()), ctx, &brokerapi.ListPage{StartAfter: after, Limit: listPageSize})
		})
		if err != nil {
			return nil, err
		}
		// A broker of an earlier release returns the whole list, so a page that is too long is the last one too.
		page = slices.DeleteFunc(page, func(item T) bool { return item.GetName() <= after })
		if all = append(all, page...); len(page) != listPageSize {
			return all, nil
		}
	}
}
