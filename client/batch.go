package client

import (
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/internal/record"
)

// These bound what a record and each of its headers add to their bytes in a batch.
const (
	recordOverhead = 32
	headerOverhead = 8
)

// costOf is what a message counts for against the buffer's size.
func costOf(r *record.Record) int { return r.Size() + recordOverhead + headerOverhead*len(r.Headers) }

// A batch is messages that are stored together or not at all.
type batch struct {
	partition int
	// serial orders a producer's batches by when their first messages were accepted.
	serial uint64
	opened time.Time
	// The messages are in records until the batch is built, and then in data.
	records   *record.Builder
	data      record.Batch
	callbacks []func(Receipt, error)
	// pinned lists, by index, the messages that were sent to this partition by name.
	pinned []int32
	cost   int
	// early says that the batch was taken before it was full.
	early bool

	offset int64
	err    error
}

// A queue holds the batches of one partition that the sender has yet to take.
type queue struct {
	full []*batch
	open *batch
	// troubled steers messages that may go anywhere to other partitions.
	troubled atomic.Bool
}

func (q *queue) popAll() (all []*batch) {
	for len(q.full) > 0 || q.open != nil {
		all = append(all, q.pop())
	}
	return all
}

func (q *queue) pop() (oldest *batch) {
	if len(q.full) == 0 {
		oldest, q.open = q.open, nil
		return oldest
	}
	oldest, q.full[0], q.full = q.full[0], nil, q.full[1:]
	return oldest
}
