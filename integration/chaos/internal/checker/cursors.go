package checker

import (
	"slices"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

// A tenure is one member's hold on a partition, under one grant.
type tenure struct {
	gain *history.Event
	// commits are those that were confirmed.
	commits []*history.Event
}

// cursors checks that no member gains a partition below where an earlier tenure left it.
func (j *judge) cursors() {
	for _, tenures := range j.tenures() {
		for i, t := range tenures {
			for _, earlier := range tenures[:i] {
				if left := j.standing(earlier, t.gain.End); left != nil && left.Offset > max(t.gain.Offset, 0) && t.follows(earlier) {
					j.report(CursorWentBack, "%s gained %v at %.3fs, after %s's %s of %d at %.3fs",
						t.gain.Actor, placeOf(t.gain), t.gain.End.Seconds(), left.Actor, left.Op, left.Offset, left.End.Seconds())
					break
				}
			}
		}
	}
}

type groupPartition struct {
	group     string
	partition partition
}

// tenures lists those of each cursor, in the order that their members heard of them.
func (j *judge) tenures() map[groupPartition][]*tenure {
	all, current := make(map[groupPartition][]*tenure), make(map[stream]*tenure)
	for i := range j.events {
		e := &j.events[i]
		switch s := streamOf(e); {
		case e.Op == history.Gain:
			c := groupPartition{e.Group, partitionOf(e)}
			current[s] = &tenure{gain: e}
			all[c] = append(all[c], current[s])
		case e.Op == history.Commit && e.Outcome == history.Succeeded && current[s] != nil:
			current[s].commits = append(current[s].commits, e)
		}
	}
	return all
}

// standing returns the last commit of a tenure, or else its gain, that no restore may have undone by a time.
func (j *judge) standing(t *tenure, at time.Duration) *history.Event {
	for _, commit := range slices.Backward(t.commits) {
		if !j.mayBeUndone(commit, at) {
			return commit
		}
	}
	if j.mayBeUndone(t.gain, at) {
		return nil
	}
	return t.gain
}

// follows reports whether t's grant is sure to be the later, given that it was heard
// of later. A grant can arrive when it has been superseded, but then it commits nothing.
func (t *tenure) follows(other *tenure) bool {
	return len(t.commits) > 0 || t.gain.Actor == other.gain.Actor || t.gain.Start > other.gain.End
}
