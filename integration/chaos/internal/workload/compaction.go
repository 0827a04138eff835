package workload

import (
	"context"
	"fmt"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/chaos/internal/history"
	"github.com/quire-mq/quire/internal/backoff"
)

// CompactedTopic has one partition and one producer, so a message's sequence says which of its key's are later.
const CompactedTopic = "compacted"

// TombstoneRetention is the shortest that there can be, so that tombstones expire even in a brief trial.
const TombstoneRetention = time.Second

const (
	// The producer writes to activeKeys of compactedKeys, and moves on by one key every sendsPerKey messages. A key thus
	// rests for some seconds, in which its last value is rewritten many times or its tombstone expires.
	compactedKeys, activeKeys, sendsPerKey = 24, 3, 6
	// One message in tombstoneShare is a tombstone, and one scan in truncationShare is followed by a truncation.
	tombstoneShare, truncationShare = 4, 5
	// idHeader names a tombstone, which has no value to do so.
	idHeader = "id"

	scanInterval = 400 * time.Millisecond
	// maxCompactPause is over the topic's interval, so that some compactions come unasked.
	maxCompactPause = 1200 * time.Millisecond
)

// nextCompactedKey returns the key of the next message to CompactedTopic.
func (p *producer) nextCompactedKey() int {
	return (p.sent/sendsPerKey + p.random.IntN(activeKeys)) % compactedKeys
}

// runCompactions asks for compactions until the faults end.
func (w *Workload) runCompactions() {
	random := w.random("compactions")
	for backoff.Sleep(w.duringFaults, time.Duration(random.Int64N(int64(maxCompactPause)))) {
		_ = w.compact(w.duringFaults) // The history has the outcome.
	}
}

func (w *Workload) compact(ctx context.Context) error {
	e := history.Event{Op: history.Compact, Start: w.log.Now(), Topic: CompactedTopic}
	err := w.admin.CompactTopic(ctx, CompactedTopic)
	w.log.Record(e, err)
	return err
}

// runScans reads CompactedTopic through with one new reader after another, until the faults end. Now and then it
// truncates the topic just past the oldest message that it found.
func (w *Workload) runScans() {
	ctx, random := w.duringFaults, w.random("scans")
	for n := 0; backoff.Sleep(ctx, scanInterval); n++ {
		f, err := w.newPlainReader(ctx, fmt.Sprint("scan-", n), client.ReaderConfig{Topics: []string{CompactedTopic}, UntilEnd: true})
		if err != nil || f.run(ctx) != nil || f.pastFirst == 0 || random.IntN(truncationShare) > 0 {
			continue
		}
		e := history.Event{Op: history.Truncate, Start: w.log.Now(), Topic: CompactedTopic, Offset: f.pastFirst}
		_, err = w.admin.TruncateTopic(ctx, CompactedTopic, client.AtOffset(e.Offset))
		w.log.Record(e, err)
	}
}
