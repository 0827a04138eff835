package nemesis

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/chaos/internal/history"
	"github.com/quire-mq/quire/internal/backoff"
)

const (
	// lagTime is enough for a node that is cut off to miss some writes, and too short for it to be found dead.
	lagTime = 150 * time.Millisecond
	// lateTime is how long a late node's links stay slow or cut after the others have started.
	lateTime = 2 * time.Second
)

// rollBackDisk carries out a fault that takes a disk back in time, which can be done only while its node is stopped.
func (n *Nemesis) rollBackDisk(ctx context.Context, s step) error {
	target := s.Nodes[0]
	damage, err := n.inject(ctx, s.Fault)
	if err != nil {
		return err
	}
	backoff.Sleep(ctx, s.hold)
	if err := n.awaitWrite(ctx, target); err != nil {
		return errors.Join(err, damage.heal(ctx))
	}
	stop, err := n.stopWithOneBehind(ctx, s.crash)
	if err != nil {
		return errors.Join(err, damage.heal(ctx))
	}
	damage.confirm(ctx)
	if err := errors.Join(damage.heal(ctx), n.startWithOneLate(ctx, s, stop)); err != nil {
		return err
	}
	return n.finishRepair(ctx, s.Fault)
}

// awaitWrite waits until a node has stored something more, so that it has something to lose.
func (n *Nemesis) awaitWrite(ctx context.Context, node Node) error {
	name := "quire_bookie_appended_entries_total"
	if node.Role == Metastore {
		name = "quire_metastore_raft_last_index"
	}
	return n.awaitGrowth(ctx, node.Name+" has stored something", node, name, 1)
}

func (n *Nemesis) stopWithOneBehind(ctx context.Context, c crash) (stop *injected, err error) {
	if c.behind.Kind != "" {
		var behind *injected
		if behind, err = n.inject(ctx, c.behind); err != nil {
			return nil, err
		}
		defer func() { err = errors.Join(err, behind.heal(ctx)) }()
		behind.confirm(ctx)
		backoff.Sleep(ctx, lagTime)
	}
	if stop, err = n.inject(ctx, c.stop); err != nil {
		return nil, err
	}
	stop.confirm(ctx)
	return stop, nil
}

func (n *Nemesis) startWithOneLate(ctx context.Context, s step, stop *injected) error {
	if s.crash.late.Kind == "" {
		return stop.heal(ctx)
	}
	late, err := n.inject(ctx, s.crash.late)
	err = errors.Join(err, stop.heal(ctx))
	if late == nil {
		return err
	}
	late.confirm(ctx)
	if target := s.Nodes[0]; err == nil && target.Role == Bookie {
		// No ledger is recovered before the metastore is back, and has heard from the bookies.
		err = n.await(ctx, target.Name+" is back", func(ctx context.Context) error {
			_, err := n.serving(ctx, target)
			return err
		})
	}
	backoff.Sleep(ctx, lateTime)
	return errors.Join(err, late.heal(ctx))
}

// failOver kills the metastore's leader, and requires the others to take a change without it.
func (n *Nemesis) failOver(ctx context.Context, s step) error {
	// A call takes several rounds of Raft, so this client has the default timeout.
	slowAdmin, err := client.New(n.clientConfig)
	if err != nil {
		return err
	}
	defer slowAdmin.Close()
	var leader Node
	err = n.await(ctx, "the slow metastore has a leader", func(ctx context.Context) error {
		status, err := slowAdmin.ClusterStatus(ctx)
		if err != nil {
			return err
		}
		for _, listed := range status.Metastore {
			i := slices.IndexFunc(s.Nodes, func(node Node) bool { return node.Addr == listed.Address })
			if listed.Leader && i >= 0 {
				leader = s.Nodes[i]
				return nil
			}
		}
		return errors.New("the status names none")
	})
	if err != nil {
		return err
	}
	kill, err := n.inject(ctx, Fault{Kind: Kill, Nodes: []Node{leader}})
	if err != nil {
		return err
	}
	kill.confirm(ctx)
	err = n.await(ctx, "the slow metastore has taken a change under a new leader", func(ctx context.Context) error {
		_, err := slowAdmin.SeekGroup(ctx, "failover", n.cfg.Topic, client.Latest(), 0)
		return err
	})
	return errors.Join(err, kill.heal(ctx))
}

// awaitClockProblem waits until the cluster's status names a node for its clock.
func (n *Nemesis) awaitClockProblem(ctx context.Context, node Node) error {
	names := func(problem string) bool {
		return strings.Contains(problem, "clock") && strings.Contains(problem, node.Addr)
	}
	return n.await(ctx, "the status names the clock of "+node.Name, func(ctx context.Context) error {
		status, err := n.admin.ClusterStatus(ctx)
		if err == nil && !slices.ContainsFunc(status.Problems, names) {
			return fmt.Errorf("its problems are %q", status.Problems)
		}
		return err
	})
}

// CurrentBackup returns a backup that has every change made before the call.
func CurrentBackup(ctx context.Context, c *client.Client) ([]byte, error) {
	backup, stale, err := c.Backup(ctx)
	if err == nil && stale {
		return nil, errors.New("the broker is disconnected from the metastore")
	}
	return backup, err
}

// restore takes a backup, lets the cluster go on for a while, and then replaces the whole metastore.
func (n *Nemesis) restore(ctx context.Context, s step) error {
	if err := n.AwaitHealthy(ctx); err != nil {
		return err
	}
	var era float64
	bookie := s.eraBookie
	taken := history.Event{Op: history.Backup}
	err := n.await(ctx, "a backup is taken", func(ctx context.Context) (err error) {
		if era, err = n.metric(ctx, bookie, eraMetric); err != nil {
			return err
		}
		taken.Start = n.log.Now()
		s.Backup, err = CurrentBackup(ctx, n.admin)
		return err
	})
	if err != nil {
		return err
	}
	n.log.Record(taken, nil)
	partitions := 0
	if s.resize {
		if partitions, err = n.resize(ctx, s.Seed, 0); err != nil {
			return err
		}
	}
	backoff.Sleep(ctx, s.hold)

	restore, err := n.inject(ctx, s.Fault)
	if err != nil {
		return err
	}
	restore.effect = newEra{restore.effect, n.cluster, bookie, era}
	restore.confirm(ctx)
	// Brokers go on by the old metadata until they hear of the new, so the fault lasts until all is well.
	if err = n.do(func() error { return restore.effect.Heal(ctx) }); err == nil {
		err = n.AwaitHealthy(ctx)
	}
	n.end(restore.event, restore.unconfirmed)
	if err == nil && s.resize {
		// Only a partition that exists can report a gap, so the operator makes the change again.
		_, err = n.resize(ctx, s.Seed, partitions)
	}
	return err
}

const eraMetric = "quire_bookie_era"

// newEra is the effect of a restore, which is confirmed once a bookie has entered a later era than from.
type newEra struct {
	Effect
	cluster Cluster
	bookie  Node
	from    float64
}

func (e newEra) Confirm(ctx context.Context) (string, error) {
	evidence, err := e.Effect.Confirm(ctx)
	if err != nil {
		return "", err
	}
	era, err := e.cluster.Metric(ctx, e.bookie, eraMetric)
	if err != nil || era <= e.from {
		return "", errors.Join(err, fmt.Errorf("%s is in no new era", e.bookie.Name))
	}
	return fmt.Sprintf("%s; %s is in era %v", evidence, e.bookie.Name, era), nil
}
