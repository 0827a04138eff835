package client_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
)

const (
	backlogBatches = 400
	// promptly allows for the batches handled while a fetch is on its way, on a busy machine.
	promptly = backlogBatches / 4
)

// fillBacklog stores backlogBytes bytes, in batches of one message.
func (f *fixture) fillBacklog(partition int) {
	p := f.producer(f.client, client.ProducerConfig{BatchBytes: 1, Compression: client.CompressionNone})
	for range backlogBatches {
		f.check(p.SendToAsync(f.ctx, partition, client.Message{Value: make([]byte, 1000)}, nil))
	}
	f.check(p.Close(f.ctx))
}

const backlogBytes = backlogBatches * 1000

type nexter interface {
	Next(context.Context) (client.Message, error)
}

func TestNewMessageDoesNotWaitBehindAnotherPartitionsBacklog(t *testing.T) {
	for name, open := range map[string]func(*fixture, int) nexter{
		"reader": func(f *fixture, buffer int) nexter {
			return f.reader(f.client, client.ReaderConfig{BufferBytes: buffer})
		},
		"consumer": func(f *fixture, buffer int) nexter {
			return f.consumer(f.client, client.ConsumerConfig{BufferBytes: buffer})
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := setUp(t, 3)
			f.fillBacklog(0)
			from := open(f, 3*backlogBytes/2)
			_, err := from.Next(f.ctx)
			f.check(err)
			f.fill(2, "news")
			for passed := 0; ; passed++ {
				m, err := from.Next(f.ctx)
				if f.check(err); m.Partition == 2 {
					return
				}
				if passed == promptly {
					t.Fatalf("the new message is still behind the backlog after %d batches", passed)
				}
				time.Sleep(20 * time.Millisecond) // the slow handler
			}
		})
	}
}

func TestPartitionsWithBacklogsTakeTurnsAndAreFetchedInBulk(t *testing.T) {
	f := setUp(t, 2)
	f.fillBacklog(0)
	f.fillBacklog(1)
	var fetches atomic.Int32
	f.setTap(func(fr *frame) {
		if fr.isCall("fetch") {
			fetches.Add(1)
		}
	})
	r := f.reader(f.connect(client.Config{}), client.ReaderConfig{UntilEnd: true, BufferBytes: 2 * backlogBytes})
	var read [2]int
	for m, err := range r.All(f.ctx) {
		f.check(err)
		if read[m.Partition]++; read[0]+read[1] > 2*promptly {
			continue // the rest are handled quickly
		}
		if read[m.Partition]-read[1-m.Partition] > promptly {
			t.Fatalf("the partitions have had %v turns", read)
		}
		time.Sleep(10 * time.Millisecond) // the slow handler
	}
	if n := fetches.Load(); read != [2]int{backlogBatches, backlogBatches} || n > promptly {
		t.Errorf("%v batches took %d fetches", read, n)
	}
}
