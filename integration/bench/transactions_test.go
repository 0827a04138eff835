package bench

import (
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/testkit"
)

// The subjects of BenchmarkTransactions.
const (
	plain             = "no transactions"
	shortTransactions = "transactions of 100 ms"
	oneEach           = "a transaction for each"
)

func transactionTargets() []target {
	return []target{
		{acknowledged(kibibyte), shortTransactions, plain, 0.9},
		{acknowledged(100), shortTransactions, plain, 0.9},
		{oneInFlight, oneEach, plain, 5},
	}
}

// BenchmarkTransactions compares transactions with plain sends, which take turns with them on one cluster. A message in
// a transaction counts once that has committed.
func BenchmarkTransactions(b *testing.B) {
	c := startQuire(b)
	for round := range *roundsFlag {
		for _, p := range []payloads{kibibyte, 100} {
			for turn := range 2 {
				subject, t := plain, c.create(4)
				if (round+turn)%2 == 1 { // Each goes first in every other round.
					subject, t = shortTransactions, transactionalTopic{t.(*quireTopic)}
				}
				count, rate := saturate(t, p)
				results.record(acknowledged(p), subject, rate)
				readBack(b, t, p, count, nil)
				t.remove()
			}
		}
		results.record(oneInFlight, plain, timeOneInFlight(b, c.create(1), true))
		results.record(oneInFlight, oneEach, timeOneInFlight(b, transactionalTopic{c.createTopic(1)}, true))
	}
}

// A transactionalTopic is written only in transactions, one after another.
type transactionalTopic struct{ *quireTopic }

func (t transactionalTopic) flood(p payloads, more func(int64) bool) (serial int64) {
	ctx := t.b.Context()
	for m, going := (client.Message{}), true; going; {
		testkit.Check(t.b, t.client.Transact(ctx, func(tx *client.Tx) error {
			for open := lasting(100 * time.Millisecond); open(serial); serial++ {
				if going = more(serial); !going {
					break
				}
				m.Value = p.append(m.Value[:0], serial)
				if err := tx.Send(ctx, t.Name, m, nil); err != nil {
					return err
				}
			}
			return nil
		}))
	}
	return serial
}

// send calls done from another goroutine, as a producer does.
func (t transactionalTopic) send(payload []byte, done func()) {
	ctx := t.b.Context()
	reportError(t.b, t.client.Transact(ctx, func(tx *client.Tx) error {
		return tx.Send(ctx, t.Name, client.Message{Value: payload}, nil)
	}))
	go done()
}
