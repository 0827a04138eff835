package classic

import (
	"testing"

	"github.com/quire-mq/quire/internal/gen/classicapi"
)

func TestNoMemberIsLateForARebalanceThatItsCoordinatorCouldNotServe(t *testing.T) {
	s := newScript(t)
	first := s.call(joinOf("", "", "orders"))
	s.pass(gatherGap)
	s.want(s.sync(first), classicapi.Code_NONE)
	s.want(s.call(joinOf("", "", "orders")), waiting)

	s.now = s.now.Add(2 * session)
	s.RenewSessions(s.now)
	if expired := s.pass(0); len(expired) > 0 {
		t.Fatalf("%v expired for the pause", expired)
	}
	if expired := s.pass(rebalanceTimeout); len(expired) != 1 {
		t.Fatalf("%v expired for being late", expired)
	}
}
