package conn

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/apache/thrift/lib/go/thrift"

	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/wake"
)

// metastoreTimeout is how long a call is retried while the brokers that refuse it are disconnected from the metastore.
// A broker reports that only after an election should have ended, so waiting out the client's whole timeout would
// seldom help.
const metastoreTimeout = 5 * time.Second

// A CallFunc makes one attempt at a call. It must be safe to repeat.
type CallFunc func(context.Context, *brokerapi.BrokerClient) error

// Call tries one broker after another until the call succeeds or fails for good. Its error is translated.
func (c *Client) Call(ctx context.Context, attempt CallFunc) error {
	bounded, cancel := WithTimeout(ctx, c.Timeout)
	defer cancel()
	defer context.AfterFunc(c.tasks.ctx, cancel)()

	var pause backoff.Backoff
	var failed failures
	// outage ends once disconnected brokers have been refusing the call for metastoreTimeout.
	var outage context.Context
	began := time.Now()
	for turn := 0; bounded.Err() == nil && c.tasks.ctx.Err() == nil; turn++ {
		addr := c.brokers.pick(turn, time.Now())
		broker := brokerapi.NewBrokerClient(watchedConn{c, addr, Forever})
		var err error
		if c.needsLatestChange {
			_, err = ChangeIndex(bounded, broker)
		}
		if err == nil {
			err = attempt(bounded, broker)
		}
		if err == nil {
			return nil
		}
		if !errs.Retriable(err) || c.TLSMismatch(err) {
			return errs.Translate(err)
		}
		// An attempt that the deadline interrupted has no useful error, so an earlier attempt's error is kept.
		if bounded.Err() == nil || turn == 0 {
			failed.add(addr, err)
			ReportWait(ctx, began, failed.cause())
		}
		switch {
		// metastoreTimeout applies only to a broker's refusal, and not to a client that waits for the metastore.
		case errs.Refusal(err) == nil || c.Timeout == Forever || c.awaitsMetastore:
		case !disconnected(bounded, broker):
			outage = nil
		case outage == nil:
			outage, _ = WithTimeout(bounded, metastoreTimeout)
		case outage.Err() != nil && bounded.Err() == nil:
			return errs.TimedOut(metastoreTimeout, errs.Translate(err))
		}
		pause.Wait(bounded)
	}
	switch {
	case c.tasks.ctx.Err() != nil:
		return errs.Closed
	case ctx.Err() == nil:
		return errs.TimedOut(c.Timeout, failed.cause())
	case len(failed) == 0:
		return ctx.Err()
	}
	return fmt.Errorf("%w: %w", ctx.Err(), failed.cause())
}

// CallOnce makes a single attempt at one broker. Its error is raw.
func (c *Client) CallOnce(ctx context.Context, addr string, timeout time.Duration, attempt CallFunc) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	err := attempt(ctx, brokerapi.NewBrokerClient(c.pool.Conn(addr)))
	if err != nil && ctx.Err() != nil {
		c.Probe(addr, time.Now())
		return errs.NoAnswer(addr)
	}
	c.brokers.report(addr, err)
	return err
}

// disconnected asks a broker whether it has lost the metastore. An empty fetch is the cheapest call that tells.
func disconnected(ctx context.Context, b *brokerapi.BrokerClient) bool {
	response, err := b.Fetch(ctx, &brokerapi.FetchRequest{})
	return err == nil && response.OutOfTouch
}

// failures holds the latest error from each address that a call has tried.
type failures []failure

type failure struct {
	addr string
	err  error
}

func (f *failures) add(addr string, err error) {
	if i := slices.IndexFunc(*f, func(old failure) bool { return old.addr == addr }); i >= 0 {
		(*f)[i].err = err
		return
	}
	*f = append(*f, failure{addr, err})
}

// cause returns what a broker said, if any answered, or else why each did not.
func (f failures) cause() error {
	if len(f) == 0 {
		return errors.New("no time to ask a broker")
	}
	var texts []string
	for _, failure := range f {
		if errs.Refusal(failure.err) != nil {
			return errs.Translate(failure.err)
		}
		texts = append(texts, failure.err.Error())
	}
	return errors.New(strings.Join(texts, "; "))
}

// A watchedConn makes calls to one broker, and abandons them if it falls silent while another can be reached.
type watchedConn struct {
	client *Client
	addr   string
	// timeout is how long a call may go without an answer or a keepalive in any case.
	timeout time.Duration
}

// Call implements thrift.TClient.
func (w watchedConn) Call(ctx context.Context, method string, args, res thrift.TStruct) (thrift.ResponseMeta, error) {
	c := w.client
	done, held := make(chan error, 1), wake.NewSignal()
	conn := c.pool.Conn(w.addr)
	conn.GoPoll(method, args, res, held.Notify, func(err error) {
		c.brokers.report(w.addr, err)
		done <- err
	})
	ticker := time.NewTicker(c.longPoll + CheckInterval)
	defer ticker.Stop()
	heardAt, stopping := time.Now(), c.stopping
	// overdue is how long the broker will have been silent at the next tick, which counts against its probe.
	var overdue time.Duration
	for {
		select {
		case err := <-done:
			return thrift.ResponseMeta{}, err
		case <-ctx.Done():
			return thrift.ResponseMeta{}, errs.NoAnswer(w.addr)
		case <-held:
			heardAt, overdue = time.Now(), KeepaliveTimeout-rpc.KeepaliveInterval
			ticker.Reset(KeepaliveTimeout)
		case <-stopping:
			stopping = nil
			conn.EndHold()
		case now := <-ticker.C:
			ticker.Reset(CheckInterval)
			c.Probe(w.addr, now.Add(-overdue))
			overdue = 0
			silent := c.brokers.reachability(w.addr, now) == unreachable
			if silent && c.Reachable(c.brokers.pick(0, now), now) || now.Sub(heardAt) > w.timeout {
				return thrift.ResponseMeta{}, errs.NoAnswer(w.addr)
			}
		}
	}
}

// A ChangeFunc makes one attempt at a call that changes metadata.
type ChangeFunc func(context.Context, *brokerapi.AdminClient, *brokerapi.Call) error

// Change is Call for a change. However late its attempts arrive, at most one is applied, and none is applied after a
// later change to the same thing. A change is later if it began after this one returned.
func (c *Client) Change(ctx context.Context, attempt ChangeFunc) error {
	return c.ChangeAs(ctx, new(brokerapi.Call), attempt)
}

// ChangeAs is Change under the given call id. It replaces an id that is blank or stale.
func (c *Client) ChangeAs(ctx context.Context, call *brokerapi.Call, attempt ChangeFunc) error {
	var unknownOutcome error
	err := c.Call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) error {
		if call.ID == 0 {
			index, err := ChangeIndex(ctx, b)
			if err != nil {
				return err
			}
			*call = brokerapi.Call{ID: NewID(), Index: index}
		}
		err := attempt(ctx, brokerapi.NewAdminClient(b.Client_()), new(*call))
		if !errs.HasCode(err, brokerapi.ErrorCode_STALE_CALL) {
			return err
		}
		*call = brokerapi.Call{}
		stale := errs.Refusal(err)
		if stale.OutcomeUnknown {
			unknownOutcome = errs.WrapUnknown(errs.New(errs.Unavailable, "%s", stale.Message))
			return err
		}
		// No attempt was applied and the caller still waits, so this change may follow the one that overtook it.
		return &brokerapi.QuireError{Code: brokerapi.ErrorCode_UNAVAILABLE, Message: stale.Message}
	})
	if unknownOutcome != nil {
		return unknownOutcome
	}
	return err
}

// ChangeIndex returns the index for a change that begins now. The metastore uses it to refuse attempts that arrive
// after a later change. It is 0 if the broker is too old to have the method, since that cluster has no indexes.
func ChangeIndex(ctx context.Context, b *brokerapi.BrokerClient) (int64, error) {
	index, err := b.ChangeIndex(ctx)
	if unknownMethod(err) {
		return 0, nil
	}
	return index, err
}

func unknownMethod(err error) bool {
	e, ok := errors.AsType[thrift.TApplicationException](err)
	return ok && e.TypeId() == thrift.UNKNOWN_METHOD
}

// LookupTopic returns a topic's route. With an id other than 0, it fails if another topic has since taken the name.
func (c *Client) LookupTopic(ctx context.Context, name string, id int64) (route *brokerapi.Route, err error) {
	if err := errs.CheckName("topic", name); err != nil {
		return nil, err
	}
	err = c.Call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) (err error) {
		route, err = b.Route(ctx, name, id)
		return err
	})
	if err != nil {
		return nil, err
	}
	if id == 0 {
		// This may be the client's first route, so even a disconnected broker's list is worth having.
		c.brokers.learn(route.Brokers)
	}
	return route, checkRoute(route)
}

// LookupQueue returns the queue that has a name.
func (c *Client) LookupQueue(ctx context.Context, name string) (queue *brokerapi.Queue, err error) {
	if err := errs.CheckName("queue", name); err != nil {
		return nil, err
	}
	err = c.Call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) error {
		queues, err := brokerapi.NewPagedClient(b.Client_()).ListQueues(ctx, &brokerapi.ListPage{Prefix: name, Limit: 1})
		if err != nil {
			return err
		}
		if i := slices.IndexFunc(queues, func(q *brokerapi.Queue) bool { return q.Name == name }); i >= 0 {
			queue = queues[i]
			return nil
		}
		// The list leaves out what the token may not see. This call says whether the queue is missing or forbidden.
		d, err := b.DescribeQueue(ctx, name, false)
		if err == nil {
			queue = d.Queue
		}
		return err
	})
	return queue, err
}

const (
	// MaxStep is the most that one interval counts towards a timeout. Whatever waits reads the time more often than this,
	// so a longer interval means that the process was suspended or the caller was away, and nothing was retried.
	MaxStep = 2 * CheckInterval

	// repeatInterval is how long it is before the same reason for a wait is reported again.
	repeatInterval = time.Minute
	// maxReasons bounds the reasons reported at one time, since each of thousands of partitions may have its own.
	maxReasons = 3
)

// A Stopwatch measures time spent waiting. The zero value starts at its first reading.
type Stopwatch struct {
	last    time.Time
	elapsed time.Duration
}

// Read returns the time waited so far.
func (w *Stopwatch) Read(now time.Time) time.Duration {
	if !w.last.IsZero() {
		w.elapsed += min(now.Sub(w.last), MaxStep)
	}
	w.last = now
	return w.elapsed
}

// WithTimeout is context.WithTimeout, except that time spent suspended does not count. When the time is up, the
// context's cause is context.DeadlineExceeded.
func WithTimeout(parent context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(parent)
	if timeout != Forever {
		go func() {
			var waited Stopwatch
			for left := timeout - waited.Read(time.Now()); left > 0; left = timeout - waited.Read(time.Now()) {
				if !backoff.Sleep(ctx, min(left, CheckInterval)) {
					return
				}
			}
			cancel(context.DeadlineExceeded)
		}()
	}
	return ctx, func() { cancel(nil) }
}

// EndingWith returns a child of ctx that also ends when other does.
func EndingWith(ctx, other context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(other, cancel)
	return ctx, func() {
		stop()
		cancel()
	}
}

// A WaitReporter tells the user of a reader, consumer or worker why it waits. Many partitions may wait for one reason,
// and each meets it at every retry, so repeats are held back.
type WaitReporter struct {
	// OnWait is told the reasons, unless it is nil.
	OnWait func(reason error)
	delay  time.Duration

	mu sync.Mutex
	// reportedAt holds when each reason was reported, and latest is the last such time.
	reportedAt map[string]time.Time
	latest     time.Time
}

// NewWaitReporter returns a reporter that calls onWait. If that is nil and the client has no timeout, the reporter logs
// instead, so that a wait that may never end does not look like a quiet topic.
func (c *Client) NewWaitReporter(onWait func(error)) *WaitReporter {
	if onWait == nil && c.Timeout == Forever {
		onWait = func(reason error) { slog.Warn("quire client is waiting", "reason", reason) }
	}
	return &WaitReporter{OnWait: onWait, delay: c.ReportDelay, reportedAt: make(map[string]time.Time)}
}

// Due reports whether a wait that began at the given time has lasted long enough to be reported.
func (w *WaitReporter) Due(began, now time.Time) bool { return now.Sub(began) > w.delay }

// ReportIfDue reports the reason for a wait that began at the given time, if that is due.
func (w *WaitReporter) ReportIfDue(began time.Time, reason error) {
	if now := time.Now(); w.Due(began, now) {
		w.Report(now, reason)
	}
}

// Report passes on the reasons that are new. It does nothing just after a report, so that a reason whose wording varies
// cannot flood the user. Nothing is missed, since callers repeat it for as long as they wait.
func (w *WaitReporter) Report(now time.Time, reasons ...error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.OnWait == nil || now.Sub(w.latest) < w.delay {
		return
	}
	maps.DeleteFunc(w.reportedAt, func(_ string, at time.Time) bool { return now.Sub(at) >= repeatInterval })
	var fresh []error
	for _, reason := range reasons {
		if _, old := w.reportedAt[reason.Error()]; !old {
			w.reportedAt[reason.Error()], w.latest = now, now
			fresh = append(fresh, reason)
		}
	}
	if more := len(fresh) - maxReasons; more > 0 {
		fresh = fresh[:maxReasons]
		fresh[maxReasons-1] = fmt.Errorf("%w (and %d more for other partitions)", fresh[maxReasons-1], more)
	}
	for _, reason := range fresh {
		w.OnWait(reason)
	}
}

type reporterKey struct{}

// Attach returns a context whose calls report their waits.
func (w *WaitReporter) Attach(ctx context.Context) context.Context {
	return context.WithValue(ctx, reporterKey{}, w)
}

// ReportWait is ReportIfDue, for the reporter that is attached to a context, if one is.
func ReportWait(ctx context.Context, began time.Time, reason error) {
	if w, ok := ctx.Value(reporterKey{}).(*WaitReporter); ok {
		w.ReportIfDue(began, reason)
	}
}
