package client_test

import (
	"context"
	"errors"
	"io"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

const output = "results"

var errChangedMind = errors.New("changed my mind")

func (f *fixture) transactor(c *client.Client, cfg client.TransactorConfig) *client.Transactor {
	f.t.Helper()
	transactor, err := c.NewTransactor(f.ctx, cfg)
	f.check(err)
	f.t.Cleanup(transactor.Close)
	return transactor
}

// sending returns a transaction's function that stores values in partition 0, and then returns what then does.
func (f *fixture) sending(then func(*client.Tx) error, values ...string) func(*client.Tx) error {
	return func(tx *client.Tx) error {
		for _, value := range values {
			if err := tx.SendTo(f.ctx, topic, 0, text(value), nil); err != nil {
				return err
			}
		}
		if err := tx.Flush(f.ctx); err != nil {
			return err
		}
		return then(tx)
	}
}

func commit(*client.Tx) error { return nil }
func abort(*client.Tx) error  { return errChangedMind }

func (f *fixture) results() []client.Message {
	f.t.Helper()
	return f.drain(f.reader(f.client, client.ReaderConfig{Topics: []string{output}, UntilEnd: true}))
}

func (f *fixture) openTransaction() *client.OpenTransaction {
	f.t.Helper()
	d, err := f.client.DescribeTopic(f.ctx, topic)
	f.check(err)
	return d.Partitions[0].OpenTransaction
}

func (f *fixture) copying(tx *client.Tx, m client.Message) error {
	return tx.Send(f.ctx, output, m, nil)
}

var inTransactions = client.ConsumerConfig{Commit: client.CommitInTransaction}

func TestATransactionsMessagesAreReadTogetherOrNotAtAll(t *testing.T) {
	f := setUp(t, 2)
	f.create(output, client.TopicSettings{})
	var receipt client.Receipt
	var ended *client.Tx
	f.check(f.client.Transact(f.ctx, func(tx *client.Tx) error {
		ended = tx
		f.check(tx.SendTo(f.ctx, topic, 0, text("a"), nil))
		f.check(tx.Send(f.ctx, output, text("b"), func(r client.Receipt, _ error) { receipt = r }))
		f.check(tx.Flush(f.ctx))
		f.wantValues(append(f.stored(), f.results()...))
		if open := f.openTransaction(); open == nil || open.FirstOffset != 0 || open.Timeout != time.Minute {
			t.Errorf("the open transaction is %+v", open)
		}
		return nil
	}))
	f.wantValues(f.results(), "b")
	if m := f.results()[0]; receipt != (client.Receipt{Partition: m.Partition, Offset: m.Offset}) {
		t.Errorf("the receipt is %+v for %+v", receipt, m)
	}
	wantError(t, ended.Send(f.ctx, topic, text("late"), nil), client.ErrNotStored, client.ErrClosed)

	wantError(t, f.client.Transact(f.ctx, f.sending(abort, "failed")), client.ErrAborted, errChangedMind)
	func() {
		defer func() {
			if recover() == nil {
				t.Error("the panic was swallowed")
			}
		}()
		_ = f.client.Transact(f.ctx, f.sending(func(*client.Tx) error { panic("oops") }, "panicked"))
	}()
	ctx, cancel := context.WithCancel(f.ctx)
	err := f.client.Transact(ctx, f.sending(func(*client.Tx) error { cancel(); return nil }, "cancelled"))
	wantError(t, err, client.ErrAborted, context.Canceled)

	f.create("buffered", client.TopicSettings{Durability: client.DurabilityBuffered})
	for to, reason := range map[string]error{"missing": client.ErrTopicNotFound, "buffered": client.ErrInvalid} {
		err = f.client.Transact(f.ctx, f.sending(func(tx *client.Tx) error {
			_ = tx.Send(f.ctx, to, text("refused"), nil)
			return nil
		}, "beside a failure"))
		wantError(t, err, client.ErrAborted, client.ErrNotStored, reason)
	}

	f.check(f.client.Transact(f.ctx, f.sending(commit, "c")))
	wantError(t, f.client.Transact(f.ctx, f.sending(abort, "last")), client.ErrAborted)
	f.wantValues(f.stored(), "a", "c")
	f.wantValues(f.drain(f.reader(f.client, client.ReaderConfig{From: client.BeforeEnd(1), UntilEnd: true})), "c")
	f.wantValues(f.rest(client.ConsumerConfig{}), "a", "c")
	if lag := f.describeGroup().Partitions[0].Lag; lag != 0 {
		t.Errorf("the lag is %d", lag)
	}

	_, err = f.client.CreateQueue(f.ctx, "jobs", client.QueueSettings{Topic: topic})
	f.check(err)
	var jobs recorder[client.Message]
	ctx, cancel = context.WithCancel(f.ctx)
	var worker sync.WaitGroup
	defer worker.Wait()
	defer cancel()
	worker.Go(func() {
		_ = f.client.Work(ctx, "jobs", client.WorkerConfig{Concurrency: 1}, func(_ context.Context, job client.Job) error {
			jobs.add(job.Message)
			return nil
		})
	})
	f.check(f.client.Transact(f.ctx, f.sending(commit, "d")))
	f.wantValues(f.awaitMessages(&jobs, 3), "a", "c", "d")
}

func TestTransactionsReuseTheirIDAndRetryWithoutDuplicates(t *testing.T) {
	f := setUp(t, 1)
	c := f.connect(client.Config{})
	var calls recorder[string]
	lost := make(map[string]bool)
	f.setTap(func(fr *frame) {
		if fr.isCall("initTransactor") || fr.isCall("issueProducer") {
			calls.add(fr.method)
		}
		if (fr.isReply("produce") || fr.isReply("endTransaction")) && !lost[fr.method] {
			fr.cut, lost[fr.method] = true, true
		}
	})
	for _, value := range numbers(0, 5) {
		f.check(c.Transact(f.ctx, f.sending(commit, value)))
	}
	f.wantValues(f.stored(), numbers(0, 5)...)
	f.wantEvents(&calls, "initTransactor", "issueProducer")
}

func TestAFencedTransactorNeverTakesItsIDBack(t *testing.T) {
	f := setUp(t, 1)
	cfg := client.TransactorConfig{ID: "copier"}
	old := f.transactor(f.client, cfg)
	var successor *client.Transactor
	err := old.Transact(f.ctx, f.sending(func(*client.Tx) error {
		successor = f.transactor(f.client, cfg)
		return successor.Transact(f.ctx, f.sending(commit, "a"))
	}, "fenced"))
	wantError(t, err, client.ErrAborted, client.ErrFenced)
	wantError(t, old.Transact(f.ctx, f.sending(commit, "again")), client.ErrFenced)
	f.check(successor.Transact(f.ctx, f.sending(commit, "b")))

	f.transactor(f.client, cfg)
	wantError(t, successor.Transact(f.ctx, f.sending(commit, "idle")), client.ErrAborted, client.ErrNotStored, client.ErrFenced)
	f.wantValues(f.stored(), "a", "b")
}

func TestATransactorGoesOnAfterATimeoutOrAForgottenID(t *testing.T) {
	f := setUp(t, 1)
	transactor := f.transactor(f.connect(client.Config{}), client.TransactorConfig{ID: "slow", Timeout: time.Second})
	err := transactor.Transact(f.ctx, f.sending(func(*client.Tx) error {
		f.until("the timeout", func() bool { return f.openTransaction() == nil })
		return nil
	}, "expired"))
	wantError(t, err, client.ErrAborted, client.ErrTransactionExpired)

	f.setTap(func(fr *frame) {
		if args := new(brokerapi.BrokerEndTransactionArgs); fr.isCall("endTransaction") {
			fr.edit(args, func() { args.Request.Transactor.ID = "unheard of" })
		}
	})
	err = transactor.Transact(f.ctx, func(tx *client.Tx) error { return tx.Send(f.ctx, topic, text("forgotten"), nil) })
	wantError(t, err, client.ErrAborted, client.ErrTransactorNotFound)
	f.heal()
	f.check(transactor.Transact(f.ctx, f.sending(commit, "a")))
	f.wantValues(f.stored(), "a")
}

func TestAnUnknownOutcomeIsResolvedAndRepeatsNoMessage(t *testing.T) {
	for name, committed := range map[string]bool{"the reply is lost": true, "the call is lost": false} {
		t.Run(name, func(t *testing.T) {
			f := setUp(t, 1)
			f.create(output, client.TopicSettings{})
			f.fill(0, "a", "b")
			c := f.connect(client.Config{Timeout: shortTimeout})
			consumer := f.consumer(f.client, inTransactions)
			defer func() { _ = consumer.Close() }()
			ctx, cancel := context.WithCancel(f.ctx)
			f.setTap(func(fr *frame) {
				if fr.cut = fr.method == "endTransaction" && fr.reply == committed; fr.cut {
					cancel()
				}
			})
			var id string
			copyOne := func(tx *client.Tx) error {
				id = tx.ID()
				for m, err := range tx.Receive(f.ctx, consumer) {
					return errors.Join(err, f.copying(tx, m))
				}
				return nil
			}
			err := c.Transact(ctx, copyOne)
			wantError(t, err, client.ErrOutcomeUnknown)
			wantText(t, err, id)
			f.heal()
			unknown := id
			wantOutcome := func(c *client.Client) {
				t.Helper()
				if got, err := c.ResolveTransaction(f.ctx, unknown); err != nil || got != committed {
					t.Fatalf("it resolved to %v, %v", got, err)
				}
			}
			if committed {
				wantOutcome(f.client)
			} else {
				f.check(c.Transact(f.ctx, copyOne))
			}
			f.check(c.Transact(f.ctx, copyOne))
			f.wantValues(f.results(), "a", "b")
			wantOutcome(c)
			_, err = f.client.ResolveTransaction(f.ctx, unknown)
			wantError(t, err, client.ErrOutcomeUnknown, client.ErrTransactorNotFound)
		})
	}
}

func TestAnAbortedTransactionsMessagesComeAgain(t *testing.T) {
	f := setUp(t, 1)
	f.create(output, client.TopicSettings{})
	f.fill(0, "a", "b", "c")
	consumer := f.consumer(f.client, client.ConsumerConfig{Commit: client.CommitInTransaction, UntilEnd: true})
	defer func() { _ = consumer.Close() }()
	_, err := consumer.Next(f.ctx)
	wantError(t, err, client.ErrInvalid)

	transactor := f.transactor(f.client, client.TransactorConfig{})
	err = transactor.Process(f.ctx, consumer, func(tx *client.Tx, m client.Message) error {
		consumer.MarkAll()
		f.check(consumer.Commit(f.ctx))
		f.check(f.copying(tx, m))
		return errChangedMind
	})
	wantError(t, err, client.ErrAborted, errChangedMind)
	f.wantCursors(0)

	// A seek ends the grant that the messages came under, as an expiry does.
	sought := false
	f.check(transactor.Process(f.ctx, consumer, func(tx *client.Tx, m client.Message) error {
		if !sought {
			sought = true
			f.check(consumer.Seek(f.ctx, topic, 0, client.Earliest()))
		}
		return f.copying(tx, m)
	}))
	f.wantCursors(3)
	f.wantValues(f.results(), "a", "b", "c")
	err = transactor.Transact(f.ctx, func(tx *client.Tx) error {
		for _, err := range tx.Receive(f.ctx, consumer) {
			return err
		}
		return nil
	})
	wantError(t, err, client.ErrAborted, io.EOF)
}

func TestProcessCopiesExactlyOnceThroughRebalancesAndResizes(t *testing.T) {
	f := setUp(t, 3)
	f.create(output, client.TopicSettings{Partitions: 2})
	start := func() (stop func()) {
		ctx, cancel := context.WithCancel(f.ctx)
		consumer, transactor := f.consumer(f.client, inTransactions), f.transactor(f.client, client.TransactorConfig{})
		var wg sync.WaitGroup
		wg.Go(func() {
			if err := transactor.Process(ctx, consumer, f.copying); !errors.Is(err, context.Canceled) {
				t.Errorf("Process: %v", err)
			}
			if err := consumer.Close(); err != nil {
				t.Errorf("Close: %v", err)
			}
		})
		stop = func() { cancel(); wg.Wait() }
		t.Cleanup(stop)
		return stop
	}
	// Each round's transaction is open across a change, and leaves markers and aborted messages at the partitions' ends.
	sent := 0
	round := func(change func()) {
		send := func(tx *client.Tx, values []string) {
			for _, value := range values {
				f.check(tx.Send(f.ctx, topic, client.Message{Key: []byte(value), Value: []byte(value)}, nil))
			}
			f.check(tx.Flush(f.ctx))
		}
		f.check(f.client.Transact(f.ctx, func(tx *client.Tx) error {
			send(tx, numbers(sent, sent+10))
			change()
			send(tx, numbers(sent+10, sent+20))
			return nil
		}))
		sent += 20
		err := f.client.Transact(f.ctx, func(tx *client.Tx) error { send(tx, numbers(-10, 0)); return errChangedMind })
		wantError(t, err, client.ErrAborted)
	}
	resize := func(name string, partitions int) func() {
		return func() {
			_, err := f.client.ResizeTopic(f.ctx, name, partitions)
			f.check(err)
		}
	}
	stopFirst := start()
	round(func() {})
	round(func() { start() })
	round(resize(topic, 4))
	round(resize(output, 3))
	f.until("the removal of partitions, which waits for their markers", func() bool {
		_, err := f.client.ResizeTopic(f.ctx, topic, 2)
		return err == nil
	})
	round(stopFirst)
	f.until("the copies", func() bool { return len(f.results()) >= sent })
	f.until("the group to pass the last markers", func() bool {
		d, err := f.client.DescribeTopic(f.ctx, topic)
		f.check(err)
		return slices.EqualFunc(d.Partitions, f.cursors(), func(p client.PartitionDescription, cursor int64) bool {
			return p.OpenTransaction == nil && p.End == cursor
		})
	})
	copies := f.results()
	number := func(m client.Message) int { return orExit(strconv.Atoi(string(m.Value))) }
	slices.SortFunc(copies, func(a, b client.Message) int { return number(a) - number(b) })
	f.wantValues(copies, numbers(0, sent)...)
}

func TestATransactorRefusesWhatCannotBeAtomic(t *testing.T) {
	c, err := client.New(client.Config{})
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	for _, cfg := range []client.TransactorConfig{
		{ID: "a\nb"}, {Timeout: time.Hour}, {Timeout: -1},
		{Producer: client.ProducerConfig{Acks: client.AcksOne}}, {Producer: client.ProducerConfig{AllowDuplicates: true}},
	} {
		_, err := c.NewTransactor(t.Context(), cfg)
		wantError(t, err, client.ErrInvalid)
	}
	for _, id := range []string{"", "copier", "1.2@", "1@copier", "1.40000@copier"} {
		_, err := c.ResolveTransaction(t.Context(), id)
		wantError(t, err, client.ErrInvalid)
	}
}
