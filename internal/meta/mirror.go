package meta

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
)

const (
	// watchWait is how often a quiet metastore is heard from.
	watchWait = time.Second
	// touchTime without a word from it outlasts an election.
	touchTime = 3 * time.Second
	// slowTime is how much longer than usual a caller waits for a leader that is slow, but there.
	slowTime = 10 * time.Second
)

// A Mirror follows the metadata, and proposes changes to it. Without the
// metastore it keeps the last state it had.
type Mirror struct {
	client    *Client
	proposals proposals

	mu      sync.RWMutex
	state   *State
	heard   time.Time
	changed chan struct{}
}

// NewMirror returns an empty mirror, which Run fills.
func NewMirror(client *Client) *Mirror {
	return &Mirror{
		client:    client,
		proposals: proposals{wake: make(chan struct{}, 1)},
		state:     NewState(),
		changed:   make(chan struct{}),
	}
}

// Run follows the metastore until ctx ends or the metastore refuses this node.
// It calls observe after merging each update and before anybody can view the
// result, so observe must neither block nor call the mirror.
func (m *Mirror) Run(ctx context.Context, observe func(*State, *metaapi.Update)) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		m.proposals.send(ctx, m.client)
		return nil
	})
	group.Go(func() error { return m.follow(ctx, observe) })
	return group.Wait()
}

func (m *Mirror) follow(ctx context.Context, observe func(*State, *metaapi.Update)) error {
	for version, restoring := int64(0), false; ; {
		update, err := Call(ctx, m.client, func(api *metaapi.MetastoreClient, cluster string) (*metaapi.Update, error) {
			return api.Watch(ctx, cluster, version, int32(m.client.speedup.Shorten(watchWait).Milliseconds()))
		})
		if err != nil {
			return err
		}
		if restoring && !update.Full {
			// The restore may have been given up. The same versions mean other things to the old metastore.
			version = 0
			continue
		}
		m.mu.Lock()
		m.heard = time.Now()
		if update.Version > version || restoring {
			m.state.Merge(update)
			version, restoring = update.Version, m.state.Cluster().Restoring
			observe(m.state, update)
			close(m.changed)
			m.changed = make(chan struct{})
		}
		m.mu.Unlock()
		// A restored metastore is behind until its era begins, and does not hold the call.
		if update.Version < version {
			backoff.Sleep(ctx, HeartbeatInterval)
		}
	}
}

// View calls read with the state, which must not be kept, though its records
// may be. read must not block.
func (m *Mirror) View(read func(*State)) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	read(m.state)
}

// Connected reports whether the metastore has been heard from lately. It is a hint
// for liveness, never grounds for safety.
func (m *Mirror) Connected() bool { return m.silence() < m.client.speedup.Shorten(touchTime) }

func (m *Mirror) silence() time.Duration {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return time.Since(m.heard)
}

// WithTimeout bounds a wait for the metastore. The context ends after the usual time unless a leader is still heard
// from, since one whose disks are slow answers late, and a caller that began again each time would never be answered.
func (m *Mirror) WithTimeout(ctx context.Context, usual time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithTimeout(ctx, usual+slowTime)
	timer := time.AfterFunc(m.client.speedup.Shorten(usual), func() {
		defer cancel()
		for ctx.Err() == nil && m.silence() < m.client.speedup.Shorten(2*watchWait) {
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

// Sync returns once the mirror reflects every change made before the call.
func (m *Mirror) Sync(ctx context.Context) error {
	standing, err := m.client.ClusterInfo(ctx, "")
	if err != nil {
		return err
	}
	return m.awaitVersion(ctx, standing.Version)
}

// Propose has a command applied, and returns its result once the mirror shows
// its effect. It repeats the command until the outcome is settled, so the error
// is a refusal, unless ctx ended first.
func (m *Mirror) Propose(ctx context.Context, command *metaapi.Command) (int64, error) {
	return m.settle(ctx, m.proposals.add(ctx, command))
}

// ProposeAll is Propose for commands that may share a Raft entry. Each succeeds
// or fails alone.
func (m *Mirror) ProposeAll(ctx context.Context, commands []*metaapi.Command) []error {
	proposed := make([]*proposal, len(commands))
	for i, command := range commands {
		proposed[i] = m.proposals.add(ctx, command)
	}
	errs := make([]error, len(commands))
	for i, p := range proposed {
		_, errs[i] = m.settle(ctx, p)
	}
	return errs
}

func (m *Mirror) settle(ctx context.Context, p *proposal) (int64, error) {
	select {
	case <-p.done:
	case <-ctx.Done():
		return 0, ErrUnreachable
	}
	// A refusal waits too, so that the caller can look up its cause.
	if err := m.awaitVersion(ctx, p.version); err != nil {
		return 0, err
	}
	return p.value, p.err
}
