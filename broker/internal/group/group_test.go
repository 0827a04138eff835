package group

import (
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/wake"
)

func TestACoordinatorRunsOnlyWhileItsGroupHasMembers(t *testing.T) {
	s, state := &Service{Broker: "b", Mirror: meta.NewMirror(nil)}, meta.NewState()
	for _, members := range [][]*metaapi.GroupMember{nil, {{ID: "m"}}, nil} {
		g := &metaapi.Group{ID: 1, Name: "billing", Coordinator: "b", Members: members}
		update := &metaapi.Update{Changes: []*metaapi.Change{{Group: g}}}
		state.Merge(update)
		s.Observe(t.Context(), state, update)
		if running := s.coordinators.Len(); running != len(members) {
			t.Fatalf("with %d members, %d coordinators run", len(members), running)
		}
	}
	s.Wait()
}

func TestAChangeToATopicWakesOnlyTheCoordinatorsThatReadIt(t *testing.T) {
	s, c := new(Service), &coordinator{refreshDue: wake.NewSignal()}
	s.readers.set(c, []int64{1, 2})
	s.readers.set(c, []int64{2, 3})
	for topic, want := range []bool{false, false, true, true} {
		c.refreshDue = wake.NewSignal()
		s.Observe(t.Context(), nil, &metaapi.Update{Changes: []*metaapi.Change{{RemovedTopic: new(int64(topic))}}})
		if woken := len(c.refreshDue) > 0; woken != want {
			t.Errorf("for topic %d, woken is %v", topic, woken)
		}
	}
	if s.readers.set(c, nil); len(s.readers.byTopic)+len(s.readers.topics) > 0 {
		t.Error("a coordinator that has stopped is remembered")
	}
}
