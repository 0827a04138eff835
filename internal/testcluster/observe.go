package testcluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/testkit"
)

// Await waits until check returns nil.
func (c *Cluster) Await(what string, check func() error) {
	c.t.Helper()
	testkit.Await(c.t, what, check)
}

// Until waits until a condition holds.
func (c *Cluster) Until(what string, holds func() bool) {
	c.t.Helper()
	testkit.Until(c.t, what, holds)
}

// AwaitHealthy waits until the controller finds nothing wrong.
func (c *Cluster) AwaitHealthy() {
	c.t.Helper()
	c.Await("the cluster is healthy", func() error {
		if problems := c.Health().Problems; len(problems) > 0 {
			return errors.New(strings.Join(problems, "; "))
		}
		return nil
	})
}

// callMetastore makes a call to the metastore's leader.
func callMetastore[T any](c *Cluster, call func(context.Context, *metaapi.MetastoreClient) (T, error)) T {
	c.t.Helper()
	ctx, cancel := context.WithTimeout(c.t.Context(), testkit.Timeout)
	defer cancel()
	result, err := meta.CallLeader(ctx, meta.NewClient(c.pool, Addrs(c.Metastores), ""),
		func(api *metaapi.MetastoreClient, _ string) (T, error) { return call(ctx, api) })
	c.check(err)
	return result
}

// Health returns the controller's view.
func (c *Cluster) Health() *metaapi.Health {
	c.t.Helper()
	return callMetastore(c, func(ctx context.Context, api *metaapi.MetastoreClient) (*metaapi.Health, error) {
		return api.Health(ctx, "")
	})
}

// State returns the leader's metadata.
func (c *Cluster) State() *meta.State {
	c.t.Helper()
	ctx, cancel := context.WithTimeout(c.t.Context(), testkit.Timeout)
	defer cancel()
	return testkit.Must(meta.NewClient(c.pool, Addrs(c.Metastores), "").Load(ctx))(c.t)
}

// Propose has one command applied, as a broker would.
func (c *Cluster) Propose(command *metaapi.Command) *metaapi.Outcome {
	c.t.Helper()
	return callMetastore(c, func(ctx context.Context, api *metaapi.MetastoreClient) (*metaapi.Outcomes, error) {
		return api.Propose(ctx, "", []*metaapi.Command{command})
	}).Outcomes[0]
}

// Leader returns the metastore's leader.
func (c *Cluster) Leader() *Node {
	c.t.Helper()
	nodes := c.Health().Nodes
	return c.at(nodes[slices.IndexFunc(nodes, (*metaapi.NodeHealth).GetLeader)].Node.Address)
}

func (c *Cluster) at(addr string) *Node {
	nodes := c.Nodes()
	return nodes[slices.Index(Addrs(nodes), addr)]
}

// Record returns the record of the live node at a node's address.
func (n *Node) Record() (record *metaapi.Node) {
	n.cluster.t.Helper()
	n.cluster.Until(n.Name+" is live", func() bool {
		nodes := n.cluster.State().Nodes(n.role)
		i := slices.IndexFunc(nodes, func(r *metaapi.Node) bool { return r.Live && r.Address == n.Addr() })
		if i >= 0 {
			record = nodes[i]
		}
		return i >= 0
	})
	return record
}

// Chain returns a partition's ledgers.
func (c *Cluster) Chain(topic client.Topic, partition int) []*metaapi.Ledger {
	c.t.Helper()
	return c.State().Chain(meta.PartitionKey{Topic: topic.ID, Partition: int32(partition)})
}

// Owner waits until a running broker other than those given has taken a
// partition over and begun a ledger, and returns it. From then on it takes
// writes without the metastore.
func (c *Cluster) Owner(topic client.Topic, partition int, not ...*Node) (owner *Node) {
	c.t.Helper()
	c.Await(fmt.Sprintf("partition %d of %s is served", partition, topic.Name), func() error {
		s := c.State()
		p := s.Partition(meta.PartitionKey{Topic: topic.ID, Partition: int32(partition)})
		if p.Owner == "" {
			return errors.New("it has no owner")
		}
		owner = c.at(s.Node(p.Owner).Address)
		if !owner.Running() || slices.Contains(not, owner) {
			return fmt.Errorf("its owner is %s", owner.Name)
		}
		// Ids and epochs come from one sequence, so a lower id is an earlier owner's.
		l := s.Ledger(p.LastLedger)
		if l == nil || l.State != metaapi.LedgerState_OPEN || l.ID < p.Epoch {
			return fmt.Errorf("%s has no open ledger", owner.Name)
		}
		if !c.begun(s, l) {
			return fmt.Errorf("%s has not begun ledger %d", owner.Name, l.ID)
		}
		return nil
	})
	return owner
}

// begun reports whether a bookie holds a ledger's first entry. The metastore lists
// a ledger before its owner has heard of it.
func (c *Cluster) begun(s *meta.State, l *metaapi.Ledger) bool {
	ctx, cancel := context.WithCancel(c.t.Context())
	defer cancel()
	held := make(chan bool, len(l.WriteSet))
	for _, member := range l.WriteSet {
		go func() { held <- c.holdsFirstEntry(ctx, s.Node(member.Bookie), l) }()
	}
	for range l.WriteSet {
		if <-held {
			return true
		}
	}
	return false
}

func (c *Cluster) holdsFirstEntry(ctx context.Context, bookie *metaapi.Node, l *metaapi.Ledger) bool {
	if bookie == nil {
		return false
	}
	api := bookieapi.NewBookieClient(c.pool.Conn(bookie.Address))
	_, err := api.Read(ctx, &bookieapi.ReadRequest{Bookie: bookie.ID, Ledger: l.ID, Limit: 1})
	return err == nil
}

// Coordinator waits until a running broker coordinates a group, and returns it.
func (c *Cluster) Coordinator(group string) (coordinator *Node) {
	c.t.Helper()
	c.Until(group+" has a coordinator", func() bool {
		s := c.State()
		if g := s.GroupNamed(group); g != nil && s.Node(g.Coordinator) != nil && s.Node(g.Coordinator).Live {
			coordinator = c.at(s.Node(g.Coordinator).Address)
		}
		return coordinator != nil && coordinator.Running()
	})
	return coordinator
}

// AwaitHeld waits until a cut link holds at least so many bytes.
func (c *Cluster) AwaitHeld(from, to *Node, bytes int64) {
	c.t.Helper()
	c.Until(fmt.Sprintf("%s has sent %d bytes towards %s", from.Name, bytes, to.Name), func() bool {
		held, _ := c.Net.Traffic(from.Host, to.Host)
		return held >= bytes
	})
}
