package rpc

import (
	"bytes"
	"math/rand/v2"
	"reflect"
	"testing"

	"github.com/apache/thrift/lib/go/thrift"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

func randomSend(r *rand.Rand) *brokerapi.SendRequest {
	field := func() []byte {
		if r.IntN(4) == 0 {
			return nil
		}
		return bytes.Repeat([]byte{byte(r.Int())}, []int{0, 1, spliceSize - 1, spliceSize, 3 * spliceSize}[r.IntN(5)])
	}
	request := &brokerapi.SendRequest{Topic: "orders", TopicID: r.Int64(), Messages: []*brokerapi.Message{}}
	for range r.IntN(1 << r.IntN(9)) {
		request.Messages = append(request.Messages, &brokerapi.Message{
			Key: field(), Value: field(), Headers: []*brokerapi.Header{{Key: "h", Value: field()}},
		})
	}
	return request
}

func TestFramesAreThriftsOwnAndRoundTrip(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	for i := range 300 {
		want := randomSend(r)
		e := newEncoder()
		if err := want.Write(t.Context(), e); err != nil {
			t.Fatal(err)
		}
		parts, size := e.frame()
		frame := bytes.Join(parts, nil)[prefixSize:]
		if stock, _ := thrift.NewTSerializer().Write(t.Context(), want); size != len(stock) || !bytes.Equal(frame, stock) {
			t.Fatalf("case %d: the encoding differs from Thrift's", i)
		}
		got := new(brokerapi.SendRequest)
		if err := Unmarshal(frame, got); err != nil || !reflect.DeepEqual(got, want) {
			t.Fatalf("case %d: decoded differently, or %v", i, err)
		}
	}
}

func TestAFrameCutAnywhereIsRefused(t *testing.T) {
	whole, _ := Marshal(&brokerapi.SendRequest{
		Topic: "orders", TopicID: 7, Partition: new(int32(3)), Messages: []*brokerapi.Message{{Value: []byte("v"), Timestamp: new(int64(1))}},
	})
	for size := range whole {
		if Unmarshal(whole[:size], new(brokerapi.SendRequest)) == nil {
			t.Errorf("%d bytes of %d were decoded", size, len(whole))
		}
	}
}

func FuzzUnmarshal(f *testing.F) {
	seed, _ := Marshal(&brokerapi.SendRequest{Messages: []*brokerapi.Message{{Key: []byte{}, Value: []byte("v")}}})
	f.Add(seed)
	f.Fuzz(func(t *testing.T, data []byte) {
		var ours, stock brokerapi.SendRequest
		if Unmarshal(data, &ours) != nil {
			return
		}
		if err := thrift.NewTDeserializer().Read(t.Context(), &stock, data); err != nil || !ours.Equals(&stock) {
			t.Fatalf("we decode what Thrift decodes differently, or refuses: %v", err)
		}
	})
}
