// Package txn gives out transactional ids, and ends their transactions.
//
// A transaction has no coordinator. The metastore has all of its state and checks each command, so any broker serves
// any call. Package messages adds a partition to a transaction at its first batch, and package partition keeps readers
// from what has not committed.
package txn

import (
	"cmp"
	"context"
	"time"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/clock"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/group"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
)

// format is the first cluster format that has transactions.
const format = 2

// A Service serves the calls on transactions. Every field is required.
type Service struct {
	Mirror *meta.Mirror
	Clock  *clock.Clock
	Groups *group.Service
}

// Init gives a transactional id to the caller, and fences whoever had it. If resume is set, the caller is a Kafka
// client that has that epoch, and wants the next.
func (s *Service) Init(
	ctx context.Context, request *brokerapi.InitTransactorRequest, resume *metaapi.ProducerEpoch,
) (*brokerapi.Transactor, *fault.Error) {
	timeout := cmp.Or(time.Duration(request.TimeoutMs)*time.Millisecond, limits.DefaultTransactionTimeout)
	switch {
	case timeout < 0 || timeout > limits.TransactionTimeout:
		return nil, fault.New(fault.TooLarge, "a transaction's timeout is at most %v, not %v",
			limits.TransactionTimeout, timeout)
	case request.Nonce == 0:
		return nil, fault.New(fault.Invalid, "the nonce must be a random number other than 0")
	}
	if err := fault.CheckName("transactor", request.ID); err != nil {
		return nil, err
	}
	cat := catalog.New(s.Mirror)
	if !cat.Refresh(ctx) {
		return nil, fault.NoMetastore()
	}
	init := &metaapi.InitTransactor{
		Name: request.ID, TimeoutMs: int32(timeout.Milliseconds()), Nonce: request.Nonce, Resume: resume,
	}
	s.Mirror.View(func(state *meta.State) { init.After = state.Cluster().Sequence })
	if _, err := s.propose(ctx, &metaapi.Command{InitTransactor: init}); err != nil {
		return nil, err
	}
	switch t := s.record(request.ID); {
	case t != nil && t.Nonce == request.Nonce:
		return public(t.Name, t.First), nil
	case t != nil && resume != nil && meta.CompareEpochs(resume, t.First) >= 0:
		return public(t.Name, t.Current), nil
	}
	return nil, errFenced(request.ID)
}

// End commits or aborts a transaction, or says how it has ended already. latestNumber is set only for a Kafka client
// that keeps its epoch, and is as in the metastore's command. The error is then STALE_CALL if a later one is open.
func (s *Service) End(
	ctx context.Context, request *brokerapi.EndTransactionRequest, latestNumber *int64,
) (*brokerapi.TransactionOutcome, *fault.Error) {
	id, writer := request.Transactor.ID, EpochOf(request.Transactor)
	end := &metaapi.EndTransaction{
		Name: id, Writer: writer, Commit: request.Commit, LatestNumber: latestNumber, Time: s.Clock.Now().UnixMilli(),
	}
	var err *fault.Error
	if request.Commit {
		if end.Cursors, err = s.prepareCursors(ctx, request.Cursors); err != nil {
			return nil, err
		}
	}
	state, err := s.propose(ctx, &metaapi.Command{EndTransaction: end})
	if err != nil {
		return nil, err
	}
	outcome := &brokerapi.TransactionOutcome{Committed: state == int64(metaapi.TransactionState_COMMITTED)}
	if t := s.record(id); t != nil && meta.CompareEpochs(writer, t.First) >= 0 {
		outcome.Following = public(id, t.Current)
	}
	if request.Commit && !outcome.Committed {
		outcome.Reason = s.explainAbort(end, outcome.Following == nil)
	}
	return outcome, nil
}

func (s *Service) prepareCursors(
	ctx context.Context, groups []*brokerapi.GroupCommits,
) (cursors []*metaapi.Commit, _ *fault.Error) {
	for _, g := range groups {
		if len(cursors)+len(g.Commits) > limits.TransactionCursors {
			return nil, fault.New(fault.TooLarge, "a transaction moves at most %d cursors", limits.TransactionCursors)
		}
		prepared, refusals, err := s.Groups.PrepareCommits(ctx, g.Group, g.Commits)
		if err = cmp.Or(err, cmp.Or(refusals...)); err != nil {
			return nil, err
		}
		cursors = append(cursors, prepared...)
	}
	named := make(map[[3]int64]bool)
	for _, c := range cursors {
		key := [3]int64{c.Group, c.Topic, int64(c.Partition)}
		if named[key] {
			return nil, fault.New(fault.Invalid, "the cursor in partition %d is named twice", c.Partition)
		}
		named[key] = true
	}
	return cursors, nil
}

// explainAbort gives the likeliest reason that a commit did not happen.
func (s *Service) explainAbort(end *metaapi.EndTransaction, fenced bool) (reason *fault.Error) {
	if fenced {
		return errFenced(end.Name)
	}
	reason = fault.New(fault.TransactionEnded, "the transaction had timed out, or had been aborted")
	s.Mirror.View(func(state *meta.State) {
		for _, c := range end.Cursors {
			cursor := state.Cursor(c.Group, meta.PartitionKey{Topic: c.Topic, Partition: c.Partition})
			if cursor == nil || cursor.Grant != c.Grant {
				reason = fault.New(fault.StaleGrant, "the member no longer holds partition %d under that grant", c.Partition)
			}
		}
	})
	return reason
}

func (s *Service) propose(ctx context.Context, command *metaapi.Command) (int64, *fault.Error) {
	cat := catalog.New(s.Mirror)
	if !s.Mirror.Connected() {
		return 0, fault.NoMetastore()
	}
	if err := cat.RequireFormat(format, "a transaction"); err != nil {
		return 0, err
	}
	return cat.Propose(ctx, command)
}

func (s *Service) record(id string) (t *metaapi.Transactor) {
	s.Mirror.View(func(state *meta.State) { t = state.Transactor(id) })
	return t
}

func errFenced(id string) *fault.Error {
	return fault.New(fault.ProducerFenced, "another producer has taken transactional id %q", id)
}

// EpochOf returns a transactor's epoch in the metastore's form.
func EpochOf(t *brokerapi.Transactor) *metaapi.ProducerEpoch {
	return &metaapi.ProducerEpoch{Producer: t.Producer, Epoch: t.Epoch}
}

func public(id string, epoch *metaapi.ProducerEpoch) *brokerapi.Transactor {
	return &brokerapi.Transactor{ID: id, Producer: epoch.Producer, Epoch: epoch.Epoch}
}
