package workload

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/backoff"
)

// Copiers and KafkaCopiers are groups that each copy AccountTopics to CopyTopic, and move their cursors in the same
// transactions.
const (
	Copiers      = "quire-copiers"
	KafkaCopiers = "kafka-copiers"
)

// copyInterval is the pause between a copier's transactions, in which its next messages gather.
const copyInterval = 250 * time.Millisecond

// A copier is one member of either group, and belongs to one goroutine.
type copier struct {
	transactionRecorder
	// id is the transactional id, which it takes from the member before it.
	id string
}

func newCopier(r readRecorder) *copier {
	id, _, _ := strings.Cut(r.actor, ".")
	return &copier{transactionRecorder{readRecorder: r}, id}
}

func (c *copier) copyOf(m client.Message) outgoing {
	return c.nextMessage(account{topic: CopyTopic}, 0, identify(m.Value))
}

// sendCopies is the rest of a transaction's body.
func (c *copier) sendCopies(send sendFunc, copies []outgoing) error {
	if err := send(copies...); err != nil {
		return err
	}
	if c.begun%abortShare == 2 {
		return errAborted
	}
	return nil
}

// runCopier is runMember for Copiers. A member that vanishes does so at any point of a transaction.
func (w *Workload) runCopier(ctx context.Context, r readRecorder, stay time.Duration, vanish bool) {
	ctx, cancel := w.staying(ctx, stay)
	defer cancel()
	lifetime, disconnect := context.WithCancel(w.lifetime)
	defer disconnect()
	if vanish {
		context.AfterFunc(ctx, disconnect)
	}
	c := newCopier(r)
	connection, err := w.newClient(memberTimeout)
	if err != nil {
		return
	}
	q, err := w.newQuireTransactor(lifetime, connection, c.id, transactionTimeout)
	if err != nil {
		return
	}
	consumer, err := connection.NewConsumer(ctx, client.ConsumerConfig{
		Group: r.group, Topics: AccountTopics(), SessionTimeout: sessionTimeout, Commit: client.CommitInTransaction,
	})
	if err != nil {
		return
	}
	defer func() { _ = consumer.Close() }() // It has nothing to commit.
	for more := true; more; more = backoff.Sleep(ctx, copyInterval) {
		err := q.run(&c.transactionRecorder, func(tx *client.Tx, send sendFunc) error {
			var copies []outgoing
			for m, err := range tx.Receive(ctx, consumer) {
				if _, fatal := c.observe(ctx, m, err); fatal != nil {
					return fatal
				}
				if err == nil {
					copies = append(copies, c.copyOf(m))
				}
			}
			return c.sendCopies(send, copies)
		})
		if errors.Is(err, client.ErrFenced) {
			return
		}
	}
}
