package consumer

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/quire-mq/quire/client/internal/conn"
	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/client/internal/group"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// maxHeartbeatWait is the longest that a coordinator is asked to hold a heartbeat while the assignment is unchanged.
const maxHeartbeatWait = 2 * time.Second

// A session makes a consumer's calls to its group. Heartbeats, commits and plans each have a goroutine, so that none
// waits for another or for a message.
type session struct {
	client *conn.Client
	cfg    Config
	member *group.Member
	task   *conn.Task
	// id names the member, and incarnation tells this consumer from others that have had that id.
	id          string
	incarnation int64
}

// join enters the group and starts the session's goroutines. onStop is called once they have ended.
func join(ctx context.Context, c *conn.Client, cfg Config, member *group.Member, onStop func()) (*session, error) {
	id := cmp.Or(cfg.Member, "member-"+strings.ToLower(rand.Text()[:12]))
	s := &session{client: c, cfg: cfg, member: member, id: id, incarnation: conn.NewID()}
	err := c.Call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) error {
		sentAt := time.Now()
		a, err := sendHeartbeat(ctx, b, s.nextHeartbeat())
		if err == nil {
			member.Assign(a, sentAt)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	s.task, err = c.Start(func(ctx context.Context) {
		var wg sync.WaitGroup
		wg.Go(func() { s.runHeartbeats(ctx) })
		wg.Go(func() { s.runCommits(ctx) })
		wg.Go(func() { s.runPlans(ctx) })
		wg.Wait()
		onStop()
	})
	return s, err
}

// runHeartbeats sends heartbeats until ctx ends or the group refuses the member for good. It acts on a refusal only if
// that came through a proxy, since the coordinator's advertised address may reach some other server.
func (s *session) runHeartbeats(ctx context.Context) {
	coordinator := s.client.NewCoordinator()
	var pause backoff.Backoff
	// After a failure the member needs an answer at once, so its next heartbeat is not a long poll.
	longPoll := false
	for ctx.Err() == nil {
		sentAt := time.Now()
		via := coordinator.Path(sentAt)
		a, err := s.heartbeat(ctx, via, longPoll)
		longPoll = err == nil
		if err == nil {
			pause = backoff.Backoff{}
			deposed := s.member.Assign(a, sentAt)
			coordinator.Answered(a.Coordinator, deposed || a.OutOfTouch)
			continue
		}
		s.member.HeartbeatFailed(errs.Translate(err), sentAt)
		coordinator.Failed(via, err)
		switch {
		case via.Direct:
			continue
		case errs.Retriable(err):
		case errs.HasCode(err, brokerapi.ErrorCode_UNKNOWN_MEMBER, brokerapi.ErrorCode_GROUP_NOT_FOUND):
			s.member.Expire()
		default:
			if errs.HasCode(err, brokerapi.ErrorCode_MEMBER_REPLACED) {
				s.member.Expire()
			}
			s.member.Fail(errs.Translate(err))
			return
		}
		pause.Wait(ctx)
	}
}

// heartbeat sends one heartbeat, and gives up in time to try another broker within the session.
func (s *session) heartbeat(ctx context.Context, via conn.Path, longPoll bool) (a *brokerapi.Assignment, err error) {
	h := s.nextHeartbeat()
	h.Direct = via.Direct
	wait, grace := maxHeartbeatWait, conn.StallTimeout
	// Only a member that has joined has a session to lose. A join waits for the metastore, so it keeps the longer limits.
	if h.Version != 0 {
		third := s.cfg.SessionTimeout / 3
		wait, grace = min(wait, third), min(grace, third)
	}
	if longPoll {
		h.WaitMs = int32(wait.Milliseconds())
	}
	err = s.client.CallOnce(ctx, via.Addr, wait+grace, func(ctx context.Context, b *brokerapi.BrokerClient) (err error) {
		a, err = sendHeartbeat(ctx, b, h)
		return err
	})
	return a, err
}

// nextHeartbeat builds a heartbeat. One with version 0 asks to join the group, and so carries the member's settings.
// The protocol's Token is the member's incarnation, and not an access token.
func (s *session) nextHeartbeat() *brokerapi.Heartbeat {
	h := &brokerapi.Heartbeat{Group: s.cfg.Group, Member: s.id, Token: s.incarnation}
	h.Version, h.Paused = s.member.HeartbeatFields()
	if h.Version == 0 {
		h.Topics = s.cfg.Topics
		h.SessionMs = int32(s.cfg.SessionTimeout.Milliseconds())
		h.Plans = s.cfg.Plan != nil
	}
	return h
}

// sendHeartbeat sends h. If h is a join, it first gets a change index, so that a join that arrives late cannot displace
// this process's successor, or bring the member back after it has left.
func sendHeartbeat(
	ctx context.Context, b *brokerapi.BrokerClient, h *brokerapi.Heartbeat,
) (_ *brokerapi.Assignment, err error) {
	if h.Version == 0 {
		if h.Index, err = conn.ChangeIndex(ctx, b); err != nil {
			return nil, err
		}
	}
	return b.Heartbeat(ctx, h)
}

// runPlans answers the coordinator's requests for plans. If one cannot be delivered, the coordinator makes its own.
func (s *session) runPlans(ctx context.Context) {
	for s.cfg.Plan != nil && s.member.PlanDue.Wait(ctx) {
		request := s.member.TakePlanRequest()
		if request == nil {
			continue
		}
		plan := s.cfg.Plan(request)
		err := s.client.Call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) error {
			return b.SubmitPlan(ctx, s.cfg.Group, request.ID, plan, false)
		})
		if errors.Is(err, errs.Invalid) {
			s.member.Warn(errs.New(errs.Invalid, "the plan for group %q was refused: %v", s.cfg.Group, err))
		}
	}
}

// runCommits keeps one commit call in flight at a time. It never gives up: after a failure, the commit is still due.
func (s *session) runCommits(ctx context.Context) {
	for ctx.Err() == nil {
		switch at, due := s.member.NextCommit(); {
		case !due:
			s.member.CommitDue.Wait(ctx)
		case time.Now().Before(at):
			select {
			case <-s.member.CommitDue:
			case <-time.After(time.Until(at)):
			case <-ctx.Done():
			}
		default:
			// commit gives every outcome to the member, so the error matters only for pacing. Call pauses between its
			// own attempts, but returns at once after a TLS error.
			var cause error
			err := s.client.Call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) error {
				return s.commit(ctx, b, &cause)
			})
			if errors.Is(err, errs.TLS) {
				backoff.Sleep(ctx, conn.StallTimeout)
			}
		}
	}
}

// commit sends the newest marks once, and gives the member their outcomes. It returns an error only if a commit should
// be sent again. A final refusal reaches the member, and is not returned. cause is why the call's
// latest attempt is to be repeated.
func (s *session) commit(ctx context.Context, b *brokerapi.BrokerClient, cause *error) (retryErr error) {
	commits := s.member.BeginCommits(time.Now())
	if len(commits) == 0 {
		return nil
	}
	args := make([]*brokerapi.Commit, len(commits))
	for i := range commits {
		args[i] = &commits[i].Commit
	}
	results, callErr := b.Commit(ctx, s.cfg.Group, args)
	if callErr == nil && len(results) != len(commits) {
		callErr = errs.New(errs.Unavailable, "a broker gave %d answers to %d commits", len(results), len(commits))
	}
	var retryCause error
	for i := range commits {
		err := callErr
		if err == nil && results[i].Error != nil {
			err = results[i].Error
		}
		switch {
		case err == nil:
			commits[i].Outcome = group.Confirmed
		case errs.Retriable(err):
			retryErr, retryCause = err, errs.Translate(err)
		case errs.HasCode(err,
			brokerapi.ErrorCode_STALE_GRANT, brokerapi.ErrorCode_UNKNOWN_MEMBER, brokerapi.ErrorCode_GROUP_NOT_FOUND):
			commits[i].Outcome = group.Refused
		default:
			commits[i].Outcome = group.Refused
			if errs.Denied(err) {
				commits[i].Denial = errs.Translate(err)
			}
			s.member.Fail(errs.Translate(err))
		}
	}
	// An attempt that the deadline has interrupted has no useful error, so an earlier attempt's is kept.
	if retryCause == nil || *cause == nil || ctx.Err() == nil {
		*cause = retryCause
	}
	s.member.CommitsAnswered(commits, *cause)
	return retryErr
}

// awaitCommit waits for a barrier's commits to be confirmed.
func (s *session) awaitCommit(ctx context.Context, timeout time.Duration, b *group.Barrier) error {
	defer s.member.Abandon(b)
	cause := func() error {
		retryCause, _ := s.member.CommitErrors()
		return cmp.Or(retryCause, errors.New("no answer to a commit"))
	}
	switch err := s.await(ctx, timeout, b.Done, cause); {
	case errors.Is(err, errs.Unavailable):
		return err
	case err != nil:
		return fmt.Errorf("%w: %w", err, cause())
	case len(b.Lost) == 0:
		return nil
	}
	_, denial := s.member.CommitErrors()
	return cmp.Or(denial, errs.New(errs.NotHeld, "topic %q partition %d was lost before its commit was confirmed",
		b.Lost[0].Topic, b.Lost[0].Partition))
}

// seek moves the cursor of a held partition, and waits for the grant that follows.
func (s *session) seek(ctx context.Context, c *conn.Client, key group.Key, offset int64) error {
	holding := s.member.BeginSeek(key, offset)
	if holding == nil {
		return errNotHeld(key)
	}
	moves := []*brokerapi.CursorMove{{Partition: int32(key.Partition), Offset: offset, Grant: holding.Grant}}
	err := c.Call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) error {
		return b.SeekGroup(ctx, s.cfg.Group, key.Topic, holding.TopicID, moves)
	})
	// NotHeld may mean that an earlier attempt worked, and so ended the grant. The next grant shows whether it did.
	if err != nil && !errors.Is(err, errs.NotHeld) {
		return err
	}
	cause := func() error { return errors.New("no word from the group's coordinator") }
	if err := s.await(ctx, c.Timeout, holding.Unlisted, cause); err != nil {
		return err
	}
	if s.member.SeekDone(holding) {
		return nil
	}
	return err
}

// await waits for done. It calls cause to say why it is waiting, or has given up.
func (s *session) await(ctx context.Context, timeout time.Duration, done <-chan struct{}, cause func() error) error {
	select {
	case <-done: // this wins over a context that has ended
		return nil
	default:
	}
	var waited conn.Stopwatch
	for began := time.Now(); waited.Read(time.Now()) < timeout; {
		select {
		case <-done:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-s.task.Ctx.Done():
			return errClosed
		case <-time.After(conn.CheckInterval):
			conn.ReportWait(ctx, began, cause())
		}
	}
	return errs.TimedOut(timeout, cause())
}

// close commits what is marked, ends the goroutines and leaves the group.
func (s *session) close() error {
	ctx, cancel := conn.WithTimeout(context.Background(), s.client.CloseTimeout())
	defer cancel()
	err := s.awaitCommit(ctx, s.client.Timeout, s.member.Flush())
	s.task.Stop()
	if s.cfg.Member == "" && ctx.Err() == nil {
		err = cmp.Or(err, s.client.Call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) error {
			return b.LeaveGroup(ctx, s.cfg.Group, s.id, s.incarnation)
		}))
	}
	if errors.Is(err, context.Canceled) {
		cause := strings.TrimPrefix(err.Error(), context.Canceled.Error()+": ")
		return errs.TimedOut(s.client.CloseTimeout(), errors.New(cause))
	}
	return err
}
