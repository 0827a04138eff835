package client_test

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/quiretest"
)

func must(b *testing.B, err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

func benchProducer(b *testing.B, partitions int) (*client.Client, *client.Producer) {
	b.Helper()
	c := quiretest.Start(b).Client()
	_, err := c.CreateTopic(b.Context(), topic, client.TopicSettings{Partitions: partitions})
	must(b, err)
	p, err := c.NewProducer(b.Context(), topic, client.ProducerConfig{})
	must(b, err)
	return c, p
}

// produce stores n keyed messages of 100 random bytes.
func produce(b *testing.B, p *client.Producer, n int) {
	b.Helper()
	ctx, key, noise := b.Context(), make([]byte, 4), make([]byte, 1<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	for i := range n {
		binary.BigEndian.PutUint32(key, uint32(i))
		if err := p.SendAsync(ctx, client.Message{Key: key, Value: noise[i%10_007*96:][:96]}, nil); err != nil {
			b.Fatal(err)
		}
	}
	must(b, p.Flush(ctx))
}

func BenchmarkSendAsync(b *testing.B) {
	for _, partitions := range []int{4, 1000} {
		b.Run(fmt.Sprint(partitions, " partitions"), func(b *testing.B) {
			_, p := benchProducer(b, partitions)
			b.ReportAllocs()
			b.ResetTimer()
			produce(b, p, b.N)
			b.StopTimer()
		})
	}
}

func BenchmarkSend(b *testing.B) {
	_, p := benchProducer(b, 1)
	for b.Loop() {
		_, err := p.Send(b.Context(), text("v"))
		must(b, err)
	}
}

func BenchmarkNext(b *testing.B) {
	c, p := benchProducer(b, 4)
	produce(b, p, b.N)
	ctx := b.Context()
	r, err := c.NewReader(ctx, client.ReaderConfig{Topics: []string{topic}})
	must(b, err)
	b.ReportAllocs()
	b.ResetTimer()
	for range b.N {
		if _, err := r.Next(ctx); err != nil {
			b.Fatal(err)
		}
	}
	b.StopTimer()
}
