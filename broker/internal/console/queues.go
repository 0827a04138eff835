package console

import (
	"context"
	"net/http"
	"slices"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// blockedKeyBytes is a little less than the 128 bytes that a description has of a key. A key that
// was cut there in the middle of a character is then shown as text that is cut, and not as binary.
const blockedKeyBytes = 120

type queueRow struct {
	Name         string `json:"name"`
	Topic        string `json:"topic"`
	DeadLetter   string `json:"dead_letter"`
	Ordered      bool   `json:"ordered"`
	LeaseMs      int64  `json:"lease_ms"`
	MaxAttempts  int32  `json:"max_attempts"`
	BackoffMs    int64  `json:"backoff_ms"`
	MaxBackoffMs int64  `json:"max_backoff_ms"`
	// Summary and Error are as in a topicRow.
	Summary *queueSummary `json:"summary,omitempty"`
	Error   string        `json:"error,omitempty"`
}

type queueSummary struct {
	Ready    int64  `json:"ready,string"`
	Leased   int64  `json:"leased"`
	Waiting  int64  `json:"waiting"`
	Dead     int64  `json:"dead,string"`
	Skipped  int64  `json:"skipped,string"`
	OldestMs int64  `json:"oldest_ms"`
	Blocked  int64  `json:"blocked"`
	Note     string `json:"note"`
}

type queueReply struct {
	Queue       *queueRow        `json:"queue"`
	Coordinator string           `json:"coordinator"`
	Keys        page[blockedRow] `json:"keys"`
}

type blockedRow struct {
	Key       *content `json:"key"`
	Partition int32    `json:"partition"`
	Offset    int64    `json:"offset,string"`
	State     string   `json:"state"`
	Failures  int32    `json:"failures"`
	Reason    string   `json:"reason"`
	Worker    string   `json:"worker"`
	RetryInMs int64    `json:"retry_in_ms"`
	Waiting   int64    `json:"waiting"`
}

func newQueueRow(q *brokerapi.Queue) *queueRow {
	s := q.Settings
	return &queueRow{
		Name: q.Name, Topic: s.Topic, DeadLetter: s.DeadLetter, Ordered: s.Ordered,
		LeaseMs: s.LeaseMs, MaxAttempts: s.MaxAttempts, BackoffMs: s.BackoffMs, MaxBackoffMs: s.MaxBackoffMs,
	}
}

func summariseQueue(d *brokerapi.QueueDescription) *queueSummary {
	return &queueSummary{d.Ready, d.Leased, d.Waiting, d.Dead, d.Skipped, d.OldestMs, d.BlockedCount, d.Note}
}

func (c *Console) queues(ctx context.Context, r *http.Request) (*page[*queueRow], error) {
	queues, err := c.guard.ListQueues(ctx)
	if err != nil {
		return nil, err
	}
	wanted := filterOf(r)
	queues = slices.DeleteFunc(queues, func(q *brokerapi.Queue) bool { return !wanted.matches(q.Name, q.Settings.Topic) })
	reply := pageOf(r, queues, listPageSize, newQueueRow)
	cost := func(row *queueRow) int { return c.countPartitions(row.Topic) }
	// Queues have the budget of groups, since the age of their backlog is read from a bookie too.
	measureWithin(groupsBudget, reply.Rows, cost, func(row *queueRow) {
		if d, err := c.guard.DescribeQueue(ctx, row.Name, false); err != nil {
			row.Error = messageOf(err)
		} else {
			row.Summary = summariseQueue(d)
		}
	})
	return &reply, nil
}

func (c *Console) queue(ctx context.Context, r *http.Request) (*queueReply, error) {
	d, err := c.guard.DescribeQueue(ctx, r.PathValue("queue"), false)
	if err != nil {
		return nil, err
	}
	queue := newQueueRow(d.Queue)
	queue.Summary = summariseQueue(d)
	return &queueReply{queue, d.Coordinator, pageOf(r, d.Blocked, pageSize, func(k *brokerapi.BlockedKey) blockedRow {
		return blockedRow{
			contentOf(k.Key, blockedKeyBytes), k.Partition, k.Offset,
			k.State.String(), k.Failures, k.Reason, k.Worker, k.RetryInMs, k.Waiting,
		}
	})}, nil
}
