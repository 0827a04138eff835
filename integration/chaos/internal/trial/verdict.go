package trial

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/checker"
	"github.com/quire-mq/quire/integration/chaos/internal/history"
	"github.com/quire-mq/quire/integration/chaos/internal/workload"
)

// minWriteRate is for each second of Options.Duration: a tenth of what is offered.
const minWriteRate = 20

// A Verdict is the result of a trial.
type Verdict struct {
	// Summary counts the operations and faults, in a line.
	Summary string
	// Violations holds a line for each thing found wrong.
	Violations []string
	// Notes are lines that help to read the rest.
	Notes []string
}

// Passed reports whether nothing was found wrong.
func (v Verdict) Passed() bool { return len(v.Violations) == 0 }

// String gives PASS or FAIL with the summary, and then the violations and notes.
func (v Verdict) String() string {
	word := "FAIL"
	if v.Passed() {
		word = "PASS"
	}
	return strings.Join(slices.Concat([]string{word + ": " + v.Summary}, v.Violations, v.Notes), "\n  ")
}

func (v *Verdict) judge(events []history.Event, opts Options, scheduleErr error) {
	if scheduleErr != nil {
		v.Violations = append(v.Violations, "the schedule broke off: "+scheduleErr.Error())
	}
	result := checker.Judge(events, rules(opts))
	for _, violation := range result.Violations {
		v.Violations = append(v.Violations, violation.String())
	}
	if v.Passed() {
		v.Notes = append(v.Notes,
			"Nothing was duplicated, reordered, invented or lost without cause; no cursor went back; all copies are whole; every client resumed.",
			"The queues acked or dead-lettered every message, kept each confirmed ack, and kept ordered keys in order.",
			"Each transfer was read whole or not at all, as its producer was told, and each group copied it once.",
			"Failed and unknown writes are expected under faults. No failed one was stored, and no unknown one twice.")
	}
	var losses []string
	for _, t := range workload.Topics() {
		if !slices.Contains(durableTopics(), t.Name) {
			losses = append(losses, fmt.Sprintf("%d of %s", result.Excused[t.Name], t.Name))
		}
	}
	v.Notes = append(v.Notes, "Acknowledged messages lost as their topic allows, in reported gaps: "+strings.Join(losses, ", ")+".")
	c := result.Compactions
	v.Notes = append(v.Notes, fmt.Sprintf(
		"Confirmed on %s: %d compactions, %d of them during the faults, and %d truncations. Found removed: %d superseded messages and %d expired tombstones.",
		workload.CompactedTopic, c.Confirmed, c.DuringFaults, c.Truncations, c.Superseded, c.Expired))
	for _, owner := range slices.Sorted(maps.Keys(result.Transactions)) {
		t := result.Transactions[owner]
		v.Notes = append(v.Notes, fmt.Sprintf(
			"Transactions of %s: %d committed and %d did not, %d of them found out by resolving; %d stayed unknown.",
			owner, t.Committed, t.Aborted, t.Resolved, t.Unknown))
	}
	steered := make(map[string]int)
	for _, e := range events {
		if e.Op == history.Steer && e.Outcome == history.Succeeded {
			steered[e.Note]++
		}
	}
	v.Notes = append(v.Notes, "Confirmed changes to the steered queue and its jobs: "+strings.Trim(fmt.Sprint(steered)[3:], "[]")+".")
	for _, library := range workload.KafkaGroups() {
		own := slices.DeleteFunc(slices.Clone(events), func(e history.Event) bool { return e.Actor != library && e.Group != library })
		writes, ops := count(own)
		v.Notes = append(v.Notes, fmt.Sprintf("Of the operations, %s had %d writes that succeeded and %d unknown, %d reads and %d commits.",
			library, writes[history.Succeeded], writes[history.Unknown], ops[history.Read], ops[history.Commit]))
	}
}

func rules(opts Options) checker.Rules {
	topics := make(map[string]checker.TopicRules)
	for _, t := range workload.Topics() {
		topics[t.Name] = checker.TopicRules{Replicas: t.Replicas, Quorum: t.Quorum, SyncWindow: t.SyncInterval, RetentionBytes: int(t.RetentionBytes)}
	}
	var queues []checker.Queue
	for _, q := range workload.Queues() {
		queues = append(queues, checker.Queue{
			Name: q.Name, Ordered: q.Ordered, Lease: q.Lease, MaxAttempts: q.MaxAttempts, Steered: q.Name == workload.SteeredQueue,
		})
	}
	return checker.Rules{
		Topics: topics, Topic: workload.Topic, Groups: workload.Groups(), Queues: queues,
		KafkaTopic: workload.KafkaTopic, KafkaGroups: workload.KafkaGroups(),
		CompactedTopic: workload.CompactedTopic, TombstoneRetention: workload.TombstoneRetention,
		Transactions: checker.TransactionRules{
			Tellers: workload.Tellers(), AccountTopics: workload.AccountTopics(),
			Copiers: workload.Copiers, KafkaCopiers: workload.KafkaCopiers, CopyTopic: workload.CopyTopic,
		},
		MinAcknowledged: int(minWriteRate*opts.Duration.Seconds()) / max(opts.Slowdown, 1),
	}
}

// logNotes returns what is needed to read the nodes' logs beside the history.
func logNotes(began time.Time, events []history.Event) []string {
	version := "unknown"
	var nodes []string
	for _, e := range events {
		switch e.Op {
		case history.Build:
			version = e.Note
		case history.Node:
			nodes = append(nodes, e.Actor+" "+e.Key)
		}
	}
	return []string{
		fmt.Sprintf("Quire version: %s. Times count from %s.", version, began.UTC().Format("2006-01-02T15:04:05.000Z")),
		"Nodes: " + strings.Join(nodes, ", ") + ".",
	}
}

// count counts the writes by their outcomes, and the other operations that succeeded.
func count(events []history.Event) (writes map[history.Outcome]int, ops map[history.Op]int) {
	writes, ops = make(map[history.Outcome]int), make(map[history.Op]int)
	for _, e := range events {
		if e.Op == history.Write {
			writes[e.Outcome]++
		} else if e.Outcome == history.Succeeded {
			ops[e.Op]++
		}
	}
	return writes, ops
}

func summarise(seed uint64, events []history.Event) string {
	writes, ops := count(events)
	var end time.Duration
	if len(events) > 0 {
		end = events[len(events)-1].End
	}
	return fmt.Sprintf("seed %d, %v, %d faults; writes: %d succeeded, %d failed, %d unknown; %d reads, %d commits, %d jobs, %d ledgers audited",
		seed, end.Round(100*time.Millisecond), ops[history.Fault], writes[history.Succeeded], writes[history.Failed], writes[history.Unknown],
		ops[history.Read], ops[history.Commit], ops[history.Work], ops[history.Audit])
}
