// Package canary sends a steady stream of numbered messages through a topic while its caller disturbs the cluster. It
// times the producer's pauses, and fails at any client error, loss, duplicate or reordering.
//
// The topic starts empty and has no other writer, so a message's number is the offset that it must get, and nothing
// need be remembered to check it.
package canary

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/backoff"
)

const (
	// Each partition is sent one message at each tick.
	tick = 2 * time.Millisecond
	// A backlog is made of messages padded to this size, and not compressed.
	backlogMessage = 1 << 10
	padding        = " "
)

// A Stream is a producer and a reader that follows it.
type Stream struct {
	client   *client.Client
	topic    string
	producer *client.Producer
	// ctx ends at the first failure, which is its cause.
	ctx         context.Context
	fail        context.CancelCauseFunc
	stopSending func()
	following   sync.WaitGroup

	mu sync.Mutex
	// The slices are indexed by partition.
	sent, acked  []int64
	seen         audit
	lastAck      []time.Time
	longestPause time.Duration
}

// Start stores backlog bytes in each partition of an empty topic, and returns once the stream is flowing after them.
// ctx bounds the stream's whole life.
func Start(ctx context.Context, c *client.Client, topic string, backlog int64) (*Stream, error) {
	producer, err := c.NewProducer(ctx, topic, client.ProducerConfig{Compression: client.CompressionNone})
	if err != nil {
		return nil, err
	}
	n := producer.Topic().Partitions
	s := &Stream{
		client: c, topic: topic, producer: producer, stopSending: func() {},
		sent: make([]int64, n), acked: make([]int64, n), lastAck: make([]time.Time, n),
	}
	s.ctx, s.fail = context.WithCancelCause(ctx)
	if err := s.start(backlog); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Stream) start(backlog int64) error {
	for ; backlog > 0 && s.ctx.Err() == nil; backlog -= backlogMessage {
		s.sendRound(backlogMessage)
	}
	if err := s.producer.Flush(s.ctx); err != nil {
		return cmp.Or(context.Cause(s.ctx), err)
	}
	reader, err := s.client.NewReader(s.ctx, client.ReaderConfig{Topics: []string{s.topic}, From: client.Latest()})
	if err != nil {
		return err
	}
	s.seen = slices.Clone(s.sent)
	s.following.Go(func() { s.fail(s.follow(reader)) })

	sending, stop := context.WithCancel(s.ctx)
	var sender sync.WaitGroup
	s.stopSending = func() { stop(); sender.Wait() }
	sender.Go(func() {
		for ticks := time.Tick(tick); sending.Err() == nil; <-ticks {
			s.sendRound(0)
		}
	})
	return s.RunFor(0)
}

// sendRound sends each partition its next message, padded to size.
func (s *Stream) sendRound(size int) {
	for partition := range s.sent {
		s.mu.Lock()
		n := s.sent[partition]
		s.sent[partition]++
		s.mu.Unlock()
		value := label(partition, n)
		value = append(value, bytes.Repeat([]byte(padding), max(size-len(value), 0))...)
		done := func(r client.Receipt, err error) { s.recordAck(partition, n, r, err) }
		if err := s.producer.SendToAsync(s.ctx, partition, client.Message{Value: value}, done); err != nil {
			s.fail(err)
		}
	}
}

func (s *Stream) recordAck(partition int, n int64, r client.Receipt, err error) {
	if err == nil && r.Offset != n {
		err = fmt.Errorf("it was given offset %d", r.Offset)
	}
	if err != nil {
		s.fail(fmt.Errorf("sending %s: %w", label(partition, n), err))
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	if last := s.lastAck[partition]; !last.IsZero() {
		s.longestPause = max(s.longestPause, now.Sub(last))
	}
	s.lastAck[partition] = now
	s.acked[partition]++
}

func (s *Stream) follow(reader *client.Reader) error {
	defer reader.Close()
	for {
		m, err := reader.Next(s.ctx)
		if err == nil {
			s.mu.Lock()
			err = s.seen.check(m)
			s.mu.Unlock()
		}
		if err != nil {
			return fmt.Errorf("reading live: %w", err)
		}
	}
}

// RunFor lets the stream run for d, and then until each partition has acknowledged and delivered a message sent after
// that.
func (s *Stream) RunFor(d time.Duration) error {
	backoff.Sleep(s.ctx, d)
	s.mu.Lock()
	sentBefore := slices.Clone(s.sent)
	s.mu.Unlock()
	return s.await(func(partition int) bool { return min(s.acked[partition], s.seen[partition]) > sentBefore[partition] })
}

// await waits until a condition has held of each partition.
func (s *Stream) await(holds func(partition int) bool) error {
	for partition := 0; partition < len(s.sent) && s.ctx.Err() == nil; {
		s.mu.Lock()
		ok := holds(partition)
		s.mu.Unlock()
		if ok {
			partition++
		} else {
			backoff.Sleep(s.ctx, tick)
		}
	}
	return context.Cause(s.ctx)
}

// LongestPause returns the longest time between two acknowledgements in one partition, of those that have ended since
// it was last called.
func (s *Stream) LongestPause() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	pause := s.longestPause
	s.longestPause = 0
	return pause
}

// Finish stops sending, waits for the live reader, and reads the topic again from its start. It returns the number of
// messages if both readers found exactly those sent.
func (s *Stream) Finish() (int64, error) {
	s.stopSending()
	if err := s.await(func(p int) bool { return min(s.acked[p], s.seen[p]) >= s.sent[p] }); err != nil {
		return 0, err
	}
	reader, err := s.client.NewReader(s.ctx, client.ReaderConfig{Topics: []string{s.topic}, UntilEnd: true})
	if err != nil {
		return 0, err
	}
	defer reader.Close()
	stored := make(audit, len(s.sent))
	var total int64
	for m, err := range reader.All(s.ctx) {
		if err == nil {
			err = stored.check(m)
		}
		if err != nil {
			return 0, fmt.Errorf("reading back: %w", err)
		}
		total++
	}
	if !slices.Equal(stored, s.sent) {
		return 0, fmt.Errorf("the partitions were sent %v messages, and hold %v", s.sent, stored)
	}
	return total, nil
}

// Close ends the stream, whatever its state.
func (s *Stream) Close() {
	s.fail(nil)
	s.stopSending()
	s.following.Wait()
	_ = s.producer.Close(s.ctx) // Any failure has been reported already, or comes of the cancellation above.
}

// label begins the value of a partition's nth message.
func label(partition int, n int64) []byte {
	return fmt.Appendf(nil, "message %d of partition %d", n, partition)
}

// An audit holds the number of the message that is due next in each partition.
type audit []int64

func (a audit) check(m client.Message) error {
	due := a[m.Partition]
	rest, ok := bytes.CutPrefix(m.Value, label(m.Partition, due))
	if !ok || m.Offset != due || len(rest) != bytes.Count(rest, []byte(padding)) {
		return fmt.Errorf("message %d of partition %d was due, but offset %d holds %.40q",
			due, m.Partition, m.Offset, m.Value)
	}
	a[m.Partition]++
	return nil
}
