package client

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"math"
	mathrand "math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/client/internal/group"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// closeWait bounds a consumer's last commit and its leaving.
const closeWait = 10 * time.Second

// A session is a consumer's dealings with its group. Heartbeats, commits and
// plans each have a goroutine, so that none waits for another or for a message.
type session struct {
	client *Client
	cfg    ConsumerConfig
	id     string
	token  int64
	member *group.Member

	commitDue chan struct{}
	// denial is set once a commit has been refused because of the client's token.
	denial atomic.Pointer[brokerapi.QuireError]
	// planDue holds the latest request that the planner has not begun.
	planDue chan *brokerapi.PlanRequest
	planned int64

	life context.Context
	stop context.CancelFunc
	done chan struct{}
}

func newSession(c *Client, cfg ConsumerConfig, wakeConsumer func()) *session {
	s := &session{
		client:    c,
		cfg:       cfg,
		id:        cmp.Or(cfg.Member, "member-"+strings.ToLower(rand.Text()[:12])),
		token:     1 + mathrand.Int64N(math.MaxInt64),
		commitDue: make(chan struct{}, 1),
		planDue:   make(chan *brokerapi.PlanRequest, 1),
		done:      make(chan struct{}),
	}
	s.member = group.New(group.Config{
		Session:      cfg.SessionTimeout,
		Manual:       cfg.Commit == CommitManual,
		WakeConsumer: wakeConsumer,
		WakeCommitter: func() {
			select {
			case s.commitDue <- struct{}{}:
			default:
			}
		},
	})
	return s
}

// join enters the group and starts the goroutines. They call cleanUp as they end.
func (s *session) join(ctx context.Context, cleanUp func()) error {
	err := s.client.call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) error {
		sent := time.Now()
		a, err := sendHeartbeat(ctx, b, s.heartbeat())
		if err == nil {
			s.assign(a, sent)
		}
		return err
	})
	if err != nil {
		return err
	}
	s.life, s.stop = context.WithCancel(s.client.tasks.ctx)
	started := s.client.tasks.start(func() {
		defer close(s.done)
		defer cleanUp()
		var wg sync.WaitGroup
		wg.Go(s.keepBeating)
		wg.Go(s.keepCommitting)
		wg.Go(s.keepPlanning)
		wg.Wait()
	})
	if !started {
		return ErrClosed
	}
	return nil
}

func (s *session) heartbeat() *brokerapi.Heartbeat {
	h := &brokerapi.Heartbeat{Group: s.cfg.Group, Member: s.id, Token: s.token}
	if h.Version, h.Paused = s.member.Heartbeat(); h.Version == 0 {
		h.Topics, h.SessionMs, h.Plans = s.cfg.Topics, int32(s.cfg.SessionTimeout.Milliseconds()), s.cfg.Plan != nil
	}
	return h
}

// sendHeartbeat gives a join an index, so that if it arrives late it cannot displace
// this process's successor, or bring the member back after it has left.
func sendHeartbeat(
	ctx context.Context, b *brokerapi.BrokerClient, h *brokerapi.Heartbeat,
) (_ *brokerapi.Assignment, err error) {
	if h.Version == 0 {
		if h.Index, err = changeIndex(ctx, b); err != nil {
			return nil, err
		}
	}
	return b.Heartbeat(ctx, h)
}

func (s *session) assign(a *brokerapi.Assignment, sent time.Time) {
	s.member.Assign(a, sent)
	if request := a.PlanRequest; request != nil && request.ID != s.planned && s.cfg.Plan != nil {
		s.planned = request.ID
		select {
		case <-s.planDue:
		default:
		}
		s.planDue <- request
	}
}

// keepBeating goes straight to the coordinator while that works. An advertised
// address may lead anywhere, so only a refusal by way of another broker is believed.
func (s *session) keepBeating() {
	var (
		coordinator string
		detourUntil time.Time
		turn        int
		pause       backoff.Backoff
		// After a failure, the member needs an answer more than it needs news.
		hold bool
	)
	for s.life.Err() == nil {
		now := time.Now()
		via := path{coordinator, true}
		if coordinator == "" || now.Before(detourUntil) || s.client.brokers.reach(coordinator, now) != reachable {
			via = path{s.client.brokers.pick(turn, now), false}
		}
		a, err := s.beat(via, hold)
		if hold = err == nil; hold {
			s.assign(a, now)
			coordinator, pause = a.Coordinator, backoff.Backoff{}
			if s.member.Misled() || a.OutOfTouch {
				detourUntil, turn = time.Now().Add(detour), turn+1
			}
			continue
		}
		s.member.Miss(public(err), now)
		switch {
		case via.direct:
			detourUntil = time.Now().Add(detour)
			continue
		case passing(err):
			turn++
		case refusedWith(err, brokerapi.ErrorCode_UNKNOWN_MEMBER, brokerapi.ErrorCode_GROUP_NOT_FOUND):
			s.member.Expire()
		default:
			if refusedWith(err, brokerapi.ErrorCode_MEMBER_REPLACED) {
				s.member.Expire()
			}
			s.member.Fail(public(err))
			return
		}
		pause.Wait(s.life)
	}
}

// beat sends one heartbeat, and gives up in time to try another broker within
// the session.
func (s *session) beat(via path, hold bool) (*brokerapi.Assignment, error) {
	h, third := s.heartbeat(), s.cfg.SessionTimeout/3
	if h.Version == 0 {
		// A join waits for the metastore, and has no session to lose.
		third = defaultSession / 3
	}
	wait := min(third, pollWait)
	if h.Direct = via.direct; hold {
		h.WaitMs = int32(wait.Milliseconds())
	}
	ctx, cancel := context.WithTimeout(s.life, wait+min(third, stall))
	defer cancel()
	a, err := sendHeartbeat(ctx, brokerapi.NewBrokerClient(s.client.pool.Conn(via.addr)), h)
	if err != nil && ctx.Err() != nil {
		s.client.brokers.suspect(via.addr, time.Now())
		return nil, noAnswer(via.addr)
	}
	s.client.brokers.report(via.addr, err)
	return a, err
}

// seek moves the cursor of a held partition, and waits for the grant that follows.
func (s *session) seek(ctx context.Context, c *Client, key group.Key, offset int64) error {
	claim := s.member.Seek(key, offset)
	if claim == nil {
		return errNotHeld(key)
	}
	moves := []*brokerapi.CursorMove{{Partition: int32(key.Partition), Offset: offset, Grant: claim.Number}}
	err := c.call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) error {
		return b.SeekGroup(ctx, s.cfg.Group, key.Topic, claim.TopicID, moves)
	})
	// A retry is refused if an earlier attempt worked, which the next grant shows.
	if err != nil && !errors.Is(err, ErrNotHeld) {
		return err
	}
	silent := func() error { return &failure{text: "no word from the group's coordinator"} }
	if err := s.wait(ctx, c.timeout, claim.Unlisted, silent); err != nil {
		return err
	}
	if s.member.Succeeded(claim) {
		return nil
	}
	return err
}

// wait waits for done. It calls cause to say why it is waiting, or has given up.
func (s *session) wait(ctx context.Context, timeout time.Duration, done <-chan struct{}, cause func() error) error {
	select {
	case <-done:
		return nil
	default:
	}
	var waited stopwatch
	for began := time.Now(); waited.read(time.Now()) < timeout; noticeRetry(ctx, began, cause()) {
		select {
		case <-done:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-s.life.Done():
			return errConsumerClosed()
		case <-time.After(tick):
		}
	}
	return timedOut(timeout, cause())
}

// close commits what is marked, ends the goroutines and leaves the group.
func (s *session) close() error {
	patience := min(closeWait, s.client.timeout)
	ctx, cancel := withTimeout(context.Background(), patience)
	defer cancel()
	err := s.await(ctx, s.client.timeout, s.member.Flush())
	s.stop()
	<-s.done
	if s.cfg.Member == "" && ctx.Err() == nil {
		err = cmp.Or(err, s.client.call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) error {
			return b.LeaveGroup(ctx, s.cfg.Group, s.id, s.token)
		}))
	}
	if errors.Is(err, context.Canceled) {
		return timedOut(patience, &failure{text: strings.TrimPrefix(err.Error(), context.Canceled.Error()+": ")})
	}
	return err
}
