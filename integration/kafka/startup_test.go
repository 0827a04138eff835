package kafka_test

import (
	"errors"
	"os"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/testkit"
)

// franz-go takes a connection that ends at its first request for a lack of SASL, and fails every record that it holds.
func TestABrokerThatHasYetToJoinAnswersOnceItHas(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	f.Kill(f.Metastores[0], f.owner)
	f.owner.Start()

	early := &conn{Conn: testkit.Must(f.Clients.NewProcess().Dial(t.Context(), "tcp", f.owner.Addr()))(t)}
	defer func() { _ = early.Close() }()
	testkit.Must(early.Write(new(kmsg.RequestFormatter).AppendRequest(nil, &kmsg.MetadataRequest{Version: 4}, 1)))(t)
	testkit.Check(t, early.SetReadDeadline(time.Now().Add(300*time.Millisecond)))
	if _, err := early.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("without a metastore, the request did not wait: %v", err)
	}

	f.Metastores[0].Start()
	response := kmsg.MetadataResponse{Version: 4}
	testkit.Check(t, early.Receive(&response))
	f.want("the brokers", len(response.Brokers), 1)
	f.want("the topics", len(response.Topics), 1)
}
