package guarantees_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/testcluster"
)

// retire drains a node through the first broker, and stops it for good.
func (f fixture) retire(n *node) {
	f.t.Helper()
	f.Await(n.Name+" is drained", func() error {
		drain, err := f.Brokers[0].BrokerAPI().DrainNode(f.t.Context(), n.Addr(), false)
		if err == nil && !drain.Done {
			err = fmt.Errorf("%d left: %s", drain.Remaining, drain.Note)
		}
		return err
	})
	n.Stop()
	f.AwaitHealthy()
}

func TestEveryNodeIsReplacedAndRestartedUnderLoad(t *testing.T) {
	f := start(t, config{Metastores: 3, Broker: broker.Config{LedgerSize: 64 << 10}}, client.TopicSettings{Partitions: 6})
	load := f.StartLoad(f.topic)

	f.AddBroker()
	f.AddBroker()
	f.Until("each broker has its share", func() bool {
		return !slices.ContainsFunc(f.Brokers, func(b *node) bool { return b.Metric("quire_broker_partitions") != 2 })
	})
	load.AwaitProgress()
	f.retire(f.Brokers[1])
	f.Brokers[2].Stop()
	load.AwaitProgress()

	for _, old := range f.Bookies[:3] {
		f.AddBookie()
		f.retire(old)
		load.AwaitProgress()
	}
	for _, old := range f.Metastores[:3] {
		f.AddMetastore(slices.DeleteFunc(slices.Clone(f.Metastores), func(m *node) bool { return !m.Running() })...)
		f.retire(old)
		load.AwaitProgress()
	}

	current := slices.DeleteFunc(f.Nodes(), func(n *node) bool { return !n.Running() })
	for _, n := range current {
		n.Stop()
		n.Start().AwaitReady()
		f.AwaitHealthy()
		load.AwaitProgress()
	}
	load.Verify()

	for _, role := range []metaapi.Role{metaapi.Role_BOOKIE, metaapi.Role_METASTORE} {
		f.Until("the old nodes' records are gone", func() bool {
			return !slices.ContainsFunc(f.State().Nodes(role), func(n *metaapi.Node) bool {
				return !slices.Contains(testcluster.Addrs(current), n.Address)
			})
		})
	}
}

func TestNodeThatTheStatusShowsAsDownCanBeForgotten(t *testing.T) {
	f := start(t, config{Bookies: 4}, client.TopicSettings{})
	dead := f.Bookies[0]
	dead.Kill()
	f.Until("the status shows it as down", func() bool {
		return slices.ContainsFunc(f.Health().Nodes, func(n *metaapi.NodeHealth) bool { return n.Node.Address == dead.Addr() && !n.Node.Live })
	})
	must(f.Brokers[0].BrokerAPI().ForgetNode(t.Context(), dead.Addr(), true))(t)
}
