package workload

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/chaos/internal/history"
	"github.com/quire-mq/quire/internal/backoff"
)

func transactionalOptions(id string, timeout time.Duration) []kgo.Opt {
	return []kgo.Opt{
		kgo.TransactionalID(id), kgo.TransactionTimeout(timeout), kgo.ProduceRequestTimeout(kafkaTimeout),
		kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ProducerLinger(0),
	}
}

func readCommittedOptions(topics []string) []kgo.Opt {
	return []kgo.Opt{
		kgo.ConsumeTopics(topics...), kgo.FetchIsolationLevel(kgo.ReadCommitted()), kgo.FetchMaxWait(kafkaFetchWait),
	}
}

// takeFranzID has a client take its transactional id. It closes the client when the lifetime ends, which fails the
// messages that are under way.
func takeFranzID(lifetime context.Context, c *kgo.Client) error {
	context.AfterFunc(lifetime, c.Close)
	ctx, cancel := context.WithTimeout(lifetime, memberTimeout)
	defer cancel()
	_, _, err := c.ProducerID(ctx)
	return err
}

// franzSend returns the sendFunc of a client that is in a transaction.
func franzSend(lifetime context.Context, c *kgo.Client) sendFunc {
	return func(messages ...outgoing) error {
		outcomes := make(chan error, len(messages))
		for _, m := range messages {
			record := &kgo.Record{Topic: m.Topic, Partition: int32(m.Partition), Key: m.Key, Value: m.Value}
			c.Produce(lifetime, record, func(r *kgo.Record, err error) {
				m.done(client.Receipt{Offset: r.Offset}, err)
				outcomes <- err
			})
		}
		var first error
		for range messages {
			first = cmp.Or(first, <-outcomes)
		}
		return first
	}
}

// saysAborted reports whether a Kafka client takes an answer to its commit to mean that it may run the transaction again.
func saysAborted(err error) bool {
	return errors.Is(err, kerr.TransactionAbortable) || errors.Is(err, kerr.UnknownProducerID)
}

// A franzTransactor is a transactional id that franz-go holds.
type franzTransactor struct {
	workload *Workload
	lifetime context.Context
	client   *kgo.Client
	id       string
	versions kgo.Opt
}

// newFranzTransactor takes a transactional id. An old client has the requests of Kafka 3.6, and keeps its epoch.
func (w *Workload) newFranzTransactor(
	lifetime context.Context, id string, timeout time.Duration, old bool,
) (_ transactor, err error) {
	f := &franzTransactor{workload: w, lifetime: lifetime, id: id, versions: kgo.MaxVersions(kversion.Stable())}
	if old {
		f.versions = kgo.MaxVersions(kversion.V3_6_0())
	}
	f.client, err = w.newFranzClient(lifetime, id, append(transactionalOptions(id, timeout), f.versions)...)
	if err != nil {
		return nil, err
	}
	return f, takeFranzID(lifetime, f.client)
}

// transact does not abort after a send has failed. That message may still be on its way, and an old client's would then
// join its next transaction.
func (f *franzTransactor) transact(r *transactionRecorder, body func(sendFunc) error) error {
	r.begin()
	if err := f.client.BeginTransaction(); err != nil {
		return err
	}
	producer, epoch, err := f.client.ProducerID(f.lifetime)
	if err != nil {
		return err
	}
	err = body(franzSend(f.lifetime, f.client))
	end := r.decide(err)
	ctx, cancel := context.WithTimeout(f.lifetime, memberTimeout)
	defer cancel()
	if err != nil {
		r.recordEnd(end, err)
		if errors.Is(err, errAborted) {
			err = cmp.Or(f.client.EndTransaction(ctx, kgo.TryAbort), err)
		}
		return err
	}
	if err = f.client.EndTransaction(ctx, kgo.TryCommit); saysAborted(err) {
		end.Outcome = history.Failed
	}
	r.recordEnd(end, err)
	if err != nil && !saysAborted(err) && !errors.Is(err, kerr.ProducerFenced) {
		f.resolve(r, producer, epoch)
	}
	return err
}

// resolve sends a commit again, through another client. Kafka's protocol has no other way to ask for its outcome.
func (f *franzTransactor) resolve(r *transactionRecorder, producer int64, epoch int16) {
	w, e := f.workload, r.step(history.Resolve)
	c, err := w.newFranzClient(w.lifetime, f.id, f.versions)
	if err == nil {
		defer c.Close()
		request := &kmsg.EndTxnRequest{TransactionalID: f.id, ProducerID: producer, ProducerEpoch: epoch, Commit: true}
		var response *kmsg.EndTxnResponse
		if response, err = request.RequestWith(w.lifetime, c); err == nil {
			err = kerr.ErrorForCode(response.ErrorCode)
		}
	}
	if saysAborted(err) {
		e.Outcome = history.Failed
	}
	r.log.Record(e, err)
}

// runKafkaReader follows the topics of transactions from their starts, until ctx ends.
func (w *Workload) runKafkaReader(ctx context.Context) {
	r := readRecorder{log: w.log, actor: history.KafkaReader}
	e := r.event(history.Open)
	c, err := w.newFranzClient(ctx, r.actor, readCommittedOptions(transactionTopics())...)
	w.log.Record(e, err)
	if err != nil {
		return
	}
	defer c.Close()
	for ctx.Err() == nil {
		r.pollFranz(ctx, c)
	}
}

// runKafkaCopier is runCopier for KafkaCopiers. A member stops at any error, as the library requires.
func (w *Workload) runKafkaCopier(ctx context.Context, r readRecorder, stay time.Duration, vanish bool) {
	ctx, cancel := w.staying(ctx, stay)
	defer cancel()
	lifetime, disconnect := context.WithCancel(w.lifetime)
	defer disconnect()
	grace := memberTimeout
	if vanish {
		grace = 0
	}
	context.AfterFunc(ctx, func() { time.AfterFunc(grace, disconnect) })
	c := newCopier(r)
	session, err := kgo.NewGroupTransactSession(slices.Concat(w.franzOptions(lifetime, r.actor),
		franzGroupOptions(r.group), transactionalOptions(c.id, transactionTimeout), readCommittedOptions(AccountTopics()),
	)...)
	if err != nil || takeFranzID(lifetime, session.Client()) != nil {
		return
	}
	for more := true; more; more = backoff.Sleep(ctx, copyInterval) {
		if c.copyWithFranz(lifetime, session, r.pollFranz(ctx, session.Client())) != nil {
			return
		}
	}
	_ = session.Client().LeaveGroupContext(lifetime) // If that fails, its session expires.
}

// copyWithFranz copies messages in one transaction. It returns nil if the member can go on.
func (c *copier) copyWithFranz(lifetime context.Context, s *kgo.GroupTransactSession, messages []client.Message) error {
	if len(messages) == 0 {
		return nil
	}
	c.begin()
	if err := s.Begin(); err != nil {
		return err
	}
	var copies []outgoing
	for _, m := range messages {
		copies = append(copies, c.copyOf(m))
	}
	err := c.sendCopies(franzSend(lifetime, s.Client()), copies)
	end := c.decide(err)
	if err != nil && !errors.Is(err, errAborted) {
		c.recordEnd(end, err)
		return err
	}
	committed, err := s.End(lifetime, err == nil)
	if err == nil && !committed {
		end.Outcome = history.Failed
		c.recordEnd(end, errNotCommitted)
		return nil
	}
	c.recordEnd(end, err)
	return err
}
