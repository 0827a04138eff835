package cli

import (
	"fmt"
	"time"
	"unicode/utf8"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/units"
)

type queueSummary struct {
	Name         string `json:"name"`
	Topic        string `json:"topic"`
	Ordered      bool   `json:"ordered"`
	LeaseMs      int64  `json:"lease_ms"`
	MaxAttempts  int    `json:"max_attempts"`
	BackoffMs    int64  `json:"backoff_ms"`
	MaxBackoffMs int64  `json:"max_backoff_ms"`
	DeadLetter   string `json:"dead_letter"`
}

func summarizeQueue(q client.Queue) queueSummary {
	return queueSummary{
		Name: q.Name, Topic: q.Topic, Ordered: q.Ordered, LeaseMs: q.Lease.Milliseconds(), MaxAttempts: q.MaxAttempts,
		BackoffMs: q.Backoff.Milliseconds(), MaxBackoffMs: q.MaxBackoff.Milliseconds(), DeadLetter: q.DeadLetter,
	}
}

func (q queueSummary) settings() string {
	return fmt.Sprintf("topic %s, %s, lease %s, %s, backoff %s to %s, dead letters to %s",
		q.Topic, q.order(), fromMs(q.LeaseMs), counted(q.MaxAttempts, "attempt"), fromMs(q.BackoffMs), fromMs(q.MaxBackoffMs), q.DeadLetter)
}

func (q queueSummary) order() string {
	if q.Ordered {
		return "ordered"
	}
	return "unordered"
}

func fromMs(ms int64) units.Duration { return units.Duration(time.Duration(ms) * time.Millisecond) }

type queueCreation struct{ queueSummary }

func (c queueCreation) text(p *page) { p.linef("created queue %s: %s", c.Name, c.settings()) }

type queueList []queueSummary

func (l queueList) text(p *page) {
	p.row("QUEUE", "TOPIC", "ORDER", "LEASE", "MAX-ATTEMPTS", "BACKOFF", "MAX-BACKOFF", "DEAD-LETTER")
	for _, q := range l {
		p.row(q.Name, q.Topic, q.order(), fromMs(q.LeaseMs), q.MaxAttempts, fromMs(q.BackoffMs), fromMs(q.MaxBackoffMs), q.DeadLetter)
	}
}

type queueDescription struct {
	queueSummary
	Coordinator   string       `json:"coordinator"`
	Ready         int64        `json:"ready"`
	Leased        int64        `json:"leased"`
	Waiting       int64        `json:"waiting"`
	Dead          int64        `json:"dead"`
	OldestSeconds float64      `json:"oldest_seconds"`
	Skipped       int64        `json:"skipped"`
	BlockedCount  int64        `json:"blocked_count"`
	Blocked       []blockedKey `json:"blocked"`
	Note          string       `json:"note"`
}

// A blockedKey has one of Key and KeyBase64, as a message has in consume --json.
type blockedKey struct {
	Key            *string         `json:"key,omitempty"`
	KeyBase64      []byte          `json:"key_base64,omitempty"`
	Partition      int             `json:"partition"`
	Offset         int64           `json:"offset"`
	State          client.JobState `json:"state"`
	Failures       int             `json:"failures"`
	Reason         string          `json:"reason"`
	Worker         string          `json:"worker"`
	RetryInSeconds float64         `json:"retry_in_seconds"`
	Waiting        int64           `json:"waiting"`
	label          string
}

func describeQueue(found client.QueueDescription) queueDescription {
	d := queueDescription{
		queueSummary: summarizeQueue(found.Queue), Coordinator: found.Coordinator,
		Ready: found.Ready, Leased: found.Leased, Waiting: found.Waiting, Dead: found.Dead,
		OldestSeconds: float64(found.Oldest.Milliseconds()) / 1000, Skipped: found.Skipped,
		BlockedCount: found.BlockedCount, Blocked: make([]blockedKey, len(found.Blocked)), Note: found.Note,
	}
	for i, k := range found.Blocked {
		key := blockedKey{
			Partition: k.Partition, Offset: k.Offset, State: k.State, Failures: k.Failures, Reason: k.Reason,
			Worker: k.Worker, RetryInSeconds: float64(k.RetryIn.Milliseconds()) / 1000, Waiting: k.Waiting, label: string(k.Key),
		}
		if utf8.Valid(k.Key) {
			key.Key = new(key.label)
		} else {
			key.KeyBase64 = k.Key
		}
		d.Blocked[i] = key
	}
	return d
}

func (d queueDescription) text(p *page) {
	p.linef("queue %s: %s", d.Name, d.settings())
	p.linef("")
	p.row("READY", "LEASED", "WAITING", "DEAD", "OLDEST", "COORDINATOR")
	p.row(d.Ready, d.Leased, d.Waiting, d.Dead, roughly(d.OldestSeconds), d.Coordinator)
	if len(d.Blocked) > 0 {
		p.linef("")
		p.row("BLOCKED-KEY", "PARTITION", "OFFSET", "STATE", "WORKER", "RETRY-IN", "FAILURES", "WAITING", "REASON")
	}
	for _, k := range d.Blocked {
		p.row(k.label, k.Partition, k.Offset, k.State, k.Worker, roughly(k.RetryInSeconds), k.Failures, k.Waiting, k.Reason)
	}
	if more := d.BlockedCount - int64(len(d.Blocked)); more > 0 {
		p.linef("and %s", counted(more, "more blocked key"))
	}
	if d.Skipped > 0 {
		p.linef("skipped up to %s, lost or removed for the topic's size; every offset in a gap counts, even if unused",
			counted(d.Skipped, "message"))
	}
	if d.Note != "" {
		p.linef("%s", d.Note)
	}
}

// roughly writes a time for a table's cell, which is empty if there is none.
func roughly(seconds float64) string {
	if seconds == 0 {
		return ""
	}
	return time.Duration(seconds * float64(time.Second)).Round(100 * time.Millisecond).String()
}
