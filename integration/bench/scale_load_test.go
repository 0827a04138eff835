package bench

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/canary"
	"github.com/quire-mq/quire/internal/testkit"
)

// timedOut tells a cluster that is too slow, which is reported, from one that is wrong, which is a failure.
func timedOut(err error) bool {
	return errors.Is(err, client.ErrUnavailable) || errors.Is(err, context.DeadlineExceeded)
}

// A sendLog checks a load in which sends may fail. Each message that was acknowledged must be read once, from the
// partition that it was sent to. Any other may be read once. It is safe for concurrent use.
type sendLog struct {
	b        *testing.B
	payloads payloads

	mu sync.Mutex
	// messages is indexed by serial.
	messages []sentMessage
}

type sentMessage struct {
	topic       string
	partition   int
	acked, read bool
}

// send sends the next message without waiting. It calls done, unless that is nil, with the outcome.
func (l *sendLog) send(ctx context.Context, producer *client.Producer, partition int, done func(error)) {
	topic := producer.Topic().Name
	l.mu.Lock()
	serial := len(l.messages)
	l.messages = append(l.messages, sentMessage{topic: topic, partition: partition})
	l.mu.Unlock()
	finish := func(_ client.Receipt, err error) {
		l.mu.Lock()
		l.messages[serial].acked = err == nil
		l.mu.Unlock()
		if done != nil {
			done(err)
		}
	}
	m := client.Message{Value: l.payloads.append(nil, int64(serial))}
	if err := producer.SendToAsync(ctx, partition, m, finish); err != nil {
		finish(client.Receipt{}, err)
	}
}

// acked returns how many messages have been acknowledged.
func (l *sendLog) acked() (count int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, m := range l.messages {
		if m.acked {
			count++
		}
	}
	return count
}

// check reads some partitions of a topic to their ends, or all if none is given. If the cluster is too slow for that,
// nothing is known to be lost, so it returns how many acknowledged messages were left unread.
func (l *sendLog) check(ctx context.Context, cl *client.Client, topic string, partitions ...int) (unread int) {
	err := l.read(ctx, cl, client.ReaderConfig{Topics: []string{topic}, Partitions: partitions, UntilEnd: true})
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, m := range l.messages {
		if m.acked && !m.read && m.topic == topic && (len(partitions) == 0 || slices.Contains(partitions, m.partition)) {
			unread++
		}
	}
	switch {
	case timedOut(err):
		l.b.Logf("gave up on reading %s back: %v", topic, err)
	case err != nil:
		l.b.Errorf("cannot read %s back: %v", topic, err)
	case unread > 0:
		l.b.Errorf("%s has lost %d messages", topic, unread)
	}
	return unread
}

func (l *sendLog) read(ctx context.Context, cl *client.Client, cfg client.ReaderConfig) error {
	reader, err := cl.NewReader(ctx, cfg)
	if err != nil {
		return err
	}
	defer reader.Close()
	for m, err := range reader.All(ctx) {
		if err != nil {
			return err
		}
		if !l.markRead(m) {
			return fmt.Errorf("offset %d of partition %d is altered, invented or repeated", m.Offset, m.Partition)
		}
	}
	return nil
}

// markRead reports whether a message was sent to where it was found, and has not been read before.
func (l *sendLog) markRead(m client.Message) bool {
	serial := l.payloads.serial(m.Value)
	l.mu.Lock()
	defer l.mu.Unlock()
	if serial < 0 || serial >= int64(len(l.messages)) {
		return false
	}
	sent := &l.messages[serial]
	first := !sent.read
	sent.read = true
	return first && sent.topic == m.Topic && sent.partition == m.Partition
}

// checkTopics checks whole topics, and records how many of their messages could not be checked.
func (c *scaleCluster) checkTopics(subject string, sent *sendLog, topics ...client.Topic) {
	ctx, unread := c.within(patience), 0
	for _, t := range topics {
		unread += sent.check(ctx, c.client, t.Name)
	}
	results.record(notReadBack, subject, float64(unread))
}

// A busyPartition has a steady stream flowing through it.
type busyPartition struct {
	*scaleCluster
	stream *canary.Stream
	// owner is the broker that had it when the stream began.
	owner *procs.Node
}

func (c *scaleCluster) startBusyPartition() *busyPartition {
	c.newTopic(failoverTopic, 1)
	// The stream outlasts the several waits of one event.
	stream := testkit.Must(canary.Start(c.within(4*patience), c.patientClient(c.Brokers...), failoverTopic, 0))(c.b)
	c.b.Cleanup(stream.Close)
	return &busyPartition{c, stream, (&failoverCluster{quireCluster: c.quireCluster}).owner()}
}

// longestPause returns the longest time between two acknowledgements during an event and just after it, in
// milliseconds. It ends the stream, and requires every message to be there.
func (p *busyPartition) longestPause(event func()) float64 {
	err := p.stream.RunFor(time.Second)
	p.stream.LongestPause()
	event()
	if err == nil {
		err = p.stream.RunFor(watchAfterEvent)
	}
	if timedOut(err) {
		return p.giveUp("the busy partition", err)
	}
	testkit.Check(p.b, err)
	pause := p.stream.LongestPause()
	testkit.Must(p.stream.Finish())(p.b)
	return milliseconds(pause)
}
