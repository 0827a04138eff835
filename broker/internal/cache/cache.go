// Package cache holds the batches that a broker has most recently acknowledged, across all its partitions, so that
// consumers who keep up cause no reads from bookies.
//
// Eviction is first in, first out, because each consumer reads a batch at the tail of a log once, soon after it is
// written. Batches that are read from bookies are not added, so reading a backlog evicts nothing.
package cache

import (
	"sync"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// overhead is the memory that a batch is counted as taking beside its bytes.
const overhead = 256

// A Key names a batch by its ledger and first offset. That pair is never reused, so nothing is invalidated.
type Key struct {
	Ledger, Offset int64
}

// An Item is a cached batch.
type Item struct {
	Batch *brokerapi.StoredBatch
	// Entry is the id of the batch's entry in the ledger.
	Entry int64
}

// A Cache is safe for concurrent use.
type Cache struct {
	mu    sync.RWMutex
	free  int
	items map[Key]Item
	order []Key
}

// New returns a cache of the given size in bytes.
func New(size int) *Cache {
	return &Cache{free: size, items: make(map[Key]Item)}
}

// Put adds a batch that has not been added before.
func (c *Cache) Put(key Key, item Item) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.items[key] = item
	c.order = append(c.order, key)
	c.free -= item.size()
	for c.free < 0 {
		c.free += c.items[c.order[0]].size()
		delete(c.items, c.order[0])
		c.order = c.order[1:]
	}
}

// Get returns a batch, if it is still there.
func (c *Cache) Get(key Key) (Item, bool) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	item, ok := c.items[key]
	return item, ok
}

func (i Item) size() int { return len(i.Batch.Batch) + overhead }
