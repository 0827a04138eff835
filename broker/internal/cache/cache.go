// Package cache holds the batches that a broker has most recently acknowledged,
// across all its partitions, so that consumers who keep up cost bookies nothing.
//
// The oldest batch goes first, however often it is read: at the tail of a log
// each is wanted once by each consumer, soon. Reads of a backlog do not pass
// through, so they evict nothing.
package cache

import (
	"sync"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// overhead stands for what a batch costs beside its bytes.
const overhead = 256

// A Key names a batch by its ledger and first offset, which is for ever.
type Key struct {
	Ledger, Offset int64
}

// An Item is a cached batch.
type Item struct {
	Batch *brokerapi.StoredBatch
	// Entry is its id in the ledger.
	Entry int64
}

// A Cache is safe for concurrent use.
type Cache struct {
	mu    sync.RWMutex
	room  int
	items map[Key]Item
	order []Key
}

// New returns a cache of the given size in bytes.
func New(size int) *Cache {
	return &Cache{room: size, items: make(map[Key]Item)}
}

// Put adds a batch that has not been added before.
func (c *Cache) Put(key Key, item Item) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.items[key] = item
	c.order = append(c.order, key)
	for c.room -= item.size(); c.room < 0; c.order = c.order[1:] {
		c.room += c.items[c.order[0]].size()
		delete(c.items, c.order[0])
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
