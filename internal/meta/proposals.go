package meta

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
)

const (
	// batchSize bounds the commands in one Raft entry.
	batchSize = 2048
	// batchSpans is where a batch is cut so that queues' spans keep it within a frame.
	batchSpans = 16 << 10
	// A batch of crowd commands is a sign that more are coming, so unless it is full
	// the next is given gatherTime to grow. A round of Raft costs as much as hundreds of them.
	crowd      = 16
	gatherTime = 25 * time.Millisecond
)

// proposals sends a node's commands in batches: those that gather during one
// round of Raft go together in the next. Each has a caller waiting for it,
// which bounds the queue.
type proposals struct {
	wake chan struct{}

	mu    sync.Mutex
	queue []*proposal
}

type proposal struct {
	command   *metaapi.Command
	abandoned func() bool
	done      chan struct{}

	version int64
	value   int64
	err     error
}

func (p *proposal) spans() (n int) {
	if advance := p.command.AdvanceQueue; advance != nil {
		for _, c := range advance.Changes {
			n += len(c.Spans)
		}
	}
	return n
}

func (q *proposals) add(ctx context.Context, command *metaapi.Command) *proposal {
	p := &proposal{command: command, abandoned: func() bool { return ctx.Err() != nil }, done: make(chan struct{})}
	q.mu.Lock()
	q.queue = append(q.queue, p)
	q.mu.Unlock()
	select {
	case q.wake <- struct{}{}:
	default:
	}
	return p
}

// refill tops a batch up from the queue. It drops what callers have given up
// on, so that an outage does not end in a burst of stale commands.
func (q *proposals) refill(batch []*proposal) []*proposal {
	abandoned := func(p *proposal) bool { return p.abandoned() }
	batch = slices.DeleteFunc(batch, abandoned)
	q.mu.Lock()
	defer q.mu.Unlock()
	q.queue = slices.DeleteFunc(q.queue, abandoned)
	n, spans := 0, 0
	for _, p := range batch {
		spans += p.spans()
	}
	for ; n < len(q.queue) && len(batch) < batchSize && spans < batchSpans; n++ {
		batch, spans = append(batch, q.queue[n]), spans+q.queue[n].spans()
	}
	q.queue = slices.Delete(q.queue, 0, n)
	return batch
}

func (q *proposals) send(ctx context.Context, client *Client) {
	for ctx.Err() == nil {
		batch := q.refill(nil)
		if len(batch) == 0 {
			select {
			case <-q.wake:
			case <-ctx.Done():
			}
			continue
		}
		reply, err := Call(ctx, client, func(api *metaapi.MetastoreClient, cluster string) (*metaapi.Outcomes, error) {
			if batch = q.refill(batch); len(batch) == 0 {
				return nil, nil
			}
			commands := make([]*metaapi.Command, len(batch))
			for i, p := range batch {
				commands[i] = p.command
			}
			return api.Propose(ctx, cluster, commands)
		})
		for i, p := range batch {
			if p.err = err; err == nil {
				p.settle(reply.Version, reply.Outcomes[i])
			}
			close(p.done)
		}
		if crowd <= len(batch) && len(batch) < batchSize {
			backoff.Sleep(ctx, gatherTime)
		}
	}
}

func (p *proposal) settle(version int64, outcome *metaapi.Outcome) {
	p.version, p.value = version, outcome.Value
	if outcome.Refusal != nil {
		p.err = outcome.Refusal
	}
}
