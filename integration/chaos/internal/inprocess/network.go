package inprocess

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/nemesis"
	"github.com/quire-mq/quire/internal/testcluster/faultnet"
)

const probeTimeout = 20 * time.Millisecond

// A link is one direction between two hosts.
type link struct{ from, to *faultnet.Host }

func (c *Cluster) links(f nemesis.Fault) (links []link) {
	var far []*faultnet.Host
	for _, n := range c.findAll(f.Peers) {
		far = append(far, n.Host)
	}
	if f.Clients {
		far = append(far, c.cluster.Clients)
	}
	for _, n := range c.findAll(f.Nodes) {
		for _, host := range far {
			if host == n.Host {
				continue
			}
			links = append(links, link{n.Host, host})
			if f.Kind != nemesis.OneWay {
				links = append(links, link{host, n.Host})
			}
		}
	}
	return links
}

// probe tries to connect over a link.
func probe(ctx context.Context, l link) error {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	conn, err := l.from.NewProcess().Dial(ctx, "tcp", l.to.Addr())
	if err != nil {
		return err
	}
	return conn.Close()
}

// countFault counts a fault on some links, and returns what ends it.
func countFault(faults map[link]int, links []link, heal func(link)) func() error {
	for _, l := range links {
		faults[l]++
	}
	return func() error {
		for _, l := range links {
			faults[l]--
			if faults[l] == 0 {
				heal(l)
			}
		}
		return nil
	}
}

func (c *Cluster) cut(links []link) effect {
	network := c.cluster.Net
	for _, l := range links {
		network.Cut(l.from, l.to)
	}
	return effect{
		confirm: func(ctx context.Context) (string, error) {
			if err := probe(ctx, links[0]); !errors.Is(err, context.DeadlineExceeded) {
				return "", errors.New("a probe was answered")
			}
			var total int64
			for _, l := range links {
				held, _ := network.Traffic(l.from, l.to)
				total += held
			}
			return fmt.Sprintf("a probe timed out, with %d bytes held back", total), nil
		},
		heal: countFault(c.cuts, links, func(l link) { network.HealLink(l.from, l.to) }),
	}
}

func (c *Cluster) delay(links []link, d time.Duration) effect {
	network := c.cluster.Net
	delayed := func() (total int64) {
		for _, l := range links {
			total += network.Delayed(l.from, l.to)
		}
		return total
	}
	before := delayed()
	for _, l := range links {
		network.Delay(l.from, l.to, d)
	}
	return effect{
		confirm: func(context.Context) (string, error) {
			if bytes := delayed() - before; bytes > 0 {
				return fmt.Sprintf("%d bytes delayed by %v", bytes, d), nil
			}
			return "", errors.New("nothing has been sent")
		},
		heal: countFault(c.delays, links, func(l link) { network.Delay(l.from, l.to, 0) }),
	}
}

// reset breaks the connections in Confirm, and so tries again until there is a connection to break.
func (c *Cluster) reset(links []link) effect {
	return effect{
		confirm: func(context.Context) (string, error) {
			broken := 0
			// Links come in pairs, and a reset takes both directions.
			for i := 0; i < len(links); i += 2 {
				broken += c.cluster.Net.Reset(links[i].from, links[i].to)
			}
			if broken == 0 {
				return "", errors.New("no connection is open")
			}
			return fmt.Sprintf("%d connections broken", broken), nil
		},
		heal: func() error { return nil },
	}
}
