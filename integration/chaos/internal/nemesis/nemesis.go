package nemesis

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/chaos/internal/history"
	"github.com/quire-mq/quire/internal/backoff"
)

// adminTimeout has an operator's call start afresh rather than wait on a dead link.
const adminTimeout = 5 * time.Second

// Config says which schedule to carry out.
type Config struct {
	Seed uint64
	// Duration is how long new rounds of faults keep coming. With EachKind they go
	// on until each of Kinds has come.
	Duration time.Duration
	Kinds    []Kind
	EachKind bool
	// Hold is how long a typical fault lasts.
	Hold time.Duration
	// Patience bounds each wait for a confirmation or a repair.
	Patience time.Duration
	// Topic is the one to resize.
	Topic string
	// Durable names the topics that must outlast the loss of a disk.
	Durable  []string
	Auditor  Auditor
	Operator Operator
	// Progress is given a line as each fault begins and ends, one at a time.
	Progress func(line string)
}

// An Auditor knows more of the stored copies than the cluster's health tells.
type Auditor interface {
	// Replicated returns nil if some topics have all their copies, whatever others lack.
	Replicated(ctx context.Context, topics []string) error
	// Inspect records any damage on a bookie that the cluster does not know of.
	Inspect(ctx context.Context, bookie Node)
}

// An Operator makes admin calls all the time.
type Operator interface {
	// Misdeliver has its calls arrive late, and if repeat is set on time as well.
	Misdeliver(repeat bool) Effect
}

// A Nemesis injects faults into one cluster.
type Nemesis struct {
	cfg          Config
	log          *history.Recorder
	clientConfig client.Config
	admin        *client.Client

	// mu makes calls to the cluster, its effects and Progress come one at a time.
	mu      sync.Mutex
	cluster Cluster
}

// New returns a nemesis, which must be closed.
func New(cluster Cluster, cfg Config, log *history.Recorder) (*Nemesis, error) {
	if len(cfg.Kinds) == 0 {
		cfg.Kinds = cluster.Kinds()
	}
	clientConfig := cluster.ClientConfig()
	clientConfig.Timeout = adminTimeout
	admin, err := client.New(clientConfig)
	if err != nil {
		return nil, err
	}
	n := &Nemesis{cfg: cfg, log: log, clientConfig: cluster.ClientConfig(), admin: admin, cluster: cluster}
	n.recordNodes(cluster.Nodes()...)
	return n, nil
}

func (n *Nemesis) recordNodes(nodes ...Node) {
	for _, node := range nodes {
		n.log.Record(history.Event{Op: history.Node, Start: n.log.Now(), Actor: node.Name, Key: node.Addr}, nil)
	}
}

// RecordBuild notes the version that a healthy cluster's brokers report.
func (n *Nemesis) RecordBuild(ctx context.Context) error {
	status, err := n.admin.ClusterStatus(ctx)
	if err != nil {
		return err
	}
	n.log.Record(history.Event{Op: history.Build, Start: n.log.Now(), Note: status.Brokers[0].Version}, nil)
	return nil
}

// Close releases the nemesis's connections.
func (n *Nemesis) Close() { n.admin.Close() }

// Run carries out rounds of faults, each to its end, and so leaves none in force
// unless ctx ends. It stops at the first round in which something goes wrong.
func (n *Nemesis) Run(ctx context.Context) error {
	plan := newPlanner(n.cfg.Seed, n.cluster.Nodes(), n.cfg.Kinds, n.cluster.Kinds(), n.cfg.Hold)
	var missing []Kind
	if n.cfg.EachKind {
		missing = slices.Clone(n.cfg.Kinds)
	}
	for end := n.log.Now() + n.cfg.Duration; n.log.Now() < end || len(missing) > 0; {
		if !backoff.Sleep(ctx, n.cfg.Hold/5+plan.upTo(n.cfg.Hold/2)) {
			return ctx.Err()
		}
		var round errgroup.Group
		for _, s := range plan.round() {
			missing = slices.DeleteFunc(missing, func(k Kind) bool { return k == s.Kind })
			round.Go(func() error { return n.runStep(ctx, s) })
		}
		if err := round.Wait(); err != nil {
			return err
		}
	}
	return nil
}

func (n *Nemesis) runStep(ctx context.Context, s step) (err error) {
	if !backoff.Sleep(ctx, s.delay) {
		return ctx.Err()
	}
	switch s.Kind {
	case Scale:
		err = n.scale(ctx, s)
	case Resize:
		_, err = n.resize(ctx, s.Seed, 0)
	case OldDisk, TornWrite:
		err = n.rollBackDisk(ctx, s)
	case Restore:
		err = n.restore(ctx, s)
	default:
		err = n.injectAndHeal(ctx, s)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", strings.TrimSpace(string(s.Kind)+" "+s.Target()), err)
	}
	return nil
}

// injectAndHeal injects a fault, holds it until its time is up and it is confirmed, and heals it.
func (n *Nemesis) injectAndHeal(ctx context.Context, s step) error {
	fault, err := n.inject(ctx, s.Fault)
	if err != nil {
		return err
	}
	due := n.log.Now() + s.hold
	fault.confirm(ctx)
	backoff.Sleep(ctx, due-n.log.Now())
	switch {
	case s.Kind == Wipe && s.Nodes[0].Role == Metastore:
		if err := n.forget(ctx, s.Nodes[0]); err != nil {
			n.end(fault.event, fault.unconfirmed)
			return err
		}
	case s.Kind == SlowSync && s.Nodes[0].Role == Metastore && len(s.Nodes) > 1:
		err = n.failOver(ctx, s)
	case s.Kind == WrongClock:
		err = n.awaitClockProblem(ctx, s.Nodes[0])
	}
	if err = errors.Join(err, fault.heal(ctx)); err != nil || !s.Kind.onDisk() {
		return err
	}
	return n.finishRepair(ctx, s.Fault)
}

// finishRepair waits until the cluster has got over a fault of a disk, and records that.
func (n *Nemesis) finishRepair(ctx context.Context, f Fault) error {
	if err := n.awaitRepair(ctx, f); err != nil {
		return err
	}
	if f.leavesDamage() {
		n.cfg.Auditor.Inspect(ctx, f.Nodes[0])
	}
	n.log.Record(history.Event{Op: history.Repaired, Start: n.log.Now(), Key: f.Target()}, nil)
	return nil
}

// An injected fault is one that is in force. It is recorded when it is healed.
type injected struct {
	nemesis     *Nemesis
	effect      Effect
	event       history.Event
	unconfirmed error
}

func (n *Nemesis) inject(ctx context.Context, f Fault) (*injected, error) {
	var began time.Duration
	effect, err := locked(n, func() (Effect, error) {
		began = n.log.Now()
		if f.Kind.onCalls() {
			return n.cfg.Operator.Misdeliver(f.Kind == RepeatedCalls), nil
		}
		return n.cluster.Inject(ctx, f)
	})
	if err != nil {
		return nil, err
	}
	e := n.begin(f.Kind, f.Target())
	e.Start, e.Bookies = began, f.bookies()
	if f.Kind == TornWrite {
		e.Bits = f.Bits()
	}
	return &injected{n, effect, e, errors.New("it was given up")}, nil
}

func (i *injected) confirm(ctx context.Context) {
	n := i.nemesis
	i.unconfirmed = history.Retry(ctx, n.cfg.Patience, func(ctx context.Context) (err error) {
		i.event.Note, err = locked(n, func() (string, error) { return i.effect.Confirm(ctx) })
		return err
	})
	i.event.Confirmed = n.log.Now()
}

func (i *injected) heal(ctx context.Context) error {
	defer i.nemesis.end(i.event, i.unconfirmed)
	return i.nemesis.do(func() error { return i.effect.Heal(ctx) })
}

func (n *Nemesis) begin(kind Kind, target string) history.Event {
	n.report("%s %s", kind, target)
	return history.Event{Op: history.Fault, Start: n.log.Now(), Actor: string(kind), Key: target}
}

func (n *Nemesis) end(e history.Event, unconfirmed error) {
	n.log.Record(e, unconfirmed)
	if unconfirmed != nil {
		n.report("%s %s is over, and was never confirmed: %v", e.Actor, e.Key, unconfirmed)
	} else {
		n.report("%s %s is over; it was confirmed by %q", e.Actor, e.Key, e.Note)
	}
}

func (n *Nemesis) report(format string, args ...any) {
	line := fmt.Sprintf("%7.2fs %s", n.log.Now().Seconds(), fmt.Sprintf(format, args...))
	n.mu.Lock()
	defer n.mu.Unlock()
	n.cfg.Progress(line)
}

func locked[T any](n *Nemesis, call func() (T, error)) (T, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	return call()
}

func (n *Nemesis) do(call func() error) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	return call()
}

func (n *Nemesis) await(ctx context.Context, what string, try func(context.Context) error) error {
	return n.log.Await(ctx, n.cfg.Patience, what, try)
}

// AwaitHealthy waits until every node is ready, and the cluster finds nothing wrong.
func (n *Nemesis) AwaitHealthy(ctx context.Context) error {
	return n.await(ctx, "the cluster is healthy", func(ctx context.Context) error {
		nodes, _ := locked(n, func() ([]Node, error) { return n.cluster.Nodes(), nil })
		return n.healthy(ctx, nodes...)
	})
}

// healthy returns nil if the cluster finds nothing wrong, and counts on the given nodes.
func (n *Nemesis) healthy(ctx context.Context, nodes ...Node) error {
	status, err := n.serving(ctx, nodes...)
	if err == nil && !status.Healthy {
		return errors.New(strings.Join(status.Problems, "; "))
	}
	return err
}

// serving returns the cluster's status, if the nodes are ready and it has them as live.
func (n *Nemesis) serving(ctx context.Context, nodes ...Node) (status client.ClusterStatus, err error) {
	for _, node := range nodes {
		if err := n.do(func() error { return n.cluster.Ready(ctx, node) }); err != nil {
			return status, fmt.Errorf("%s is not ready: %w", node.Name, err)
		}
	}
	if status, err = n.admin.ClusterStatus(ctx); err != nil {
		return status, err
	}
	known := slices.Concat(status.Metastore, status.Bookies, status.Brokers)
	for _, node := range nodes {
		if !slices.ContainsFunc(known, func(s client.NodeStatus) bool {
			return s.Address == node.Addr && s.Live && (s.Writable || node.Role != Bookie)
		}) {
			return status, fmt.Errorf("%s is not live, or takes no writes", node.Name)
		}
	}
	return status, nil
}
