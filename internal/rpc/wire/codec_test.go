package wire

import (
	"bytes"
	"context"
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
		e := NewEncoder()
		if err := want.Write(t.Context(), e); err != nil {
			t.Fatal(err)
		}
		parts, size := e.Frame()
		frame := bytes.Join(parts, nil)[PrefixSize:]
		if stock, _ := thrift.NewTSerializer().Write(t.Context(), want); size != len(stock) || !bytes.Equal(frame, stock) {
			t.Fatalf("case %d: the encoding differs from Thrift's", i)
		}
		got := new(brokerapi.SendRequest)
		if err := unmarshal(frame, got); err != nil || !reflect.DeepEqual(got, want) {
			t.Fatalf("case %d: decoded differently, or %v", i, err)
		}
	}
}

func TestAFrameCutAnywhereIsRefused(t *testing.T) {
	whole, _ := marshal(&brokerapi.SendRequest{
		Topic: "orders", TopicID: 7, Partition: new(int32(3)), Messages: []*brokerapi.Message{{Value: []byte("v"), Timestamp: new(int64(1))}},
	})
	for size := range whole {
		if unmarshal(whole[:size], new(brokerapi.SendRequest)) == nil {
			t.Errorf("%d bytes of %d were decoded", size, len(whole))
		}
	}
}

func FuzzUnmarshal(f *testing.F) {
	seed, _ := marshal(&brokerapi.SendRequest{Messages: []*brokerapi.Message{{Key: []byte{}, Value: []byte("v")}}})
	f.Add(seed)
	f.Fuzz(func(t *testing.T, data []byte) {
		var ours, stock brokerapi.SendRequest
		if unmarshal(data, &ours) != nil {
			return
		}
		if err := thrift.NewTDeserializer().Read(t.Context(), &stock, data); err != nil || !ours.Equals(&stock) {
			t.Fatalf("we decode what Thrift decodes differently, or refuses: %v", err)
		}
	})
}

func TestOnlyRepliesHaveTheirStringsMadeValid(t *testing.T) {
	const stored = "caf\xe9\xff=é"
	for kind, want := range map[thrift.TMessageType]string{thrift.REPLY: "caf?=é", thrift.CALL: stored} {
		parts, size, err := Encode("receive", kind, 1, &brokerapi.Header{Key: stored, Value: []byte(stored)})
		if err != nil {
			t.Fatal(err)
		}
		d := NewDecoder(parts[0][PrefixSize:], size, nil)
		if _, _, _, err := d.ReadMessageBegin(t.Context()); err != nil {
			t.Fatal(err)
		}
		var got brokerapi.Header
		if err := got.Read(t.Context(), d); err != nil || got.Key != want || string(got.Value) != stored {
			t.Errorf("a message of kind %d has the key %q and the value %q, and the error %v", kind, got.Key, got.Value, err)
		}
	}
}

func marshal(s thrift.TStruct) ([]byte, error) {
	return thrift.NewTSerializer().Write(context.Background(), s)
}

func unmarshal(data []byte, s thrift.TStruct) error {
	return s.Read(context.Background(), NewDecoder(data, len(data), nil))
}
