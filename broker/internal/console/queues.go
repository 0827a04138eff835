package console

import (
	"context"
	"fmt"
	"net/http"
	"strings"

	"github.com/quire-mq/quire/broker/internal/fault"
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
	JobTimeoutMs int64  `json:"job_timeout_ms"`
	Paused       bool   `json:"paused"`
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
	// LongRunning is the job that has been leased unusually long, for LongRunningMs, if there is one.
	LongRunning   *jobRow `json:"long_running,omitempty"`
	LongRunningMs int64   `json:"long_running_ms"`
}

type jobRow struct {
	Key       *content `json:"key"`
	Partition int32    `json:"partition"`
	Offset    int64    `json:"offset,string"`
	State     string   `json:"state"`
	Failures  int32    `json:"failures"`
	Reason    string   `json:"reason"`
	Worker    string   `json:"worker"`
	RetryInMs int64    `json:"retry_in_ms"`
}

type blockedRow struct {
	jobRow
	Waiting int64 `json:"waiting"`
}

func newQueueRow(q *brokerapi.Queue) *queueRow {
	s := q.Settings
	return &queueRow{
		Name: q.Name, Topic: s.Topic, DeadLetter: s.DeadLetter, Ordered: s.Ordered,
		LeaseMs: s.LeaseMs, MaxAttempts: s.MaxAttempts, BackoffMs: s.BackoffMs, MaxBackoffMs: s.MaxBackoffMs,
		JobTimeoutMs: s.JobTimeoutMs, Paused: q.Paused,
	}
}

func summariseQueue(d *brokerapi.QueueDescription) *queueSummary {
	return &queueSummary{d.Ready, d.Leased, d.Waiting, d.Dead, d.Skipped, d.OldestMs, d.BlockedCount, d.Note}
}

func (c *Console) queues(ctx context.Context, r *http.Request) (*namePage[*queueRow], error) {
	topic := func(q *brokerapi.Queue) []string { return []string{q.Settings.Topic} }
	reply, err := namePageOf(ctx, r, c.guard.ListQueues, topic, newQueueRow)
	if err != nil {
		return nil, err
	}
	cost := func(row *queueRow) int { return c.countPartitions(row.Topic) }
	// Queues have the budget of groups, since the age of their backlog is read from a bookie too.
	measureWithin(groupsBudget, reply.Rows, cost, func(row *queueRow) {
		if d, err := c.guard.DescribeQueue(ctx, row.Name, false); err != nil {
			row.Error = messageOf(err)
		} else {
			row.Summary = summariseQueue(d)
		}
	})
	return reply, nil
}

func (c *Console) queue(ctx context.Context, r *http.Request) (*queueReply, error) {
	d, err := c.guard.DescribeQueue(ctx, r.PathValue("queue"), false)
	if err != nil {
		return nil, err
	}
	queue := newQueueRow(d.Queue)
	queue.Summary = summariseQueue(d)
	reply := &queueReply{Queue: queue, Coordinator: d.Coordinator, LongRunningMs: d.LongRunningMs}
	reply.Keys = pageOf(r, d.Blocked, pageSize, func(k *brokerapi.BlockedKey) blockedRow {
		return blockedRow{jobRow{
			contentOf(k.Key, blockedKeyBytes), k.Partition, k.Offset,
			k.State.String(), k.Failures, k.Reason, k.Worker, k.RetryInMs,
		}, k.Waiting}
	})
	if d.LongRunning != nil {
		reply.LongRunning = new(newJobRow(d.LongRunning))
	}
	return reply, nil
}

func newJobRow(j *brokerapi.JobSummary) jobRow {
	return jobRow{
		contentOf(j.Key, blockedKeyBytes), j.ID.Partition, j.ID.Offset,
		j.State.String(), j.Failures, j.Reason, j.Worker, j.RetryInMs,
	}
}

type jobsReply struct {
	Queue *queueRow `json:"queue"`
	Rows  []jobRow  `json:"rows"`
	// Next is where the next page starts. It is empty on the last page.
	Next string `json:"next,omitempty"`
}

// jobs lists a page of a queue's jobs, of one state or key if the request gives those.
func (c *Console) jobs(ctx context.Context, r *http.Request) (*jobsReply, error) {
	query := r.URL.Query()
	request := &brokerapi.ListJobsRequest{Queue: r.PathValue("queue"), Limit: pageSize}
	if state := query.Get("state"); state != "" {
		parsed, err := brokerapi.JobStateFromString(strings.ToUpper(state))
		if err != nil {
			return nil, fault.New(fault.Invalid, "the state must be leased, retrying or dead")
		}
		request.State = &parsed
	}
	if key := query.Get("key"); key != "" {
		request.Key = []byte(key)
	}
	if start := query.Get("start"); start != "" {
		request.Start = new(brokerapi.JobCursor)
		if _, err := fmt.Sscanf(start, "%d:%d", &request.Start.Source, &request.Start.Position); err != nil {
			return nil, fault.New(fault.Invalid, "the start is not a place in the list of jobs")
		}
	}
	page, err := c.guard.ListJobs(ctx, request)
	if err != nil {
		return nil, err
	}
	queues, err := c.guard.ListQueues(ctx, &brokerapi.ListPage{Prefix: request.Queue, Limit: 1})
	if err != nil {
		return nil, err
	}
	if len(queues) == 0 || queues[0].Name != request.Queue {
		return nil, fault.New(fault.QueueNotFound, "queue %q has been deleted", request.Queue)
	}
	reply := &jobsReply{Queue: newQueueRow(queues[0]), Rows: []jobRow{}}
	for _, job := range page.Jobs {
		reply.Rows = append(reply.Rows, newJobRow(job))
	}
	if next := page.Following; next != nil {
		reply.Next = fmt.Sprintf("%d:%d", next.Source, next.Position)
	}
	return reply, nil
}
