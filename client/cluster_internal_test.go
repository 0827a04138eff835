package client

import (
	"testing"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

func TestABrokerThatReportsNoFormatHasTheFirst(t *testing.T) {
	status := statusFrom(&brokerapi.ClusterStatus{Bookies: []*brokerapi.NodeStatus{{}, {Format: 2}}})
	if status.Format != 1 || status.Bookies[0].Format != 1 || status.Bookies[1].Format != 2 {
		t.Errorf("got %+v", status)
	}
}
