package broker_test

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testkit"
)

func TestConsoleCountsAnAgeInClusterTime(t *testing.T) {
	t.Parallel()
	c := testcluster.Start(t, testcluster.Config{Bookies: 1, Broker: broker.Config{DefaultReplicas: 1}})
	c.CreateTopic("orders", client.TopicSettings{})
	send := func() {
		request := &brokerapi.SendRequest{Topic: "orders", Messages: []*brokerapi.Message{{Value: []byte("a")}}}
		if err := testkit.Must(c.Brokers[0].BrokerAPI().Send(t.Context(), request))(t)[0].Error; err != nil {
			t.Fatal(err)
		}
	}
	send()
	// From here on, cluster time is two hours ahead of time.Now.
	for _, n := range slices.Backward(c.Nodes()) {
		n.Stop()
		n.SetClockOffset(2 * time.Hour)
	}
	c.StartAll()
	send()

	w := httptest.NewRecorder()
	request := httptest.NewRequest(http.MethodGet, "/api/topics/orders/partitions/0/messages?from=1h", nil)
	c.Brokers[0].Console().ServeHTTP(w, request)
	var page struct{ First string }
	testkit.Check(t, json.Unmarshal(w.Body.Bytes(), &page))
	if page.First != "1" {
		t.Errorf("want only the second message, got %s", w.Body)
	}
}
