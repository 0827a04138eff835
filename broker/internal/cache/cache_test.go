package cache

import (
	"testing"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

func TestOldestBatchesMakeRoom(t *testing.T) {
	c := New(3 * (1000 + overhead))
	put := func(offset int64, size int) {
		c.Put(Key{1, offset}, Item{Batch: &brokerapi.StoredBatch{Batch: make([]byte, size)}, Entry: offset})
	}
	for offset := range int64(5) {
		put(offset, 1000)
	}
	for offset := range int64(5) {
		if item, ok := c.Get(Key{1, offset}); ok != (offset >= 2) || ok && item.Entry != offset {
			t.Errorf("offset %d: got %+v, %v", offset, item, ok)
		}
	}
	put(5, 10_000)
	if len(c.items) != 0 {
		t.Errorf("a batch larger than the cache left %d in it", len(c.items))
	}
}
