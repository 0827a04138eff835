package consensus

import (
	"maps"
	"slices"
	"sync"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// maxPeers bounds the peers remembered, far above any real group's size.
const maxPeers = 64

// A Directory knows who this node is, and where its peers may be found. A wrong address does no harm, since the
// handshake checks who has answered.
type Directory struct {
	// peers holds the configured addresses, by name.
	peers map[string]string

	mu   sync.Mutex
	self metaapi.Greeting
	// greetings holds each peer's latest, by name, so that a wiped node's replaces the one with its old id.
	greetings map[string]*metaapi.Greeting
}

// NewDirectory returns the directory of a node that was given the addresses in
// peers, by name.
func NewDirectory(self metaapi.Greeting, peers map[string]string) *Directory {
	self.Peers = slices.Sorted(maps.Keys(peers))
	return &Directory{peers: peers, self: self, greetings: make(map[string]*metaapi.Greeting)}
}

// Self returns a greeting that says who this node is.
func (d *Directory) Self() *metaapi.Greeting {
	d.mu.Lock()
	defer d.mu.Unlock()
	return new(d.self)
}

// SetCluster records the cluster that this node has become part of.
func (d *Directory) SetCluster(id string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.self.Cluster = id
}

// NotePeer notes where a peer is, unless it is of another cluster, and reports whether it did.
func (d *Directory) NotePeer(peer *metaapi.Greeting) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if peer == nil || peer.Cluster != "" && d.self.Cluster != "" && peer.Cluster != d.self.Cluster {
		return false
	}
	if len(d.greetings) >= maxPeers {
		clear(d.greetings)
	}
	d.greetings[peer.Name] = peer
	return true
}

// Locate returns the addresses that a node may be at, the likeliest first.
// record is its record in the metadata, or nil.
func (d *Directory) Locate(id string, record *metaapi.Node) []string {
	var addrs []string
	add := func(candidates ...string) {
		for _, addr := range candidates {
			if addr != "" && !slices.Contains(addrs, addr) {
				addrs = append(addrs, addr)
			}
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	for name, peer := range d.greetings {
		if peer.ID == id {
			add(peer.Address, d.peers[name])
		}
	}
	if record != nil {
		add(d.peers[record.Name], record.Address)
	}
	return addrs
}
