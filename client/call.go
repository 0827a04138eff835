package client

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/apache/thrift/lib/go/thrift"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// metastorePatience is how long a call goes on while the brokers that refuse it
// are without the metastore. They say so only once an election is overdue, so
// this is an outage, and the rest of the timeout would most likely be wasted.
const metastorePatience = 5 * time.Second

// call runs f, which must be safe to repeat, against one broker after another
// until it succeeds or fails for good.
func (c *Client) call(ctx context.Context, f func(context.Context, *brokerapi.BrokerClient) error) error {
	bounded, cancel := withTimeout(ctx, c.timeout)
	defer cancel()
	defer context.AfterFunc(c.tasks.ctx, cancel)()

	var pause backoff.Backoff
	var faults faults
	// outage ends once the present run of refusals for want of the metastore has lasted too long.
	var outage context.Context
	began := time.Now()
	for turn := 0; bounded.Err() == nil && c.tasks.ctx.Err() == nil; turn++ {
		addr := c.brokers.pick(turn, time.Now())
		broker := brokerapi.NewBrokerClient(impatient{c, addr})
		err := f(bounded, broker)
		if err == nil {
			return nil
		}
		if !passing(err) || c.brokers.mismatched(err) {
			return public(err)
		}
		// An attempt that was cut short says less than an earlier one that ended.
		if bounded.Err() == nil || turn == 0 {
			faults.add(addr, err)
			noticeRetry(ctx, began, faults.cause())
		}
		switch {
		case refusal(err) == nil || c.timeout == Forever || c.awaitsMetastore:
		case !outOfTouch(bounded, broker):
			outage = nil
		case outage == nil:
			outage, _ = withTimeout(bounded, metastorePatience)
		case outage.Err() != nil && bounded.Err() == nil:
			return timedOut(metastorePatience, public(err))
		}
		pause.Wait(bounded)
	}
	switch {
	case c.tasks.ctx.Err() != nil:
		return ErrClosed
	case ctx.Err() == nil:
		return timedOut(c.timeout, faults.cause())
	case len(faults) == 0:
		return ctx.Err()
	}
	return fmt.Errorf("%w: %w", ctx.Err(), faults.cause())
}

// outOfTouch reports whether a broker says that it cannot reach the metastore.
// A fetch of nothing is the cheapest call whose answer tells.
func outOfTouch(ctx context.Context, b *brokerapi.BrokerClient) bool {
	response, err := b.Fetch(ctx, &brokerapi.FetchRequest{})
	return err == nil && response.OutOfTouch
}

// faults holds the latest error from each address tried.
type faults []fault

type fault struct {
	addr string
	err  error
}

func (f *faults) add(addr string, err error) {
	if i := slices.IndexFunc(*f, func(old fault) bool { return old.addr == addr }); i >= 0 {
		(*f)[i].err = err
		return
	}
	*f = append(*f, fault{addr, err})
}

// cause is what a broker said, if any answered, or else why each did not.
func (f faults) cause() error {
	if len(f) == 0 {
		return &failure{text: "no time to ask a broker"}
	}
	var texts []string
	for _, fault := range f {
		if refusal(fault.err) != nil {
			return public(fault.err)
		}
		texts = append(texts, fault.err.Error())
	}
	return &failure{text: strings.Join(texts, "; ")}
}

func noAnswer(addr string) error { return &failure{text: "no answer from " + addr} }

// impatient makes calls to one broker, and abandons them if it falls silent
// while another can be reached.
type impatient struct {
	*Client
	addr string
}

// Call implements thrift.TClient.
func (c impatient) Call(ctx context.Context, method string, args, result thrift.TStruct) (thrift.ResponseMeta, error) {
	done := make(chan error, 1)
	c.pool.Conn(c.addr).Go(method, args, result, func(err error) {
		c.brokers.report(c.addr, err)
		done <- err
	})
	ticker := time.NewTicker(c.held + tick)
	defer ticker.Stop()
	for {
		select {
		case err := <-done:
			return thrift.ResponseMeta{}, err
		case <-ctx.Done():
			return thrift.ResponseMeta{}, noAnswer(c.addr)
		case now := <-ticker.C:
			ticker.Reset(tick)
			c.brokers.suspect(c.addr, now)
			if c.brokers.reach(c.addr, now) == unreachable && c.brokers.reach(c.brokers.pick(0, now), now) == reachable {
				return thrift.ResponseMeta{}, noAnswer(c.addr)
			}
		}
	}
}
