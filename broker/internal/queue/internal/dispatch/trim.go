package dispatch

// This file decides how long open followers may keep a queue from reading on.
//
// A queue that runs out of jobs closes followers to make room, and reads on to find the keys that could run. But a
// parked key's jobs cost about twice as much, so a queue that is finishing jobs briskly first waits for room, for up to
// maxBriskWait. It gets through a burst sooner that way.

import "time"

const (
	// paceInterval is how long a queue's pace is measured for. It outlasts a slow sync or a garbage collection.
	paceInterval = 250 * time.Millisecond
	// A queue is slow unless it finishes, in that time, one part in briskTurnover of the followers that may be open.
	briskTurnover = 6
	maxBriskWait  = 10 * time.Second
	// A queue's wait for room has ended once its followers have left room for roomyTime.
	roomyTime = time.Second
)

type pace struct {
	// finished counts the messages that have been finished since a measurement began. began is zero between those.
	began    time.Time
	finished int
	// Followers have been taking all the room since crowdedSince, and were last seen to at crowdedAt.
	crowdedSince, crowdedAt time.Time
	// readsOn is set if the queue is slow, or has waited for room for long enough.
	readsOn bool
}

// measurePace begins a measurement when a queue that has followers has run out of jobs, and ends it in due course.
func (d *Dispatcher) measurePace(now time.Time) {
	p := &d.keys.pace
	if now.Sub(p.crowdedAt) > roomyTime {
		p.crowdedSince = now
	}
	if d.followerCount() >= d.bounds.followers || d.followersFillCache() {
		p.crowdedAt = now
	}
	switch {
	case d.followerCount() == 0 && d.keys.unread == 0:
		*p = pace{}
	case p.began.IsZero():
		if d.readyUntried == 0 {
			p.began, p.finished = now, 0
		}
	case now.Sub(p.began) >= paceInterval:
		slow := p.finished*briskTurnover < d.bounds.followers*int(now.Sub(p.began)/paceInterval)
		p.began, p.readsOn = time.Time{}, slow || now.Sub(p.crowdedSince) >= maxBriskWait
	}
}

// followersFillCache reports whether reading more would evict the bodies of followers, which are needed sooner.
func (d *Dispatcher) followersFillCache() bool {
	return d.bodies.bytes >= crowdedBytes && d.followerCount() > d.counts[ready]+d.counts[leased]
}

// followersFull reports whether open followers keep new messages from being read.
func (d *Dispatcher) followersFull() bool {
	k := &d.keys
	return d.followerCount() >= d.bounds.followers && !k.untrimmable || !k.pace.readsOn && d.followersFillCache()
}

// trimFollowers makes room for reading on, if followers have filled it and a queue that reads on has no new job. Every
// key keeps an equal share. It returns when it must be called again, if it must.
func (d *Dispatcher) trimFollowers(now time.Time) (again time.Time) {
	k, most := &d.keys, d.bounds.followers
	d.measurePace(now)
	k.untrimmable = k.untrimmable && d.followerCount() >= most
	switch {
	case !d.followersFull() || d.readyUntried > 0 || k.pace.readsOn && d.format() < 2:
		return time.Time{}
	case !k.pace.readsOn:
		return now.Add(paceInterval)
	}
	var withFollowers []*keyQueue
	for _, q := range k.queues {
		if len(q.followers) > 0 {
			withFollowers = append(withFollowers, q)
		}
	}
	share := most / 2 / len(withFollowers)
	for _, q := range withFollowers {
		// A key without a head is waiting for a scan, which would have to begin again.
		if q.head == nil {
			d.closeFollowers(q, max(share, 1))
		} else {
			d.closeFollowers(q, share)
		}
	}
	k.untrimmable = d.followerCount() >= most
	return time.Time{}
}
