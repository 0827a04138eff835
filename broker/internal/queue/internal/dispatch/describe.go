package dispatch

// This file describes a queue to its operator: its counts, its blocked keys, and why it is stalled if it is. Nothing
// here affects which jobs are given out.

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	// maxKeysShown bounds the blocked keys in a description.
	maxKeysShown = 100
	// stallTime is how long a queue may finish nothing before its description says why. While jobs are leased, it may
	// take as long as their lease, up to slowJobTime, or twice as long as its slowest recent job if that is more.
	stallTime   = 5 * time.Second
	slowJobTime = 30 * time.Second
	// Each ack takes one part in slowestDecay off the slowest job's time, so that old jobs stop counting.
	slowestDecay = 64
)

// Describe returns what the dispatcher knows of its queue, and its progress in each source. The caller accounts for the
// messages that have not been read.
func (d *Dispatcher) Describe(now time.Time) (*brokerapi.QueueDescription, []Progress) {
	var blocked []*keyQueue
	for _, q := range d.keyQueues.byHash {
		if q.blocked() {
			blocked = append(blocked, q)
		}
	}
	slices.SortFunc(blocked, func(a, b *keyQueue) int {
		return cmp.Or(cmp.Compare(len(b.messages), len(a.messages)), bytes.Compare(a.keyPrefix, b.keyPrefix))
	})
	description := &brokerapi.QueueDescription{
		Ready:        int64(d.counts[ready]),
		Leased:       int64(d.counts[leased]),
		Waiting:      int64(d.counts[behindKey] + d.counts[delayed] + d.counts[deadLettering]),
		BlockedCount: int64(len(blocked)),
		Note:         d.whyStalled(now),
	}
	for _, q := range blocked[:min(len(blocked), maxKeysShown)] {
		description.Blocked = append(description.Blocked, q.describe(now))
	}

	progress := make([]Progress, len(d.sources))
	for i, s := range d.sources {
		progress[i] = Progress{Partition: s.partition, Oldest: s.next, Next: s.next, inherited: s.inherited}
		for m := range s.open.all() {
			progress[i].Oldest = min(progress[i].Oldest, m.offset)
		}
	}
	return description, progress
}

// Progress is how far a dispatcher has got in one partition.
type Progress struct {
	Partition int32
	// Oldest is the first offset that is not done, and Next the first that has not been read.
	Oldest, Next int64
	inherited    []*metaapi.Span
}

// Ahead counts the messages beyond Next that are open or done. It leaves out the partition's gaps, which an earlier
// dispatcher may have recorded as done, but which hold no messages.
func (p Progress) Ahead(gaps []meta.Gap) (messages int64) {
	for _, span := range p.inherited {
		messages += span.Limit - span.First
		for _, gap := range gaps {
			if gap.Entries == nil {
				messages -= max(0, min(span.Limit, gap.Next)-max(span.First, gap.First))
			}
		}
	}
	return messages
}

// blocked reports whether a key waits for more than a free worker.
func (q *keyQueue) blocked() bool {
	switch first := q.messages[0]; first.state {
	case ready:
		return first.failures > 0
	case leased:
		return len(q.messages) > 1
	}
	return true
}

func (q *keyQueue) describe(now time.Time) *brokerapi.BlockedKey {
	m := q.messages[0]
	k := &brokerapi.BlockedKey{
		Key: q.keyPrefix, Partition: m.origin.partition, Offset: m.origin.offset, State: brokerapi.JobState_DYING,
		Failures: m.failures, Reason: m.reason, Waiting: int64(len(q.messages) - 1),
	}
	switch m.state {
	case leased:
		k.State, k.Worker = brokerapi.JobState_LEASED, m.lease.call.Worker
	case ready:
		k.State = brokerapi.JobState_RETRYING
	case delayed:
		k.State, k.RetryInMs = brokerapi.JobState_RETRYING, max(m.due.Sub(now).Milliseconds(), 0)
	}
	return k
}

// activity is what a dispatcher remembers in order to notice and explain a stall.
type activity struct {
	// idle is true if messages have been open since idleSince, and none has been finished.
	idle      bool
	idleSince time.Time
	// slowestJob is about the longest that a recent job took.
	slowestJob time.Duration
	// lastWorker is the latest worker to have asked for a job or answered for one.
	lastWorker   string
	lastWorkerAt time.Time
	// lastUnfinished is the latest attempt to have failed or been released since a message was last finished.
	lastUnfinished attempt
}

type attempt struct {
	message  *message
	worker   string
	released bool
}

func (a *activity) sawWorker(name string, now time.Time) { a.lastWorker, a.lastWorkerAt = name, now }

func (a *activity) acked(took time.Duration) {
	a.slowestJob = max(a.slowestJob-a.slowestJob/slowestDecay, took)
}

func (a *activity) finished() { a.idle, a.lastUnfinished = false, attempt{} }

func (d *Dispatcher) trackIdleTime(now time.Time) {
	if a := &d.activity; !a.idle {
		a.idle, a.idleSince = d.openCount() > 0, now
	}
}

// whyStalled says why nothing is being finished. It returns "" for a queue that is working or empty.
func (d *Dispatcher) whyStalled(now time.Time) string {
	d.trackIdleTime(now)
	idle := now.Sub(d.activity.idleSince)
	full := d.openCount() >= OpenLimit && d.counts[ready] == 0
	var why string
	switch {
	case d.HasLeases():
		why = d.whyLeasesStall(idle, now)
	case idle > stallTime || full && d.counts[delayed] > 0:
		why = d.whyNothingIsLeased(now)
	}
	if why == "" {
		return ""
	}
	why = fmt.Sprintf("nothing has been finished for %v: %s", idle.Round(time.Second), why)
	switch {
	case full:
		why += fmt.Sprintf("; no more messages are read while %d are unfinished; the limit is %d",
			d.openCount(), OpenLimit)
	case d.unknownKeys > 0:
		why += fmt.Sprintf("; no more messages are read until the %d that the last coordinator had tried "+
			"are read again, or settled", d.unknownKeys)
	}
	return why
}

func (d *Dispatcher) whyLeasesStall(idle time.Duration, now time.Time) string {
	allowed := max(stallTime, min(d.leaseTime(), slowJobTime), 2*d.activity.slowestJob)
	if idle <= allowed {
		return ""
	}
	m := d.longestLeased()
	held := now.Sub(m.lease.began)
	switch {
	case held <= allowed:
		return d.activity.lastUnfinished.String()
	case d.openCount() == d.counts[leased] && d.unknownKeys == 0:
		// A long job is not a stall while nothing waits for it.
		return ""
	}
	return fmt.Sprintf("%s has had %v for %v, the longest of %d leased",
		workerLabel(m.lease.call.Worker), m, held.Round(time.Second), d.counts[leased])
}

func (d *Dispatcher) whyNothingIsLeased(now time.Time) string {
	a := &d.activity
	switch {
	case d.HasJobs() && a.lastWorker == "":
		return fmt.Sprintf("no worker is asking for jobs, and %v is ready", d.earliest(ready))
	case d.HasJobs() && now.Sub(a.lastWorkerAt) > stallTime:
		return fmt.Sprintf("no worker is asking for jobs, and %v is ready; worker %s was the last, %v ago",
			d.earliest(ready), a.lastWorker, now.Sub(a.lastWorkerAt).Round(time.Second))
	case d.HasJobs():
		return cmp.Or(a.lastUnfinished.String(),
			fmt.Sprintf("%v is ready, and worker %s has yet to take it", d.earliest(ready), a.lastWorker))
	case d.counts[ready] > 0:
		return fmt.Sprintf("%v has yet to be read again", d.earliest(ready))
	case d.counts[deadLettering] > 0:
		return fmt.Sprintf("%v has yet to be dead-lettered", d.earliest(deadLettering))
	}
	m := d.earliest(delayed)
	return fmt.Sprintf("every job waits for a retry; the first of %d is %v, in %v, whose attempt %d failed with %q",
		d.counts[delayed], m, max(m.due.Sub(now), 0).Round(time.Second), m.failures, m.reason)
}

// longestLeased returns nil if no message is leased.
func (d *Dispatcher) longestLeased() *message {
	for _, l := range d.leases.all {
		if i := slices.IndexFunc(l.messages, func(m *message) bool { return m.lease == l }); i >= 0 {
			return l.messages[i]
		}
	}
	return nil
}

// earliest returns the first message in a state: by due time if that is delayed, and then by source and offset.
func (d *Dispatcher) earliest(in state) (first *message) {
	before := func(m, other *message) bool {
		if in == delayed && !m.due.Equal(other.due) {
			return m.due.Before(other.due)
		}
		return m.source == other.source && m.offset < other.offset
	}
	for _, s := range d.sources {
		for m := range s.open.all() {
			if m.state == in && (first == nil || before(m, first)) {
				first = m
			}
		}
	}
	return first
}

func (a attempt) String() string {
	switch {
	case a.message == nil:
		return ""
	case a.released:
		return fmt.Sprintf("jobs are being handed back untried; the latest was %v, by %s",
			a.message, workerLabel(a.worker))
	}
	return fmt.Sprintf("attempts are failing; the latest was of %v, by %s, with %q",
		a.message, workerLabel(a.worker), a.message.reason)
}

// workerLabel allows for leases that format 1 recorded, which name no worker.
func workerLabel(name string) string {
	if name == "" {
		return "a worker"
	}
	return "worker " + name
}

// String names a message as its worker knows it.
func (m *message) String() string {
	if !m.hasOrigin {
		return fmt.Sprintf("the job of dead letter %d", m.offset)
	}
	name := fmt.Sprintf("job %d:%d", m.origin.partition, m.origin.offset)
	switch {
	case m.keyQueue != nil:
		return fmt.Sprintf("%s (key %q)", name, m.keyQueue.keyPrefix)
	case m.body != nil && m.body.Key != nil:
		return fmt.Sprintf("%s (key %q)", name, keyPrefix(m.body.Key))
	}
	return name
}
