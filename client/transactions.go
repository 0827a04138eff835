package client

import (
	"context"
	"errors"
	"io"
	"iter"
	"time"

	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/client/internal/fetch"
	"github.com/quire-mq/quire/client/internal/producer"
	"github.com/quire-mq/quire/client/internal/transactor"
	"github.com/quire-mq/quire/internal/limits"
)

// receivePeriod is how long Tx.Receive goes on while messages are ready. A commit costs a few milliseconds, and readers
// see nothing before it.
const receivePeriod = 100 * time.Millisecond

// Transact calls f in a transaction. If f returns nil, all the messages that it has sent become readable, and the
// cursors move past all those that it has received. Otherwise, or if f panics, neither happens.
//
// It returns nil once the transaction has committed. Once f has been called, any error matches exactly one of these,
// as well as its reason:
//   - ErrAborted: nothing has happened, and the transaction may be run again.
//   - ErrOutcomeUnknown: a commit went unanswered. Give Tx.ID to ResolveTransaction to learn what became of it.
//
// Transact calls f at most once. It is safe for concurrent use, and each call is a transaction of its own. It uses the
// defaults of TransactorConfig, and keeps its ids and connections for later calls.
func (c *Client) Transact(ctx context.Context, f func(tx *Tx) error) error {
	return c.transactors.Run(ctx, func(inner *transactor.Tx) error { return f(&Tx{inner: inner}) })
}

// ResolveTransaction reports whether the transaction that had a Tx.ID has committed. If that is still open, it aborts
// it, so the answer is final. Any process may call it, with a token that may use the transactional id.
//
// The cluster keeps an outcome until a later transaction of the same transactional id commits. After that the error
// matches ErrOutcomeUnknown and ErrTransactorNotFound, unless it was this client that reported the outcome as unknown.
func (c *Client) ResolveTransaction(ctx context.Context, id string) (committed bool, err error) {
	return c.transactors.Resolve(ctx, id)
}

// TransactorConfig names and tunes a transactor. The zero value is what Client.Transact uses.
type TransactorConfig struct {
	// ID is the transactional id, named as groups are. Taking it fences the transactor that had it, and aborts that one's
	// open transaction, so a process that restarts under the same id frees its readers at once. A token needs the right
	// to produce on the id, as if it were a topic. The default is a new id, which needs no such right.
	ID string
	// Timeout is how long a transaction may be open, from its first message, before the cluster aborts it. The default is
	// a minute, and the most is 15.
	Timeout time.Duration
	// Producer tunes the sending to each topic. Acks must be AcksQuorum or AcksAll, and AllowDuplicates must be false.
	// Linger defaults to 20 ms here. Neither Tx.Flush nor a commit waits for it.
	Producer ProducerConfig
}

func (cfg TransactorConfig) check() error {
	if err := errs.CheckName("transactor", cfg.ID); err != nil && cfg.ID != "" {
		return err
	}
	switch {
	case cfg.Timeout != 0 && (cfg.Timeout < time.Millisecond || cfg.Timeout > limits.TransactionTimeout):
		return errs.New(ErrInvalid, "a transaction's timeout must be from 1ms to %v; got %v",
			limits.TransactionTimeout, cfg.Timeout)
	case cfg.Producer.Acks == AcksNone || cfg.Producer.Acks == AcksOne:
		return errs.New(ErrInvalid, "a transaction's messages need acks from a quorum or from all")
	case cfg.Producer.AllowDuplicates:
		return errs.New(ErrInvalid, "a transaction cannot allow duplicates")
	}
	return cfg.Producer.check()
}

// A Transactor runs transactions under one transactional id. It is safe for concurrent use, and runs one at a time.
type Transactor struct {
	inner       *transactor.Transactor
	partitioner func(Message, int) int
}

// NewTransactor takes a transactional id, and fences the transactor that had it. ctx bounds only this call.
func (c *Client) NewTransactor(ctx context.Context, cfg TransactorConfig) (*Transactor, error) {
	if err := cfg.check(); err != nil {
		return nil, err
	}
	settings := transactor.Config{ID: cfg.ID, Timeout: cfg.Timeout, Producer: cfg.Producer.settings()}
	inner, err := c.transactors.New(ctx, settings)
	if err != nil {
		return nil, err
	}
	return &Transactor{inner, cfg.Producer.Partitioner}, nil
}

// Transact is Client.Transact under the transactor's id. If the last transaction's outcome was unknown, it first
// resolves that, and fails without calling f if it cannot. Once another transactor has the id, it fails with ErrFenced.
func (t *Transactor) Transact(ctx context.Context, f func(tx *Tx) error) error {
	return t.inner.Run(ctx, func(inner *transactor.Tx) error { return f(&Tx{inner, t.partitioner}) })
}

// Process calls handle with each of a consumer's messages, in transactions of up to 100 ms. What handle sends through
// tx becomes readable exactly once, whatever fails. handle itself may be called again for the same message. The
// consumer must have CommitInTransaction.
//
// Process goes on after a transaction that lost a partition to a rebalance, or whose outcome was unknown. It returns
// nil at the end that UntilEnd set, and otherwise the first error from handle, Tx.Receive or Transact. It may then be
// called again, and the messages of the transaction that failed come again.
func (t *Transactor) Process(ctx context.Context, from *Consumer, handle func(tx *Tx, m Message) error) error {
	for {
		var received, handled error
		err := t.Transact(ctx, func(tx *Tx) error {
			for m, err := range tx.Receive(ctx, from) {
				if received = err; received != nil {
					return nil // Only the first message can fail, so the transaction is empty.
				}
				if handled = handle(tx, m); handled != nil {
					return handled
				}
			}
			return nil
		})
		passing := errors.Is(err, ErrNotHeld) || errors.Is(err, ErrOutcomeUnknown) || errors.Is(err, ErrTransactorNotFound)
		switch {
		case received == io.EOF: //nolint:errorlint // a callback's error that wraps it is not the end
			return nil
		case received != nil:
			return received
		case err != nil && (handled != nil || !passing):
			return err
		}
	}
}

// Close waits for a transaction that is running, and closes the transactor's connections. It may be called more than
// once, but not from a transaction.
func (t *Transactor) Close() { t.inner.Close() }

// A Tx is one transaction. It is safe for concurrent use until its function returns, and then fails with ErrClosed.
type Tx struct {
	inner       *transactor.Tx
	partitioner func(Message, int) int
}

// ID names the transaction for Client.ResolveTransaction. To resolve it after a crash, save the id before the function
// returns.
func (tx *Tx) ID() string { return tx.inner.ID() }

// Send adds a message for a topic to the transaction. It returns without waiting, as Producer.SendAsync does, and the
// commit waits for every message. If any fails, the transaction aborts, even if the error is ignored.
//
// done may be nil. Otherwise it is called as for SendAsync, before Transact returns. Its receipt says where the message
// will be read if the transaction commits.
func (tx *Tx) Send(ctx context.Context, topic string, m Message, done func(Receipt, error)) error {
	return tx.send(ctx, topic, producer.Destination{}, &m, done)
}

// SendTo is Send to a chosen partition, whatever the message's key.
func (tx *Tx) SendTo(ctx context.Context, topic string, partition int, m Message, done func(Receipt, error)) error {
	return tx.send(ctx, topic, producer.Destination{Partition: partition, Pinned: true}, &m, done)
}

func (tx *Tx) send(ctx context.Context, topic string, to producer.Destination, m *Message, done callback) error {
	return tx.inner.Send(ctx, topic, func(inner *producer.Producer) error {
		p := Producer{inner, tx.partitioner}
		return p.send(ctx, to, m, done)
	})
}

// Flush waits until the messages sent so far have their receipts. They are not yet readable. If it fails, the
// transaction aborts. A commit needs no Flush.
func (tx *Tx) Flush(ctx context.Context) error { return tx.inner.Flush(ctx) }

// Receive yields messages from a consumer that has CommitInTransaction. The group's cursors move past each message that
// it has yielded if the transaction commits, and otherwise those messages come again. The loop may break at any point.
//
// It waits for the transaction's first message from the consumer, and ends after any error that Consumer.Next would
// return, io.EOF and a *Gap included. After the first message it never waits: it ends when no more is ready, when the
// group rebalances, or after 100 ms. Receive before you send, since the transaction's timeout runs from the first send.
//
// A consumer serves one transaction at a time. If it has lost a partition meanwhile, the commit aborts with ErrNotHeld.
func (tx *Tx) Receive(ctx context.Context, from *Consumer) iter.Seq2[Message, error] {
	return func(yield func(Message, error) bool) {
		if !from.transactional {
			yield(Message{}, errs.New(ErrInvalid, "a transaction can receive only from a consumer with CommitInTransaction"))
			return
		}
		var item fetch.Item
		for until := (time.Time{}); until.IsZero() || time.Now().Before(until); {
			ok, err := tx.inner.Receive(ctx, from.inner, &item)
			if !ok && err == nil {
				return
			}
			if until.IsZero() {
				until = time.Now().Add(receivePeriod)
			}
			var m Message
			if err == nil {
				m, err = messageFrom(&item)
			}
			if !yield(m, err) || err != nil {
				return
			}
		}
	}
}
