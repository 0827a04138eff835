package checker

import (
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

var compacting = event{Op: history.Compact}

// compactedRules has a tombstone retention that spans four events, since they are a second apart.
func compactedRules() Rules {
	r := rules()
	r.CompactedTopic, r.TombstoneRetention, r.Topics["c"] = "c", 4500*time.Millisecond, TopicRules{Replicas: 3, Quorum: 2}
	return r
}

// put is the write of a value, whose sequence is its offset.
func put(key string, offset int) event { return write(offset, key, 0, int64(offset)) }

func tombstone(key string, offset int) event {
	e := put(key, offset)
	e.Tombstone = true
	return e
}

func truncating(offset int64) event { return event{Op: history.Truncate, Offset: offset} }

func told(reader, reason string, first, next int64) event {
	return event{Op: history.Gap, Actor: reader, Offset: first, Next: next, Note: reason}
}

// scanning is a new reader that is given some writes' messages, and some gaps.
func scanning(reader string, given ...event) []event {
	events := list(event{Op: history.Open, Actor: reader})
	for _, e := range given {
		if e.Op == history.Write {
			e.Op, e.Actor, e.Outcome = history.Read, reader, ""
		}
		events = append(events, e)
	}
	return events
}

// Every history of compacted begins with z0, z1 and a compaction, so that one that lacks z0 has proved enough.
var z0, z1 = put("z", 0), put("z", 1)

func compacted(parts ...[]event) []event {
	return on("c", slices.Concat(list(z0, z1, compacting), slices.Concat(parts...))...)
}

// idle lets the tombstone retention pass.
var idle = slices.Repeat(list(event{Op: history.Await}), 5)

func TestCompactionRemovesOnlyWhatALaterMessageSupersedes(t *testing.T) {
	a2, a3, b3, b4 := put("a", 2), put("a", 3), put("b", 3), put("b", 4)
	doubtful, emptied := ending(history.Unknown, a3), a2
	emptied.Tombstone = true
	expectVerdicts(t, compactedRules(), []verdictCase{
		{"an earlier value", compacted(list(a2, a3), scanning(final, z1, a3)), nil},
		{"a last value", compacted(list(a2, b3), scanning(final, z1, b3)), []Check{Lost}},
		{"a last value at the end", compacted(list(a2), scanning(final, z1)), []Check{Lost}},
		{"a last value that one reader misses", compacted(list(a2, b3), scanning("s", z1, b3), scanning(final, z1, a2, b3)), []Check{Lost}},
		{"a value before its successor is sent", compacted(
			list(a2, b3), scanning("s", z1, b3), list(put("a", 4)), scanning(final, z1, b3, put("a", 4))), []Check{Lost}},
		{"for a write that failed", compacted(list(a2, ending(history.Failed, a3), b4), scanning("s", z1, b4), scanning(final, z1, a2, b4)), []Check{Lost}},
		{"for a write in doubt that was stored", compacted(list(a2, doubtful), scanning(final, z1, a3)), nil},
		{"for a write in doubt that was not", compacted(list(a2, doubtful), scanning(final, z1)), []Check{Lost}},
		{"for a tombstone in doubt", compacted(list(a2, ending(history.Unknown, tombstone("a", 3))), idle, scanning(final, z1)), nil},
		{"a write in doubt that was read", compacted(list(doubtful), scanning("s", z1, a3), scanning(final, z1)), []Check{Lost}},
		{"a value becomes a tombstone", compacted(list(a2), scanning(final, z1, emptied)), []Check{Invented}},
		{"a value moves", compacted(list(a2), scanning(final, z1, write(2, "a", 0, 3))), []Check{Duplicated, Lost}},
		{"removed offsets are a gap", compacted(list(a2, a3), scanning("s", z1, told("s", lost, 2, 3), a3), scanning(final, z1, a3)), []Check{Gap}},
	})
}

func TestATombstoneOutlastsItsRetentionAndItsKeysValues(t *testing.T) {
	a2, deleted, b4 := put("a", 2), tombstone("a", 3), put("b", 4)
	writes := list(a2, deleted, b4)
	slow := scanning(final, z1, a2, b4)
	expectVerdicts(t, compactedRules(), []verdictCase{
		{"it stays", compacted(writes, scanning(final, z1, deleted, b4)), nil},
		{"it expires", compacted(writes, idle, scanning(final, z1, b4)), nil},
		{"it goes early", compacted(writes, scanning(final, z1, b4)), []Check{Lost}},
		{"it goes before the value", compacted(writes, idle, scanning(final, z1, a2, b4)), []Check{KeyCameBack}},
		{"a reader is slower than the retention", compacted(writes, slow[:3], idle, slow[3:]), nil},
		{"the value returns", compacted(writes, idle, scanning("s", z1, b4), scanning("s2", z1, a2), scanning(final, z1, b4)), []Check{KeyCameBack}},
		{"a restore returns both", compacted(
			writes, list(backup), idle, scanning("s", z1, b4), list(restoring), scanning(final, z1, a2, deleted, b4)), nil},
	})
}

func TestAConfirmedCompactionLeavesNoKeyTwice(t *testing.T) {
	a2, a3 := put("a", 2), put("a", 3)
	both := scanning(final, z1, a2, a3)
	expectVerdicts(t, compactedRules(), []verdictCase{
		{"both were stored before it", compacted(list(a2, a3, compacting), both), []Check{NotCompacted}},
		{"one was stored after it", compacted(list(a2, compacting, a3), both), nil},
		{"its outcome is unknown", compacted(list(a2, a3, ending(history.Unknown, compacting)), both), nil},
		{"the reader was made before it", compacted(list(a2, a3), both[:1], list(compacting), both[1:]), nil},
		{"it followed the backup", compacted(list(a2, a3, backup, compacting, restoring), both), nil},
		{"it preceded the backup", compacted(list(a2, a3, compacting, backup, restoring), both), []Check{NotCompacted}},
	})
}

func TestATruncationDropsWhatIsBelowItAndNothingElse(t *testing.T) {
	a2, b3 := put("a", 2), put("b", 3)
	begin := slices.Concat(list(a2, b3), scanning("s", z1))
	all := scanning(final, z1, a2, b3)
	expectVerdicts(t, compactedRules(), []verdictCase{
		{"a new reader begins at it", compacted(begin, list(truncating(3)), scanning(final, b3)), nil},
		{"a reader is overtaken", compacted(begin, list(truncating(3), told("s", expired, 2, 3)), scanning(final, b3)), nil},
		{"a reader is overtaken without a word", compacted(begin, list(truncating(3)), scanning("s", b3)[1:], scanning(final, b3)), []Check{Lost}},
		{"a gap passes it", compacted(begin, list(truncating(3), told("s", expired, 2, 4)), scanning(final, b3)), []Check{Gap}},
		{"a gap precedes it", compacted(begin, list(told("s", expired, 2, 3), truncating(3)), scanning(final, b3)), []Check{Gap}},
		{"a later message is gone", compacted(begin, list(truncating(2)), scanning(final, b3)), []Check{Lost}},
		{"an earlier message is read", compacted(begin, list(truncating(3)), all), []Check{TruncationUndone}},
		{"one in doubt took effect", compacted(begin, list(ending(history.Unknown, truncating(3))), scanning(final, b3)), nil},
		{"one in doubt did not", compacted(begin, list(ending(history.Unknown, truncating(3))), all), nil},
		{"a restore undoes it", compacted(begin, list(backup, truncating(3), restoring), all), nil},
		{"a restore misses what it deleted", compacted(
			begin, list(backup, truncating(3), restoring), scanning(final, told(final, lost, 0, 3), b3)), nil},
		{"a restore misses more", compacted(
			begin, list(backup, truncating(2), restoring), scanning(final, told(final, lost, 0, 3), b3)), []Check{Lost, Gap}},
	})
}

func TestATrialMustCompactSomething(t *testing.T) {
	expectVerdicts(t, compactedRules(), []verdictCase{
		{"no call was confirmed", without(history.Compact, compacted(scanning(final, z1))), []Check{NoCompaction}},
		{"nothing was removed", on("c", slices.Concat(list(z0, compacting), scanning(final, z0))...), []Check{NoCompaction}},
	})
	events := trial(compacted(list(tombstone("a", 2), truncating(0)), idle, scanning(final, z1)))
	events = append(events, at(time.Hour, compacting))
	want := Compactions{Confirmed: 2, DuringFaults: 1, Truncations: 1, Superseded: 1, Expired: 1}
	if got := Judge(events, compactedRules()).Compactions; got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
