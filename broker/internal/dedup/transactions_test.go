package dedup

import (
	"reflect"
	"testing"

	"github.com/quire-mq/quire/internal/record"
)

// interleaved returns a table in which producer 1 has aborted offsets 0 and 1 and committed 4, and producer 2 has had
// offset 2 open ever since.
func interleaved() *Table {
	table := NewTable(0)
	table.Record(Batch{Producer: 1, Count: 2, Transaction: 10}, 0, 0)
	table.Record(Batch{Producer: 2, Count: 1, Transaction: 11}, 2, 0)
	table.Record(Batch{Producer: 1, Count: 1, Transaction: 10, Marker: record.Aborted}, 3, 0)
	table.Record(Batch{Producer: 1, Count: 1, Epoch: 1, Transaction: 12}, 4, 0)
	table.Record(Batch{Producer: 1, Count: 1, Epoch: 1, Transaction: 12, Marker: record.Committed}, 5, 0)
	return table
}

func TestASnapshotKeepsEachTransactionsOutcome(t *testing.T) {
	table := interleaved()
	restored, err := Restore(table.Snapshot())
	if err != nil || !reflect.DeepEqual(restored, table) {
		t.Fatalf("restored %+v and %v from %+v", restored, err, table)
	}
	x := restored.Transactions
	got := [...]record.Outcome{x.Outcome(1, 1), x.Outcome(2, 2), x.Outcome(1, 4)}
	if want := [...]record.Outcome{record.Aborted, record.Undecided, record.Committed}; got != want || x.Hidden != 4 {
		t.Errorf("the outcomes are %v, want %v, and %d offsets are hidden", got, want, x.Hidden)
	}
}

func TestAProducerIsNotForgottenWhileItsTransactionIsOpen(t *testing.T) {
	table := interleaved()
	table.Expire(idleTime.Milliseconds() + 1)
	check(t, table, batch(1, 1, 1), Verdict{Kind: Expired, Floor: 1})
	check(t, table, batch(2, 0, 1), Verdict{Kind: Repeat, Offset: 2})
}
