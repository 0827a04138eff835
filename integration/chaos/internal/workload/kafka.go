package workload

// This file has what the clients of Kafka's protocol share. They have shorter timeouts than their defaults, so that a
// fault of a second or two makes them retry, rebalance and find new leaders.

import (
	"context"
	"crypto/tls"
	"net"
	"sync"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/chaos/internal/history"
	"github.com/quire-mq/quire/internal/tlsconn"
)

// Each Kafka library has a producer and a group of its name.
const franzGo, saramaGo = "franz-go", "sarama"

// KafkaGroups names the groups that read KafkaTopic.
func KafkaGroups() []string { return []string{franzGo, saramaGo} }

const (
	kafkaTimeout      = time.Second
	kafkaBackoff      = 50 * time.Millisecond
	kafkaFetchWait    = 250 * time.Millisecond
	heartbeatInterval = 200 * time.Millisecond
	// kafkaUser is the user name of SASL PLAIN, which a broker ignores.
	kafkaUser = "chaos"
)

// kafkaTLS returns nil for a cluster that is not secure. The brokers advertise addresses that their certificate lacks.
func (w *Workload) kafkaTLS() *tls.Config {
	cfg := w.cfg.Client.TLS.Clone()
	if cfg != nil {
		cfg.ServerName = tlsconn.NodeName
	}
	return cfg
}

// A kafkaDialer makes one client's connections, and breaks them all when its lifetime ends.
type kafkaDialer struct {
	lifetime context.Context
	dial     func(ctx context.Context, network, addr string) (net.Conn, error)
}

func (d kafkaDialer) Dial(network, addr string) (net.Conn, error) {
	if err := d.lifetime.Err(); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(d.lifetime, kafkaTimeout)
	defer cancel()
	conn, err := d.dial(ctx, network, addr)
	if err != nil {
		// franz-go knows a failed dial by this type, which the errors of a simulated network lack.
		return nil, &net.OpError{Op: "dial", Net: network, Err: err}
	}
	context.AfterFunc(d.lifetime, func() { _ = conn.Close() })
	return conn, nil
}

// pendingSends counts the messages that await their outcome from a Kafka producer.
type pendingSends struct{ sync.WaitGroup }

// drain returns once each has its outcome. It calls stop, which must fail any that are left, when that is so or when
// ctx ends.
func (p *pendingSends) drain(ctx context.Context, stop func()) {
	stop = sync.OnceFunc(stop)
	defer stop()
	defer context.AfterFunc(ctx, stop)()
	p.Wait()
}

// A kafkaMember is one client of a Kafka group.
type kafkaMember interface {
	// consume joins, reads and commits until ctx ends. It joins again after any error.
	consume(ctx context.Context)
	close() error
}

// runKafkaMember is runMember for a Kafka group.
func (w *Workload) runKafkaMember(ctx context.Context, r readRecorder, stay time.Duration, vanish bool) {
	lifetime, disconnect := context.WithCancel(ctx)
	defer disconnect()
	newMember := w.newFranzMember
	if r.group == saramaGo {
		newMember = w.newSaramaMember
	}
	join := r.event(history.Join)
	m, err := newMember(lifetime, r)
	w.log.Record(join, err)
	if err != nil {
		return
	}

	staying, cancel := w.staying(ctx, stay)
	defer cancel()
	if vanish {
		context.AfterFunc(staying, disconnect)
	}
	m.consume(staying)

	leave := r.event(history.Leave)
	if vanish {
		leave.Note = "vanished"
	}
	defer time.AfterFunc(memberTimeout, disconnect).Stop()
	w.log.Record(leave, m.close())
}

// cursorEvent returns an event that began at a time, about a cursor in KafkaTopic.
func (w readRecorder) cursorEvent(op history.Op, start time.Duration, partition int32, offset int64) history.Event {
	e := w.event(op)
	e.Start, e.Topic, e.Partition, e.Offset = start, KafkaTopic, int(partition), max(offset, -1)
	return e
}

// kafkaRead records a message that a Kafka client is given, which has no append time.
func (w readRecorder) kafkaRead(m client.Message) {
	w.log.Record(withMessage(w.event(history.Read), m), nil)
}
