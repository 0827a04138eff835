package machine

import (
	"fmt"
	"strings"
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// newCleaningScript compacts the topic, with a tombstone retention of 800 ms, and gives it closed ledgers for the
// offsets from 0 to 10, 10 to 20 and 20 to 30.
func newCleaningScript(t *testing.T) (_ *script, ledgers []int64) {
	t.Helper()
	s := newScript(t)
	s.do(&metaapi.Command{AlterTopic: &metaapi.AlterTopic{
		Topic: s.topic, Compact: new(true), CompactIntervalMs: new(int64(1000)), TombstoneRetentionMs: new(int64(800)),
	}})
	for first := int64(0); first < 30; first += 10 {
		ledger := s.open()
		c := closeAt(s.claim(), ledger, first+10, "k1", "k2", "k3")
		c.CloseLedger.Extent.FirstOffset = first
		s.do(c)
		ledgers = append(ledgers, ledger)
	}
	return s, ledgers
}

func (s *script) cleaning() metaapi.Cleaning { return meta.CleaningOf(s.partition()) }

func (s *script) openOutput() command {
	c := open(s.claim(), s.cleaning().LastOutput, "k1", "k2", "k3")
	c.OpenLedger.Output = true
	return c
}

func (s *script) replace(output, first, end int64, inputs ...int64) command {
	return &metaapi.Command{ReplaceLedgers: &metaapi.ReplaceLedgers{
		Claim: s.claim(), Output: output, Inputs: inputs, Holders: []string{"k1", "k2", "k3"}, RemovedBelow: end,
		Extent: &metaapi.Extent{Length: 2, FirstOffset: first, EndOffset: end},
	}}
}

func (s *script) adopt(id, first, end int64) command {
	return &metaapi.Command{AdoptLedger: &metaapi.AdoptLedger{Claim: s.claim(), Seal: &metaapi.Seal{Ledger: &metaapi.Ledger{
		ID: id, Quorum: 2, Extent: &metaapi.Extent{Length: 2, FirstOffset: first, EndOffset: end},
		Copies: []*metaapi.Copy{{Bookie: "k1"}, {Bookie: "k1"}, {Bookie: "unknown"}, {Bookie: "k4"}},
	}}}}
}

func (s *script) truncate(offsets ...*metaapi.PartitionOffset) command {
	return &metaapi.Command{Truncate: &metaapi.TopicOffsets{Topic: s.topic, Offsets: offsets}}
}

// extents lists the offsets of each ledger of the chain, with a star if it is rewritten.
func (s *script) extents() string {
	var extents []string
	for _, l := range s.Chain(meta.KeyOf(s.partition())) {
		extent := fmt.Sprint(l.Extent.FirstOffset, "-", l.Extent.EndOffset)
		if l.Rewritten {
			extent += "*"
		}
		extents = append(extents, extent)
	}
	return strings.Join(extents, " ")
}

func (s *script) deleted(ledger int64) bool {
	return s.Ledger(ledger) == nil && s.Tombstone("k1", ledger) != nil
}

// restoreNow restores a backup of the present state, and returns the first id that the backup does not know.
func (s *script) restoreNow() int64 {
	unknown := s.Cluster().Sequence + 1
	s.machine.Restore(Restored(s.State, "lineage"))
	s.State = s.machine.State()
	s.do(&metaapi.Command{BeginEra: &metaapi.BeginEra{Era: 1}})
	return unknown
}

func TestAnOutputJoinsTheChainOnlyInThePlaceOfItsInputs(t *testing.T) {
	s, ledgers := newCleaningScript(t)
	output := s.twice(s.openOutput())
	equal(s, "the chain beside the output", s.extents(), "0-10 10-20 20-30")
	s.refused(closeAt(s.claim(), output, 20, "k1", "k2"), metaapi.Code_INVALID, "is an output")

	s.twice(s.replace(output, 0, 20, ledgers[:2]...))
	equal(s, "the chain", s.extents(), "0-20* 20-30")
	equal(s, "the inputs being deleted", s.deleted(ledgers[0]) && s.deleted(ledgers[1]), true)
	equal(s, "the whole copies", s.whole(output), "k1 k2 k3")
	equal(s, "the next offset", s.partition().NextOffset, 30)
}

func TestAnOutputMustHaveExactlyItsInputsOffsets(t *testing.T) {
	s, ledgers := newCleaningScript(t)
	output := s.do(s.openOutput())
	s.refused(s.replace(output, 0, 15, ledgers[0]), metaapi.Code_INVALID, "does not fit")
	s.refused(s.replace(output, 0, 15, ledgers[:2]...), metaapi.Code_INVALID, "and its inputs at 20")
	s.refused(s.replace(output, 0, 30, ledgers[0], ledgers[2]), metaapi.Code_INVALID, "does not fit")
	// Rewritten ledgers come first in the chain.
	s.refused(s.replace(output, 10, 20, ledgers[1]), metaapi.Code_INVALID, "does not fit")
	s.refused(s.replace(s.open(), 0, 10, ledgers[0]), metaapi.Code_INVALID, "is not an output")
}

func TestAnOutputReplacesNothingUnlessAQuorumSurelyHoldsIt(t *testing.T) {
	s, ledgers := newCleaningScript(t)
	c := s.replace(s.do(s.openOutput()), 0, 10, ledgers[0])
	c.ReplaceLedgers.Holders = []string{"k1"}
	s.refused(c, metaapi.Code_NOT_ENOUGH_BOOKIES, "only 1 bookies")
	s.do(register(unsure("k2", 2)))
	c.ReplaceLedgers.Holders = []string{"k1", "k2"}
	s.refused(c, metaapi.Code_NOT_ENOUGH_BOOKIES, "only 1 bookies")
	c.ReplaceLedgers.Holders = []string{"k1", "k3"}
	s.do(c)
}

func TestAnOutputRemovesNothingThatAQueueOrAnUncompactedTopicNeeds(t *testing.T) {
	s, ledgers := newCleaningScript(t)
	c := s.replace(s.do(s.openOutput()), 0, 10, ledgers[0])
	queue := s.do(createQueue("q", s.topic, "dead", 1))
	s.refused(c, metaapi.Code_INVALID, "a queue has yet to finish")
	s.do(dropQueue(queue))
	s.do(&metaapi.Command{AlterTopic: &metaapi.AlterTopic{Topic: s.topic, Compact: new(false)}})
	s.refused(c, metaapi.Code_INVALID, "no longer compacted")
	c.ReplaceLedgers.RemovedBelow = 0
	s.do(c)
}

func TestAnOutputIsDeletedByTheNextOutputOrEpoch(t *testing.T) {
	s, ledgers := newCleaningScript(t)
	first := s.do(s.openOutput())
	second := s.do(s.openOutput())
	equal(s, "the first being deleted", s.deleted(first), true)
	s.idle(s.replace(first, 0, 10, ledgers[0]))

	late := s.replace(second, 0, 10, ledgers[0])
	s.do(assign(s.claim(), "r2"))
	equal(s, "the second being deleted", s.deleted(second), true)
	s.refused(late, metaapi.Code_STALE_EPOCH, "epoch")
	equal(s, "the chain", s.extents(), "0-10 10-20 20-30")
}

func TestEndCompactionKeepsAHorizonUntilItsTombstonesAreRemoved(t *testing.T) {
	s, _ := newCleaningScript(t)
	end := func(c metaapi.EndCompaction) command {
		c.Claim = s.claim()
		return &metaapi.Command{EndCompaction: &c}
	}
	horizons := func() (text string) {
		for _, h := range s.cleaning().Horizons {
			text += fmt.Sprintf("[%d at %d]", h.Offset, h.Time)
		}
		return text
	}
	s.twice(end(metaapi.EndCompaction{CompactedTo: 5, HasTombstones: true, Time: 1000}))
	s.twice(end(metaapi.EndCompaction{CompactedTo: 8, Time: 1010}))
	s.twice(end(metaapi.EndCompaction{CompactedTo: 10, HasTombstones: true, Time: 1020}))
	equal(s, "the horizons", horizons(), "[5 at 1000][10 at 1020]")

	// A horizon within an eighth of the retention is joined to the last, whose tombstones then stay for longer.
	s.twice(end(metaapi.EndCompaction{CompactedTo: 15, HasTombstones: true, Partial: true, Time: 1099}))
	equal(s, "the horizons", horizons(), "[5 at 1000][15 at 1099]")
	equal(s, "the time of the last whole pass", s.cleaning().CompactedAt, 1020)

	s.twice(end(metaapi.EndCompaction{CompactedTo: 10, ExpiredTo: 5, Time: 2000}))
	equal(s, "the horizons", horizons(), "[15 at 1099]")
	equal(s, "how far it is compacted", s.cleaning().CompactedTo, 15)
}

func TestATruncationOnlyAdvancesTheStartAndFencesTheQueues(t *testing.T) {
	s, ledgers := newCleaningScript(t)
	s.do(createQueue("q", s.topic, "dead", 1))
	revision := s.QueuesOf(s.topic)[0].Revision
	s.twice(s.truncate(&metaapi.PartitionOffset{Offset: 15}))
	s.idle(s.truncate(&metaapi.PartitionOffset{Offset: 12}))
	equal(s, "the start", s.partition().StartOffset, 15)
	equal(s, "the queue's revision", s.QueuesOf(s.topic)[0].Revision, revision+1)

	further := &metaapi.PartitionOffset{Offset: 18}
	s.refused(s.truncate(further, further), metaapi.Code_INVALID, "named twice")
	s.refused(s.truncate(further, &metaapi.PartitionOffset{Partition: 7}), metaapi.Code_STALE_EPOCH, "does not exist")

	s.do(trim(s.claim(), 15, ledgers[0]))
	erase := s.replace(s.do(s.openOutput()), 15, 20, ledgers[1])
	erase.ReplaceLedgers.RemovedBelow = 0
	s.do(erase)
	equal(s, "the chain", s.extents(), "15-20* 20-30")
}

func TestARestoreAdoptsTheLatestRewriteOfEachOffset(t *testing.T) {
	s, ledgers := newCleaningScript(t)
	id := s.restoreNow()
	s.idle(s.adopt(ledgers[0], 0, 20))
	s.idle(s.adopt(id, 0, 15))

	s.twice(s.adopt(id+1, 0, 20))
	equal(s, "the chain", s.extents(), "0-20* 20-30")
	equal(s, "the inputs being deleted", s.deleted(ledgers[0]) && s.deleted(ledgers[1]), true)
	equal(s, "the number of copies", len(s.Ledger(id+1).Copies), 2)
	s.idle(s.adopt(id, 0, 20))
	s.refused(&metaapi.Command{AdoptLedger: &metaapi.AdoptLedger{Claim: s.claim()}}, metaapi.Code_INVALID, "no closed ledger")
}

func TestAnAdoptedLedgerThatWasTruncatedMovesTheStart(t *testing.T) {
	s, _ := newCleaningScript(t)
	id := s.restoreNow()
	adopt := s.adopt(id, 15, 20)
	adopt.AdoptLedger.Seal.StartOffset = 15
	s.twice(adopt)
	equal(s, "the chain", s.extents(), "15-20* 20-30")
	equal(s, "the start", s.partition().StartOffset, 15)
}
