package dispatch

// This file notices that a queue is finishing nothing, and says why. Nothing here affects which jobs are given out.

import (
	"cmp"
	"fmt"
	"slices"
	"time"
)

const (
	// StallTime is how long a queue may finish nothing before its description says why. While jobs are leased, it may
	// take as long as their lease, up to slowJobTime, or twice as long as its slowest recent job if that is more.
	StallTime   = 5 * time.Second
	slowJobTime = 30 * time.Second
	// Each ack takes one part in slowestDecay off the slowest job's time, so that old jobs stop counting.
	slowestDecay = 64
)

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
	job            jobName
	worker, reason string
	released       bool
}

func (a *activity) sawWorker(name string, now time.Time) { a.lastWorker, a.lastWorkerAt = name, now }

func (a *activity) acked(took time.Duration) {
	a.slowestJob = max(a.slowestJob-a.slowestJob/slowestDecay, took)
}

func (a *activity) finished() { a.idle, a.lastUnfinished = false, attempt{} }

func (d *Dispatcher) trackIdleTime(now time.Time) {
	if a := &d.activity; !a.idle {
		a.idle, a.idleSince = d.unfinished() > 0, now
	}
}

// whyStalled says why nothing is being finished. It returns "" for a queue that is working or empty.
func (d *Dispatcher) whyStalled(now time.Time, stallTime time.Duration) string {
	d.trackIdleTime(now)
	idle := now.Sub(d.activity.idleSince)
	var why string
	switch {
	case d.queue.Paused:
	case d.HasLeases():
		why = d.whyLeasesStall(idle, now, stallTime)
	case idle > stallTime:
		why = d.whyNothingIsLeased(now, stallTime)
	}
	if why == "" {
		return ""
	}
	why = fmt.Sprintf("nothing has been finished for %v: %s", idle.Round(time.Second), why)
	switch {
	case d.keys.unknown > 0:
		why += fmt.Sprintf("; no more messages are read until the %d that the last coordinator had tried "+
			"are read again, or settled", d.keys.unknown)
	case d.isFullAtFormat1():
		why += fmt.Sprintf("; until the cluster has format 2, no more messages are read while %d are unfinished",
			d.bounds.followers)
	}
	return why
}

// usualJobTime returns how long a job may be leased before that is unusual for the queue.
func (d *Dispatcher) usualJobTime(stallTime time.Duration) time.Duration {
	return max(stallTime, min(time.Duration(d.queue.LeaseMs)*time.Millisecond, slowJobTime), 2*d.activity.slowestJob)
}

func (d *Dispatcher) whyLeasesStall(idle time.Duration, now time.Time, stallTime time.Duration) string {
	allowed := d.usualJobTime(stallTime)
	if idle <= allowed {
		return ""
	}
	m := d.longestLeased()
	held := now.Sub(m.lease.began)
	switch {
	case held <= allowed:
		return d.activity.lastUnfinished.String()
	case d.unfinished() == int64(d.counts[leased]) && d.keys.unknown == 0:
		// A long job is not a stall while nothing waits for it.
		return ""
	}
	return fmt.Sprintf("%s has had %v for %v, the longest of %d leased",
		workerLabel(m.lease.Worker), m, held.Round(time.Second), d.counts[leased])
}

func (d *Dispatcher) whyNothingIsLeased(now time.Time, stallTime time.Duration) string {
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
	case d.retries.count == 0:
		return "the next jobs have yet to be read again"
	}
	m := d.firstRetry()
	return fmt.Sprintf("every job waits for a retry; the first of %d is %v, in %v, whose attempt %d failed with %q",
		d.retries.count, m, max(m.due.Sub(now), 0).Round(time.Second), m.failures, m.reason)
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

// earliest returns the first open message in a state, by source and offset.
func (d *Dispatcher) earliest(in state) (first *message) {
	for _, s := range d.sources {
		for m := range s.open.all() {
			if m.state == in && (first == nil || m.source == first.source && m.offset < first.offset) {
				first = m
			}
		}
	}
	return first
}

func (a attempt) String() string {
	switch {
	case !a.job.known:
		return ""
	case a.released:
		return fmt.Sprintf("jobs are being handed back untried; the latest was %v, by %s", a.job, workerLabel(a.worker))
	}
	return fmt.Sprintf("attempts are failing; the latest was of %v, by %s, with %q",
		a.job, workerLabel(a.worker), a.reason)
}

// workerLabel allows for leases that format 1 recorded, which name no worker.
func workerLabel(name string) string {
	if name == "" {
		return "a worker"
	}
	return "worker " + name
}

// A jobName names a message as its worker knows it. It outlasts the message's being open.
type jobName struct {
	known bool
	// at is the message's origin if hasOrigin is set, and else its letter's place.
	at        place
	hasOrigin bool
	// key is the start of the key, or nil if there is none or it is not at hand.
	key []byte
}

func (m *message) name() jobName {
	name := jobName{known: true, at: m.origin, hasOrigin: m.hasOrigin}
	if !m.hasOrigin {
		name.at.offset = m.offset
	}
	if m.body != nil {
		name.key = slices.Clone(KeyPrefix(m.body.Key))
	} else if m.keyQueue != nil {
		name.key = m.keyQueue.prefix
	}
	return name
}

func (m *message) String() string { return m.name().String() }

func (n jobName) String() string {
	switch {
	case !n.hasOrigin:
		return fmt.Sprintf("the job of dead letter %d", n.at.offset)
	case n.key != nil:
		return fmt.Sprintf("job %d:%d (key %q)", n.at.partition, n.at.offset, n.key)
	}
	return fmt.Sprintf("job %d:%d", n.at.partition, n.at.offset)
}
