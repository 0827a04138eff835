package dispatch

import (
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/meta"
)

// receipts holds the answers that a queue has lately taken, so that a repeat can be confirmed.
// That a message is done would not show that: another lease may have ended it.
type receipts struct {
	newer, older map[meta.QueueReceiptKey]uint64
}

// An answer is how a worker ended a message's lease.
type answer struct {
	lease  int64
	action brokerapi.Action
}

// receipt returns the key and mask of an answer for the message at a position.
func (a answer) receipt(source int32, position int64) (_ meta.QueueReceiptKey, mask uint64) {
	key := meta.QueueReceiptKey{Lease: a.lease, Source: int64(source), Block: position >> 6, Action: int64(a.action)}
	return key, 1 << (position & 63)
}

func (r *receipts) add(key meta.QueueReceiptKey, mask uint64) {
	if r.newer == nil || len(r.newer) == meta.QueueReceiptsKept {
		r.newer, r.older = make(map[meta.QueueReceiptKey]uint64), r.newer
	}
	r.newer[key] |= mask
}

func (r *receipts) has(key meta.QueueReceiptKey, mask uint64) bool {
	return (r.newer[key]|r.older[key])&mask != 0
}
