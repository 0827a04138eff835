package partition

import (
	"github.com/quire-mq/quire/broker/internal/dedup"
	"github.com/quire-mq/quire/broker/internal/fault"
)

// wrongLayout refuses a batch that is known not to be a repeat. One of an older
// layout can never be stored now that the cut is committed, so even a deposed
// owner may say so.
func (o *owner) wrongLayout(w *PendingAppend) *fault.Error {
	if w.layout > o.layout {
		return fault.New(fault.Unavailable, "%s has layout %d, and has yet to reach %d", o.name, o.layout, w.layout)
	}
	return fault.New(fault.WrongLayout, "%s has been resized to layout %d, from %d", o.name, o.layout, w.layout)
}

// misrouted reports whether a write that is no repeat is to be refused for its layout. A forgotten producer's
// batch of an earlier layout is not, since it may have been stored. One of a later layout cannot be in this log:
// either the owner is behind, or a restore has undone that layout.
func (o *owner) misrouted(w *PendingAppend, verdict dedup.Verdict) bool {
	return w.layout > o.layout || w.layout != 0 && w.layout < o.layout && verdict.Kind != dedup.Expired
}

// turnAway is the whole work of a removed partition's owner. It has no ledger,
// but still tells the repeats of what it stored from what must be routed again.
func (o *owner) turnAway() error {
	for o.resume(); ; {
		for _, w := range o.intake.take() {
			switch verdict := o.stored.producers.Check(w.batch); {
			case w.entry == nil:
				// A later resize may have brought it back, and there is no fence to tell of that.
				w.fail(fault.New(fault.Unavailable, "%s has been removed, so only the metastore can confirm its end", o.name))
			case verdict.Kind == dedup.Repeat:
				w.finish(w.stored(verdict.Offset))
			case o.misrouted(w, verdict):
				w.fail(o.wrongLayout(w))
			case verdict.Kind == dedup.Expired:
				w.fail(o.refusal(w.batch, verdict))
			default:
				w.fail(fault.New(fault.Invalid, "%s has been removed, and takes no writes", o.name))
			}
		}
		select {
		case <-o.wake:
		case <-o.tenure.Done():
			return o.tenure.Err()
		}
	}
}
