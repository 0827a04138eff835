package client_test

import (
	"slices"
	"sync/atomic"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/testkit"
	"github.com/quire-mq/quire/internal/xslices"
)

func TestAListIsWholeWhetherOrNotItsBrokersPage(t *testing.T) {
	f := setUp(t, 1)
	want, c := f.createGroups(2000), f.connect(client.Config{})
	for _, test := range []struct {
		name string
		// A broker of the earlier release answers from this call on.
		oldFrom, calls int32
	}{{"new brokers", 9, 3}, {"old brokers", 1, 1}, {"a new broker, then old ones", 2, 3}} {
		var calls atomic.Int32
		f.setTap(func(fr *frame) {
			if fr.isCall("listGroups") && calls.Add(1) >= test.oldFrom {
				fr.dropArguments()
			}
		})
		got := xslices.Map(testkit.Must(c.ListGroups(f.ctx))(t), func(g client.Group) string { return g.Name })
		if !slices.Equal(got, want) || calls.Load() != test.calls {
			t.Errorf("%s: got %d groups in %d calls", test.name, len(got), calls.Load())
		}
	}
}

func TestLookingUpAQueueListsNoOther(t *testing.T) {
	f := setUp(t, 1)
	for _, name := range []string{"a", "b", "b2"} {
		testkit.Must(f.client.CreateQueue(f.ctx, name, client.QueueSettings{Topic: topic}))(t)
	}
	var listed recorder[string]
	f.setTap(func(fr *frame) {
		var result brokerapi.BrokerListQueuesResult
		if fr.isReply("listQueues") {
			fr.edit(&result, func() {})
		}
		for _, q := range result.Success {
			listed.add(q.Name)
		}
	})
	f.check(f.connect(client.Config{}).DeleteQueue(f.ctx, "b"))
	if got := listed.all(); !slices.Equal(got, []string{"b"}) {
		t.Errorf("the broker listed %v", got)
	}
}
