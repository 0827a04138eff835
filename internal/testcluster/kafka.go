package testcluster

import (
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/quire-mq/quire/internal/testkit"
)

// A KafkaConn sends Kafka requests exactly as it is given them, which no real client would.
type KafkaConn struct {
	net.Conn
	t             testing.TB
	sent, replied int32
}

// DialKafka connects to a broker once that has a Kafka id. In a secure cluster the connection has TLS, and no token.
func (n *Node) DialKafka() *KafkaConn {
	c := n.cluster
	c.t.Helper()
	c.Until("the broker has a Kafka id", func() bool { return n.Record().KafkaID != 0 })
	testkit.Must(n.BrokerAPI().ChangeIndex(c.t.Context()))(c.t) // This brings the broker's mirror up to date.
	conn := testkit.Must(c.dial(c.t.Context(), "tcp", n.Addr()))(c.t)
	c.t.Cleanup(func() { _ = conn.Close() })
	if c.Secrets != nil {
		return &KafkaConn{Conn: tls.Client(conn, &tls.Config{RootCAs: c.Secrets.Roots, ServerName: "localhost"}), t: c.t}
	}
	return &KafkaConn{Conn: conn, t: c.t}
}

// Send writes a request at its version, and does not wait for the response.
func (k *KafkaConn) Send(request kmsg.Request) {
	k.t.Helper()
	k.sent++
	testkit.Must(k.Write(kmsg.NewRequestFormatter(kmsg.FormatterClientID("test")).AppendRequest(nil, request, k.sent)))(k.t)
}

// ReadFrame returns the next frame, without its length.
func (k *KafkaConn) ReadFrame() ([]byte, error) {
	_ = k.SetReadDeadline(time.Now().Add(testkit.Timeout))
	var size uint32
	if err := binary.Read(k, binary.BigEndian, &size); err != nil {
		return nil, err
	}
	frame := make([]byte, size)
	_, err := io.ReadFull(k, frame)
	return frame, err
}

// Receive reads the next response, which must be to a later request than the last one was.
func (k *KafkaConn) Receive(response kmsg.Response) error {
	frame, err := k.ReadFrame()
	if err != nil {
		return err
	}
	id, body := int32(binary.BigEndian.Uint32(frame)), frame[4:]
	if id <= k.replied {
		return fmt.Errorf("response %d has come after response %d", id, k.replied)
	}
	if k.replied = id; response.IsFlexible() && response.Key() != int16(kmsg.ApiVersions) {
		body = body[1:]
	}
	return response.ReadFrom(body)
}

// Ask sends a request, and returns its response.
func Ask[Response kmsg.Response](k *KafkaConn, request kmsg.Request) Response {
	k.t.Helper()
	k.Send(request)
	response := request.ResponseKind()
	testkit.Check(k.t, k.Receive(response))
	return response.(Response)
}
