package ledger_test

import (
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// useUpRecoveryWait returns a recovery whose wait for a bookie that is down has run out. Its next attempt goes on
// without that bookie, unless the wait starts again.
func useUpRecoveryWait(t *testing.T) (r recovery, down, sound *testBookie) {
	t.Helper()
	c := newCluster(t, metaapi.Topic{Replicas: 3})
	c.newWriter().appendToAll("a")
	crashed, down, sound := c.bookies[0], c.bookies[1], c.bookies[2]
	crashed.Kill()
	c.restart(crashed)
	c.takeDown(down)

	r = c.newClient().newRecovery()
	r.wantWaiting("--recovery-wait", down)
	return r, down, sound
}

func (c *cluster) takeDown(b *testBookie) {
	c.t.Helper()
	b.Stop()
	c.await("the bookie to be marked dead", func(s *meta.State) bool { return !s.Node(b.id).Live })
}

func TestTheRecoveryWaitStartsAgainOnceTheAwaitedBookieHasAnswered(t *testing.T) {
	r, down, _ := useUpRecoveryWait(t)
	r.restart(down)
	r.wantRecovered(noLimit, 1, "a")

	r.takeDown(down)
	r.wantWaiting("--recovery-wait", down)
	r.wantDoubtful(1)
}

func TestTheRecoveryWaitStartsAgainAfterTooFewBookiesHaveAnswered(t *testing.T) {
	r, down, sound := useUpRecoveryWait(t)
	r.takeDown(sound)
	r.wantWaiting("bring it back", down, sound)

	r.restart(sound)
	r.wantWaiting("--recovery-wait", down)
	r.wantDoubtful(1)
}
