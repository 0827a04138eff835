package meta

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/wake"
)

const (
	// watchWait is how long the leader holds a watch while nothing changes.
	watchWait = time.Second
	// DisconnectTime is how long a mirror goes without an answer before it counts as disconnected. It outlasts an
	// election.
	DisconnectTime = 3 * time.Second
	// slowLeaderTime is how much longer than usual a caller waits for a leader that is slow, but still heard from.
	slowLeaderTime = 10 * time.Second
)

// A Mirror is a broker's copy of the metadata, and its way to propose changes. While the metastore is unreachable it
// keeps the last state that it had.
type Mirror struct {
	client  *Client
	batcher batcher

	mu      sync.RWMutex
	state   *State
	heardAt time.Time
	// askedAt is when the last watch that was answered was sent.
	askedAt time.Time
	changed chan struct{}
}

// NewMirror returns an empty mirror, which Run fills.
func NewMirror(client *Client) *Mirror {
	return &Mirror{
		client:  client,
		batcher: batcher{wake: wake.NewSignal()},
		state:   NewState(),
		changed: make(chan struct{}),
	}
}

// Run follows the metastore until ctx ends or the metastore refuses this node. It calls observe after merging each
// update and before anybody can view the result, so observe must neither block nor call the mirror. A full update lists
// no changes, and anything in the state may have changed.
func (m *Mirror) Run(ctx context.Context, observe func(*State, *metaapi.Update)) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		m.batcher.run(ctx, m.client)
		return nil
	})
	group.Go(func() error { return m.follow(ctx, observe) })
	return group.Wait()
}

func (m *Mirror) follow(ctx context.Context, observe func(*State, *metaapi.Update)) error {
	var version int64
	// restoring is true if the last update merged came from a metastore whose restore had yet to finish.
	restoring := false
	for {
		update, all, askedAt, err := m.client.watch(ctx, version, m.ShortenInTests(watchWait))
		if err != nil {
			return err
		}
		if restoring && !update.Full {
			// The operator may have given up the restore and started the old metastore again. Its version numbers then
			// stand for other changes, so a partial update cannot be merged. Version 0 asks for a full one.
			version = 0
			continue
		}
		m.mu.Lock()
		m.heardAt, m.askedAt = time.Now(), askedAt
		if update.Version > version || restoring {
			if update.Full {
				m.state = all
			} else {
				m.state.Merge(update)
			}
			version, restoring = update.Version, m.state.Cluster().Restoring
			observe(m.state, update)
			close(m.changed)
			m.changed = make(chan struct{})
		}
		m.mu.Unlock()
		// A restored metastore is behind this mirror until its era begins, and answers each watch at once. The pause keeps
		// this loop from spinning.
		if update.Version < version {
			backoff.Sleep(ctx, HeartbeatInterval)
		}
	}
}

// View calls read with the state, under a lock. read must not block or keep the state, though it may keep its records.
func (m *Mirror) View(read func(*State)) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	read(m.state)
}

// Loaded reports whether the mirror has ever had the metadata.
func (m *Mirror) Loaded() (loaded bool) {
	m.View(func(s *State) { loaded = s.Version() != 0 })
	return loaded
}

// Format returns the cluster's format.
func (m *Mirror) Format() (format int32) {
	m.View(func(s *State) { format = s.Format() })
	return format
}

// Connected reports whether the metastore has been heard from lately. It is a hint for liveness, never grounds for
// safety.
func (m *Mirror) Connected() bool { return m.Silence() < m.ShortenInTests(DisconnectTime) }

// Silence returns how long ago the metastore was last heard from.
func (m *Mirror) Silence() time.Duration {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return time.Since(m.heardAt)
}

// Age returns how old the state may be: it has every change that the leader had made that long ago. Unlike Silence, it
// is not shortened by an answer that was delayed. With a leader that answers, it stays under two of watchWait.
func (m *Mirror) Age() time.Duration {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return time.Since(m.askedAt)
}

// ShortenInTests returns what a timeout becomes at the speedup of the mirror's node. Outside tests it changes nothing.
func (m *Mirror) ShortenInTests(d time.Duration) time.Duration {
	return m.client.speedup.ShortenInTests(d)
}

// WithTimeout bounds a wait for the metastore. The context ends after the usual time, but lasts up to slowLeaderTime
// longer while the mirror still hears from a leader. A leader with slow disks answers late, so a caller that always
// gave up after the usual time and tried again would never get an answer.
func (m *Mirror) WithTimeout(ctx context.Context, usual time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithTimeout(ctx, usual+slowLeaderTime)
	timer := time.AfterFunc(m.ShortenInTests(usual), func() {
		defer cancel()
		for ctx.Err() == nil && m.Silence() < m.ShortenInTests(2*watchWait) {
			backoff.Sleep(ctx, HeartbeatInterval)
		}
	})
	return ctx, func() {
		timer.Stop()
		cancel()
	}
}

// Await returns once ready holds for the state, or ctx ends.
func (m *Mirror) Await(ctx context.Context, ready func(*State) bool) error {
	for {
		m.mu.RLock()
		ok, changed := ready(m.state), m.changed
		m.mu.RUnlock()
		if ok {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ErrUnreachable
		}
	}
}

func (m *Mirror) awaitVersion(ctx context.Context, version int64) error {
	return m.Await(ctx, func(s *State) bool { return s.Version() >= version })
}

// Refresh returns once the mirror reflects every change made before the call.
func (m *Mirror) Refresh(ctx context.Context) error {
	info, err := m.client.ClusterInfo(ctx, "")
	if err != nil {
		return err
	}
	return m.awaitVersion(ctx, info.Version)
}

// Propose sends a command to the metastore, and returns its result once the mirror shows its effect. It repeats the
// command until it has a definite outcome, so an error is a refusal unless ctx ended first.
func (m *Mirror) Propose(ctx context.Context, command *metaapi.Command) (int64, error) {
	return m.awaitOutcome(ctx, m.batcher.add(ctx, command))
}

// Submit is Propose for a caller that needs no outcome, and does not wait. The caller must bound how often it submits.
func (m *Mirror) Submit(ctx context.Context, command *metaapi.Command) { m.batcher.add(ctx, command) }

// SubmitLazily is Submit for a command that is not worth a round of Raft. It goes with the node's next command, or
// after lazyTime.
func (m *Mirror) SubmitLazily(ctx context.Context, command *metaapi.Command) {
	m.batcher.addLazily(ctx, command)
}

// ProposeAll is Propose for commands that may share a Raft entry. The state machine accepts or refuses each alone. The
// leader refuses a whole batch only for a command that the cluster's format lacks, or that no broker may give.
func (m *Mirror) ProposeAll(ctx context.Context, commands []*metaapi.Command) []error {
	proposed := make([]*proposal, len(commands))
	for i, command := range commands {
		proposed[i] = m.batcher.add(ctx, command)
	}
	errs := make([]error, len(commands))
	for i, p := range proposed {
		_, errs[i] = m.awaitOutcome(ctx, p)
	}
	return errs
}

func (m *Mirror) awaitOutcome(ctx context.Context, p *proposal) (int64, error) {
	select {
	case <-p.done:
	case <-ctx.Done():
		return 0, ErrUnreachable
	}
	// Even a refused command waits for the mirror to catch up, so that the caller can look up the cause there.
	if err := m.awaitVersion(ctx, p.version); err != nil {
		return 0, err
	}
	return p.value, p.err
}
