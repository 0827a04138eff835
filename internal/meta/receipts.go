package meta

import (
	"encoding/binary"
	"iter"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// A receipt records that a queue has taken one kind of answer for some jobs of one lease, so that
// any coordinator can confirm a repeat. A lease's jobs are mostly neighbours, so a receipt has
// a mask with a bit for each position in a block of 64.
//
// Packed, it is the lease (8 bytes), source (4), block (8), action (1) and mask (8), all big-endian.
const (
	// QueueReceiptBytes is the size of a packed receipt.
	QueueReceiptBytes = 29
	// QueueReceiptsKept is the most receipts that the metastore keeps for one queue.
	QueueReceiptsKept = 50_000
)

// A QueueReceiptKey is a receipt without its mask. Its fields have one size so that it hashes quickly.
type QueueReceiptKey struct{ Lease, Source, Block, Action int64 }

// PackQueueReceipt packs a receipt onto the end of others.
func PackQueueReceipt(packed []byte, key QueueReceiptKey, mask uint64) []byte {
	packed = binary.BigEndian.AppendUint64(packed, uint64(key.Lease))
	packed = binary.BigEndian.AppendUint32(packed, uint32(key.Source))
	packed = binary.BigEndian.AppendUint64(packed, uint64(key.Block))
	return binary.BigEndian.AppendUint64(append(packed, byte(key.Action)), mask)
}

// UnpackQueueReceipts yields the keys and masks of packed receipts.
func UnpackQueueReceipts(packed []byte) iter.Seq2[QueueReceiptKey, uint64] {
	return func(yield func(QueueReceiptKey, uint64) bool) {
		for r := range slices.Chunk(packed, QueueReceiptBytes) {
			key := QueueReceiptKey{
				Lease:  int64(binary.BigEndian.Uint64(r)),
				Source: int64(int32(binary.BigEndian.Uint32(r[8:]))),
				Block:  int64(binary.BigEndian.Uint64(r[12:])),
				Action: int64(r[20]),
			}
			if !yield(key, binary.BigEndian.Uint64(r[21:])) {
				return
			}
		}
	}
}

// QueueReceipts returns a queue's packed receipts, oldest first.
func (s *State) QueueReceipts(queue int64) []byte {
	if r := s.queueReceipts[queue]; r != nil {
		return slices.Clip(r.Packed)
	}
	return nil
}

// addQueueReceipts appends in place. That changes no record that has been returned, since each ends
// before the new bytes.
func (s *State) addQueueReceipts(change *metaapi.QueueReceipts) {
	var packed []byte
	if old := s.queueReceipts[change.Queue]; old != nil {
		packed = old.Packed
	}
	packed = append(packed, change.Packed...)
	packed = packed[max(len(packed)-int(change.Keep)*QueueReceiptBytes, 0):]
	s.queueReceipts[change.Queue] = &metaapi.QueueReceipts{Queue: change.Queue, Packed: packed, Keep: change.Keep}
}
