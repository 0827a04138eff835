package workload

// This file has what tellers and copiers share: the record of a transaction, and the wait for the last ones.

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

const (
	checkingTopic = "checking"
	// savingsTopic is compacted, and each of its messages has its own key. Compaction may thus remove only what has not
	// committed.
	savingsTopic = "savings"
	// CopyTopic has one partition, and is where the copiers write.
	CopyTopic = "statements"

	// transactionTimeout outlasts most faults.
	transactionTimeout = 5 * time.Second
	// One transaction in abortShare is aborted on purpose.
	abortShare = 5
)

// AccountTopics names the topics between whose partitions the tellers move money.
func AccountTopics() []string { return []string{checkingTopic, savingsTopic} }

func transactionTopics() []string { return append(AccountTopics(), CopyTopic) }

// The body of a transaction returns one of these to keep it from committing.
var errAborted, errAbandoned = errors.New("aborted on purpose"), errors.New("abandoned on purpose")

// A transactionRecorder names and records the transactions and messages of one teller or copier. It belongs to one
// goroutine.
type transactionRecorder struct {
	readRecorder
	begun, sent int
	// sentBefore counts the messages of the transactions before the current one.
	sentBefore int
}

func (r *transactionRecorder) begin() { r.begun, r.sentBefore = r.begun+1, r.sent }

// step returns an event of the current transaction.
func (r *transactionRecorder) step(op history.Op) history.Event {
	e := r.event(op)
	e.Transaction = fmt.Sprint(r.actor, "/", r.begun)
	return e
}

// An outgoing is a message of a transaction, with what records its outcome.
type outgoing struct {
	client.Message
	done func(client.Receipt, error)
}

// nextMessage returns a message that adds an amount to an account, or that is a copy of origin.
func (r *transactionRecorder) nextMessage(to account, amount int, origin history.ID) outgoing {
	m := client.Message{
		Topic: to.topic, Partition: to.partition, Offset: -1,
		Key: fmt.Append(nil, r.actor, "#", r.sent), Value: fmt.Appendf(nil, "%s %d %d", r.actor, r.sent, amount),
	}
	r.sent++
	e := withMessage(r.step(history.Send), m)
	e.Origin = origin
	return outgoing{m, func(receipt client.Receipt, err error) {
		if err == nil {
			e.Offset = receipt.Offset
		}
		r.log.Record(e, err)
	}}
}

// amountOf returns the number that follows the id in a message of AccountTopics, or else 0.
func amountOf(m client.Message) int {
	if !slices.Contains(AccountTopics(), m.Topic) {
		return 0
	}
	amount, _ := strconv.Atoi(string(m.Value[bytes.LastIndexByte(m.Value, ' ')+1:]))
	return amount
}

// decide returns the end of the current transaction, whose body has just returned.
func (r *transactionRecorder) decide(bodyErr error) history.Event {
	e := r.step(history.End)
	switch {
	case bodyErr == nil:
		e.Note = history.TryCommit
	case errors.Is(bodyErr, errAbandoned):
		e.Note, e.Outcome = history.Abandon, history.Failed
	default:
		e.Note, e.Outcome = history.Abort, history.Failed
	}
	return e
}

// recordEnd leaves out a transaction that has sent nothing.
func (r *transactionRecorder) recordEnd(end history.Event, err error) {
	if r.sent > r.sentBefore {
		r.log.Record(end, err)
	}
}

// A sendFunc sends messages in a transaction, and waits until each is stored.
type sendFunc func(...outgoing) error

// A quireTransactor is a transactional id that Quire's client holds.
type quireTransactor struct {
	lifetime   context.Context
	transactor *client.Transactor
	// resolver outlasts the transactor's own client.
	resolver *client.Client
}

// newQuireTransactor takes a transactional id through a client. It closes that when the lifetime ends.
func (w *Workload) newQuireTransactor(
	lifetime context.Context, c *client.Client, id string, timeout time.Duration,
) (*quireTransactor, error) {
	context.AfterFunc(lifetime, c.Close)
	transactor, err := c.NewTransactor(lifetime, client.TransactorConfig{ID: id, Timeout: timeout})
	return &quireTransactor{lifetime, transactor, w.admin}, err
}

func (q *quireTransactor) transact(r *transactionRecorder, body func(sendFunc) error) error {
	return q.run(r, func(_ *client.Tx, send sendFunc) error { return body(send) })
}

// run runs and records one transaction, and resolves it if its outcome is unknown.
func (q *quireTransactor) run(r *transactionRecorder, body func(*client.Tx, sendFunc) error) error {
	r.begin()
	var end history.Event
	var id string
	err := q.transactor.Transact(q.lifetime, func(tx *client.Tx) error {
		err := body(tx, func(messages ...outgoing) error {
			id = tx.ID()
			for _, m := range messages {
				if err := tx.SendTo(q.lifetime, m.Topic, m.Partition, m.Message, m.done); err != nil {
					m.done(client.Receipt{}, err)
					return err
				}
			}
			return tx.Flush(q.lifetime)
		})
		end = r.decide(err)
		return err
	})
	if errors.Is(err, client.ErrAborted) {
		end.Outcome = history.Failed
	}
	r.recordEnd(end, err)
	forgotten := errors.Is(err, client.ErrTransactorNotFound)
	if id != "" && errors.Is(err, client.ErrOutcomeUnknown) {
		forgotten = errors.Is(q.resolve(r, id), client.ErrTransactorNotFound) || forgotten
	}
	if forgotten {
		r.log.Record(r.step(history.Forgotten), nil)
	}
	return err
}

var errNotCommitted = errors.New("it has not committed")

func (q *quireTransactor) resolve(r *transactionRecorder, id string) error {
	e := r.step(history.Resolve)
	committed, err := q.resolver.ResolveTransaction(context.WithoutCancel(q.lifetime), id)
	if err == nil && !committed {
		e.Outcome, err = history.Failed, errNotCommitted
	}
	r.log.Record(e, err)
	return err
}

// startTransactions starts the tellers, the copiers and Kafka's reader, which each run until their context ends.
func (w *Workload) startTransactions(writing, copying, reading context.Context) {
	for i, name := range Tellers() {
		t := w.newTeller(name)
		w.tellers = append(w.tellers, t)
		w.writing.Go(func() { t.run(writing, 2*(i+int(w.cfg.Seed%3))) })
	}
	for _, group := range []string{Copiers, KafkaCopiers} {
		for slot := range membersPerGroup {
			random := w.random(fmt.Sprint(group, slot))
			w.copying.Go(func() { w.runMembers(copying, group, slot, random) })
		}
	}
	w.reading.Go(func() { w.runKafkaReader(reading) })
}

// finishTransactions is called once the tellers have stopped. It ends each partition with a probe, which is in no
// transaction and so is read only when every transaction before it has ended.
func (w *Workload) finishTransactions(ctx context.Context) {
	err := w.awaitProbes(ctx, AccountTopics(), []string{Copiers, KafkaCopiers})
	w.stopCopying()
	w.copying.Wait()
	if err == nil {
		_ = w.awaitProbes(ctx, []string{CopyTopic}, nil) // The history has the outcome.
	}
}

// awaitProbes ends each partition of some topics with a probe. It waits until the readers of both protocols have those,
// and each of some groups has committed its copies of them.
func (w *Workload) awaitProbes(ctx context.Context, topics, groups []string) error {
	since := len(w.log.Events())
	for _, topic := range topics {
		what := "every partition of " + topic + " takes a write"
		if err := w.log.Await(ctx, w.cfg.Patience, what, w.newProbe(topic)); err != nil {
			return err
		}
	}
	// A probe is wanted by a reader or a group.
	type want struct {
		by    string
		probe history.ID
	}
	wanted := make(map[want]bool)
	for _, e := range w.log.Events()[since:] {
		if e.Op == history.Write && e.Outcome == history.Succeeded && slices.Contains(topics, e.Topic) {
			for _, by := range append([]string{liveReader, history.KafkaReader}, groups...) {
				wanted[want{by, e.ID}] = true
			}
		}
	}
	what := fmt.Sprint("the readers and copiers are at the end of ", topics)
	return w.log.Await(ctx, w.cfg.Patience, what, func(context.Context) error {
		events, copies := w.log.Events()[since:], make(map[history.ID]want)
		for _, e := range events {
			if e.Op == history.Send {
				copies[e.ID] = want{e.Group, e.Origin}
			}
		}
		for _, e := range events {
			if e.Op == history.Read {
				delete(wanted, want{e.Actor, e.ID})
				delete(wanted, copies[e.ID])
			}
		}
		if len(wanted) > 0 {
			return fmt.Errorf("these probes are missing: %v", slices.Collect(maps.Keys(wanted)))
		}
		return nil
	})
}
