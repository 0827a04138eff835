package checker

import (
	"slices"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

// changes checks that each object is seen in the state that its last confirmed change gave it, or in that of a later
// change whose outcome is unknown. The operator makes one call at a time, so the history has them in order.
func (j *judge) changes() {
	made := make(map[string][]*history.Event)
	for e := range j.all(history.Change, history.State) {
		switch {
		case e.Op == history.Change && e.Outcome == history.Failed:
		case e.Op == history.Change, len(made[e.Key]) == 0:
			// The first look gives the state that the object began in.
			made[e.Key] = append(made[e.Key], e)
		default:
			if last := j.contradicted(e, made[e.Key]); last != nil {
				j.report(ChangeUndone, "%s is %q at %.3fs, after the %s %s to %q at %.3fs",
					e.Key, e.Note, e.End.Seconds(), last.Actor, last.Op, last.Note, last.End.Seconds())
			}
		}
	}
}

// contradicted returns the change that should have held when an object was seen, or nil if its state is one it may
// have.
func (j *judge) contradicted(seen *history.Event, made []*history.Event) *history.Event {
	for _, c := range slices.Backward(made) {
		switch {
		case j.undone(c, seen.Start):
		case c.Note == seen.Note:
			return nil
		case c.Outcome == history.Succeeded && !j.mayBeUndone(c, seen.End):
			return c
		}
	}
	return made[0]
}
