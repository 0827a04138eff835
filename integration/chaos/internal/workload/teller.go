package workload

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
	"github.com/quire-mq/quire/internal/backoff"
)

// The tellers are named for their protocols. The old one is Kafka's from before KIP-890.
const quireTeller, kafkaTeller, oldKafkaTeller = "quire-teller", "kafka-teller", "old-kafka-teller"

// Tellers names those who move money between the partitions of AccountTopics.
func Tellers() []string { return []string{quireTeller, kafkaTeller, oldKafkaTeller} }

// An account is a partition, and its balance is the sum of its messages' amounts.
type account struct {
	topic     string
	partition int
}

var accounts = []account{{checkingTopic, 0}, {checkingTopic, 1}, {savingsTopic, 0}}

const (
	transferInterval = 150 * time.Millisecond
	// maxHold is how long a transfer may stay open after its messages are stored, so that transfers interleave.
	maxHold = 40 * time.Millisecond
	// maxCrashDelay is about how long a commit takes.
	maxCrashDelay = 4 * time.Millisecond
	// abandonedTimeout is short, since an abandoned transfer holds up every reader until then.
	abandonedTimeout = time.Second
)

// A fate is what happens to a teller's producer in its last transfer.
type fate int

const (
	// abandons goes away with the transfer open, and nobody takes its transactional id.
	abandons fate = iota
	// isReplaced has its id taken while the transfer is open, and then tries to commit.
	isReplaced
	// crashes goes away during the commit, which another client then resolves.
	crashes
	// goesOn is for every transfer but the last.
	goesOn
)

// fates come to each teller in this order, from different starts.
var fates = []fate{abandons, crashes, isReplaced, crashes, isReplaced, crashes}

// A transactor is one producer's hold on a transactional id. When its lifetime ends, it goes away without a word.
type transactor interface {
	// transact runs and records one transaction, which commits if body returns nil. It returns nil if that has
	// committed, and an error that matches errAborted only if the producer can go on.
	transact(r *transactionRecorder, body func(sendFunc) error) error
}

// A teller makes one transfer at a time, through one producer after another. It belongs to one goroutine.
type teller struct {
	transactionRecorder
	workload *Workload
	random   *rand.Rand
	// hasAborted is set once it has aborted a transfer on purpose, which it does before it commits any.
	hasAborted bool
	// latestSuccess is when the latest transfer to commit was begun. Any goroutine may load it.
	latestSuccess atomic.Int64
}

func (w *Workload) newTeller(name string) *teller {
	t := &teller{workload: w, random: w.random(name)}
	t.log, t.actor = w.log, name
	return t
}

// run makes transfers until ctx ends, and finishes the one that is under way then.
func (t *teller) run(ctx context.Context, firstFate int) {
	for n := firstFate; ctx.Err() == nil; n++ {
		id, timeout, last := t.actor, transactionTimeout, fates[n%len(fates)]
		if last == abandons {
			id, timeout = fmt.Sprint(t.actor, "-", n), abandonedTimeout
		}
		t.runProducer(ctx, id, timeout, last)
		backoff.Sleep(ctx, kafkaBackoff)
	}
}

func (t *teller) runProducer(ctx context.Context, id string, timeout time.Duration, last fate) {
	lifetime, vanish := context.WithCancel(t.workload.lifetime)
	defer vanish()
	// franz-go retries a message for ever, so a stuck cluster would hang the trial in place of failing it.
	defer context.AfterFunc(ctx, func() { time.AfterFunc(t.workload.cfg.Patience, vanish) })()
	producer, err := t.takeID(lifetime, id, timeout)
	if err != nil {
		return
	}
	interval := transferInterval * time.Duration(max(t.workload.cfg.Slowdown, 1))
	for range 2 + t.random.IntN(4) {
		err := t.transfer(producer, goesOn, vanish)
		if err != nil && !errors.Is(err, errAborted) || !backoff.Sleep(ctx, interval) {
			return
		}
	}
	if t.workload.duringFaults.Err() == nil {
		_ = t.transfer(producer, last, vanish) // The history has the outcome.
	}
}

func (t *teller) takeID(lifetime context.Context, id string, timeout time.Duration) (transactor, error) {
	if t.actor != quireTeller {
		return t.workload.newFranzTransactor(lifetime, id, timeout, t.actor == oldKafkaTeller)
	}
	c, err := t.workload.newClient(memberTimeout)
	if err != nil {
		return nil, err
	}
	return t.workload.newQuireTransactor(lifetime, c, id, timeout)
}

// transfer takes an amount from one account, and adds it to another.
func (t *teller) transfer(producer transactor, f fate, vanish func()) error {
	start, amount, order := t.log.Now(), 1+t.random.IntN(1000), t.random.Perm(len(accounts))
	err := producer.transact(&t.transactionRecorder, func(send sendFunc) error {
		debit := t.nextMessage(accounts[order[0]], -amount, history.ID{})
		credit := t.nextMessage(accounts[order[1]], amount, history.ID{})
		if err := send(debit, credit); err != nil {
			return err
		}
		time.Sleep(time.Duration(t.random.Int64N(int64(maxHold))))
		switch {
		case f == abandons:
			vanish()
			return errAbandoned
		case f == isReplaced:
			t.fence()
		case f == crashes:
			time.AfterFunc(time.Duration(t.random.Int64N(int64(maxCrashDelay))), vanish)
		case !t.hasAborted || t.random.IntN(abortShare) == 0:
			t.hasAborted = true
			return errAborted
		}
		return nil
	})
	if err == nil {
		t.latestSuccess.Store(int64(start))
	}
	return err
}

// fence has another producer take the teller's transactional id.
func (t *teller) fence() {
	lifetime, vanish := context.WithCancel(t.workload.lifetime)
	defer vanish()
	e := t.step(history.Fence)
	_, err := t.takeID(lifetime, t.actor, transactionTimeout)
	t.log.Record(e, err)
}
