package client

import (
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/rpc"
)

const (
	// firstContact is how long traffic waits to learn whether a new address works.
	firstContact = 200 * time.Millisecond
	// longestShun bounds the time between probes of an address that does not.
	longestShun = 5 * time.Second
)

// brokers knows the cluster's addresses and which of them answer. It finds out
// with probes, so that messages never wait on an address that leads nowhere.
type brokers struct {
	given []string
	pool  *rpc.Pool
	tasks *tasks

	mu      sync.Mutex
	learned []string
	peers   map[string]*peer
}

type peer struct {
	// Both are zero until the first call to the address ends.
	up        bool
	downSince time.Time
	// mismatch says that the last call failed over TLS.
	mismatch bool

	probingSince time.Time
	nextProbe    time.Time
}

type reach int

const (
	untried reach = iota
	reachable
	unreachable
)

// reach says what is known of addr, and sets about learning more unless it is up.
func (b *brokers) reach(addr string, now time.Time) reach {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.reachLocked(addr, now)
}

func (b *brokers) reachLocked(addr string, now time.Time) reach {
	p := b.peer(addr)
	if !p.up {
		b.probe(addr, p, now)
	}
	switch {
	case p.up && (p.probingSince.IsZero() || now.Sub(p.probingSince) < stall):
		return reachable
	case !p.up && p.downSince.IsZero() && now.Sub(p.probingSince) < firstContact:
		return untried
	}
	return unreachable
}

// pick returns a broker for a call that any can answer. Turn 0 is the first
// given address that works, and later turns go round the others.
func (b *brokers) pick(turn int, now time.Time) string {
	b.mu.Lock()
	defer b.mu.Unlock()
	all := slices.Concat(b.given, b.learned)
	var working []string
	for _, addr := range all {
		if b.reachLocked(addr, now) == reachable {
			if working = append(working, addr); len(working) > turn {
				return addr
			}
		}
	}
	if len(working) == 0 {
		working = all
	}
	return working[turn%len(working)]
}

// learn takes a route's list of live brokers.
func (b *brokers) learn(live []string) {
	live = slices.DeleteFunc(slices.Sorted(slices.Values(live)), func(addr string) bool {
		return slices.Contains(b.given, addr)
	})
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, addr := range b.learned {
		if !slices.Contains(live, addr) {
			delete(b.peers, addr)
		}
	}
	b.learned = live
}

// suspect probes an address whose answer to something is late.
func (b *brokers) suspect(addr string, now time.Time) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.probe(addr, b.peer(addr), now)
}

// mismatched reports whether err is a disagreement over TLS that trying elsewhere
// will not cure. An advertised address may lead anywhere, so a given one must
// disagree too, and none may work.
func (b *brokers) mismatched(err error) bool {
	if !tlsMismatch(err) {
		return false
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	mayWork := func(addr string) bool { return b.peer(addr).downSince.IsZero() }
	disagrees := func(addr string) bool { return b.peer(addr).mismatch }
	return slices.ContainsFunc(b.given, disagrees) && !slices.ContainsFunc(slices.Concat(b.given, b.learned), mayWork)
}

// report notes how a call to addr ended. A refusal is a sign of life.
func (b *brokers) report(addr string, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.peer(addr).note(err)
}

func (p *peer) note(err error) {
	now := time.Now()
	p.mismatch = tlsMismatch(err)
	if err == nil || refusal(err) != nil || unknownMethod(err) {
		p.up, p.downSince, p.nextProbe = true, time.Time{}, now.Add(tick)
		return
	}
	if p.downSince.IsZero() {
		p.downSince = now
	}
	p.up, p.nextProbe = false, now.Add(min(now.Sub(p.downSince), longestShun))
}

func (b *brokers) peer(addr string) *peer {
	p := b.peers[addr]
	if p == nil {
		p = new(peer)
		b.peers[addr] = p
	}
	return p
}

func (b *brokers) probe(addr string, p *peer, now time.Time) {
	if !p.probingSince.IsZero() || now.Before(p.nextProbe) {
		return
	}
	p.probingSince = now
	b.tasks.start(func() {
		// A search for nothing is the cheapest call there is.
		_, err := brokerapi.NewBrokerClient(b.pool.Conn(addr)).Seek(b.tasks.ctx, &brokerapi.SeekRequest{})
		b.mu.Lock()
		defer b.mu.Unlock()
		p.probingSince = time.Time{}
		p.note(err)
	})
}
