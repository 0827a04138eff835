package producer

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/client/internal/conn"
	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/client/internal/sequence"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/wake"
)

var errTransactionFailed = errors.New("an earlier message of the transaction has failed")

// timeoutGrace returns how long an attempt in flight may delay a timeout. Its answer can make an unknown outcome
// certain, and a busy broker may take as long as conn.StallTimeout to give it.
func timeoutGrace(timeout time.Duration) time.Duration {
	return min(max(timeout/2, 250*time.Millisecond), conn.StallTimeout)
}

// A sender moves batches from the buffer to the brokers. All of its state belongs to the goroutine in run.
type sender struct {
	cfg      Config
	client   *conn.Client
	loop     *conn.Loop
	router   *conn.Router
	buffer   *buffer
	requests *requests
	// completed passes batches to the callbacks, which have their own goroutine so that a slow one delays no retry.
	completed *wake.Mailbox[*batch]

	// partitions is filled in as they are used, and active holds those that have anything to do.
	partitions, active []*partitionState
	lastStep           time.Time

	id       producerID
	layout   layoutState
	failover failoverState

	// transaction is stored by the caller before it adds the transaction's first message to the buffer. So the sender
	// loads it after it has taken batches. It is nil unless the producer is transactional.
	transaction atomic.Pointer[brokerapi.Transactor]
}

// A producerID is the newest id. Every partition that needs a new id takes this one, which is safe because each
// partition has its own sequence numbers.
type producerID struct {
	value    int64
	issuedAt time.Time
	renewing bool
	renewal  sync.WaitGroup
}

// A partitionState is what the sender knows of one partition. Its Cause is why its oldest batch last failed.
type partitionState struct {
	conn.PartitionRoute
	window *sequence.Window[*batch]
	active bool
	// via is the path of the attempts in flight.
	via conn.Path
	// progressAt is when the window began its present wait for an acknowledgement, and the timeout counts from it. heardAt
	// is when it began to wait for any answer. A wait of over conn.StallTimeout is a stall.
	progressAt, heardAt time.Time

	// lastCompleted is the messageInfo.number of the latest message that left the window as stored or possibly stored.
	lastCompleted uint64
	// heldSince is when failOver began to keep the partition's messages in the buffer, so that they can still move to
	// another partition. It is zero while they are not held there.
	heldSince time.Time
	// probing is the path of a probe that has yet to be answered.
	probing conn.Path
}

func newSender(ctx context.Context, c *conn.Client, topic string, cfg Config) (*sender, error) {
	loop := c.NewLoop()
	router, err := c.NewRouter(ctx, loop, topic)
	if err != nil {
		return nil, err
	}
	var id int64
	if !cfg.Transactional {
		if id, err = issueID(ctx, c, 0); err != nil {
			return nil, err
		}
	}
	probeID, err := issueID(ctx, c, 0)
	if err != nil {
		return nil, err
	}
	s := &sender{
		cfg:        cfg,
		client:     c,
		loop:       loop,
		router:     router,
		buffer:     newBuffer(cfg, router.Topic, loop.Wake),
		completed:  wake.NewMailbox[*batch](wake.NewSignal()),
		partitions: make([]*partitionState, router.Topic.Partitions),
		id:         producerID{value: id, issuedAt: time.Now()},
		layout:     layoutState{topic: router.Topic, era: router.Era},
		failover:   newFailoverState(cfg, probeID),
	}
	s.requests = &requests{
		loop: loop, topic: &s.layout.topic, acks: cfg.Acks, onReply: s.handleReply,
		packing: make(map[packingKey]*request), partial: make(map[string][]*request),
	}
	s.updateOwners()
	return s, nil
}

// run sends until ctx ends, and returns once every callback has run.
func (s *sender) run(ctx context.Context) {
	defer s.id.renewal.Wait()
	awaitCallbacks := s.completed.Serve(s.buffer.finish)
	defer awaitCallbacks()
	for {
		if len(s.active) > 0 || s.router.Stale() {
			s.loop.Wait(ctx)
		} else {
			s.loop.Wake.Wait(ctx) // An idle producer needs no timer, and sleeps until it is woken.
		}
		if ctx.Err() != nil {
			break
		}
		s.step(ctx)
	}
	s.buffer.close(errClosed)
	s.loop.Close()
	s.loop.HandleEvents()
	for partition := range s.partitions {
		s.failAll(s.partition(partition), errClosed)
	}
}

// step does all that can be done now. After a reply, when the loop is due, or during a resize, it advances every active
// partition. Otherwise it advances only those with new messages, so that sending a message costs the same however many
// partitions there are.
func (s *sender) step(ctx context.Context) {
	s.discountSuspension(time.Now())
	hadEvents := s.loop.HandleEvents()
	now := time.Now()
	if s.router.Err != nil {
		s.buffer.close(s.router.Err)
	}
	s.resetPendingMoves()
	changed := s.buffer.changed.Take()
	for _, partition := range changed {
		if p := s.partition(partition); !p.active {
			p.active = true
			s.active = append(s.active, p)
		}
	}
	if hadEvents || !now.Before(s.loop.Due) || s.resizing() {
		s.loop.Due = now.Add(conn.CheckInterval)
		for _, p := range s.active {
			p.active = s.advance(ctx, p, now)
		}
		s.active = slices.DeleteFunc(s.active, func(p *partitionState) bool { return !p.active })
		s.followTopic()
	} else {
		for _, partition := range changed {
			s.advance(ctx, s.partitions[partition], now)
		}
	}
	s.requests.flush()
	s.reviewHealth(now)
	s.router.Refresh(now)
}

// discountSuspension keeps the time for which the process was suspended from counting towards any partition's timeout.
// It takes an interval of over conn.MaxStep between steps as the sign of a suspension.
func (s *sender) discountSuspension(now time.Time) {
	if away := now.Sub(s.lastStep) - conn.MaxStep; away > 0 {
		for _, p := range s.active {
			p.progressAt, p.heardAt = p.progressAt.Add(away), p.heardAt.Add(away)
			if !p.heldSince.IsZero() {
				p.heldSince = p.heldSince.Add(away)
			}
		}
	}
	s.lastStep = now
}

func (s *sender) partition(partition int) *partitionState {
	if s.partitions[partition] == nil {
		s.partitions[partition] = &partitionState{
			PartitionRoute: conn.PartitionRoute{Router: s.router, Partition: partition},
			window:         sequence.NewWindow(s.id.value, s.complete),
			progressAt:     s.id.issuedAt,
		}
	}
	return s.partitions[partition]
}

// advance sends what a partition may send now, and reports whether it has more to do.
func (s *sender) advance(ctx context.Context, p *partitionState, now time.Time) bool {
	if s.router.Err != nil {
		return s.failAfterGrace(p, s.router.Err, conn.StallTimeout, now)
	}
	if s.resizing() {
		if s.layoutUndone(p) && p.awaitsAnswer(conn.StallTimeout, now) {
			return true
		}
		if emptied := s.recall(p); emptied {
			return false
		}
	}
	s.allowForRateLimit(p, now)
	if !p.window.Empty() && now.Sub(p.progressAt) > s.client.Timeout {
		cause := cmp.Or(p.Cause, errs.NoAnswer(p.via.Addr))
		return s.failAfterGrace(p, errs.TimedOut(s.client.Timeout, cause), timeoutGrace(s.client.Timeout), now)
	}
	ready := s.choosePath(p, now)
	keepInBuffer := s.failOver(p, now)
	if !ready {
		return true
	}
	// A partition forgets an idle producer id, and may then be unable to say whether a retried batch was stored. So the
	// producer takes a new id after a long idle time.
	if p.window.Empty() && now.Sub(p.progressAt) > s.client.ProducerIdle {
		p.window.RequireNewID()
	}
	// The partition stays active while it has batches in the buffer. During a resize it need not, since the new layout
	// will route those batches again.
	stayActive := keepInBuffer
	if !keepInBuffer && !s.resizing() {
		stayActive = s.fillWindow(p, now)
	}
	if keepInBuffer {
		p.heldSince = cmp.Or(p.heldSince, now)
	} else {
		p.heldSince = time.Time{}
	}
	var transactionalID string
	if t := s.transaction.Load(); t != nil {
		p.window.SetTransaction(t.Producer, t.Epoch)
		transactionalID = t.ID
	}
	if floor, needed := p.window.NeedsID(); needed {
		if s.cfg.Transactional {
			s.failAll(p, errTransactionFailed)
			return false
		}
		if s.id.value <= floor || now.Sub(s.id.issuedAt) > s.client.ProducerIdle {
			s.renewID(ctx, max(floor, s.id.value))
			return true
		}
		p.window.SetID(s.id.value)
	}
	if !p.window.InFlight() {
		p.heardAt = now
	}
	for attempt, ok := p.window.Next(); ok; attempt, ok = p.window.Next() {
		s.requests.add(p, attempt, transactionalID)
	}
	return stayActive || !p.window.Empty()
}

// allowForRateLimit keeps a partition from timing out while its broker may be delaying it for the token's rate limit,
// which can take any time. A broker that answers probes will answer the partition too, if only to refuse it, and
// refusals time out as usual.
func (s *sender) allowForRateLimit(p *partitionState, now time.Time) {
	if !s.router.RateLimited || !p.window.InFlight() || now.Sub(p.heardAt) < conn.CheckInterval {
		return
	}
	s.client.Probe(p.via.Addr, now)
	if s.client.Reachable(p.via.Addr, now) {
		p.heardAt = now
		if p.Cause == nil {
			p.progressAt = now
		}
	}
}

// choosePath sets a partition's path, and reports whether it may send along it now.
func (s *sender) choosePath(p *partitionState, now time.Time) bool {
	if p.ResetIfMoved() {
		p.window.NewRound()
	}
	stalled := p.window.InFlight() && now.Sub(p.heardAt) > conn.StallTimeout
	if stalled {
		s.client.Probe(p.via.Addr, now)
		s.router.MarkStale()
	}
	if stalled || p.Cause != nil {
		s.failover.health.Failed(p.Partition, now)
	}
	via, ready := p.Ready(now)
	if !ready {
		return false
	}
	if !via.Direct {
		s.failover.health.Unreachable(p.Partition, now)
	}
	if p.window.InFlight() && via != p.via {
		// Batches on two paths would overtake each other.
		if !stalled || via.Addr == p.via.Addr {
			return false
		}
		p.window.NewRound()
	}
	p.via = via
	return true
}

// fillWindow moves batches from the buffer to a partition's window, and reports whether it may have left any behind.
func (s *sender) fillWindow(p *partitionState, now time.Time) bool {
	// take calls mayGoPartial only for a batch that is not yet full. Such a batch is the last in its queue, so the
	// loop ends once one has been taken.
	tookOpenBatch := false
	mayGoPartial := func(openedAt time.Time) bool {
		readyAt := s.requests.busyUntil(p.via.Addr)
		if lingered := openedAt.Add(s.cfg.Linger); s.cfg.Linger > 0 && lingered.After(readyAt) {
			readyAt = lingered
		}
		tookOpenBatch = !now.Before(readyAt)
		if !tookOpenBatch {
			s.loop.WakeBy(readyAt)
		}
		return tookOpenBatch
	}
	for !tookOpenBatch && !p.window.Full() {
		b, waiting := s.buffer.take(p.Partition, mayGoPartial)
		if b == nil {
			return waiting
		}
		if s.mustHoldBack(b, now) {
			s.buffer.putBack(b)
			return true
		}
		// An empty window starts the timeout afresh. But if Cause is set, it is empty only because its failing batches
		// were withdrawn for a failover, which is not progress.
		if p.window.Empty() && p.Cause == nil {
			p.progressAt = cmp.Or(p.heldSince, now)
		}
		p.window.Add(s.buffer.encode(b), b)
	}
	return true
}

// renewID fetches a producer id above floor, unless one is on its way.
func (s *sender) renewID(ctx context.Context, floor int64) {
	if s.id.renewing {
		return
	}
	s.id.renewing = true
	s.id.renewal.Go(func() {
		id, err := issueID(ctx, s.client, floor)
		if ctx.Err() == nil {
			s.loop.Post(func(err error) { s.handleNewID(id, err) }, err)
		}
	})
}

func (s *sender) handleNewID(id int64, err error) {
	s.id.renewing = false
	if err == nil {
		s.id.value, s.id.issuedAt = id, time.Now()
		return
	}
	for _, p := range s.active {
		if _, needed := p.window.NeedsID(); needed {
			s.failAll(p, err)
		}
	}
}

func issueID(ctx context.Context, c *conn.Client, floor int64) (id int64, err error) {
	err = c.Call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) (err error) {
		id, err = b.IssueProducer(ctx, floor)
		return err
	})
	return id, err
}

// handleReply gives each partition in a request its part of the reply.
func (s *sender) handleReply(r *request, err error) {
	receipts := r.result.Success
	switch {
	case err != nil:
	case r.result.Error != nil:
		err = r.result.Error
	case len(receipts) != len(r.parts):
		err = errs.New(errs.Unavailable, "%s gave %d receipts for %d batches", r.via.Addr, len(receipts), len(r.parts))
	}
	now := time.Now()
	for i, part := range r.parts {
		p := part.partition
		if r.via == p.via {
			p.heardAt = now
		}
		switch {
		case err != nil:
			s.handleFailure(part, r.via, err, now)
		case receipts[i].Error != nil:
			s.handleFailure(part, r.via, receipts[i].Error, now)
		default:
			p.window.Ack(part.attempt, receipts[i].Offset)
			p.progressAt = now
			p.Report(r.via, nil, now)
			s.layout.acknowledged = true
			s.failover.health.Worked(p.Partition, r.sentAt, now)
		}
	}
}

func (s *sender) handleFailure(part part, via conn.Path, err error, now time.Time) {
	p := part.partition
	refusal := errs.Refusal(err)
	f := sequence.Failure{Err: errs.Translate(err), OutcomeUnknown: errs.InDoubt(err)}
	if refusal != nil {
		f.NeverStored = refusal.NeverStored || refusal.Code == brokerapi.ErrorCode_WRONG_LAYOUT
		f.NeedsNewID = errs.HasCode(err, brokerapi.ErrorCode_OUT_OF_SEQUENCE, brokerapi.ErrorCode_PRODUCER_EXPIRED)
		f.Floor = refusal.ProducerFloor
	}
	if !p.window.Fail(part.attempt, f) {
		return
	}
	p.Report(via, err, now)
	switch {
	case errs.HasCode(err, brokerapi.ErrorCode_OVER_RATE):
		// The partition is healthy, and the wait does not count towards the timeout.
		p.Cause, p.RetryAt = nil, now.Add(conn.StallTimeout)
		p.progressAt = p.RetryAt
	case p.Permanent(err):
		s.router.MarkStale() // the topic's size limit may have been lowered
		s.failAll(p, f.Err)
	case s.client.TLSMismatch(err), s.cfg.Transactional && errs.EndsTransaction(err):
		s.failAll(p, f.Err)
	case !p.window.Empty():
		p.Cause, p.RetryAt = f.Err, now.Add(max(p.Backoff.Next(), s.router.MinPause()))
	}
	if errs.HasCode(err, brokerapi.ErrorCode_OUT_OF_SEQUENCE) {
		// Every earlier batch was acknowledged. So if the partition expects an earlier sequence, it has lost messages.
		// Sequences wrap around, and a difference in the upper half of their range means that it expects a later one.
		lost := (part.attempt.Data.Sequence() - refusal.ExpectedSequence) & math.MaxInt32
		if 0 < lost && lost < math.MaxInt32/2 {
			s.buffer.reportLoss("topic %q partition %d may have lost up to %d acknowledged messages",
				s.router.Topic.Name, p.Partition, lost)
		}
	}
}

// complete passes a batch that has left its window on to the callbacks.
func (s *sender) complete(b *batch, result sequence.Result) {
	p := s.partitions[b.partition]
	p.ResetRetries()
	if result.Outcome != sequence.NotStored {
		p.lastCompleted = max(p.lastCompleted, b.last())
	}
	switch {
	case result.Outcome == sequence.Stored:
		b.offset = result.Offset
	case s.cfg.Transactional:
		// Whatever has become of the batch, its transaction aborts, and nobody will read it.
		b.offset, b.err = -1, errs.WrapNotStored(result.Err)
		s.buffer.close(result.Err)
	case result.Outcome == sequence.Unknown:
		b.offset, b.err = -1, errs.WrapUnknown(result.Err)
	default:
		b.offset, b.err = -1, b.failure(result.Err)
	}
	s.completed.Post(b)
}

// awaitsAnswer reports whether an attempt is in flight whose answer may still come in time to make its outcome certain.
func (p *partitionState) awaitsAnswer(grace time.Duration, now time.Time) bool {
	return p.window.InFlight() && now.Sub(p.heardAt) < grace
}

// failAfterGrace is failAll, unless the partition awaits an answer. It reports whether it does.
func (s *sender) failAfterGrace(p *partitionState, reason error, grace time.Duration, now time.Time) bool {
	if p.awaitsAnswer(grace, now) {
		return true
	}
	s.failAll(p, reason)
	return false
}

// failAll fails all of a partition's messages, since storing only the later ones would break their order.
func (s *sender) failAll(p *partitionState, reason error) {
	// The queue is emptied before any callback can run, so that a message sent in response to this failure is kept.
	queued := s.buffer.takeAll(p.Partition)
	if !p.window.Empty() {
		p.window.FailAll(reason)
	}
	for _, b := range queued {
		s.complete(b, sequence.Result{Outcome: sequence.NotStored, Err: reason})
	}
}
