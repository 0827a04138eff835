package checker

// This file holds the model of transactions. Readers are not told of the offsets that markers and aborted messages
// take, so they are judged by the messages that they get. Only a restore excuses anything.

import (
	"cmp"
	"slices"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

// TransactionRules say who uses transactions, and on which topics. None of those has a retention or is resized.
type TransactionRules struct {
	// Each of Tellers moves money between the accounts in AccountTopics.
	Tellers, AccountTopics []string
	// The groups Copiers and KafkaCopiers each copy every message of AccountTopics to CopyTopic.
	Copiers, KafkaCopiers, CopyTopic string
}

// Transactions counts transactions by what their producers learnt. Resolved counts those of the first two kinds whose
// outcome was unknown at first.
type Transactions struct{ Committed, Aborted, Unknown, Resolved int }

// A transaction is what a history shows of one.
type transaction struct {
	name string
	// owner is the teller, or the copier's group.
	owner               string
	sends               []*history.Event
	fence, end, resolve *history.Event
	// firstRead is the first time that anybody got one of its messages.
	firstRead *history.Event
}

// A transactionLog is what a history shows of all transactions.
type transactionLog struct {
	*judge
	list   []*transaction
	byName map[string]*transaction
	// kept has the messages that the final reader got.
	kept map[history.ID]bool
	// cutShort is set if a wait never ended. The readers and copiers have then not lost what they never reached.
	cutShort bool
}

// transactions checks what was read of each transaction against how it ended, and returns their counts by owner.
func (j *judge) transactions() map[string]Transactions {
	if len(j.rules.Transactions.Tellers) == 0 {
		return nil
	}
	l := j.findTransactions()
	l.onlyCommittedIsRead()
	l.outcomesHold()
	l.readersAgree()
	l.stableOffsetsReachTheEnd()
	l.copiedAtMostOnce()
	l.committedIsWhole()
	if !l.cutShort {
		l.moneyAddsUp()
		l.everyTransferIsCopied()
	}
	return l.enoughTransactions()
}

func (j *judge) isAccount(e *history.Event) bool {
	return slices.Contains(j.rules.Transactions.AccountTopics, e.Topic)
}

func (j *judge) isTransactional(e *history.Event) bool {
	return j.isAccount(e) || e.Topic != "" && e.Topic == j.rules.Transactions.CopyTopic
}

func (j *judge) findTransactions() *transactionLog {
	l := &transactionLog{judge: j, byName: make(map[string]*transaction), kept: make(map[history.ID]bool)}
	l.cutShort = j.stuck()
	for e := range j.all(history.Send, history.Fence, history.End, history.Resolve) {
		t := l.byName[e.Transaction]
		if t == nil {
			t = &transaction{name: e.Transaction, owner: cmp.Or(e.Group, e.Actor)}
			l.byName[t.name], l.list = t, append(l.list, t)
		}
		switch {
		case e.Op == history.Send:
			t.sends = append(t.sends, e)
		case e.Op == history.End:
			t.end = e
		case e.Op == history.Fence && e.Outcome == history.Succeeded:
			t.fence = e
		case e.Op == history.Resolve && e.Outcome != history.Unknown:
			t.resolve = e
		}
	}
	for r := range j.all(history.Read) {
		if t := l.transactionOf(r); t != nil && t.firstRead == nil {
			t.firstRead = r
		}
		if r.Actor == history.FinalReader && j.isTransactional(r) {
			l.kept[r.ID] = true
		}
	}
	return l
}

// transactionOf returns nil for a message that was sent in none.
func (l *transactionLog) transactionOf(message *history.Event) *transaction {
	if w := l.writes[message.ID]; w != nil && w.Op == history.Send {
		return l.byName[w.Transaction]
	}
	return nil
}

// outcome returns what the producer learnt. A transaction whose commit was never asked for has failed.
func (t *transaction) outcome() history.Outcome {
	switch {
	case t.end == nil || t.end.Note != history.TryCommit:
		return history.Failed
	case t.resolve != nil:
		return t.resolve.Outcome
	}
	return t.end.Outcome
}

// committedBy returns the earliest time at which the transaction was known to have committed, or never.
func (t *transaction) committedBy() time.Duration {
	by := never
	for _, e := range []*history.Event{t.end, t.resolve, t.firstRead} {
		if e != nil && e.Outcome == history.Succeeded && t.outcome() != history.Failed {
			by = min(by, e.End)
		}
	}
	return by
}

// inDoubtAfter reports whether a restore may have lost a committed transaction's outcome, and its cursors with that.
func (t *transaction) inDoubtAfter(r restore) bool { return r.spans(t.end.Start, t.committedBy()) }

// onlyCommittedIsRead checks that nobody gets a message before its commit was asked for, or if that did not happen.
func (l *transactionLog) onlyCommittedIsRead() {
	for r := range l.all(history.Read) {
		switch t := l.transactionOf(r); {
		case t == nil:
		case t.outcome() == history.Failed:
			l.report(AbortedRead, "%s is of transaction %s, which did not commit", describe(r), t.name)
		case r.End < t.end.Start:
			l.report(UndecidedRead, "%s is of transaction %s, whose commit began only at %.3fs",
				describe(r), t.name, t.end.Start.Seconds())
		}
	}
}

// outcomesHold checks what producers were told. committedIsWhole checks a commit that was resolved.
func (l *transactionLog) outcomesHold() {
	for _, t := range l.list {
		if t.resolve != nil && t.resolve.Outcome == history.Failed && t.firstRead != nil {
			l.report(WrongOutcome, "transaction %s was resolved as aborted, but has %s", t.name, describe(t.firstRead))
		}
		if t.fence != nil && t.committedBy() != never && t.fence.End < t.end.Start {
			l.report(FencedCommit, "transaction %s committed, although its id had been taken at %.3fs",
				t.name, t.fence.End.Seconds())
		}
	}
	for e := range l.all(history.Forgotten) {
		if !l.restoredBy(e.End) {
			l.report(WrongOutcome, "%s was told at %.3fs that transaction %s is forgotten, and there was no restore",
				e.Actor, e.End.Seconds(), e.Transaction)
		}
	}
}

// excusedLoss reports whether a restore explains that a committed message is gone, and a gap says so.
func (l *transactionLog) excusedLoss(send *history.Event) bool {
	t := l.byName[send.Transaction]
	return !l.kept[send.ID] && t.committedBy() != never && slices.ContainsFunc(l.restores, t.inDoubtAfter) &&
		l.final[partitionOf(send)].lost(send.Offset)
}

// committedIsWhole checks that a transaction has all its messages at the end, if its commit was confirmed or anybody
// has read one of them.
func (l *transactionLog) committedIsWhole() {
	isKept := func(send *history.Event) bool { return l.kept[send.ID] }
	isMissing := func(send *history.Event) bool {
		reads := l.final[partitionOf(send)].reads
		passed := len(reads) > 0 && reads[len(reads)-1].Offset > send.Offset
		return !isKept(send) && !l.excusedLoss(send) && (passed || !l.cutShort)
	}
	for _, t := range l.list {
		i := slices.IndexFunc(t.sends, isMissing)
		if i < 0 || t.committedBy() == never {
			continue
		}
		missing := describe(t.sends[i])
		if slices.ContainsFunc(t.sends, isKept) {
			l.report(Torn, "transaction %s is there at the end without %s", t.name, missing)
		} else {
			l.report(LostTransaction, "transaction %s had committed by %.3fs, but %s is not there at the end",
				t.name, t.committedBy().Seconds(), missing)
		}
		if t.resolve != nil {
			l.report(WrongOutcome, "transaction %s was resolved as committed, but lacks %s", t.name, missing)
		}
	}
}

// moneyAddsUp checks that the final balances add up to 0, with what a restore has taken.
func (l *transactionLog) moneyAddsUp() {
	total := 0
	for e := range l.all(history.Read, history.Send) {
		if l.isAccount(e) && (e.Actor == history.FinalReader || e.Op == history.Send && l.excusedLoss(e)) {
			total += e.Amount
		}
	}
	if total != 0 {
		l.report(WrongTotal, "the balances add up to %d", total)
	}
}

// readersAgree checks that no reader outside a group passes over a message that is there at the end.
func (l *transactionLog) readersAgree() {
	next := make(map[stream]int64)
	for e := range l.all(history.Read, history.Gap) {
		if !l.isTransactional(e) || e.Group != "" {
			continue
		}
		s, kept := streamOf(e), l.final[partitionOf(e)].reads
		byOffset := func(r *history.Event, offset int64) int { return cmp.Compare(r.Offset, offset) }
		if i, _ := slices.BinarySearchFunc(kept, next[s], byOffset); i < len(kept) && kept[i].Offset < e.Offset {
			l.report(Torn, "%s had passed over %s by %.3fs", e.Actor, describe(kept[i]), e.End.Seconds())
		}
		next[s] = max(next[s], e.Offset+1, e.Next)
	}
}

// stableOffsetsReachTheEnd checks that the final reader gets the messages that were written in no transaction. Those
// are the probes that end each partition, once the faults are over and the transactions' producers have stopped.
func (l *transactionLog) stableOffsetsReachTheEnd() {
	for w := range l.succeeded(history.Write) {
		if l.isTransactional(w) && !l.kept[w.ID] {
			l.report(StuckOffset, "the final reader did not get as far as %s", describe(w))
		}
	}
}

// A copyKey is a message, and a group that copies it.
type copyKey struct {
	group  string
	origin history.ID
}

// committedCopies returns the copies whose commit was confirmed, or of whose transaction anybody has read a message.
func (l *transactionLog) committedCopies() (copies []*history.Event) {
	for send := range l.all(history.Send) {
		if send.Group != "" && l.byName[send.Transaction].committedBy() != never {
			copies = append(copies, send)
		}
	}
	return copies
}

// copiedAtMostOnce checks that a group commits a second copy of a message only after a restore has put its cursor back.
func (l *transactionLog) copiedAtMostOnce() {
	latest := make(map[copyKey]*history.Event)
	for _, second := range l.committedCopies() {
		key := copyKey{second.Group, second.Origin}
		first := latest[key]
		latest[key] = second
		cursorWentBack := func(r restore) bool {
			return l.byName[first.Transaction].inDoubtAfter(r) && second.Start >= r.fault.Start
		}
		if first != nil && !slices.ContainsFunc(l.restores, cursorWentBack) {
			l.report(CopiedTwice, "group %s copied %s#%d as %s and as %s",
				key.group, key.origin.Producer, key.origin.Sequence, describe(first), describe(second))
		}
	}
}

// everyTransferIsCopied checks that each group has a copy at the end of all that the tellers have there. A restore
// that takes a copy also puts the cursor back, so it excuses nothing.
func (l *transactionLog) everyTransferIsCopied() {
	copied := make(map[copyKey]bool)
	for send := range l.all(history.Send) {
		if l.kept[send.ID] {
			copied[copyKey{send.Group, send.Origin}] = true
		}
	}
	for send := range l.all(history.Send) {
		for _, group := range []string{l.rules.Transactions.Copiers, l.rules.Transactions.KafkaCopiers} {
			if l.isAccount(send) && l.kept[send.ID] && !copied[copyKey{group, send.ID}] {
				l.report(NotCopied, "group %s has no copy of %s", group, describe(send))
			}
		}
	}
}

// enoughTransactions checks that each teller has committed, and has stored messages that nobody may read.
func (l *transactionLog) enoughTransactions() map[string]Transactions {
	counts, hasHidden := make(map[string]Transactions), make(map[string]bool)
	for _, t := range l.list {
		c := counts[t.owner]
		switch t.outcome() {
		case history.Succeeded:
			c.Committed++
		case history.Failed:
			c.Aborted++
			hasHidden[t.owner] = hasHidden[t.owner] || slices.ContainsFunc(t.sends, l.receipted)
		case history.Unknown:
			c.Unknown++
		}
		if t.resolve != nil {
			c.Resolved++
		}
		counts[t.owner] = c
	}
	for _, teller := range l.rules.Transactions.Tellers {
		if counts[teller].Committed == 0 || !hasHidden[teller] {
			l.report(NoTransactions, "%s must commit, and abort a transaction that has messages: %+v",
				teller, counts[teller])
		}
	}
	return counts
}
