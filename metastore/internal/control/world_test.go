package control

import (
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/metastore/internal/consensus"
	"github.com/quire-mq/quire/metastore/internal/repair"
	"github.com/quire-mq/quire/metastore/internal/simtest"
)

// A world adds to simtest's the rest of what a controller knows.
type world struct {
	*simtest.World
	repairs      repair.Status
	groupVersion int64
}

func newWorld(t *testing.T, nodes ...*metaapi.Node) *world {
	t.Helper()
	return &world{World: simtest.New(t, nodes...)}
}

func newBookieWorld(t *testing.T, replicas int32, bookies ...string) *world {
	t.Helper()
	return &world{World: simtest.WithBookies(t, replicas, bookies...)}
}

func (w *world) view(members ...consensus.Member) view {
	return view{State: w.State, live: w.Live, members: members, repairs: w.repairs, now: w.Now}
}

func (w *world) report(members ...consensus.Member) *Report {
	in := inspection{view: w.view(members...), grace: 10 * time.Second, maxLedgers: limits.Cluster.Ledgers, groupVersion: w.groupVersion}
	return in.run()
}

func (w *world) problems(members ...consensus.Member) []string { return w.report(members...).Problems }

// copyTo gives a bookie a whole copy of a ledger, as repair would.
func (w *world) copyTo(ledger int64, bookie string) {
	w.Helper()
	stamp := w.Apply(&metaapi.Command{BeginCopy: &metaapi.BeginCopy{Ledger: ledger, Bookie: bookie}})
	w.Apply(&metaapi.Command{ConfirmCopy: &metaapi.ConfirmCopy{Ledger: ledger, Bookie: bookie, Stamp: stamp, Run: 1}})
}

func voters(ids ...string) (members []consensus.Member) {
	for _, id := range ids {
		members = append(members, consensus.Member{ID: id, Voter: true})
	}
	return members
}

// peer returns a metastore node whose address is its id.
func peer(id, name string) *metaapi.Node {
	return &metaapi.Node{ID: id, Role: metaapi.Role_METASTORE, Address: id, Name: name, Format: node.Format}
}
