package client

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"strings"
	"time"

	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/client/internal/worker"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/xslices"
)

// A Job is a message that a queue has leased to a worker.
type Job struct {
	Message
	// Attempt counts from 1. It starts again when a dead letter is redriven.
	Attempt int
	// Queue is the name of the queue that it came from.
	Queue string
}

// WorkerConfig tunes a worker. The zero value does one job at a time.
type WorkerConfig struct {
	// Concurrency is how many jobs run at once; by default 1.
	Concurrency int
	// Name tells this worker from others in a queue's description, and no other worker may use it. The default is random.
	Name string
	// Drain lets running handlers finish once Work's context has ended. Their contexts then end only if their leases are
	// lost, and their errors use up attempts as usual.
	Drain bool
	// OnSettled, if set, is told of each job that the handler has finished. result is what the handler returned, and
	// err is nil if the metastore has recorded that result. If err matches ErrLeaseLost, the result did not count. If
	// err also matches ErrOutcomeUnknown, the result may have counted: the worker sent it more than once, and an
	// earlier try may have got through. Calls come one at a time, and all before Work returns. A slow OnSettled cannot
	// make a lease expire, but the worker takes no more jobs while it is far behind.
	OnSettled func(job Job, result, err error)
	// OnWait, if set, is told why the queue has been out of reach for two seconds. Each reason is given at most once a
	// minute. Without it, a worker that has no timeout logs the reasons with log/slog.
	OnWait func(error)
}

// Work runs a handler on a queue's jobs until ctx ends, and then returns ctx's error. It returns sooner if the queue is
// deleted, or if Config.Timeout is set and the cluster cannot be used for that long. With no Timeout set, it gives up
// on the cluster only if it cannot look the queue up in its first 30 seconds.
//
// A handler that returns nil acks its job. An error or a panic fails the attempt, and the job is retried after the
// queue's backoff, or dead-lettered if that was its last; see also RetryAfter, Reject and ErrUntried. A job may be done
// more than once, since an ack can be lost. Once its ack is confirmed it never comes again.
//
// The lease is extended for as long as the handler runs. The handler's context ends when ctx does, or with the cause
// ErrLeaseLost when the lease could not be extended in time, so that the job may go to another worker. Once that
// context has ended, an error uses up no attempt, unless it is from RetryAfter or Reject. Work waits for its handlers,
// and hands back the jobs that they had not begun.
//
// If the queue has a JobTimeout, a handler that runs for that long has its context ended with the cause ErrJobTimedOut,
// and its attempt fails whatever it returns. The attempt fails even if the handler never returns, but until it does,
// the worker has one handler fewer.
func (c *Client) Work(
	ctx context.Context, queue string, cfg WorkerConfig, handle func(context.Context, Job) error,
) error {
	return c.WorkQueues(ctx, []string{queue}, cfg, handle)
}

// maxWorkerQueues bounds a worker's queues, each of which takes a connection.
const maxWorkerQueues = 100

// WorkQueues is Work for 1 to 100 queues, in order of priority. The worker takes its jobs from the first queue that has
// any, and while all are empty it waits for all of them. A running job is never interrupted for a more urgent one.
func (c *Client) WorkQueues(
	ctx context.Context, queues []string, cfg WorkerConfig, handle func(context.Context, Job) error,
) error {
	if len(queues) < 1 || len(queues) > maxWorkerQueues || len(xslices.Distinct(queues)) < len(queues) {
		return errs.New(ErrInvalid, "a worker needs 1 to %d queues, each named once", maxWorkerQueues)
	}
	cfg.Concurrency = cmp.Or(cfg.Concurrency, 1)
	cfg.Name = cmp.Or(cfg.Name, "worker-"+strings.ToLower(rand.Text()[:12]))
	if err := errs.CheckName("worker", cfg.Name); err != nil {
		return err
	}
	if cfg.Concurrency < 1 || cfg.Concurrency > limits.Jobs || handle == nil {
		return errs.New(ErrInvalid, "a worker needs a handler, and a concurrency from 1 to %d; got %d",
			limits.Jobs, cfg.Concurrency)
	}
	return worker.Run(ctx, c.conn, queues, worker.Config[Job]{
		Concurrency: cfg.Concurrency, Name: cfg.Name, Drain: cfg.Drain,
		Decode: jobFrom, Handle: handle, OnSettled: cfg.OnSettled, OnWait: cfg.OnWait,
	})
}

// ErrUntried is for a handler to return, or wrap, to hand its job back without using up an attempt.
var ErrUntried = errs.Untried

// RetryAfter returns an error that a handler can return to retry its job after a delay, in place of the queue's
// backoff. Zero is at once, and the most is 30 days. The attempt counts.
func RetryAfter(delay time.Duration, reason error) error {
	reason = cmp.Or(reason, errors.New("a retry was asked for"))
	return worker.ActionError{Reason: reason, Action: brokerapi.Action_RETRY, Delay: min(max(delay, 0), limits.RetryDelay)}
}

// Reject returns an error that a handler can return to dead-letter its job at once, with the given reason.
func Reject(reason error) error {
	return worker.ActionError{Reason: cmp.Or(reason, errors.New("rejected")), Action: brokerapi.Action_REJECT}
}

func jobFrom(queue *brokerapi.Queue, j *brokerapi.Job) Job {
	m := j.Message
	return Job{Attempt: int(j.Attempt), Queue: queue.Name, Message: Message{
		Key: m.Key, Value: m.Value, Timestamp: time.UnixMilli(m.GetTimestamp()),
		Headers: xslices.Map(m.Headers, func(h *brokerapi.Header) Header { return Header{h.Key, h.Value} }),
		Topic:   queue.Settings.Topic, Partition: int(j.Partition), Offset: j.Offset,
		AppendTime: time.UnixMilli(j.AppendTime),
	}}
}
