package machine

import (
	"strconv"
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// call encloses a command in a call that begins now.
func (s *script) call(id int64, subject string, c command) command {
	return meta.WrapInCall(&metaapi.Call{ID: id, Index: s.ChangeIndex(), Subject: subject}, c)
}

func TestACallIsAppliedOnce(t *testing.T) {
	s := newScript(t)
	first := s.call(1, "topic/u", create("u", 3, 1))
	id := s.twice(first)
	s.do(s.call(2, "topic/u", drop(id)))
	equal(s, "the late try's result", s.idle(first), id)
	equal(s, "the name in the receipt", s.Receipt(first.Call).Topic.Name, "u")

	// Callers choose their ids, so one may not be answered with another's result.
	s.do(s.call(1, "topic/v", create("v", 3, 1)))
}

func TestACallIsOvertakenOnlyByOneThatOverlapsIt(t *testing.T) {
	for subject, overtakes := range map[string]bool{
		"topic/t/settings": true, "topic/t": true, "topic/t/settings/more": true,
		"topic/t/partitions": false, "topic/t/set": false, "topic/tt": false, "queue/t": false,
	} {
		s := newScript(t)
		late := s.call(1, "topic/t/settings", alter(s.topic, 2))
		s.do(s.call(2, subject, nil))
		if overtakes {
			s.refused(late, metaapi.Code_CALL_OVERTAKEN, "topic/t/settings")
		} else {
			s.do(late)
			equal(s, "the replicas after a change of "+subject, s.Topic(s.topic).Replicas, 2)
		}
	}
}

func TestRivalsGetTheAnswersThatTheyWouldInTurn(t *testing.T) {
	s := newScript(t)
	rival := s.call(1, "topic/u", create("u", 3, 2))
	twin := s.call(2, "topic/t", alter(s.topic, 2))
	s.do(s.call(3, "topic/u", create("u", 3, 1)))
	s.do(s.call(4, "topic/t", alter(s.topic, 2)))

	outcome, _ := s.apply(rival)
	equal(s, "the rival's refusal", outcome.Refusal.Code, metaapi.Code_TOPIC_EXISTS)
	s.do(twin)
}

func TestARefusedCallStaysRefusedAndOvertakesNothing(t *testing.T) {
	s := newScript(t)
	earlier, tooMany := s.call(1, "topic/t", alter(s.topic, 2)), s.call(2, "topic/t", alter(s.topic, 5))
	outcome, _ := s.apply(tooMany)
	equal(s, "the refusal", outcome.Refusal.Code, metaapi.Code_NOT_ENOUGH_BOOKIES)
	s.do(register(bookie("k5", 1)))
	s.refused(tooMany, metaapi.Code_NOT_ENOUGH_BOOKIES, "has 4")
	s.do(earlier)
}

func TestACallIsTriedAgainAfterAStaleEpoch(t *testing.T) {
	s := newScript(t)
	try := s.call(1, "topic/t", move(s.claim(), "r2"))
	s.do(assign(s.claim(), "r1"))
	s.refused(try, metaapi.Code_STALE_EPOCH, "epoch")
	s.do(meta.WrapInCall(try.Call, move(s.claim(), "r2")))
}

func TestACallOlderThanTheReceiptsIsRefused(t *testing.T) {
	s := newScript(t)
	applied := s.call(1, "topic/t", alter(s.topic, 2))
	s.do(applied)
	s.do(alter(s.topic, 3))
	recent := s.call(2, "topic/t", alter(s.topic, 1))
	for i := range keptReceipts {
		s.machine.Apply([]command{s.call(3, strconv.Itoa(i), nil)})
	}
	s.machine.Restore(must(DecodeSnapshot(must(EncodeSnapshot(s.Export())))))
	s.State = s.machine.State()

	equal(s, "the number of receipts", len(s.Receipts()), keptReceipts)
	s.refused(applied, metaapi.Code_CALL_FORGOTTEN, "too many changes ago")
	s.do(recent)
}

func TestACallFromBeforeARestoreIsNotAppliedAfterIt(t *testing.T) {
	s := newScript(t)
	kept := s.call(1, "topic/u", create("u", 3, 1))
	id := s.do(kept)
	early := s.call(2, "topic/t", alter(s.topic, 1))
	restored := Restored(s.State, "lineage")
	s.do(s.call(3, "topic/t", alter(s.topic, 3)))
	late := s.call(4, "topic/t", alter(s.topic, 2))

	s.machine.Restore(restored)
	s.State = s.machine.State()
	s.do(&metaapi.Command{BeginEra: &metaapi.BeginEra{Era: 1}})
	equal(s, "the result of a call in the backup", s.idle(kept), id)
	s.refused(early, metaapi.Code_CALL_OVERTAKEN, "topic/t")
	s.refused(late, metaapi.Code_CALL_OVERTAKEN, "topic/t")
	s.do(s.call(5, "topic/t", alter(s.topic, 2)))
}

func TestACallHidesNoCommandFromTheLeadersChecks(t *testing.T) {
	call := &metaapi.Call{ID: 1}
	if !IsReserved(meta.WrapInCall(call, forget("k1"))) || IsReserved(meta.WrapInCall(call, drop(1))) {
		t.Error("a call is not reserved as its command is")
	}
	if IsKnown(meta.WrapInCall(call, &metaapi.Command{})) || IsKnown(meta.WrapInCall(call, meta.WrapInCall(call, drop(1)))) {
		t.Error("a call may hold an unknown command, or another call")
	}
}
