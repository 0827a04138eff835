package client

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
)

// A Job is a message that a queue has leased to a worker.
type Job struct {
	Message
	// Attempt counts from 1. It starts again when a dead letter is redriven.
	Attempt int
}

// ErrUntried is for a handler to return, or wrap, to hand its job back without using up an attempt.
var ErrUntried = errors.New("handed back untried")

// A verdict is a handler's error that says what is to become of its job.
type verdict struct {
	error
	action brokerapi.Action
	delay  time.Duration
}

func (v verdict) Unwrap() error { return v.error }

// RetryAfter returns an error by which a handler has its job tried again after a delay, in
// place of the queue's backoff. Zero is at once, and the most is 30 days. The attempt counts.
func RetryAfter(delay time.Duration, reason error) error {
	return verdict{orText(reason, "a retry was asked for"), brokerapi.Action_RETRY, min(max(delay, 0), limits.RetryDelay)}
}

// Reject returns an error by which a handler has its job dead-lettered now, with the reason.
func Reject(reason error) error {
	return verdict{error: orText(reason, "rejected"), action: brokerapi.Action_REJECT}
}

func orText(err error, text string) error {
	if err == nil {
		return errors.New(text)
	}
	return err
}

// attempt runs a handler, and makes an error of a panic.
func attempt(ctx context.Context, handle func(context.Context, Job) error, job Job) (err error) {
	defer func() {
		if r := recover(); r != nil {
			err = panicError(r)
		}
	}()
	return handle(ctx, job)
}

// panicError describes a panic that attempt has recovered. A queue keeps only the start of a
// reason, so the first line is short and says where. The stack follows, for OnSettled.
func panicError(value any) error {
	const valueBytes = limits.ReasonBytes / 2
	whole := fmt.Sprint(value)
	brief, _, _ := strings.Cut(whole[:min(len(whole), valueBytes)], "\n")
	if brief == whole {
		return fmt.Errorf("panic: %s, at %s\n%s", brief, panicSite(), debug.Stack())
	}
	return fmt.Errorf("panic: %s..., at %s\n%s\n%s", strings.ToValidUTF8(brief, ""), panicSite(), whole, debug.Stack())
}

// panicSite returns the line that is panicking and, if that is another, the handler's line that led to it.
func panicSite() string {
	const deepest = 256
	callers := make([]uintptr, deepest)
	// The frames left out are those of Callers, this function, panicError and attempt's deferred call.
	frames := runtime.CallersFrames(callers[:runtime.Callers(4, callers)])
	var sites []string
	for more := true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		if strings.HasSuffix(frame.Function, "quire/client.attempt") {
			break
		}
		if !strings.HasPrefix(frame.Function, "runtime.") && !strings.HasPrefix(frame.Function, "internal/runtime/") {
			dir, file := filepath.Split(frame.File)
			sites = append(sites, fmt.Sprintf("%s/%s:%d", filepath.Base(dir), file, frame.Line))
		}
	}
	if len(sites) > 1 {
		return sites[0] + ", under " + sites[len(sites)-1]
	}
	return strings.Join(sites, "")
}

// settlementOf says what a handler's result means. A failure after the handler was told
// to stop is no fault of the message's.
func settlementOf(ticket *brokerapi.Ticket, result error, stopped bool) *brokerapi.Settlement {
	s := &brokerapi.Settlement{Ticket: ticket, Action: brokerapi.Action_ACK}
	if result == nil {
		return s
	}
	switch v, chosen := errors.AsType[verdict](result); {
	case chosen:
		if s.Action = v.action; v.action == brokerapi.Action_RETRY {
			s.DelayMs = new(v.delay.Milliseconds())
		}
	case stopped || errors.Is(result, ErrUntried):
		s.Action = brokerapi.Action_RELEASE
		return s
	default:
		s.Action = brokerapi.Action_RETRY
	}
	reason := result.Error()
	s.Reason = new(reason[:min(len(reason), limits.ReasonBytes)])
	return s
}

func jobFrom(topic string, j *brokerapi.Job) Job {
	m := j.Message
	return Job{Attempt: int(j.Attempt), Message: Message{
		Key: m.Key, Value: m.Value, Timestamp: time.UnixMilli(m.GetTimestamp()),
		Headers: convert(m.Headers, func(h *brokerapi.Header) Header { return Header{h.Key, h.Value} }),
		Topic:   topic, Partition: int(j.Partition), Offset: j.Offset, AppendTime: time.UnixMilli(j.AppendTime),
	}}
}
