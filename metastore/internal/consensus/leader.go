package consensus

import (
	"context"
	"sync"

	"github.com/hashicorp/raft"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

// Lead calls lead each time this node becomes the leader, with a context that
// ends when it stops being so. It returns once ctx has ended and lead has returned.
func (n *Node) Lead(ctx context.Context, lead func(context.Context)) {
	for leading := false; ctx.Err() == nil; {
		tenure, end := context.WithCancel(ctx)
		var wg sync.WaitGroup
		if leading {
			wg.Go(func() { lead(tenure) })
		}
		select {
		case leading = <-n.raft.LeaderCh():
		case <-ctx.Done():
		}
		end()
		wg.Wait()
	}
}

// Propose applies commands as one entry. A *metaapi.MetaError refuses them all.
// After any other error they may or may not have been applied.
func (n *Node) Propose(ctx context.Context, commands []*metaapi.Command) (*metaapi.Outcomes, error) {
	var format int32
	n.Read(func(s *meta.State) { format = s.Format() })
	entry, err := machine.EncodeEntry(commands, format)
	if err != nil {
		return nil, err
	}
	var future raft.ApplyFuture
	err = n.await(ctx, func() raft.Future {
		future = n.raft.Apply(entry, patience)
		return future
	})
	if err != nil {
		return nil, err
	}
	outcomes, ok := future.Response().(*metaapi.Outcomes)
	if !ok {
		return nil, n.replica.failure()
	}
	return outcomes, nil
}

// Barrier succeeds only on the leader, whose metadata then reflects every entry
// committed before the call. Callers that arrive during one barrier share the next.
func (n *Node) Barrier(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	tooEarly := n.barriersBegun.Load()
	select {
	case n.barrierTurn <- struct{}{}:
		defer func() { <-n.barrierTurn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if n.barrierPassed <= tooEarly {
		number := n.barriersBegun.Add(1)
		if err := n.await(ctx, func() raft.Future { return n.raft.Barrier(patience) }); err != nil {
			return err
		}
		n.barrierPassed = number
	}
	// A replica that has failed lets barriers through, but has stopped applying.
	return n.replica.failure()
}

// HandOver tries, briefly, to make one of the given nodes the leader in this one's place.
func (n *Node) HandOver(heirs []string) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*(electionTimeout+n.Slack()))
	defer cancel()
	for _, id := range heirs {
		err := n.await(ctx, func() raft.Future {
			return n.raft.LeadershipTransferToServer(raft.ServerID(id), raft.ServerAddress(id))
		})
		if err == nil {
			return
		}
	}
}

// await begins an operation and waits for it, for a bounded time. Raft's own
// timeouts cover only the wait for its attention.
func (n *Node) await(ctx context.Context, begin func() raft.Future) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	done := make(chan error, 1)
	n.futures.Go(func() { done <- begin().Error() })
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}
