package transactor

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/client/internal/consumer"
	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/client/internal/fetch"
	"github.com/quire-mq/quire/client/internal/producer"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

var errEnded = errs.New(errs.Closed, "the transaction's function has returned")

// A Tx is one transaction, and is safe for concurrent use.
type Tx struct {
	transactor *Transactor
	name       *brokerapi.Transactor
	began      time.Time
	// calls counts the sends and receives in progress, so that none reaches into the next transaction.
	calls sync.WaitGroup

	// mu guards the fields below, and the transactor's producers. Once closed is set, only failure changes.
	mu     sync.Mutex
	closed bool
	// named is set once the user has been given the transaction's id.
	named     bool
	producers []*producer.Producer
	claims    map[*consumer.Consumer]*consumer.Claim
	// failure is the first error of a send or a flush.
	failure error
}

// ID returns the text that Pool.Resolve takes.
func (tx *Tx) ID() string {
	tx.mu.Lock()
	defer tx.mu.Unlock()
	if !tx.closed {
		tx.named = true
	}
	return formatID(tx.name)
}

// Send calls send with the transaction's producer for a topic. After an error, the transaction cannot commit.
func (tx *Tx) Send(ctx context.Context, topic string, send func(*producer.Producer) error) error {
	p, err := tx.beginSend(topic)
	if err != nil {
		return errs.WrapNotStored(err)
	}
	defer tx.calls.Done()
	if p == nil {
		if p, err = tx.addProducer(ctx, topic); err != nil {
			return tx.fail(errs.WrapNotStored(err))
		}
	}
	if err := send(p); err != nil {
		return tx.fail(err)
	}
	return nil
}

// beginSend counts a call, and returns the topic's producer if there is one.
func (tx *Tx) beginSend(topic string) (*producer.Producer, error) {
	tx.mu.Lock()
	defer tx.mu.Unlock()
	if tx.closed {
		return nil, errEnded
	}
	tx.calls.Add(1)
	return tx.use(topic), nil
}

func (tx *Tx) use(topic string) *producer.Producer {
	p := tx.transactor.producers[topic]
	if p == nil {
		return nil
	}
	if p.usedBy != tx {
		p.usedBy, p.usedAt = tx, tx.began
		p.SetTransaction(tx.name)
		tx.producers = append(tx.producers, p.Producer)
	}
	return p.Producer
}

func (tx *Tx) addProducer(ctx context.Context, topic string) (*producer.Producer, error) {
	t := tx.transactor
	p, err := producer.New(ctx, t.pool.client, topic, t.cfg.Producer)
	if err != nil {
		return nil, err
	}
	kept, err := tx.keep(topic, p)
	if kept != p {
		p.Stop()
	}
	return kept, err
}

// keep makes p the topic's producer, unless a concurrent send has made one first.
func (tx *Tx) keep(topic string, p *producer.Producer) (*producer.Producer, error) {
	tx.mu.Lock()
	defer tx.mu.Unlock()
	if tx.closed {
		return nil, errEnded
	}
	if tx.transactor.producers[topic] == nil {
		tx.transactor.producers[topic] = &topicProducer{Producer: p}
	}
	return tx.use(topic), nil
}

// fail notes an error unless it is nil, and returns the transaction's first.
func (tx *Tx) fail(err error) error {
	tx.mu.Lock()
	defer tx.mu.Unlock()
	tx.failure = cmp.Or(tx.failure, err)
	return tx.failure
}

// Flush waits until the messages so far are stored. After an error, the transaction cannot commit.
func (tx *Tx) Flush(ctx context.Context) error {
	tx.mu.Lock()
	if tx.closed {
		tx.mu.Unlock()
		return errEnded
	}
	tx.calls.Add(1)
	tx.mu.Unlock()
	defer tx.calls.Done()
	return tx.flush(ctx)
}

func (tx *Tx) flush(ctx context.Context) error {
	tx.mu.Lock()
	producers, failure := slices.Clone(tx.producers), tx.failure
	tx.mu.Unlock()
	if failure != nil {
		return failure
	}
	var flushes sync.WaitGroup
	for _, p := range producers {
		flushes.Go(func() {
			if err := p.Flush(ctx); err != nil {
				_ = tx.fail(cmp.Or(ctx.Err(), err))
			}
		})
	}
	flushes.Wait()
	return tx.fail(nil)
}

// Receive is Claim.Next, for the transaction's claim on a consumer.
func (tx *Tx) Receive(ctx context.Context, from *consumer.Consumer, item *fetch.Item) (bool, error) {
	claim, err := tx.beginReceive(from)
	if err != nil {
		return false, err
	}
	defer tx.calls.Done()
	return claim.Next(ctx, item)
}

func (tx *Tx) beginReceive(from *consumer.Consumer) (*consumer.Claim, error) {
	tx.mu.Lock()
	defer tx.mu.Unlock()
	if tx.closed {
		return nil, errEnded
	}
	if tx.claims[from] == nil {
		claim, err := from.Claim()
		if err != nil {
			return nil, err
		}
		tx.claims[from] = claim
	}
	tx.calls.Add(1)
	return tx.claims[from], nil
}

// close refuses further calls.
func (tx *Tx) close() {
	tx.mu.Lock()
	defer tx.mu.Unlock()
	tx.closed = true
}

func (tx *Tx) cursors() (all []*brokerapi.GroupCommits) {
	for _, claim := range tx.claims {
		if cursors := claim.Cursors(); cursors != nil {
			all = append(all, cursors)
		}
	}
	return all
}
