package nemesis

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/backoff"
)

const maxPartitions = 6

// scale adds a node, lets it work for a while, then drains and removes it.
func (n *Nemesis) scale(ctx context.Context, s step) error {
	node, err := locked(n, func() (Node, error) { return n.cluster.Add(ctx, s.role) })
	if err != nil {
		return err
	}
	n.recordNodes(node)
	e := n.begin(Scale, node.Name)
	err = n.await(ctx, node.Name+" has joined", func(ctx context.Context) error {
		_, err := n.serving(ctx, node)
		return err
	})
	if err == nil {
		backoff.Sleep(ctx, s.hold)
		err = n.await(ctx, node.Name+" is drained", func(ctx context.Context) error { return n.admin.Drain(ctx, node.Addr, nil) })
	}
	if err == nil {
		err = n.do(func() error { return n.cluster.Remove(ctx, node) })
		e.Note = "it joined and was drained"
	}
	n.end(e, err)
	return err
}

// resize gives the topic a number of partitions, or for 0 one that the seed chooses and that it does not have. It
// returns the number.
func (n *Nemesis) resize(ctx context.Context, seed uint64, to int) (int, error) {
	e := n.begin(Resize, n.cfg.Topic)
	var from int
	err := n.await(ctx, n.cfg.Topic+" is resized", func(ctx context.Context) error {
		if from == 0 {
			description, err := n.admin.DescribeTopic(ctx, n.cfg.Topic)
			if err != nil {
				return err
			}
			from = description.Topic.Partitions
			to = cmp.Or(to, 1+(from+int(seed%(maxPartitions-1)))%maxPartitions)
		}
		topic, err := n.admin.ResizeTopic(ctx, n.cfg.Topic, to)
		e.Note = fmt.Sprintf("from %d partitions to %d", from, topic.Partitions)
		return err
	})
	n.end(e, err)
	return to, err
}

// awaitRepair waits until another disk may be damaged.
func (n *Nemesis) awaitRepair(ctx context.Context, f Fault) error {
	node := f.Nodes[0]
	repaired := func(ctx context.Context) error { return n.healthy(ctx, node) }
	switch {
	case f.Kind == Wipe && node.Role == Bookie:
		if err := n.forget(ctx, node); err != nil {
			return err
		}
	case f.leavesDamage():
		if err := n.awaitScrub(ctx, node); err != nil {
			return err
		}
		repaired = func(ctx context.Context) error {
			if count, err := n.metric(ctx, node, "quire_bookie_damaged_ledgers"); err != nil {
				return err
			} else if count > 0 {
				return fmt.Errorf("it has %v damaged ledgers", count)
			}
			return n.healthy(ctx, node)
		}
	}
	return n.await(ctx, node.Name+" is repaired", repaired)
}

// awaitScrub waits until a bookie has found all its damage. A pass that is under way
// may have gone by it, so that takes the end of the next.
func (n *Nemesis) awaitScrub(ctx context.Context, node Node) error {
	return n.awaitGrowth(ctx, node.Name+" has scrubbed its disk", node, "quire_bookie_scrubs_total", 2)
}

// awaitGrowth waits until one of a node's metrics has grown by so much.
func (n *Nemesis) awaitGrowth(ctx context.Context, what string, node Node, name string, by float64) error {
	var goal float64
	return n.await(ctx, what, func(ctx context.Context) error {
		value, err := n.metric(ctx, node, name)
		if err != nil {
			return err
		}
		if goal == 0 {
			goal = value + by
		}
		if value < goal {
			return fmt.Errorf("%s is %v, short of %v", name, value, goal)
		}
		return nil
	})
}

func (n *Nemesis) metric(ctx context.Context, node Node, name string) (float64, error) {
	return locked(n, func() (float64, error) { return n.cluster.Metric(ctx, node, name) })
}

// forget has the cluster forget the node whose disk was wiped. For a bookie it first waits until the
// durable topics have been copied again. The checker judges what the others lose.
func (n *Nemesis) forget(ctx context.Context, node Node) error {
	var dead client.DeadNode
	err := n.await(ctx, node.Name+" can be forgotten", func(ctx context.Context) (err error) {
		if dead, err = n.admin.PreviewForget(ctx, node.Addr); err != nil || node.Role != Bookie {
			return err
		}
		for _, loss := range dead.Losses {
			if slices.Contains(n.cfg.Durable, loss.Topic) {
				return fmt.Errorf("it alone holds %+v", loss)
			}
		}
		return n.cfg.Auditor.Replicated(ctx, n.cfg.Durable)
	})
	if err != nil {
		return err
	}
	return n.await(ctx, node.Name+" is forgotten", func(ctx context.Context) error { return n.admin.Forget(ctx, dead) })
}
