package meta

import (
	"context"
	"slices"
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
	// disconnectTime is how long a mirror goes without an answer before it counts as disconnected. It outlasts an
	// election.
	disconnectTime = 3 * time.Second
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
// update and before anybody can view the result, so observe must neither block nor call the mirror.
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
		update, err := Call(ctx, m.client, func(api *metaapi.MetastoreClient, cluster string) (*metaapi.Update, error) {
			return api.Watch(ctx, cluster, version, int32(m.client.speedup.Shorten(watchWait).Milliseconds()))
		})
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
		m.heardAt = time.Now()
		if update.Version > version || restoring {
			m.state.Merge(update)
			version, restoring = update.Version, m.state.Cluster().Restoring
			observe(m.state, update)
			close(m.changed)
			m.changed = make(chan struct{})
		}
		m.mu.Unlock()
		// A restored metastore is behind this mirror until its era begins, and answers each watch at once.
		if update.Version < version {
			backoff.Sleep(ctx, HeartbeatInterval)
		}
	}
}

// View calls read with the state, which must not be kept, though its records may be. read must not block.
func (m *Mirror) View(read func(*State)) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	read(m.state)
}

// Connected reports whether the metastore has been heard from lately. It is a hint for liveness, never grounds for
// safety.
func (m *Mirror) Connected() bool { return m.silence() < m.client.speedup.Shorten(disconnectTime) }

func (m *Mirror) silence() time.Duration {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return time.Since(m.heardAt)
}

// WithTimeout bounds a wait for the metastore. The context ends after the usual time, but lasts up to slowLeaderTime
// longer while the mirror still hears from a leader. A leader with slow disks answers late, so a caller that always
// gave up after the usual time and tried again would never get an answer.
func (m *Mirror) WithTimeout(ctx context.Context, usual time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithTimeout(ctx, usual+slowLeaderTime)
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
	info, err := m.client.ClusterInfo(ctx, "")
	if err != nil {
		return err
	}
	return m.awaitVersion(ctx, info.Version)
}

// Propose has a command applied, and returns its result once the mirror shows its effect. It repeats the command until
// it has a definite outcome, so an error is a refusal unless ctx ended first.
func (m *Mirror) Propose(ctx context.Context, command *metaapi.Command) (int64, error) {
	return m.awaitOutcome(ctx, m.batcher.add(ctx, command))
}

// ProposeAll is Propose for commands that may share a Raft entry. Each succeeds or fails alone.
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

const (
	// batchSize bounds the commands in one Raft entry.
	batchSize = 2048
	// batchSpans bounds the spans of offsets that a batch's AdvanceQueue commands carry, so that it fits in a frame.
	batchSpans = 16 << 10
	// After a batch of busyBatch commands or more, others are likely to follow. So unless that batch was full, the
	// batcher waits gatherTime for the next to grow. A round of Raft costs as much as hundreds of commands.
	busyBatch  = 16
	gatherTime = 25 * time.Millisecond
)

// A batcher sends a node's commands to the leader: those that gather during one round of Raft go together in the next.
// Each has a caller waiting for it, which bounds the queue.
type batcher struct {
	wake wake.Signal

	mu    sync.Mutex
	queue []*proposal
}

type proposal struct {
	command *metaapi.Command
	// ctx is the caller's. The command is dropped once it ends.
	ctx  context.Context
	done chan struct{}

	version int64
	value   int64
	err     error
}

func (b *batcher) add(ctx context.Context, command *metaapi.Command) *proposal {
	p := &proposal{command: command, ctx: ctx, done: make(chan struct{})}
	b.mu.Lock()
	b.queue = append(b.queue, p)
	b.mu.Unlock()
	b.wake.Notify()
	return p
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
		reply, err := Call(ctx, client, func(api *metaapi.MetastoreClient, cluster string) (*metaapi.Outcomes, error) {
			// Call repeats this function during an outage, so each attempt brings the batch up to date. If every caller
			// has given up, there is nothing to send and nobody to read the reply.
			batch = b.refill(batch)
			if len(batch) == 0 {
				return nil, nil
			}
			commands := make([]*metaapi.Command, len(batch))
			for i, p := range batch {
				commands[i] = p.command
			}
			return api.Propose(ctx, cluster, commands)
		})
		for i, p := range batch {
			p.err = err
			if err == nil {
				p.version, p.value = reply.Version, reply.Outcomes[i].Value
				if refusal := reply.Outcomes[i].Refusal; refusal != nil {
					p.err = refusal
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
	n, spans := 0, 0
	for _, p := range batch {
		spans += p.spans()
	}
	for ; n < len(b.queue) && len(batch) < batchSize && spans < batchSpans; n++ {
		batch = append(batch, b.queue[n])
		spans += b.queue[n].spans()
	}
	b.queue = slices.Delete(b.queue, 0, n)
	return batch
}

func (p *proposal) spans() (n int) {
	if advance := p.command.AdvanceQueue; advance != nil {
		for _, c := range advance.Changes {
			n += len(c.Spans)
		}
	}
	return n
}
