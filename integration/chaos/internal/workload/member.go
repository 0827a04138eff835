package workload

import (
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/chaos/internal/history"
	"github.com/quire-mq/quire/internal/backoff"
)

const (
	// sessionTimeout is short, so that faults cost members their partitions.
	sessionTimeout = time.Second
	memberTimeout  = 2 * time.Second
	commitInterval = 200 * time.Millisecond
)

// runMembers keeps one member after another in a group.
func (w *Workload) runMembers(ctx context.Context, group string, slot int, random *rand.Rand) {
	run := w.runMember
	switch group {
	case franzGo, saramaGo:
		run = w.runKafkaMember
	case Copiers:
		run = w.runCopier
	case KafkaCopiers:
		run = w.runKafkaCopier
	}
	for generation := 0; ctx.Err() == nil; generation++ {
		r := readRecorder{log: w.log, actor: fmt.Sprintf("%s-%d.%d", group, slot, generation), group: group}
		stay := w.cfg.Pace/2 + time.Duration(random.Int64N(int64(2*w.cfg.Pace)))
		run(ctx, r, stay, random.IntN(4) == 0)
		backoff.Sleep(ctx, time.Duration(random.Int64N(int64(w.cfg.Pace/4))))
	}
}

// runMember has a member join, read for a while, and then leave or vanish.
func (w *Workload) runMember(ctx context.Context, r readRecorder, stay time.Duration, vanish bool) {
	m := &member{readRecorder: r, marked: make(map[int]int64)}
	join := m.event(history.Join)
	c, err := w.newClient(memberTimeout)
	if err == nil {
		defer c.Close()
		err = m.join(ctx, c)
	}
	w.log.Record(join, err)
	if err != nil {
		return
	}

	ctx, cancel := w.staying(ctx, stay)
	defer cancel()
	m.consume(ctx)

	leave := m.event(history.Leave)
	if vanish {
		leave.Note = "vanished"
		c.Close()
	}
	w.log.Record(leave, m.consumer.Close())
}

// staying returns a context that ends after a time, unless the faults have ended by then.
func (w *Workload) staying(ctx context.Context, stay time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	timer := time.AfterFunc(stay, func() {
		if w.duringFaults.Err() == nil {
			cancel()
		}
	})
	return ctx, func() {
		timer.Stop()
		cancel()
	}
}

// A member is one consumer, and belongs to one goroutine.
type member struct {
	readRecorder
	consumer *client.Consumer
	// marked holds the cursors that the next commit would move, by partition.
	marked map[int]int64
}

func (m *member) join(ctx context.Context, c *client.Client) (err error) {
	// A grant may be any age by the time that it arrives, but no older than the member.
	gain := m.event(history.Gain)
	cfg := client.ConsumerConfig{
		Group: m.group, Topics: []string{Topic}, SessionTimeout: sessionTimeout,
		OnGained: func(_ context.Context, gained []client.Cursor) error {
			for _, cursor := range gained {
				gain.Topic, gain.Partition, gain.Offset = cursor.Topic, cursor.Partition, cursor.Offset
				m.log.Record(gain, nil)
			}
			return nil
		},
		OnLost: func(_ context.Context, lost []client.Cursor, _ bool) error {
			for _, cursor := range lost {
				delete(m.marked, cursor.Partition)
			}
			return nil
		},
	}
	if m.group == manualGroup {
		cfg.Commit = client.CommitManual
	}
	m.consumer, err = c.NewConsumer(ctx, cfg)
	return err
}

func (m *member) consume(ctx context.Context) {
	committed := m.log.Now()
	for {
		message, err := m.consumer.Next(ctx)
		if _, fatal := m.observe(ctx, message, err); fatal != nil {
			return
		}
		if err != nil {
			continue
		}
		// This comes first, since the automatic group marks a message only at the next call.
		if m.log.Now()-committed >= commitInterval {
			m.commit(ctx)
			committed = m.log.Now()
		}
		m.marked[message.Partition] = message.Offset + 1
		if m.group == manualGroup {
			m.consumer.Mark(message)
		}
	}
}

// commit takes any error for an unknown outcome: some partitions may have moved.
func (m *member) commit(ctx context.Context) {
	e := m.event(history.Commit)
	err := m.consumer.Commit(ctx)
	for partition, offset := range m.marked {
		e.Topic, e.Partition, e.Offset = Topic, partition, offset
		m.log.Record(e, err)
	}
	clear(m.marked)
}
