package partition

import (
	"slices"
	"sort"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/broker/internal/dedup"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/wake"
)

// A log is the index of what readers may see of a partition: which ledger holds each acknowledged offset. The owner
// extends it, the trimmer advances its start, the cleaner replaces its ledgers, and any goroutine may read it.
type log struct {
	mu sync.Mutex
	logStatus
	ledgers  []readableLedger
	watchers map[wake.Signal]struct{}

	// hints holds the places where the latest reads left off, so that a reader's next read needs no search.
	hints []hint

	// participants has the partition's transactions as the mirror does. Any goroutine may load it without the lock.
	participants atomic.Pointer[participants]
	// transactions is the state after the last message, but for its counts of open transactions' messages. It is nil if
	// the partition has had none. It has the aborts of the ledger that is being written.
	transactions *dedup.Transactions
	writing      int64
	// indexes has the states at the ends of a few earlier ledgers, which readers have needed lately.
	indexes []ledgerIndex
	// outcomes has those of some transactions that span ledgers, by number. Without it, each batch of one that spans
	// more than maxIndexes ledgers would have all their indexes read again.
	outcomes map[int64]record.Outcome
}

type logStatus struct {
	// ready is true once the takeover has opened the log. refusal is set if the takeover stalls before that, and when
	// the epoch ends.
	ready   bool
	refusal *fault.Error
	// The offsets from start up to end that are in no ledger are a gap.
	start, end int64
	// ledgersEnd is where the last ledger ends, or start if there is none. Compaction does not move it.
	ledgersEnd int64
	// removals counts the times that ledgers have left the log. A read of one that has left may fail.
	removals int64
	// replaced is set while the metastore may be replacing ledgers that the log still has. It is closed after that.
	replaced chan struct{}
	// undecided is the oldest transaction that has messages here and has not ended, or nil.
	undecided *dedup.OpenTransaction
}

// endFor returns the offset at which the log ends for a reader.
func (s logStatus) endFor(isolation brokerapi.Isolation) int64 {
	if s.undecided == nil || isolation == brokerapi.Isolation_UNCOMMITTED { //mutant:stable-offset
		return s.end
	}
	return max(s.start, s.undecided.First)
}

// stable returns the last stable offset, below which every transaction has ended.
func (s logStatus) stable() int64 { return s.endFor(brokerapi.Isolation_COMMITTED) }

// A readableLedger is a ledger as readers see it: its Extent covers only the acknowledged entries. The log lists only
// ledgers that have offsets.
type readableLedger struct {
	id        int64
	layout    int32
	rewritten bool
	*metaapi.Extent
}

func readable(l *metaapi.Ledger, extent *metaapi.Extent) readableLedger {
	return readableLedger{l.ID, l.Layout, l.Rewritten, extent}
}

// messageEnd returns the offset after the ledger's last message.
func (r readableLedger) messageEnd() int64 { return r.EndOffset - r.RemovedAtEnd }

const (
	maxHints = 8
	// replacementWait bounds a failed read's wait for the metastore, which may be down.
	replacementWait = time.Second
)

// A hint says that an offset is in a given entry of a ledger, or soon after.
type hint struct{ ledger, offset, entry int64 }

// Watch makes the partition notify changed whenever a read might give something new. One signal may
// watch many partitions.
func (p *Partition) Watch(changed wake.Signal) {
	p.log.mu.Lock()
	defer p.log.mu.Unlock()
	if p.log.watchers == nil {
		p.log.watchers = make(map[wake.Signal]struct{})
	}
	p.log.watchers[changed] = struct{}{}
}

// Unwatch undoes Watch.
func (p *Partition) Unwatch(changed wake.Signal) {
	p.log.mu.Lock()
	defer p.log.mu.Unlock()
	delete(p.log.watchers, changed)
}

// update makes a change under the lock, and signals the watchers.
func (l *log) update(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change()
	for watcher := range l.watchers {
		watcher.Notify()
	}
}

// open makes a chain of closed ledgers readable.
func (l *log) open(start, end int64, chain []*metaapi.Ledger) {
	l.update(func() {
		l.logStatus = logStatus{ready: true, start: max(l.start, start), end: end}
		l.ledgersEnd = l.start
		for _, closed := range chain {
			if closed.Extent.EndOffset > max(closed.Extent.FirstOffset, l.start) {
				l.ledgers, l.ledgersEnd = append(l.ledgers, readable(closed, closed.Extent)), closed.Extent.EndOffset
			}
		}
		l.findUndecided()
	})
}

// extend makes more of the ledger being written readable.
func (l *log) extend(r readableLedger, transactions *dedup.Transactions) {
	if r.EndOffset == r.FirstOffset {
		return
	}
	l.update(func() {
		if n := len(l.ledgers); n > 0 && l.ledgers[n-1].id == r.id {
			l.ledgers = l.ledgers[:n-1]
		}
		l.ledgers = append(l.ledgers, r)
		l.end, l.ledgersEnd = r.EndOffset, r.EndOffset
		if l.writing = r.id; transactions != l.transactions {
			l.transactions = transactions
			l.findUndecided()
		}
	})
}

// advanceStart hides the offsets below start.
func (l *log) advanceStart(start int64) {
	l.update(func() {
		l.start, l.ledgersEnd = max(l.start, start), max(l.ledgersEnd, start)
		l.ledgers = slices.DeleteFunc(l.ledgers, func(r readableLedger) bool { return r.EndOffset <= start })
		l.removals++
	})
}

func (l *log) setReplacing(replacing bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if replacing {
		l.replaced = make(chan struct{})
		return
	}
	close(l.replaced)
	l.replaced = nil
}

func (l *log) awaitReplacement() {
	if replaced := l.current().replaced; replaced != nil {
		select {
		case <-replaced:
		case <-time.After(replacementWait):
		}
	}
}

// replace puts a rewritten ledger in the place of those that have its offsets.
func (l *log) replace(output readableLedger) {
	l.update(func() {
		if output.EndOffset <= l.start {
			return
		}
		first := sort.Search(len(l.ledgers), func(i int) bool { return l.ledgers[i].EndOffset > output.FirstOffset })
		limit := sort.Search(len(l.ledgers), func(i int) bool { return l.ledgers[i].FirstOffset >= output.EndOffset })
		l.ledgers = slices.Replace(l.ledgers, first, limit, output)
		l.removals++
	})
}

func (l *log) refuse(err *fault.Error) {
	l.update(func() { l.refusal = err })
}

// refuseUntilOpen does nothing to a log that has been opened.
func (l *log) refuseUntilOpen(err *fault.Error) {
	l.update(func() {
		if !l.ready {
			l.refusal = err
		}
	})
}

func (l *log) current() logStatus {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.logStatus
}

// find returns the log's status and its first ledger that matches. If none does, the result's Extent is nil. Every
// ledger after one that matches must match too.
func (l *log) find(match func(readableLedger) bool) (logStatus, readableLedger) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if i := sort.Search(len(l.ledgers), func(i int) bool { return match(l.ledgers[i]) }); i < len(l.ledgers) {
		return l.logStatus, l.ledgers[i]
	}
	return l.logStatus, readableLedger{}
}

// between returns the ledgers that have offsets from first up to end.
func (l *log) between(first, end int64) (ledgers []readableLedger) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range l.ledgers {
		if r.EndOffset > first && r.FirstOffset < end {
			ledgers = append(ledgers, r)
		}
	}
	return ledgers
}

// bytes returns the size of the ledgers that have messages.
func (l *log) bytes() (size int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range l.ledgers {
		size += r.Bytes
	}
	return size
}

// lastLedger returns the id and the length of the last ledger that has messages. It returns zeros if there is none, or
// if that ledger is rewritten.
func (l *log) lastLedger() (id, length int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.ledgers) == 0 || l.ledgers[len(l.ledgers)-1].rewritten {
		return 0, 0
	}
	last := l.ledgers[len(l.ledgers)-1]
	return last.id, last.Length
}

func (l *log) addHint(h hint) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.hints) == maxHints {
		l.hints = slices.Delete(l.hints, 0, 1)
	}
	l.hints = append(l.hints, h)
}

func (l *log) findHint(ledger, offset int64) (entry int64, ok bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, h := range l.hints {
		if h.ledger == ledger && h.offset == offset {
			return h.entry, true
		}
	}
	return 0, false
}
