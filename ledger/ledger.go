// Package ledger replicates a log of opaque entries over bookies. It exists for
// the broker; applications use package client.
//
// A ledger has one Writer for its whole life, a fixed write set and a quorum.
// The package keeps these invariants:
//
//   - An entry is acknowledged only when a quorum has confirmed it and every
//     earlier entry is acknowledged. A bookie confirms what it has synced or, in a
//     buffered ledger, written.
//   - A stopped Writer acknowledges nothing more, so the ledger can be closed at
//     its acknowledged length.
//   - Recovery ends a ledger at or past every entry that its Writer has
//     acknowledged or ever will, or else says that it is in doubt. A quorum of
//     bookies holds the ledger up to that end.
//   - A bookie is named as a holder only of what it has synced.
//
// Timeouts decide only which bookies are asked and waited for, never what is true.
package ledger

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/rpc"
)

// concurrentReads bounds the memory of replies on their way from bookies.
const concurrentReads = 32

// A Client is a broker's access to the bookies, which it finds in its mirror.
type Client struct {
	mirror *meta.Mirror
	// recoveryWait is how long recovery waits for a member that is down, when the
	// answers of the others are enough but for their crashes.
	recoveryWait time.Duration
	speedup      backoff.Speedup
	// Appends have connections of their own, so that no confirmation waits
	// behind a large read.
	appends, others *rpc.Pool
	reads           *semaphore.Weighted
	wg              sync.WaitGroup

	mu      sync.Mutex
	links   map[string]*link
	writers map[*Writer]struct{}
	// failed holds when each run of a bookie last let this broker down.
	failed map[metaapi.Member]time.Time
}

// NewClient returns a client.
func NewClient(env node.Env, mirror *meta.Mirror, recoveryWait time.Duration) *Client {
	return &Client{
		recoveryWait: recoveryWait,
		speedup:      env.Speedup,
		mirror:       mirror,
		appends:      env.NewPool(),
		others:       env.NewPool(),
		reads:        semaphore.NewWeighted(concurrentReads),
		links:        make(map[string]*link),
		writers:      make(map[*Writer]struct{}),
		failed:       make(map[metaapi.Member]time.Time),
	}
}

// Close fails whatever is in progress. Stop appending first.
func (c *Client) Close() {
	c.appends.Close()
	c.others.Close()
	c.wg.Wait()
}

// errForgotten is the error of calling a bookie that the metadata no longer has.
var errForgotten = errors.New("the bookie has been forgotten")

func (c *Client) address(bookie string) (addr string, err error) {
	err = errForgotten
	c.mirror.View(func(s *meta.State) {
		if n := s.Node(bookie); n != nil {
			addr, err = n.Address, nil
		}
	})
	return addr, err
}

// call makes one call to a bookie.
func call[T any](c *Client, bookie string, f func(*bookieapi.BookieClient) (T, error)) (result T, err error) {
	addr, err := c.address(bookie)
	if err != nil {
		return result, err
	}
	return f(bookieapi.NewBookieClient(c.others.Conn(addr)))
}

// refused reports whether err is a bookie's refusal with the given code.
func refused(err error, code bookieapi.Code) bool {
	refusal, ok := errors.AsType[*bookieapi.BookieError](err)
	return ok && refusal.Code == code
}

// explain words an error from a bookie for a person.
func (c *Client) explain(bookie string, err error) string {
	var n *metaapi.Node
	c.mirror.View(func(s *meta.State) { n = s.Node(bookie) })
	switch refusal, refused := errors.AsType[*bookieapi.BookieError](err); {
	case n == nil:
		return fmt.Sprintf("bookie %s: %v", bookie, errForgotten)
	case n.Offline != "":
		return fmt.Sprintf("bookie %s at %s is offline, until it is restarted or forgotten: %s", bookie, n.Address, n.Offline)
	case !n.Live:
		return fmt.Sprintf("bookie %s at %s is offline, until it returns or is forgotten", bookie, n.Address)
	case refused:
		return fmt.Sprintf("bookie %s at %s: %s", bookie, n.Address, refusal.Message)
	}
	return fmt.Sprintf("bookie %s: %v", bookie, err)
}
