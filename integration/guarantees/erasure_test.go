package guarantees_test

import (
	"bytes"
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/testkit"
)

// filesWith returns the names of a node's files that hold some text.
func (f fixture) filesWith(n *node, text string) (found []string) {
	f.t.Helper()
	snapshot := n.Disk.Clone().Mount()
	for _, name := range testkit.Must(snapshot.List(n.Dir))(f.t) {
		if bytes.Contains(testkit.Must(disk.ReadFile(snapshot, filepath.Join(n.Dir, name)))(f.t), []byte(text)) {
			found = append(found, name)
		}
	}
	return found
}

func TestDeletedTopicIsErasedFromTheSegmentsThatItShares(t *testing.T) {
	const marker = "a secret to be erased"
	live := start(t, config{Bookie: bookie.Config{EraseInterval: 200 * time.Millisecond}}, client.TopicSettings{})
	deleted := live
	deleted.topic = live.CreateTopic("secrets", client.TopicSettings{})
	b := live.Brokers[0]
	// This fills one segment and part of the next, with too little garbage for compaction. The ledgers stay open.
	var want []string
	for i := range 40 {
		want = append(want, fmt.Sprint("order ", i))
		live.store(b, batch(0, 0, padded(want[i])))
		deleted.store(b, batch(0, 0, strings.Repeat(marker, 50)))
	}
	for _, n := range live.Bookies {
		live.Until(n.Name+" has the marker in two segments", func() bool { return len(live.filesWith(n, marker)) >= 2 })
	}

	live.check(live.Client().DeleteTopic(t.Context(), "secrets"))
	for _, n := range live.Bookies {
		live.Await(n.Name+" has erased the topic", func() error {
			if found := live.filesWith(n, marker); len(found) > 0 {
				return fmt.Errorf("the marker is in %v", found)
			}
			return nil
		})
	}

	// The restart empties the broker's cache, so the messages come from the bookies' disks.
	b.Stop()
	b.Start().AwaitReady()
	live.wantValues(want...)
	for _, n := range live.Bookies {
		if damaged := n.Metric("quire_bookie_damaged_entries_total"); damaged > 0 {
			t.Errorf("%s has %v damaged entries", n.Name, damaged)
		}
	}
}

func TestWhatIsTruncatedOrCompactedAwayIsErased(t *testing.T) {
	f := start(t, config{Bookie: bookie.Config{EraseInterval: 200 * time.Millisecond}}, compacted)
	awaitGone := func(marker string) {
		t.Helper()
		for _, n := range f.Bookies {
			f.Until(n.Name+" has erased "+marker, func() bool { return len(f.filesWith(n, marker)) == 0 })
		}
	}
	f.wantOffset(<-f.submit(f.owner(), brokerapi.Acks_ALL, keyed("a truncated secret", "b replaced secret", "b2")), 0)
	if len(f.filesWith(f.Bookies[0], "truncated secret")) == 0 {
		t.Fatal("the marker cannot be found")
	}
	f.truncate(client.AtOffset(1))
	awaitGone("truncated secret")
	f.compact()
	awaitGone("replaced secret")
	f.wantReading("2:b2")
}
