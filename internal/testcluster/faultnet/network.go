// Package faultnet puts faults on the links between hosts in one process.
//
// Every connection is a real one over loopback, relayed at its dialling end. A
// cut link holds bytes back and delivers them when it heals, as TCP does, so a
// message can arrive long after its sender has given up. Only hosts of the
// network can be dialled.
package faultnet

import (
	"context"
	"net"
	"sync"
	"syscall"
	"time"
)

// A Network is a set of hosts and the links between them.
type Network struct {
	wg sync.WaitGroup

	mu     sync.Mutex
	hosts  map[string]*Host
	links  map[route]*link
	relays map[*relay]struct{}
	// changed is closed, and replaced, whenever a link changes.
	changed chan struct{}
}

// A route is one direction between two hosts.
type route struct{ from, to *Host }

type link struct {
	cut   bool
	delay time.Duration
	// held counts the bytes waiting on the link, and carried those delivered.
	held, carried int64
	// delayed counts the bytes that were sent while it had a delay.
	delayed int64
}

// New returns a network without hosts.
func New() *Network {
	return &Network{
		hosts:   make(map[string]*Host),
		links:   make(map[route]*link),
		relays:  make(map[*relay]struct{}),
		changed: make(chan struct{}),
	}
}

// Close ends every connection and frees the hosts' ports.
func (n *Network) Close() {
	n.mu.Lock()
	for _, h := range n.hosts {
		_ = h.port.Close()
	}
	n.mu.Unlock()
	n.reset(func(route) bool { return true })
	n.wg.Wait()
}

// link is called with n.mu held.
func (n *Network) link(r route) *link {
	if n.links[r] == nil {
		n.links[r] = new(link)
	}
	return n.links[r]
}

func (n *Network) update(change func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	change()
	close(n.changed)
	n.changed = make(chan struct{})
}

// Cut holds back what one host sends another.
func (n *Network) Cut(from, to *Host) { n.update(func() { n.link(route{from, to}).cut = true }) }

// HealLink undoes Cut.
func (n *Network) HealLink(from, to *Host) { n.update(func() { n.link(route{from, to}).cut = false }) }

// Delay makes what one host sends another take this long.
func (n *Network) Delay(from, to *Host, d time.Duration) {
	n.update(func() { n.link(route{from, to}).delay = d })
}

// Heal undoes every cut and delay.
func (n *Network) Heal() {
	n.update(func() {
		for _, l := range n.links {
			l.cut, l.delay = false, 0
		}
	})
}

// Reset breaks the connections between two hosts, and loses what they hold. It
// returns how many there were.
func (n *Network) Reset(a, b *Host) int {
	return n.reset(func(r route) bool { return r == route{a, b} || r == route{b, a} })
}

func (n *Network) reset(match func(route) bool) (count int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for r := range n.relays {
		if match(r.route) {
			r.abort()
			count++
		}
	}
	return count
}

// Traffic returns how many bytes from one host to another are held back, and
// how many have been delivered.
func (n *Network) Traffic(from, to *Host) (held, carried int64) {
	n.mu.Lock()
	defer n.mu.Unlock()
	l := n.link(route{from, to})
	return l.held, l.carried
}

// Delayed returns how many bytes from one host to another have met a delay.
func (n *Network) Delayed(from, to *Host) int64 {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.link(route{from, to}).delayed
}

// passable waits until a route is not cut.
func (n *Network) passable(ctx context.Context, r route) error {
	for {
		n.mu.Lock()
		cut, changed := n.link(r).cut, n.changed
		n.mu.Unlock()
		if !cut {
			return ctx.Err()
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (n *Network) dial(ctx context.Context, from *Process, addr string) (net.Conn, error) {
	n.mu.Lock()
	to := n.hosts[addr]
	n.mu.Unlock()
	if to == nil {
		return nil, syscall.ECONNREFUSED
	}
	for _, r := range []route{{from.host, to}, {to, from.host}} {
		if err := n.passable(ctx, r); err != nil {
			return nil, err
		}
	}
	if to.listener() == nil {
		return nil, syscall.ECONNREFUSED
	}
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
	if err != nil {
		return nil, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if from.crashed {
		_ = conn.Close()
		return nil, syscall.ENETDOWN
	}
	return n.relay(route{from.host, to}, conn), nil
}
