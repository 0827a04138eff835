package consumer

import (
	"context"

	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/client/internal/fetch"
	"github.com/quire-mq/quire/client/internal/group"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// A Claim is the messages that one transaction has received from a consumer, which must have CommitManual and no marks
// from its user. The member then commits only the gaps that follow what transactions have committed.
//
// Once a claim has a message, the consumer neither waits nor rebalances until the claim ends. So no partition is handed
// over during a transaction, and no transaction waits for a message that only its own commit would let through.
type Claim struct {
	consumer *Consumer
	// next has the offset after the last message from each holding. The consumer's nextMu guards it.
	next map[*group.Holding]int64
}

// Claim reserves the consumer for one transaction, until that calls Commit, Abort or Release.
func (c *Consumer) Claim() (*Claim, error) {
	if !c.claimed.CompareAndSwap(false, true) {
		return nil, errs.New(errs.Invalid, "another transaction is receiving from this consumer")
	}
	return &Claim{c, make(map[*group.Holding]int64)}, nil
}

// Next fills in the next item. It waits for the claim's first message, and after that reports false if none is ready.
func (cl *Claim) Next(ctx context.Context, item *fetch.Item) (ok bool, err error) {
	c := cl.consumer
	c.nextMu.Lock()
	defer c.nextMu.Unlock()
	if len(cl.next) == 0 {
		err = c.next(ctx, item)
		ok = err == nil
	} else {
		ok = c.nextReady(ctx, item)
	}
	if ok && item.Gap == nil {
		cl.next[c.deliveredFrom] = item.Record.Offset + 1
	}
	c.Member.Finish()
	return ok, err
}

// nextReady fills in a message that has been fetched. It leaves gaps, errors and rebalances to the next transaction.
func (c *Consumer) nextReady(ctx context.Context, item *fetch.Item) bool {
	for c.reading.Err() == nil {
		if from, _, _ := c.fetcher.Peek(); from == nil {
			if loaded, _ := c.fetcher.Load(); !loaded {
				return false
			}
		}
		if c.fetcher.AtGap() {
			return false
		}
		if ok, _ := c.deliver(ctx, item); ok {
			return true
		}
		if refused, _, _ := c.fetcher.Peek(); refused != nil {
			return false
		}
	}
	return false
}

// Cursors returns what the transaction is to commit, or nil if it has received nothing.
func (cl *Claim) Cursors() *brokerapi.GroupCommits {
	cl.consumer.nextMu.Lock()
	defer cl.consumer.nextMu.Unlock()
	if len(cl.next) == 0 {
		return nil
	}
	cursors := &brokerapi.GroupCommits{Group: cl.consumer.cfg.Group}
	for h, next := range cl.next {
		cursors.Commits = append(cursors.Commits, &brokerapi.Commit{
			TopicID: h.TopicID, Partition: int32(h.Partition), Grant: h.Grant, Offset: next, Checked: true,
		})
	}
	return cursors
}

// Commit ends the claim of a transaction that has committed.
func (cl *Claim) Commit() { cl.end(cl.consumer.Member.Committed) }

// Abort ends the claim of a transaction that has aborted. Its messages come again.
func (cl *Claim) Abort() { cl.rewind(false) }

// Release ends the claim when the member cannot tell where its cursors are, or whether its grants still hold. It gives
// the partitions back. That ends the grants, so a commit that is still on its way aborts, and the next grants begin
// after the messages if, and only if, the transaction has committed.
func (cl *Claim) Release() { cl.rewind(true) }

func (cl *Claim) rewind(release bool) {
	cl.end(func(h *group.Holding, _ int64) {
		cl.consumer.Member.Rewind(h, release)
		cl.consumer.discardStream(h)
	})
}

func (cl *Claim) end(each func(h *group.Holding, next int64)) {
	c := cl.consumer
	c.nextMu.Lock()
	defer c.nextMu.Unlock()
	for h, next := range cl.next {
		each(h, next)
	}
	c.claimed.Store(false)
}
