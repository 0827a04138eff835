package rpc

import (
	"context"
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"github.com/quire-mq/quire/internal/limits"
)

// What all of a server's clients may hold together. Other nodes do not count: they are
// few, bound their own requests, and would deadlock if they waited behind the clients
// whose calls they forward.
const (
	// serverBytes bounds the requests over smallFrame that are arriving or in progress.
	serverBytes = 4 * limits.FrameBytes
	// serverCalls bounds the calls beyond each connection's allowance.
	serverCalls = 8192
	// serverReplies bounds the bulky calls that are running, or have a large reply unsent.
	serverReplies = 32
	// serverElements bounds the list elements beyond each call's freeElements, since a
	// byte on the wire may take a hundred once decoded.
	serverElements = 4 * limits.FrameElements

	smallFrame   = readBuffer
	freeElements = 32
	// allowance is what a connection may have in progress, in small frames and their
	// overhead, however busy the server is.
	allowance = 32 << 10
)

// budgets are a server's. Each is apart, so that small parked calls delay no producer.
type budgets struct {
	bytes, calls, replies, elements *budget
	// overdraft lets one request at a time go beyond bytes. Frames that are partly
	// read could otherwise share all of those out, and each wait for the others.
	overdraft *budget
}

func newBudgets() budgets {
	return budgets{newBudget(serverBytes), newBudget(serverCalls), newBudget(serverReplies), newBudget(serverElements), newBudget(1)}
}

// newStrangers has no bytes or calls to lend, since a stranger is kept within its allowance.
func newStrangers() budgets {
	return budgets{replies: newBudget(bulkyCalls), elements: newBudget(limits.FrameElements)}
}

// A budget is a semaphore that knows whether it is wanted.
type budget struct {
	room    *semaphore.Weighted
	waiting atomic.Int32
}

func newBudget(size int64) *budget { return &budget{room: semaphore.NewWeighted(size)} }

func (b *budget) pressed() bool { return b.waiting.Load() > 0 }

// A loan is what one call has of a budget. With no budget, it is unlimited.
type loan struct {
	from   *budget
	amount int64
}

// raise waits until the loan is of some amount.
func (l *loan) raise(ctx context.Context, to int64) error {
	if l.tryRaise(to) {
		return nil
	}
	l.from.waiting.Add(1)
	defer l.from.waiting.Add(-1)
	err := l.from.room.Acquire(ctx, to-l.amount)
	if err == nil {
		l.amount = to
	}
	return err
}

func (l *loan) tryRaise(to int64) bool {
	if l.from == nil || to <= l.amount {
		return true
	}
	if !l.from.room.TryAcquire(to - l.amount) {
		return false
	}
	l.amount = to
	return true
}

func (l *loan) repay() {
	if l.amount > 0 {
		l.from.room.Release(l.amount)
		l.amount = 0
	}
}
