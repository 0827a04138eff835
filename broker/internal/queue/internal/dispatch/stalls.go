package dispatch

import (
	"cmp"
	"fmt"
	"time"
)

const (
	// stallTime is how long a queue may finish nothing before its description says why.
	stallTime = 5 * time.Second
	// While jobs are leased it may be as long as their lease, up to slowJobTime, or twice as long
	// as its slowest recent job if that is more.
	slowJobTime = 30 * time.Second
	// Each ack forgets one part in slowestDecay of the slowest job's time.
	slowestDecay = 64
)

// progress is what a board knows of whether its messages are being finished.
type progress struct {
	// since is when a message was last finished, or when the board last had none.
	since time.Time
	// current says that since still holds: messages were open then, and none has been finished.
	current bool
	// slowest is about the longest that a recent job took.
	slowest time.Duration
	// lastWorker is the latest to have asked for a job or answered for one, at heard.
	lastWorker string
	heard      time.Time
	// setback is the latest attempt to have ended since then without finishing its message.
	setback setback
}

type setback struct {
	message    *message
	worker     string
	handedBack bool
}

func (b *Dispatcher) observe(now time.Time) {
	if p := &b.progress; !p.current {
		p.since, p.current = now, b.opened() > 0
	}
}

// note says why nothing is being finished, and returns "" for a queue that is working or empty.
func (b *Dispatcher) note(now time.Time) string {
	b.observe(now)
	idle := now.Sub(b.progress.since)
	full := b.opened() >= OpenLimit && b.counts[ready] == 0
	var note string
	switch {
	case b.HasLeases():
		note = b.whyLeasesStall(idle, now)
	case idle > stallTime || full && b.counts[delayed] > 0:
		note = b.whyNothingIsLeased(now)
	}
	if note == "" {
		return ""
	}
	note = fmt.Sprintf("nothing has been finished for %v: %s", idle.Round(time.Second), note)
	switch {
	case full:
		note += fmt.Sprintf("; no more messages are read while %d are unfinished; the limit is %d",
			b.opened(), OpenLimit)
	case b.unplaced > 0:
		note += fmt.Sprintf("; no more messages are read until the %d that the last coordinator had tried "+
			"are read again, or settled", b.unplaced)
	}
	return note
}

func (b *Dispatcher) whyLeasesStall(idle time.Duration, now time.Time) string {
	patience := max(stallTime, min(b.leaseTime(), slowJobTime), 2*b.progress.slowest)
	if idle <= patience {
		return ""
	}
	m := b.longestLeased()
	held := now.Sub(m.lease.began)
	switch {
	case held <= patience:
		return b.progress.setback.String()
	case b.opened() == b.counts[leased] && b.unplaced == 0:
		// A long job is no trouble while nothing waits.
		return ""
	}
	return fmt.Sprintf("%s has had %v for %v, the longest of %d leased",
		workerLabel(m.lease.call.Worker), m, held.Round(time.Second), b.counts[leased])
}

func (b *Dispatcher) whyNothingIsLeased(now time.Time) string {
	p := &b.progress
	switch {
	case b.HasJobs() && p.lastWorker == "":
		return fmt.Sprintf("no worker is asking for jobs, and %v is ready", b.earliest(ready))
	case b.HasJobs() && now.Sub(p.heard) > stallTime:
		return fmt.Sprintf("no worker is asking for jobs, and %v is ready; worker %s was the last, %v ago",
			b.earliest(ready), p.lastWorker, now.Sub(p.heard).Round(time.Second))
	case b.HasJobs():
		return cmp.Or(p.setback.String(), fmt.Sprintf("%v is ready, and worker %s has yet to take it",
			b.earliest(ready), p.lastWorker))
	case b.counts[ready] > 0:
		return fmt.Sprintf("%v has yet to be read again", b.earliest(ready))
	case b.counts[doomed] > 0:
		return fmt.Sprintf("%v has yet to be dead-lettered", b.earliest(doomed))
	}
	m := b.earliest(delayed)
	return fmt.Sprintf("every job waits for a retry; the first of %d is %v, in %v, whose attempt %d failed with %q",
		b.counts[delayed], m, max(m.due.Sub(now), 0).Round(time.Second), m.failures, m.reason)
}

// longestLeased needs a message to be leased.
func (b *Dispatcher) longestLeased() *message {
	for _, l := range b.leases.all {
		for _, m := range l.messages {
			if m.lease == l {
				return m
			}
		}
	}
	return nil
}

// earliest returns the first message in a state: by when it is due if it is delayed, and then by its place.
func (b *Dispatcher) earliest(in state) (first *message) {
	before := func(m, other *message) bool {
		if in == delayed && !m.due.Equal(other.due) {
			return m.due.Before(other.due)
		}
		return m.source == other.source && m.offset < other.offset
	}
	for _, s := range b.sources {
		for m := range s.open.all() {
			if m.state == in && (first == nil || before(m, first)) {
				first = m
			}
		}
	}
	return first
}

func (s setback) String() string {
	switch {
	case s.message == nil:
		return ""
	case s.handedBack:
		return fmt.Sprintf("jobs are being handed back untried; the latest was %v, by %s",
			s.message, workerLabel(s.worker))
	}
	return fmt.Sprintf("attempts are failing; the latest was of %v, by %s, with %q",
		s.message, workerLabel(s.worker), s.message.reason)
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
	case m.line != nil:
		return fmt.Sprintf("%s (key %q)", name, m.line.label)
	case m.body != nil && m.body.Key != nil:
		return fmt.Sprintf("%s (key %q)", name, m.body.Key[:min(len(m.body.Key), labelBytes)])
	}
	return name
}
