package rpc

import (
	"testing"

	"github.com/apache/thrift/lib/go/thrift"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

func TestOnlyRepliesHaveTheirStringsMadeValid(t *testing.T) {
	const stored = "caf\xe9\xff=é"
	for kind, want := range map[thrift.TMessageType]string{thrift.REPLY: "caf?=é", thrift.CALL: stored} {
		e := newEncoder()
		if err := e.message("receive", kind, 1, &brokerapi.Header{Key: stored, Value: []byte(stored)}); err != nil {
			t.Fatal(err)
		}
		parts, size := e.frame()
		d := newDecoder(parts[0][prefixSize:], size)
		if _, _, _, err := d.ReadMessageBegin(t.Context()); err != nil {
			t.Fatal(err)
		}
		var got brokerapi.Header
		if err := got.Read(t.Context(), d); err != nil || got.Key != want || string(got.Value) != stored {
			t.Errorf("a message of kind %d has the key %q and the value %q, and the error %v", kind, got.Key, got.Value, err)
		}
	}
}
