package client

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/quire-mq/quire/client/internal/group"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// keepCommitting has one commit call in flight at a time, and never gives up.
func (s *session) keepCommitting() {
	for s.life.Err() == nil {
		var ripe <-chan time.Time
		if due, ok := s.member.Due(); ok && time.Now().Before(due) {
			ripe = time.After(time.Until(due))
		} else if ok {
			// The member keeps the cause of a failure, and is still due.
			if errors.Is(s.client.call(s.life, s.commit), ErrTLS) {
				backoff.Sleep(s.life, stall)
			}
			continue
		}
		select {
		case <-ripe:
		case <-s.commitDue:
		case <-s.life.Done():
		}
	}
}

// commit makes one attempt, with the newest offsets. It fails if another is needed.
func (s *session) commit(ctx context.Context, b *brokerapi.BrokerClient) error {
	commits := s.member.Commits(time.Now())
	if len(commits) == 0 {
		return nil
	}
	results, callErr := b.Commit(ctx, s.cfg.Group, convert(commits, func(c group.Commit) *brokerapi.Commit { return &c.Commit }))
	if callErr == nil && len(results) != len(commits) {
		callErr = errorf(ErrUnavailable, "a broker gave %d answers to %d commits", len(results), len(commits))
	}
	outcomes := make([]group.Outcome, len(commits))
	var retry, cause error
	for i := range commits {
		err := callErr
		if err == nil && results[i].Error != nil {
			err = results[i].Error
		}
		switch {
		case err == nil:
			outcomes[i] = group.Confirmed
		case passing(err):
			retry, cause = err, public(err)
		default:
			outcomes[i] = group.Refused
			if denied(err) {
				s.denial.Store(refusal(err))
			}
			if !refusedWith(err, brokerapi.ErrorCode_STALE_GRANT, brokerapi.ErrorCode_UNKNOWN_MEMBER, brokerapi.ErrorCode_GROUP_NOT_FOUND) {
				s.member.Fail(public(err))
			}
		}
	}
	s.member.Settle(commits, outcomes, cause)
	return retry
}

// await waits for a barrier's commits to be confirmed.
func (s *session) await(ctx context.Context, timeout time.Duration, b *group.Barrier) error {
	defer s.member.Abandon(b)
	cause := func() error {
		if err := s.member.CommitFault(); err != nil {
			return err
		}
		return &failure{text: "no answer to a commit"}
	}
	err := s.wait(ctx, timeout, b.Done, cause)
	switch {
	case errors.Is(err, ErrUnavailable):
		return err
	case err != nil:
		return fmt.Errorf("%w: %w", err, cause())
	case len(b.Lost) > 0 && s.denial.Load() != nil:
		return public(s.denial.Load())
	case len(b.Lost) > 0:
		return errorf(ErrNotHeld, "topic %q partition %d was lost before its commit was confirmed", b.Lost[0].Topic, b.Lost[0].Partition)
	}
	return nil
}
