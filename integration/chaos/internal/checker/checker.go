// Package checker judges a history against what Quire promises. It does no I/O,
// and shares no code with the servers or the client.
package checker

import (
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

// A Check is one way for a history to be wrong.
type Check string

// The checks.
const (
	Lost           Check = "lost"
	Duplicated     Check = "duplicated"
	Reordered      Check = "reordered"
	Invented       Check = "invented"
	TwoValues      Check = "two values at one offset"
	ReusedOffset   Check = "a reused offset"
	FailedWrite    Check = "a failed write showed up"
	CursorWentBack Check = "a cursor went back"
	MissingCopies  Check = "missing copies"
	HiddenDamage   Check = "damage went unnoticed"
	NoProgress     Check = "no progress"
	Gap            Check = "gap"
	TooFewWrites   Check = "too few acknowledged writes"
	Unconfirmed    Check = "a fault was not confirmed"
	Unfinished     Check = "neither acked nor dead-lettered"
	WrongLetter    Check = "dead-lettered without cause"
	AckUndone      Check = "a confirmed ack did not hold"
	ChangeUndone   Check = "a confirmed change did not hold"
	WrongTime      Check = "a wrong append time"
	SteeredWrongly Check = "a queue was not steered as asked"
	KeyOvertaken   Check = "a key was worked out of order"

	KeyCameBack      Check = "a deleted key came back"
	NotCompacted     Check = "a confirmed compaction did not hold"
	TruncationUndone Check = "a confirmed truncation did not hold"
	NoCompaction     Check = "nothing was compacted"

	AbortedRead     Check = "an aborted read"
	UndecidedRead   Check = "an undecided read"
	Torn            Check = "a torn transaction"
	LostTransaction Check = "a lost transaction"
	WrongTotal      Check = "money was made or destroyed"
	WrongOutcome    Check = "a wrong outcome"
	FencedCommit    Check = "a replaced producer committed"
	CopiedTwice     Check = "copied twice"
	NotCopied       Check = "never copied"
	StuckOffset     Check = "a stuck stable offset"
	NoTransactions  Check = "too few transactions"
)

// Rules say what was asked of the cluster.
type Rules struct {
	Topics map[string]TopicRules
	// Each of Groups and Queues reads all of Topic.
	Topic  string
	Groups []string
	Queues []Queue
	// Each of KafkaGroups reads all of KafkaTopic, through Kafka's protocol. That topic is never resized.
	KafkaTopic  string
	KafkaGroups []string
	// CompactedTopic is the only one whose keys are overwritten, or that is truncated. It keeps tombstones for
	// TombstoneRetention.
	CompactedTopic     string
	TombstoneRetention time.Duration
	Transactions       TransactionRules
	// MinAcknowledged is the fewest acknowledged writes to Topic, and to any KafkaTopic, that prove anything.
	MinAcknowledged int
}

// TopicRules holds the settings that decide what a topic may lose.
type TopicRules struct {
	Replicas, Quorum int
	// SyncWindow is how long an acknowledged message may stay unsynced.
	SyncWindow time.Duration
	// RetentionBytes is how much of each partition is kept, or 0 for all of it.
	RetentionBytes int
}

// A Result is what a history shows.
type Result struct {
	Violations []Violation
	// Excused counts by topic the acknowledged messages that were lost as its settings allow.
	Excused     map[string]int
	Compactions Compactions
	// Transactions has the counts of each teller and each group of copiers.
	Transactions map[string]Transactions
}

// A Violation is a check that failed, with the first of its cases.
type Violation struct {
	Check Check
	Count int
	First string
}

func (v Violation) String() string { return fmt.Sprintf("%s (%d): %s", v.Check, v.Count, v.First) }

// Judge examines the history of a whole trial.
func Judge(events []history.Event, rules Rules) Result {
	j := &judge{events: events, rules: rules, writes: make(map[history.ID]*history.Event), excused: make(map[string]int)}
	j.events = j.withoutUntraceable()
	j.diskFaults, j.final, j.restores = j.findDiskFaults(), j.findFinalStates(), j.findRestores()
	j.truncationCalls = slices.Collect(j.all(history.Truncate))
	for w := range j.all(history.Write, history.Send) {
		j.writes[w.ID] = w
	}
	j.readsWereWritten()
	j.uniquePlaces()
	j.nothingLost()
	j.retention()
	compactions := j.compaction()
	transactions := j.transactions()
	j.contiguousReads()
	j.producerOrder()
	j.gaps()
	j.noOffsetReuse()
	j.groupDelivery(rules.Topic, rules.Groups)
	j.groupDelivery(rules.KafkaTopic, rules.KafkaGroups)
	j.cursors()
	j.kafkaCursors()
	j.queuesAcrossRestores()
	j.changes()
	j.appendTimes()
	j.copies()
	j.progress()
	j.enoughActivity()
	return Result{j.violations, j.excused, compactions, transactions}
}

type judge struct {
	events     []history.Event
	rules      Rules
	writes     map[history.ID]*history.Event
	diskFaults []diskFault
	final      map[partition]finalState
	restores   []restore
	// truncationCalls has those of every outcome.
	truncationCalls []*history.Event

	violations []Violation
	excused    map[string]int
}

func (j *judge) all(ops ...history.Op) iter.Seq[*history.Event] {
	return func(yield func(*history.Event) bool) {
		for i := range j.events {
			if e := &j.events[i]; slices.Contains(ops, e.Op) && !yield(e) {
				return
			}
		}
	}
}

func (j *judge) succeeded(op history.Op) iter.Seq[*history.Event] {
	return func(yield func(*history.Event) bool) {
		for e := range j.all(op) {
			if e.Outcome == history.Succeeded && !yield(e) {
				return
			}
		}
	}
}

func (j *judge) report(check Check, format string, args ...any) {
	for i := range j.violations {
		if j.violations[i].Check == check {
			j.violations[i].Count++
			return
		}
	}
	j.violations = append(j.violations, Violation{check, 1, fmt.Sprintf(format, args...)})
}

type partition struct {
	topic  string
	number int
}

func partitionOf(e *history.Event) partition { return partition{e.Topic, e.Partition} }

func (p partition) String() string { return fmt.Sprintf("%s/%d", p.topic, p.number) }

type place struct {
	partition partition
	offset    int64
}

func placeOf(e *history.Event) place { return place{partitionOf(e), e.Offset} }

func (p place) String() string { return fmt.Sprintf("%v@%d", p.partition, p.offset) }

// A stream is one actor's view of a partition.
type stream struct {
	actor     string
	partition partition
}

func streamOf(e *history.Event) stream { return stream{e.Actor, partitionOf(e)} }

// describe tells of a write or a read, with enough to find it in the history.
func describe(e *history.Event) string {
	return fmt.Sprintf("%s#%d at %v (%s by %s, %.3fs)", e.ID.Producer, e.ID.Sequence, placeOf(e), e.Op, e.Actor, e.End.Seconds())
}
