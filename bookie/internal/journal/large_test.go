package journal

import (
	"testing"

	"github.com/quire-mq/quire/internal/disk"
)

// largeCount is how many of the tests' entries make a large group.
const largeCount = 800

func TestPaddingIsAWholeRecordThatEndsOnABlock(t *testing.T) {
	for at := range int64(2 * disk.Block) {
		bytes := padding(at, largeGroup)
		if (at+largeGroup+bytes)%disk.Block != 0 || bytes < recordHeaderSize || bytes >= recordHeaderSize+disk.Block {
			t.Fatalf("a large group at %d gets %d bytes", at, bytes)
		}
		if bytes := padding(at, largeGroup-1); bytes != 0 {
			t.Fatalf("a small group at %d gets %d bytes", at, bytes)
		}
	}
}

func TestDamagedPaddingCostsNothing(t *testing.T) {
	bubble(t, func(r *rig) {
		r.stop()
		r.segmentSize = 4 * largeGroup
		r.start()
		r.must(r.tryAppend(entries(1, 0, largeCount)...))
		r.fill(1, largeCount, largeCount+1)
		idle()
		r.cutPower()
		if _, at := r.place(1, largeCount); (at-recordHeaderSize-groupHeaderSize)%disk.Block != 0 {
			t.Fatalf("the entry after a large group is at %d", at)
		}
		r.flip(1, largeCount, -recordHeaderSize-groupHeaderSize-1)
		r.start()
		r.wantLength(1, r.run-1, largeCount+1, true)
		r.wantEntries(1, 0, largeCount+1)
		if usage := r.Usage(); usage.Ledgers != 1 || usage.Damaged != 0 {
			t.Fatalf("the journal has %d ledgers, of which %d are damaged", usage.Ledgers, usage.Damaged)
		}
	})
}

// The real disk, since it alone has a cache to keep in step with direct writes.
func TestLargeAndSmallGroupsMixOnARealDisk(t *testing.T) {
	r := &rig{t: t}
	opts := options(disk.OS{}, t.TempDir(), 8*largeGroup)
	var length int64
	for range 2 {
		var err error
		r.Journal, err = Open(opts)
		r.must(err)
		r.run, err = r.BeginRun(r.run)
		r.must(err)
		r.wantEntries(r.run-1, 0, length)
		length = 0
		for i := range 24 {
			count := []int64{largeCount, largeCount + 1, 2 * largeCount, 1}[i%4]
			r.must(r.tryAppend(entries(r.run, length, length+count)...))
			// A small read has the cache read ahead, over what is yet to be written.
			r.wantEntries(r.run, length+count-1, length+count)
			r.wantEntries(r.run, length, length+count)
			length += count
		}
		r.Close()
	}
}
