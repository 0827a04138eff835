package consensus

import (
	"context"
	"io"
	"net"
	"sync"
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/testkit"
)

// A pipeNetwork connects the nodes that are running. A node's address is its id.
type pipeNetwork struct {
	t       *testing.T
	configs []Config
	running sync.Map
}

func newPipeNetwork(t *testing.T, nodes int) *pipeNetwork {
	t.Helper()
	p := &pipeNetwork{t: t}
	for range nodes {
		cfg, _ := newConfig(t)
		cfg.Env.Dial = p.dial
		p.configs = append(p.configs, cfg)
	}
	for _, cfg := range p.configs {
		for _, peer := range p.configs {
			id := peer.Dir.Identity.ID
			cfg.Directory.NotePeer(&metaapi.Greeting{ID: id, Name: id, Address: id})
		}
	}
	return p
}

func (p *pipeNetwork) start(i int) (n *Node, stop func()) {
	n = testkit.Must(Open(p.configs[i]))(p.t)
	n.ComparePeers(nil)
	p.running.Store(n.id, n)
	stop = sync.OnceFunc(func() {
		p.running.Delete(n.id)
		must(p.t, n.Close())
	})
	p.t.Cleanup(stop)
	return n, stop
}

func (p *pipeNetwork) dial(_ context.Context, _, addr string) (net.Conn, error) {
	n, ok := p.running.Load(addr)
	if !ok {
		return nil, net.ErrClosed
	}
	near, far := net.Pipe()
	go func() {
		_, _ = io.ReadFull(far, make([]byte, 1))
		n.(*Node).Accept(p.t.Context(), far)
	}()
	return near, nil
}

func TestANodeVotesForANewVoterWhosePromotionItHasMissed(t *testing.T) {
	network := newPipeNetwork(t, 3)
	founder, stopFounder := network.start(0)
	second, stopSecond := network.start(1)
	third, _ := network.start(2)
	lead(t, founder)
	must(t, founder.AddNonvoter(t.Context(), second.id))
	must(t, founder.Promote(t.Context(), second.id))
	must(t, founder.AddNonvoter(t.Context(), third.id))
	testkit.Until(t, "the third node has the log", func() bool { return third.LastIndex() == founder.LastIndex() })
	stopSecond()
	must(t, founder.Promote(t.Context(), third.id))
	stopFounder()

	second, _ = network.start(1)
	testkit.Until(t, "the new voter leads", func() bool { return second.Leader() == third.id })
}
