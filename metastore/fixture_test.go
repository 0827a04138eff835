package metastore_test

import (
	"context"
	"fmt"
	"slices"
	"testing"

	"go.uber.org/goleak"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testkit"
	"github.com/quire-mq/quire/metastore"
)

// snapshotEvery is low so that a few dozen entries make a snapshot.
const snapshotEvery = 16

func TestMain(m *testing.M) {
	metastore.SetSnapshotEvery(snapshotEvery)
	testkit.SetParallel(12, 4)
	goleak.VerifyTestMain(m)
}

// A fixture is a cluster of metastore nodes alone, on real files. The test plays any broker or bookie.
type fixture struct {
	*testcluster.Cluster
	t      *testing.T
	ctx    context.Context
	client *meta.Client
}

func newFixture(t *testing.T, size int) *fixture {
	t.Helper()
	c := testcluster.New(t, testcluster.Config{
		Metastores: size, Bookies: testcluster.None, Brokers: testcluster.None, ShortTimeouts: true, Dir: t.TempDir,
	})
	ctx, cancel := context.WithTimeout(t.Context(), testkit.Timeout)
	t.Cleanup(cancel)
	return &fixture{Cluster: c, t: t, ctx: ctx, client: c.MetaClient(c.NewPool())}
}

// start returns a fixture whose nodes are all ready.
func start(t *testing.T, size int) *fixture {
	t.Helper()
	c := newFixture(t, size)
	c.StartAll()
	return c
}

func server(n *testcluster.Node) *metastore.Server { return n.Server().(*metastore.Server) }

func (c *fixture) running() []*testcluster.Node {
	return slices.DeleteFunc(c.Nodes(), func(n *testcluster.Node) bool { return !n.Running() })
}

func (c *fixture) stopAll() {
	c.t.Helper()
	for _, n := range c.running() {
		n.Stop()
	}
}

func (c *fixture) awaitReady() {
	c.t.Helper()
	for _, n := range c.running() {
		n.AwaitReady()
	}
}

// leader waits until a node runs the controller. Unlike Leader, it does not need that node to have heard from itself.
func (c *fixture) leader() *testcluster.Node {
	c.t.Helper()
	nodes, i := c.running(), 0
	c.Until("a node leads", func() bool {
		i = slices.IndexFunc(nodes, func(n *testcluster.Node) bool { return server(n).Leads() })
		return i >= 0
	})
	return nodes[i]
}

func (c *fixture) follower() *testcluster.Node {
	c.t.Helper()
	leader := c.leader()
	return slices.DeleteFunc(c.running(), func(n *testcluster.Node) bool { return n == leader })[0]
}

// api returns a bare Thrift client of one node.
func (c *fixture) api(n *testcluster.Node) *metaapi.MetastoreClient {
	return metaapi.NewMetastoreClient(c.NewPool().Conn(n.Addr()))
}

// awaitState waits until every running node's own copy of the metadata passes a test.
func (c *fixture) awaitState(what string, test func(*meta.State) bool) {
	c.t.Helper()
	c.Await(what, func() (err error) {
		for _, n := range c.running() {
			server(n).Raft().Read(func(state *meta.State) {
				if !test(state) {
					err = fmt.Errorf("it is not so on %s", n.Name)
				}
			})
		}
		return err
	})
}

func (c *fixture) tryPropose(commands ...*metaapi.Command) (*metaapi.Outcomes, error) {
	return meta.CallLeader(c.ctx, c.client, func(api *metaapi.MetastoreClient, cluster string) (*metaapi.Outcomes, error) {
		return api.Propose(c.ctx, cluster, commands)
	})
}

// propose returns the result of a command that must be accepted.
func (c *fixture) propose(command *metaapi.Command) int64 {
	c.t.Helper()
	outcome := testkit.Must(c.tryPropose(command))(c.t).Outcomes[0]
	if outcome.Refusal != nil {
		c.t.Fatal(outcome.Refusal)
	}
	return outcome.Value
}

func (c *fixture) lease() int64 {
	c.t.Helper()
	return c.propose(&metaapi.Command{LeaseProducers: &metaapi.LeaseProducers{Count: 1}})
}

// awaitLeased waits until every running node has applied a lease.
func (c *fixture) awaitLeased(producer int64) {
	c.t.Helper()
	c.awaitState("the producer id is leased", func(s *meta.State) bool { return s.Cluster().Producers >= producer })
}

func broker(id string) *metaapi.Node { return testcluster.FakeRecord(metaapi.Role_BROKER, id) }

func bookie(id string) *metaapi.Node { return testcluster.FakeRecord(metaapi.Role_BOOKIE, id) }
