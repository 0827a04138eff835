// Package ledger replicates a log of opaque entries over bookies. It exists for the broker; applications use package
// client.
//
// A ledger has one Writer for its whole life, a fixed write set and a quorum. The bookies of the write set are its
// members. If the writer is lost, a Recovery fences the ledger and finds its end. The package keeps these invariants:
//
//   - An entry is acknowledged only when a quorum has confirmed it and every earlier entry is acknowledged. A bookie
//     confirms what it has synced or, in a buffered ledger, written.
//   - A stopped Writer acknowledges nothing more, so the ledger can be closed at its acknowledged length.
//   - Recovery ends a ledger at or past every entry that its Writer has acknowledged or ever will, or else reports
//     that it is doubtful. A quorum of bookies holds the ledger up to that end.
//   - A bookie is reported as a holder of a ledger only if it has synced every entry up to the ledger's end.
//
// Timeouts decide only which bookies are asked and waited for. No invariant depends on one.
package ledger

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/apache/thrift/lib/go/thrift"
	"golang.org/x/sync/semaphore"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/rpc"
)

// suspectTime is how long a broker avoids a bookie after an append to it has failed. The controller may never mark that
// bookie dead, since the fault may be only in the network between the two.
const suspectTime = 5 * time.Second

var errForgotten = errors.New("the bookie has been forgotten")

// A Client is a broker's access to the bookies, which it finds in its mirror. It is safe for concurrent use.
type Client struct {
	mirror       *meta.Mirror
	recoveryWait time.Duration
	speedup      backoff.Speedup
	// Appends have connections of their own, so that no confirmation waits behind a large read.
	appendConns, otherConns *rpc.Pool
	readSlots               *semaphore.Weighted
	flushers                sync.WaitGroup

	mu      sync.Mutex
	links   map[string]*link
	writers map[*Writer]struct{}
	// failedAt holds when each run of a bookie last failed an append from this broker.
	failedAt map[metaapi.Member]time.Time
}

// NewClient returns a client. recoveryWait is how long a recovery waits for a bookie that is down, if it needs that
// bookie only to check the answers of bookies that have crashed. Zero is for ever.
func NewClient(env node.Env, mirror *meta.Mirror, recoveryWait time.Duration) *Client {
	return &Client{
		mirror:       mirror,
		recoveryWait: recoveryWait,
		speedup:      env.Speedup,
		appendConns:  env.NewPool(),
		otherConns:   env.NewPool(),
		readSlots:    semaphore.NewWeighted(concurrentReads),
		links:        make(map[string]*link),
		writers:      make(map[*Writer]struct{}),
		failedAt:     make(map[metaapi.Member]time.Time),
	}
}

// Close fails whatever is in progress. The caller must stop appending first.
func (c *Client) Close() {
	c.appendConns.Close()
	c.otherConns.Close()
	c.flushers.Wait()
}

// CheckWritable returns an error that says why, if too few bookies take writes to make up a quorum.
func (c *Client) CheckWritable(quorum int) error {
	writable, why := 0, ""
	for _, n := range c.bookies() {
		if meta.TakesWrites(n) {
			writable++
		} else if n.Live && n.ReadOnly != "" {
			why = meta.ReadOnlyCause(n)
		}
	}
	if writable >= quorum {
		return nil
	}
	return fmt.Errorf("the quorum needs %s, and the cluster has %d%s", meta.WritableBookies(quorum), writable, why)
}

// Suspects returns the bookies that have lately failed an append from this broker. A new write set should avoid them.
func (c *Client) Suspects() (suspects []*metaapi.Member) {
	c.mu.Lock()
	defer c.mu.Unlock()
	limit := c.speedup.ShortenInTests(suspectTime)
	maps.DeleteFunc(c.failedAt, func(_ metaapi.Member, at time.Time) bool { return time.Since(at) > limit })
	for member := range c.failedAt {
		suspects = append(suspects, &member)
	}
	return suspects
}

func (c *Client) suspect(member metaapi.Member) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.failedAt[member] = time.Now()
}

// containsRun reports whether members has a bookie's current run.
func containsRun(members []*metaapi.Member, n *metaapi.Node) bool {
	return slices.ContainsFunc(members, func(m *metaapi.Member) bool { return m.Bookie == n.ID && m.Run == n.Run })
}

func (c *Client) bookies() (bookies []*metaapi.Node) {
	c.mirror.View(func(s *meta.State) { bookies = s.Nodes(metaapi.Role_BOOKIE) })
	return bookies
}

// node returns a bookie's record, or nil if the bookie has been forgotten.
func (c *Client) node(bookie string) (n *metaapi.Node) {
	c.mirror.View(func(s *meta.State) { n = s.Node(bookie) })
	return n
}

// api returns a Thrift client for any call to a bookie except an append.
func (c *Client) api(bookie string) *bookieapi.BookieClient {
	if n := c.node(bookie); n != nil {
		return bookieapi.NewBookieClient(c.otherConns.Conn(n.Address))
	}
	return bookieapi.NewBookieClient(forgottenConn{})
}

// A forgottenConn fails every call with errForgotten.
type forgottenConn struct{}

func (forgottenConn) Call(context.Context, string, thrift.TStruct, thrift.TStruct) (thrift.ResponseMeta, error) {
	return thrift.ResponseMeta{}, errForgotten
}

// refusalOf returns the bookie's own refusal, or nil if err is anything else.
func refusalOf(err error) *bookieapi.BookieError {
	refusal, _ := errors.AsType[*bookieapi.BookieError](err)
	return refusal
}

// refusedWith reports whether err is a bookie's refusal with one of the codes.
func refusedWith(err error, codes ...bookieapi.Code) bool {
	refusal := refusalOf(err)
	return refusal != nil && slices.Contains(codes, refusal.Code)
}

// explain describes the failure of a call to a bookie, for an operator.
func (c *Client) explain(bookie string, err error) string {
	n := c.node(bookie)
	if n == nil {
		return fmt.Sprintf("bookie %s: %v", bookie, errForgotten)
	}
	name := fmt.Sprintf("bookie %s at %s", bookie, n.Address)
	switch {
	case n.Offline != "":
		return name + " is offline, until it is restarted or forgotten: " + n.Offline
	case !n.Live:
		return name + " is offline, until it returns or is forgotten"
	case refusalOf(err) != nil:
		return name + ": " + refusalOf(err).Message
	}
	return fmt.Sprintf("bookie %s: %v", bookie, err)
}

// A fanOut calls several bookies at once, under one timeout, and returns their replies as they arrive.
type fanOut[T any] struct {
	ctx     context.Context
	cancel  context.CancelFunc
	replies chan reply[T]
	calls   sync.WaitGroup
}

type reply[T any] struct {
	bookie string
	value  T
	err    error
}

func newFanOut[T any](ctx context.Context, timeout time.Duration) *fanOut[T] {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	return &fanOut[T]{ctx: ctx, cancel: cancel, replies: make(chan reply[T])}
}

func (f *fanOut[T]) start(bookie string, call func(context.Context) (T, error)) {
	f.calls.Go(func() {
		value, err := call(f.ctx)
		select {
		case f.replies <- reply[T]{bookie, value, err}:
		case <-f.ctx.Done():
		}
	})
}

// next returns a reply. It reports false if giveUp, which may be nil, or the timeout comes first.
func (f *fanOut[T]) next(giveUp <-chan time.Time) (r reply[T], ok bool) {
	select {
	case r = <-f.replies:
		return r, true
	case <-giveUp:
	case <-f.ctx.Done():
	}
	return r, false
}

// close cancels the calls that are still in progress.
func (f *fanOut[T]) close() {
	f.cancel()
	f.calls.Wait()
}
