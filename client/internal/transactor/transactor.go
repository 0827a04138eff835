// Package transactor runs transactions. A transaction sends through ordinary producers (package producer), which last
// from one to the next, and receives through claims on consumers (package consumer).
//
// The invariants: a commit is sent only once every message of the transaction is stored; a transaction is reported as
// aborted only if no commit of it can take effect; a transaction begins only once the cluster has ended the one before
// it; and a transactor that has been fenced never takes its id back.
package transactor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/quire-mq/quire/client/internal/conn"
	"github.com/quire-mq/quire/client/internal/consumer"
	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/client/internal/producer"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

const (
	// abortGrace is how long an abort goes on once its caller's context has ended. A transaction that is left open holds
	// readers up until its timeout.
	abortGrace = 2 * conn.StallTimeout
	// producerIdle is how long a topic's producer is kept while transactions do not use it.
	producerIdle = time.Minute
	// defaultLinger lets batches fill, although each transaction begins with an empty buffer. It delays no commit, since
	// a flush ends it, and nobody can read the messages before the commit.
	defaultLinger = 20 * time.Millisecond
)

var (
	errClosed   = errs.New(errs.Closed, "transactor is closed")
	errPanicked = errors.New("its function did not return")
)

// Config is client.TransactorConfig, checked.
type Config struct {
	// ID is empty if the broker is to make one up, and Timeout is 0 for the broker's default.
	ID       string
	Timeout  time.Duration
	Producer producer.Config
}

// A Transactor runs the transactions of one transactional id, one at a time.
type Transactor struct {
	pool *Pool
	cfg  Config
	// turn holds a value while Run or Close is running. That call owns the fields below, and lends producers to its Tx.
	turn chan struct{}

	// current names the next transaction, or the last while unended is set. It is nil if the id must be taken.
	current *brokerapi.Transactor
	// unended is set while the cluster may have the last transaction open. inDoubt is set if that may have committed.
	unended, inDoubt bool
	// fatal is set once the transactor is fenced or closed.
	fatal     error
	producers map[string]*topicProducer
}

type topicProducer struct {
	*producer.Producer
	// usedBy is the last transaction that sent with it, which began at usedAt.
	usedBy *Tx
	usedAt time.Time
}

func (p *Pool) newTransactor(cfg Config) *Transactor {
	cfg.Producer.Transactional = true
	cfg.Producer.Linger = cmp.Or(cfg.Producer.Linger, defaultLinger)
	return &Transactor{pool: p, cfg: cfg, turn: make(chan struct{}, 1), producers: make(map[string]*topicProducer)}
}

// Run calls f in a transaction, and commits that if f returns nil.
func (t *Transactor) Run(ctx context.Context, f func(*Tx) error) (err error) {
	select {
	case t.turn <- struct{}{}:
		defer func() { <-t.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := t.prepare(ctx); err != nil {
		return err
	}
	tx := &Tx{transactor: t, name: t.current, began: time.Now(), claims: make(map[*consumer.Consumer]*consumer.Claim)}
	reason := errPanicked
	defer func() { err = t.finish(ctx, tx, reason) }()
	reason = f(tx)
	return nil
}

// prepare ends the last transaction if that is still to do, and takes the id if the transactor does not have it.
func (t *Transactor) prepare(ctx context.Context) error {
	if err := cmp.Or(t.fatal, ctx.Err()); err != nil {
		return err
	}
	if t.unended {
		last, wasInDoubt := t.current, t.inDoubt
		outcome, err := t.end(ctx, false, nil)
		if t.unended {
			return fmt.Errorf("cannot end the earlier transaction %s: %w", formatID(last), err)
		}
		if wasInDoubt && err == nil {
			t.pool.remember(formatID(last), outcome.Committed)
		}
	}
	if t.fatal != nil || t.current != nil {
		return t.fatal
	}
	request := &brokerapi.InitTransactorRequest{
		ID: t.cfg.ID, TimeoutMs: int32(t.cfg.Timeout.Milliseconds()), Nonce: conn.NewID(),
	}
	return t.pool.client.Call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) (err error) {
		t.current, err = b.InitTransactor(ctx, request)
		return err
	})
}

// finish commits a transaction, unless there is a reason to abort it, and tells its consumers the outcome.
func (t *Transactor) finish(ctx context.Context, tx *Tx, reason error) error {
	tx.close()
	if reason == nil {
		tx.calls.Wait()
		reason = cmp.Or(tx.flush(ctx), ctx.Err())
	}
	if reason != nil {
		t.stopProducers(func(p *topicProducer) bool { return p.usedBy == tx })
		tx.calls.Wait()
	}
	t.stopProducers(func(p *topicProducer) bool { return tx.began.Sub(p.usedAt) > producerIdle })

	err := t.decide(ctx, tx, reason)
	endClaim := (*consumer.Claim).Abort
	switch {
	case err == nil:
		endClaim = (*consumer.Claim).Commit
	case errors.Is(err, errs.OutcomeUnknown), errors.Is(err, errs.NotHeld):
		endClaim = (*consumer.Claim).Release
	}
	for _, claim := range tx.claims {
		endClaim(claim)
	}
	return err
}

// decide has the cluster end a transaction. Its error matches either Aborted or OutcomeUnknown.
func (t *Transactor) decide(ctx context.Context, tx *Tx, reason error) error {
	cursors := tx.cursors()
	// The next transaction can have the same name if nobody has heard of this one.
	t.unended = len(tx.producers) > 0 || tx.named || reason == nil && len(cursors) > 0
	t.inDoubt = false
	if reason == nil && !t.unended {
		return nil
	}
	if reason == nil {
		outcome, err := t.end(ctx, true, cursors)
		switch {
		case err != nil:
			reason = err
		case outcome.Committed:
			return nil
		default:
			return errs.WrapAborted(errs.Translate(outcome.Reason))
		}
	}
	if t.unended {
		// If a commit has gone unanswered, this finds out what became of it.
		ctx, cancel := t.abortContext(ctx)
		defer cancel()
		if outcome, err := t.end(ctx, false, nil); err == nil && outcome.Committed {
			return nil
		}
	}
	if t.inDoubt {
		return errs.WrapUnknown(fmt.Errorf("transaction %s may have committed: %w", formatID(tx.name), reason))
	}
	return errs.WrapAborted(reason)
}

// abortContext returns a context that outlasts ctx by abortGrace, but no longer than the last calls of a Close may.
func (t *Transactor) abortContext(ctx context.Context) (context.Context, context.CancelFunc) {
	bounded, cancel := conn.WithTimeout(context.WithoutCancel(ctx), t.pool.client.CloseTimeout())
	stop := context.AfterFunc(ctx, func() { time.AfterFunc(abortGrace, cancel) })
	return bounded, func() {
		stop()
		cancel()
	}
}

// end asks the cluster to end the current transaction, and moves on to the next if the answer allows.
func (t *Transactor) end(
	ctx context.Context, commit bool, cursors []*brokerapi.GroupCommits,
) (outcome *brokerapi.TransactionOutcome, _ error) {
	request := &brokerapi.EndTransactionRequest{Transactor: t.current, Commit: commit, Cursors: cursors}
	err := t.pool.client.Call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) (err error) {
		outcome, err = b.EndTransaction(ctx, request)
		t.inDoubt = t.inDoubt || commit && errs.InDoubt(err)
		return err
	})
	fenced := errors.Is(err, errs.Fenced)
	switch {
	case err == nil:
		t.current, t.inDoubt, fenced = outcome.Following, false, outcome.Following == nil
	case fenced || errors.Is(err, errs.TransactorNotFound):
		t.current = nil
	default:
		return nil, err
	}
	t.unended = false
	if fenced && t.cfg.ID != "" {
		t.fatal = errs.New(errs.Fenced, "another producer has taken transactional id %q", t.cfg.ID)
	}
	return outcome, err
}

func (t *Transactor) stopProducers(selects func(*topicProducer) bool) {
	for topic, p := range t.producers {
		if selects(p) {
			p.Stop()
			delete(t.producers, topic)
		}
	}
}

// Close waits for a transaction that is running, and stops the producers.
func (t *Transactor) Close() {
	t.turn <- struct{}{}
	defer func() { <-t.turn }()
	t.fatal = errClosed
	t.stopProducers(func(*topicProducer) bool { return true })
}
