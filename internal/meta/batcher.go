package meta

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/wake"
)

const (
	// batchSize bounds the commands in one Raft entry.
	batchSize = 2048
	// A batch ends once its commands' long lists have batchElements, so that it fits in a frame and is soon applied.
	batchElements = 16 << 10
	// After a batch of busyBatch commands or more, others are likely to follow. So unless that batch was full, the
	// batcher waits gatherTime for the next to grow. A round of Raft costs as much as hundreds of commands.
	busyBatch  = 16
	gatherTime = 25 * time.Millisecond
	// lazyTime is about how long a small transaction takes.
	lazyTime = 5 * time.Millisecond
)

// A batcher sends a node's commands to the leader: the commands that arrive during one round of Raft go together in the
// next. The queue needs no limit of its own, since its callers wait for their commands or bound them.
type batcher struct {
	wake wake.Signal

	mu    sync.Mutex
	queue []*proposal
	// lazy has the proposals that wait for another to go with.
	lazy []*proposal
}

type proposal struct {
	command *metaapi.Command
	// ctx is the caller's. Once ctx ends, the command is dropped.
	ctx  context.Context
	done chan struct{}
	// tries counts the times that the command has been sent.
	tries int

	version int64
	value   int64
	err     error
}

// A repeatRefusal is the refusal of a command that had been sent before.
type repeatRefusal struct{ *metaapi.MetaError }

func (r repeatRefusal) Unwrap() error { return r.MetaError }

func (p *proposal) refusedWith(refusal *metaapi.MetaError) error {
	if p.tries > 1 {
		return repeatRefusal{refusal}
	}
	return refusal
}

// RefusedOnRepeat reports whether Propose was refused after an earlier try, which may have been applied.
func RefusedOnRepeat(err error) bool {
	_, repeated := errors.AsType[repeatRefusal](err)
	return repeated
}

func (b *batcher) add(ctx context.Context, command *metaapi.Command) *proposal {
	p := &proposal{command: command, ctx: ctx, done: make(chan struct{})}
	b.enqueue(p)
	return p
}

func (b *batcher) addLazily(ctx context.Context, command *metaapi.Command) {
	b.mu.Lock()
	defer b.mu.Unlock()
	p := &proposal{command: command, ctx: ctx, done: make(chan struct{})}
	b.lazy = append(b.lazy, p)
	time.AfterFunc(lazyTime, func() {
		b.mu.Lock()
		waiting := slices.Contains(b.lazy, p)
		b.mu.Unlock()
		if waiting {
			b.enqueue()
		}
	})
}

// enqueue queues the lazy proposals, and then the given ones.
func (b *batcher) enqueue(proposals ...*proposal) {
	b.mu.Lock()
	b.queue, b.lazy = append(append(b.queue, b.lazy...), proposals...), nil
	b.mu.Unlock()
	b.wake.Notify()
}

// run proposes one batch at a time to the leader, until ctx ends.
func (b *batcher) run(ctx context.Context, client *Client) {
	for ctx.Err() == nil {
		batch := b.refill(nil)
		if len(batch) == 0 {
			select {
			case <-b.wake:
			case <-ctx.Done():
			}
			continue
		}
		reply, err := CallLeader(ctx, client, func(api *metaapi.MetastoreClient, cluster string) (*metaapi.Outcomes, error) {
			// CallLeader repeats this function during an outage, so each attempt brings the batch up to date. If every caller
			// has given up, there is nothing to send and nobody to read the reply.
			batch = b.refill(batch)
			if len(batch) == 0 {
				return nil, nil
			}
			commands := make([]*metaapi.Command, len(batch))
			for i, p := range batch {
				commands[i] = p.command
				p.tries++
			}
			return api.Propose(ctx, cluster, commands)
		})
		for i, p := range batch {
			p.err = err
			if err == nil {
				p.version, p.value = reply.Version, reply.Outcomes[i].Value
				if refusal := reply.Outcomes[i].Refusal; refusal != nil {
					p.err = p.refusedWith(refusal)
				}
			}
			close(p.done)
		}
		if busyBatch <= len(batch) && len(batch) < batchSize {
			backoff.Sleep(ctx, gatherTime)
		}
	}
}

// refill tops a batch up from the queue. It drops what callers have given up on, so that an outage does not end in a
// burst of stale commands.
func (b *batcher) refill(batch []*proposal) []*proposal {
	abandoned := func(p *proposal) bool { return p.ctx.Err() != nil }
	batch = slices.DeleteFunc(batch, abandoned)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.queue = slices.DeleteFunc(b.queue, abandoned)
	n, elements := 0, 0
	for _, p := range batch {
		elements += elementsOf(p.command)
	}
	for ; n < len(b.queue) && len(batch) < batchSize && elements < batchElements; n++ {
		batch = append(batch, b.queue[n])
		elements += elementsOf(b.queue[n].command)
	}
	b.queue = slices.Delete(b.queue, 0, n)
	return batch
}

// elementsOf counts the elements of a command's long lists, and the partitions that it makes. The command may be nil.
func elementsOf(c *metaapi.Command) (n int) {
	switch {
	case c == nil:
	case c.Call != nil:
		n = elementsOf(c.Call.Command)
	case c.CreateTopic != nil:
		n = int(c.CreateTopic.Topic.Partitions)
	case c.Resize != nil:
		n = int(c.Resize.Partitions)
	case c.Trim != nil:
		n = len(c.Trim.Ledgers)
	case c.Join != nil:
		n = len(c.Join.Member.Topics)
	case c.Plan != nil:
		n = len(c.Plan.Shares)
	case c.Seek != nil:
		n = len(c.Seek.Moves)
	case c.AdvanceQueue != nil:
		for _, change := range c.AdvanceQueue.Changes {
			n += cursorElements(change)
		}
	case c.CreateQueue != nil:
		n = len(c.CreateQueue.Starts)
	case c.PurgeQueue != nil:
		n = len(c.PurgeQueue.Ends)
	case c.ChangeJobs != nil:
		n = len(c.ChangeJobs.Jobs)
	case c.StoreGeneration != nil:
		n = membersElements(c.StoreGeneration.Members) + len(c.StoreGeneration.Shares)
	case c.AddToTransaction != nil:
		n = len(c.AddToTransaction.Partitions) + elementsOf(&metaapi.Command{CommitOffsets: c.AddToTransaction.Offsets})
	case c.EndTransaction != nil:
		n = len(c.EndTransaction.Cursors)
	case c.CommitOffsets != nil:
		for _, o := range c.CommitOffsets.Offsets {
			n += 1 + len(o.Metadata)/elementBytes
		}
	}
	return n
}
