package group

import (
	"fmt"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/meta"
)

// A cursor with a backlog is worth a note once it has stood still for stillTime,
// and a member once it has been silent for half its session.
const stillTime = 10 * time.Second

// A Pulse is what a coordinator has last heard from a member.
type Pulse struct {
	At time.Time
	// Paused holds the numbers of the grants that it has paused.
	Paused []int64
}

// Explain says in words why a partition with a backlog, whose first message was
// stored at the given time, is not advancing. It returns "" if it seems to be. now is the cluster time.
func (v *Survey) Explain(p Place, oldest time.Time, pulses map[string]Pulse, now time.Time) string {
	c := p.Cursor
	pulse, heard := pulses[c.Holder]
	still := min(now.Sub(time.UnixMilli(c.Time)), now.Sub(oldest))
	switch {
	case len(v.Members) == 0:
		return "the group has no members"
	case c.Holder == "":
		return "waiting for a plan from " + v.planner()
	case heard && time.Since(pulse.At) > v.session(c.Holder)/2:
		return fmt.Sprintf("%s has been silent for %v, and expires after %v",
			c.Holder, time.Since(pulse.At).Round(time.Second), v.session(c.Holder))
	case c.Planned != c.Holder:
		return fmt.Sprintf("waiting for %s to finish its message and hand the partition over", c.Holder)
	case slices.Contains(pulse.Paused, c.Grant):
		return c.Holder + " has paused it"
	case p.atCut():
		return fmt.Sprintf("the topic was resized here; to keep keys in order, partition %d must first be committed up to the resize", p.blocker)
	case still > stillTime:
		return fmt.Sprintf("%s has committed nothing for %v", c.Holder, still.Round(time.Second))
	}
	return ""
}

// atCut reports whether all that is left to read is of a layout that the group may not read yet.
func (p Place) atCut() bool { return meta.LayoutReached(p.Partition, p.Cursor.Offset) > p.layout }

func (v *Survey) planner() string {
	if v.Members[0].Plans {
		return "the leader, " + v.Members[0].ID
	}
	return "the coordinator"
}
