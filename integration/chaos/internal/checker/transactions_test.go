package checker

import (
	"fmt"
	"slices"
	"testing"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

func transactionRules() Rules {
	r := rules()
	r.Topics["from"], r.Topics["to"], r.Topics["copies"] = r.Topics["t"], r.Topics["t"], r.Topics["t"]
	r.Transactions = TransactionRules{
		Tellers: []string{"teller"}, AccountTopics: []string{"from", "to"},
		Copiers: "quire", KafkaCopiers: "kafka", CopyTopic: "copies",
	}
	return r
}

// legs returns the debit and the credit of the teller's nth transfer, each at offset n of its topic.
func legs(n int) (debit, credit event) {
	debit = event{
		Op: history.Send, Actor: "teller", Transaction: fmt.Sprint("transfer-", n), Topic: "from", Offset: int64(n),
		ID: history.ID{Producer: "teller", Sequence: 2 * n}, Amount: -5,
	}
	credit = debit
	credit.Topic, credit.ID.Sequence, credit.Amount = "to", 2*n+1, 5
	return debit, credit
}

// copyOf is a group's copy of a message, in a transaction of its own.
func copyOf(origin event, group string, offset int) event {
	return event{
		Op: history.Send, Actor: group + "-0", Group: group, Transaction: fmt.Sprint("copy-", offset),
		Topic: "copies", Offset: int64(offset), ID: history.ID{Producer: group, Sequence: offset}, Origin: origin.ID,
	}
}

// step is an event of the transaction of a send.
func step(op history.Op, send event, note string, outcome history.Outcome) event {
	return event{Op: op, Actor: send.Actor, Transaction: send.Transaction, Note: note, Outcome: outcome}
}

func commit(send event, outcome history.Outcome) event {
	return step(history.End, send, history.TryCommit, outcome)
}

func got(reader string, sends ...event) (reads []event) {
	for _, s := range sends {
		reads = append(reads, event{
			Op: history.Read, Actor: reader, Topic: s.Topic, Offset: s.Offset, ID: s.ID, Amount: s.Amount,
		})
	}
	return reads
}

// lasting is a copy that commits, and is there at the end.
func lasting(send event) []event {
	return append(list(send, commit(send, history.Succeeded)), got(final, send)...)
}

// keptAndCopied is messages that are there at the end, with a copy by each group from an offset on.
func keptAndCopied(offset int, sends ...event) []event {
	events := got(final, sends...)
	for i, s := range sends {
		at := offset + 2*i
		events = slices.Concat(events, lasting(copyOf(s, "quire", at)), lasting(copyOf(s, "kafka", at+1)))
	}
	return events
}

// lostAt is the final reader being told that the offset of a send is lost.
func lostAt(send event) event {
	return event{Op: history.Gap, Actor: final, Topic: send.Topic, Offset: send.Offset, Next: send.Offset + 1, Note: lost}
}

// afterSoundTransfers returns a case whose events follow an aborted transfer, and a committed one that is copied.
func afterSoundTransfers(name string, want []Check, parts ...[]event) verdictCase {
	aborted, _ := legs(0)
	debit, credit := legs(1)
	sound := list(aborted, step(history.End, aborted, history.Abort, history.Failed),
		debit, credit, commit(debit, history.Succeeded))
	return verdictCase{name, slices.Concat(sound, keptAndCopied(0, debit, credit), slices.Concat(parts...)), want}
}

func checks(all ...Check) []Check { return all }

func TestATransferIsReadWholeIfItCommitsAndNotAtAllOtherwise(t *testing.T) {
	debit, credit := legs(2)
	sent, both := list(debit, credit), keptAndCopied(10, debit, credit)
	ends := func(outcome history.Outcome) []event { return list(debit, credit, commit(debit, outcome)) }
	committed, unknown := ends(history.Succeeded), ends(history.Unknown)
	resolved := func(outcome history.Outcome) []event { return list(step(history.Resolve, debit, "", outcome)) }
	fence := list(step(history.Fence, debit, "", history.Succeeded))
	again := credit
	again.Offset++
	earlier, _ := legs(1)
	probe := event{Op: history.Write, Actor: "p", Topic: "from", Offset: 3, ID: history.ID{Producer: "probe"}}
	gaveUp := ending(history.Failed, event{Op: history.Await})

	c := afterSoundTransfers
	expectVerdicts(t, transactionRules(), []verdictCase{
		c("a commit", nil, committed, both, got(history.KafkaReader, earlier, debit)),
		c("an unknown outcome that committed", nil, unknown, both),
		c("an unknown outcome that aborted", nil, unknown),
		c("one that is resolved as committed", nil, unknown, resolved(history.Succeeded), both),
		c("one that is resolved as aborted", nil, unknown, resolved(history.Failed)),
		c("one that stays unknown", nil, unknown, resolved(history.Unknown), both),
		c("a replaced producer fails", nil, sent, fence, list(commit(debit, history.Failed))),
		c("a probe is read", nil, list(probe), got(final, probe)),

		c("a refused commit is read", checks(AbortedRead), ends(history.Failed), both),
		c("an abandoned transfer is read", checks(AbortedRead),
			sent, list(step(history.End, debit, history.Abandon, history.Failed)), both),
		c("one that never ended is read", checks(AbortedRead), sent, got("reader", earlier, debit)),
		c("a read comes before the commit", checks(UndecidedRead),
			sent, got("reader", earlier, debit), list(commit(debit, history.Succeeded)), both),
		c("half of a commit is there", checks(Torn, WrongTotal), committed, keptAndCopied(10, debit)),
		c("half of an unknown outcome is there", checks(Torn, WrongTotal), unknown, keptAndCopied(10, credit)),
		c("a reader passes over a message", checks(Torn), committed, both, got(history.KafkaReader, debit)),
		c("a commit is gone", checks(LostTransaction), committed),
		c("one that was read is gone", checks(LostTransaction), unknown, got("reader", earlier, debit)),
		c("a credit is stored twice", checks(Duplicated, WrongTotal), committed, both, got(final, again)),
		c("a reader gets it twice", checks(Reordered), committed, both, got("reader", earlier, debit, debit)),
		c("resolved as aborted, but read", checks(AbortedRead, WrongOutcome), unknown, resolved(history.Failed), both),
		c("resolved as committed, but gone", checks(LostTransaction, WrongOutcome), unknown, resolved(history.Succeeded)),
		c("a replaced producer commits", checks(FencedCommit), sent, fence, list(commit(debit, history.Unknown)), both),
		c("the stable offset sticks", checks(StuckOffset, NoProgress), committed, list(probe, gaveUp)),
		c("a commit is gone, and a wait never ends", checks(LostTransaction, NoProgress),
			committed, list(probe, gaveUp), got(final, probe)),
		{"there is no transaction", nil, checks(NoTransactions)},
		{"nothing is aborted", slices.Concat(committed, both), checks(NoTransactions)},
	})
}

func TestEachGroupCopiesEachMessageOnce(t *testing.T) {
	debit, credit := legs(2)
	committed := append(list(debit, credit, commit(debit, history.Succeeded)), keptAndCopied(10, debit)...)
	byKafka := lasting(copyOf(credit, "kafka", 20))
	first, second := copyOf(credit, "quire", 21), copyOf(credit, "quire", 22)
	input := slices.Concat(committed, got(final, credit), byKafka)

	c := afterSoundTransfers
	expectVerdicts(t, transactionRules(), []verdictCase{
		c("a copy is aborted, and made again", nil, input, list(first, commit(first, history.Failed)), lasting(second)),
		c("a copy in doubt is made again", nil, input, list(first, commit(first, history.Unknown)), lasting(second)),
		c("a restore puts the cursor back", nil, input, list(backup), lasting(first), list(restoring), lasting(second)),
		c("a restore takes the first copy", nil,
			input, list(backup, first, commit(first, history.Succeeded), restoring, lostAt(first)), lasting(second)),

		c("two copies", checks(CopiedTwice), input, lasting(first), lasting(second)),
		c("the first is older than the backup", checks(CopiedTwice),
			input, lasting(first), list(backup, restoring), lasting(second)),
		c("both come before the restore", checks(CopiedTwice),
			input, list(backup), lasting(first), lasting(second), list(restoring)),
		c("no copy", checks(NotCopied), input, list(first, commit(first, history.Failed))),
		c("a restore takes the only copy", checks(NotCopied),
			input, list(backup, first, commit(first, history.Succeeded), restoring, lostAt(first))),
	})
}

func TestARestoreCostsOnlyTransactionsSinceItsBackupAndSaysSo(t *testing.T) {
	debit, credit := legs(2)
	committed, half := commit(debit, history.Succeeded), keptAndCopied(10, debit)
	forgotten := step(history.Forgotten, debit, "", history.Succeeded)

	c := afterSoundTransfers
	expectVerdicts(t, transactionRules(), []verdictCase{
		c("all of one", nil, list(backup, debit, credit, committed, restoring, lostAt(debit), lostAt(credit))),
		c("half of one that was open", nil, list(debit, credit, backup, committed, restoring, lostAt(credit)), half),
		c("its id is forgotten", nil, list(debit, backup, restoring, commit(debit, history.Unknown), forgotten)),

		c("half of one with no gap", checks(Torn, WrongTotal), list(backup, debit, credit, committed, restoring), half),
		c("one before the backup", checks(LostTransaction),
			list(debit, credit, committed, backup, restoring, lostAt(debit), lostAt(credit))),
		c("one after the restore", checks(LostTransaction),
			list(backup, restoring, debit, credit, committed, lostAt(debit), lostAt(credit))),
		c("an aborted one is read", checks(AbortedRead),
			list(backup, debit, credit, commit(debit, history.Failed), restoring), keptAndCopied(10, debit, credit)),
		c("a gap with no restore", checks(Gap), list(debit, lostAt(debit))),
		c("an id is forgotten with no restore", checks(WrongOutcome), list(debit, forgotten)),
	})
}
