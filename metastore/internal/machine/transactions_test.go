package machine

import (
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	stateOpen      = metaapi.TransactionState_OPEN
	stateCommitted = metaapi.TransactionState_COMMITTED
	stateAborted   = metaapi.TransactionState_ABORTED
)

func (s *script) initTransactor(name string, nonce int64) command {
	return &metaapi.Command{InitTransactor: &metaapi.InitTransactor{Name: name, Nonce: nonce, After: s.Cluster().Sequence}}
}

// add is under the epoch that the transactor "x" has when it is made, and so are the commands below.
func (s *script) add(partitions ...int32) command {
	add := &metaapi.AddToTransaction{Name: "x", Writer: s.Transactor("x").Current}
	for _, id := range partitions {
		add.Partitions = append(add.Partitions, &metaapi.TopicPartition{Topic: s.topic, Partition: id})
	}
	return &metaapi.Command{AddToTransaction: add}
}

func (s *script) end(commit bool, cursors ...command) command {
	end := &metaapi.EndTransaction{Name: "x", Writer: s.Transactor("x").Current, Commit: commit}
	for _, c := range cursors {
		end.Cursors = append(end.Cursors, c.Commit)
	}
	return &metaapi.Command{EndTransaction: end}
}

// endKeepingEpoch is an older Kafka client's end.
func (s *script) endKeepingEpoch(commit bool) command {
	c := s.end(commit)
	c.EndTransaction.LatestNumber = new(s.Transactor("x").Number)
	return c
}

func (s *script) removeParticipant(number int64) command {
	return &metaapi.Command{RemoveParticipants: &metaapi.RemoveParticipants{Claim: s.claim(), Numbers: []int64{number}}}
}

// wantStates checks the state of each of a transaction's participants.
func (s *script) wantStates(number int64, want ...metaapi.TransactionState) {
	s.Helper()
	in := s.ParticipantsIn(number)
	equal(s, "the number of participants", len(in), len(want))
	for i, p := range in[:min(len(in), len(want))] {
		equal(s, "a participant's state", p.State, want[i])
	}
}

func TestATransactionDecidesItsPartitionsAndCursorsTogether(t *testing.T) {
	s := newGroupScript(t)
	s.twice(s.initTransactor("x", 1))
	first := s.twice(s.add(0, 1))
	s.idle(s.removeParticipant(first))
	equal(s.script, "the outcome", s.twice(s.end(true, s.commit(5, false))), int64(stateCommitted))
	s.wantStates(first, stateCommitted, stateCommitted)
	equal(s.script, "the offset", s.cursor().Offset, 5)
	s.twice(s.removeParticipant(first))
	s.wantStates(first, stateCommitted)

	second := s.do(s.add(0))
	equal(s.script, "the outcome", s.twice(s.end(false, s.commit(6, false))), int64(stateAborted))
	s.wantStates(second, stateAborted)
	equal(s.script, "the offset", s.cursor().Offset, 5)

	// One cursor that cannot move keeps the others where they are.
	third, stale := s.do(s.add(0)), s.commit(8, false)
	stale.Commit.Partition = 1
	equal(s.script, "the outcome", s.twice(s.end(true, s.commit(7, false), stale)), int64(stateAborted))
	s.wantStates(third, stateAborted)
	equal(s.script, "the offset", s.cursor().Offset, 5)

	// A transaction without partitions leaves those of the one before it as they were.
	equal(s.script, "the outcome", s.twice(s.end(true, s.commit(9, false))), int64(stateCommitted))
	s.wantStates(third, stateAborted)
	equal(s.script, "the offset", s.cursor().Offset, 9)
}

func TestALateEndNeverEndsALaterTransaction(t *testing.T) {
	s := newScript(t)
	s.do(s.initTransactor("x", 1))
	lateAdd := s.add(1)
	s.do(s.add(0))
	lateCommit, lateAbort := s.end(true), s.end(false)
	s.do(lateCommit)
	second := s.do(s.add(0))
	equal(s, "the late commit's outcome", s.idle(lateCommit), int64(stateCommitted))
	equal(s, "the late abort's outcome", s.idle(lateAbort), int64(stateCommitted))
	s.refused(lateAdd, metaapi.Code_TRANSACTION_ENDED, "has been ended")
	s.wantStates(second, stateOpen)

	// The outcome is remembered through aborts and a new producer, until a later commit.
	secondCommit := s.end(true)
	s.do(s.end(false))
	s.do(s.initTransactor("x", 2))
	equal(s, "the first outcome", s.idle(lateAbort), int64(stateCommitted))
	equal(s, "the second outcome", s.idle(secondCommit), int64(stateAborted))
	s.do(s.end(true))
	s.refused(lateCommit, metaapi.Code_PRODUCER_FENCED, "has taken")
	earlier := s.end(true)
	s.do(earlier)
	s.do(s.end(true))
	s.refused(earlier, metaapi.Code_TRANSACTOR_NOT_FOUND, "no longer known")
}

func TestTheTransactionsOfAClientThatKeepsItsEpochStayApart(t *testing.T) {
	s := newScript(t)
	s.do(s.initTransactor("x", 1))
	first := s.do(s.add(0))
	lateCommit := s.endKeepingEpoch(true)
	equal(s, "the outcome", s.twice(lateCommit), int64(stateCommitted))
	s.refused(s.add(0), metaapi.Code_MARKER_PENDING, "yet to finish")
	s.do(s.removeParticipant(first))
	second := s.do(s.add(0))
	s.refused(lateCommit, metaapi.Code_LATER_TRANSACTION, "may not be the one")
	s.wantStates(second, stateOpen)

	commit := s.endKeepingEpoch(true)
	s.do(s.initTransactor("x", 2))
	equal(s, "the outcome after a fence", s.idle(commit), int64(stateAborted))
}

func TestANewProducerFencesTheOldOneAndAbortsItsTransaction(t *testing.T) {
	s := newScript(t)
	lateInit := s.initTransactor("x", 1)
	s.do(lateInit)
	replace := s.initTransactor("x", 2)
	number, add, commit := s.do(s.add(0)), s.add(1), s.end(true)
	resume := s.initTransactor("x", 3)
	resume.InitTransactor.Resume = s.Transactor("x").Current
	s.twice(replace)
	s.wantStates(number, stateAborted)
	s.refused(add, metaapi.Code_PRODUCER_FENCED, "another producer")
	s.refused(resume, metaapi.Code_PRODUCER_FENCED, "another producer")
	equal(s, "the outcome", s.idle(commit), int64(stateAborted))
	s.refused(lateInit, metaapi.Code_STALE_EPOCH, "taken meanwhile")
}

func TestAnExpiredTransactionAbortsAndItsProducerGoesOn(t *testing.T) {
	s := newScript(t)
	s.do(s.initTransactor("x", 1))
	first, commit, resume := s.do(s.add(0)), s.end(true), s.initTransactor("x", 2)
	resume.InitTransactor.Resume = s.Transactor("x").Current
	expire := &metaapi.Command{ExpireTransaction: &metaapi.ExpireTransaction{Name: "x", Number: first}}
	s.twice(expire)
	s.wantStates(first, stateAborted)
	equal(s, "the outcome", s.idle(commit), int64(stateAborted))

	second := s.do(s.add(0))
	s.idle(expire)
	s.idle(resume)
	s.wantStates(second, stateOpen)
}

func TestAKafkaClientsOffsetsMoveOnlyWithItsCommit(t *testing.T) {
	s := newKafkaScript(t)
	s.do(s.initTransactor("x", 1))
	addOffset := func(generation int32, offset int64) command {
		c := s.add()
		c.AddToTransaction.Offsets = s.commitOffset(generation, "a-1", offset).CommitOffsets
		return c
	}
	s.refused(addOffset(0, 3), metaapi.Code_OLD_GENERATION, "generation 1")
	s.do(addOffset(1, 4))
	s.do(s.end(false))
	equal(s.script, "the offset", s.cursor().Offset, -1)

	s.do(addOffset(1, 5))
	s.do(addOffset(1, 6))
	equal(s.script, "the pending offset", s.cursor().Offset, -1)
	s.do(s.end(true))
	equal(s.script, "the offset", s.cursor().Offset, 6)

	// A seek that comes later stands. It expels the members, so a Quire client may join and read from the cursor.
	s.do(addOffset(1, 7))
	commit := s.end(true)
	s.do(s.seek(2))
	s.do(s.join("b", 1))
	equal(s.script, "the outcome", s.idle(commit), int64(stateAborted))
	equal(s.script, "the offset", s.cursor().Offset, 2)

	// An older client names no member, so it may add offsets while the Quire client is reading.
	unfenced := addOffset(-1, 8)
	unfenced.AddToTransaction.Offsets.Member = ""
	s.do(unfenced)
	equal(s.script, "the outcome", s.do(s.end(true)), int64(stateAborted))
}

func TestAKafkaClientsOffsetsDoNotUndoTheCommitOfAQuireMemberThatHasLeft(t *testing.T) {
	s := newGroupScript(t)
	s.do(s.expire("a"))
	s.do(s.expire("b"))
	s.do(s.initTransactor("x", 1))
	add := s.add(0)
	add.AddToTransaction.Offsets = &metaapi.CommitOffsets{
		GroupName: "g", Generation: -1, Offsets: []*metaapi.OffsetCommit{{Topic: s.topic, Offset: 5}},
	}
	s.do(add)
	commit := s.end(true)
	s.do(s.join("b", 1))
	s.do(s.plan("b"))
	s.do(s.commit(9, false))
	s.do(s.expire("b"))
	outcome, _ := s.apply(commit)
	equal(s.script, "the outcome", outcome.Value, int64(stateAborted))
	s.want("", 9)
}

func TestATransactorTakesANewProducerIDWhenItsEpochsRunOut(t *testing.T) {
	s := newScript(t)
	s.do(s.initTransactor("x", 1))
	first := s.Transactor("x").Current.Producer
	for range lastEpoch {
		s.machine.Apply([]command{s.end(false)})
	}
	s.do(s.add(0))
	equal(s, "the outcome", s.twice(s.end(true)), int64(stateCommitted))
	equal(s, "the epoch", *s.Transactor("x").Current, metaapi.ProducerEpoch{Producer: first + 1})
	equal(s, "the next lease", s.do(lease(1)), first+2)
}

func TestTheLongestIdleTransactorMakesRoomForANewOne(t *testing.T) {
	s := newScript(t)
	s.machine.Capacity.Transactors = 2
	s.do(s.initTransactor("x", 1))
	s.do(s.add(0))
	s.do(s.initTransactor("idle", 1))
	s.do(s.initTransactor("new", 1))
	equal(s, "the idle one's record", s.Transactor("idle"), nil)

	commit := s.end(true)
	s.do(commit)
	s.do(s.initTransactor("newer", 1))
	s.refused(commit, metaapi.Code_TRANSACTOR_NOT_FOUND, "not known")
	// The new record must not take the old one's commit for an abort.
	s.do(s.initTransactor("x", 2))
	s.refused(commit, metaapi.Code_PRODUCER_FENCED, "has taken")

	s.machine.Capacity.Transactors = 1
	s.do(s.add(0))
	s.do(s.initTransactor("last", 1))
	add := s.add(0)
	add.AddToTransaction.Name, add.AddToTransaction.Writer = "last", s.Transactor("last").Current
	s.do(add)
	s.refused(s.initTransactor("more", 1), metaapi.Code_OVER_CAPACITY, "open transactions")
}

func TestWhichPartitionsMayBeInATransaction(t *testing.T) {
	s := newScript(t)
	s.do(s.initTransactor("x", 1))
	s.refused(s.add(2), metaapi.Code_STALE_EPOCH, "takes no writes")
	number := s.do(s.add(1))
	shrink := &metaapi.Command{Resize: &metaapi.Resize{Topic: s.topic, Layout: firstLayout, Partitions: 1}}
	s.refused(shrink, metaapi.Code_INVALID, `in a transaction of "x"`)
	s.do(&metaapi.Command{AlterTopic: &metaapi.AlterTopic{Topic: s.topic, Buffered: new(true), SyncIntervalMs: new(int64(1))}})
	s.refused(s.add(0), metaapi.Code_INVALID, "buffered")
	s.do(drop(s.topic))
	s.wantStates(number)
}

func TestASnapshotKeepsTransactionsAndARestoreOnlyTheirOutcomes(t *testing.T) {
	s := newScript(t)
	s.do(s.initTransactor("x", 1))
	decided := s.do(s.add(0))
	s.do(s.end(true))
	s.do(s.add(0))
	decoded := must(DecodeSnapshot(must(EncodeSnapshot(s.Snapshot()))))
	equal(s, "the snapshot's equality", decoded.Export().Equals(s.Export()), true)
	equal(s, "the participants", len(decoded.Participants(meta.PartitionKey{Topic: s.topic})), 2)

	restored := Restored(decoded, "restore")
	in := restored.Participants(meta.PartitionKey{Topic: s.topic})
	equal(s, "the transactor", restored.Transactor("x"), nil)
	equal(s, "that only the decided participant is left", len(in) == 1 && in[0].Number == decided, true)
}
