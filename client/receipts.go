package client

import (
	"errors"
	"math"
	"time"

	"github.com/quire-mq/quire/client/internal/sequence"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/rpc"
)

// answered gives each lane in a request its part of the answer.
func (s *sender) answered(r *request, err error) {
	s.out.forget(r)
	receipts := r.result.Success
	switch {
	case err != nil:
	case r.result.Error != nil:
		err = r.result.Error
	case len(receipts) != len(r.parts):
		err = errorf(ErrUnavailable, "%s gave %d receipts for %d batches", r.via.addr, len(receipts), len(r.parts))
	}
	now := time.Now()
	for i, p := range r.parts {
		if r.via == p.lane.via {
			p.lane.heard = now
		}
		switch {
		case err != nil:
			s.failed(p, r.via, err, now)
		case receipts[i].Error != nil:
			s.failed(p, r.via, receipts[i].Error, now)
		default:
			p.lane.window.Ack(p.attempt, receipts[i].Offset)
			p.lane.progress, s.acknowledged = now, true
			s.health.Worked(p.lane.partition, r.sent, now)
			s.router.report(&p.lane.course, r.via, nil, now)
		}
	}
}

func (s *sender) failed(p part, via path, err error, now time.Time) {
	l, f := p.lane, classify(err)
	if !l.window.Fail(p.attempt, f) {
		return
	}
	s.router.report(&l.course, via, err, now)
	switch {
	case refusedWith(err, brokerapi.ErrorCode_OVER_RATE):
		// The partition is not in trouble, and the wait does not count towards the timeout.
		l.cause, l.retryAt, l.progress = nil, now.Add(stall), now.Add(stall)
	case s.router.hopeless(l.partition, err):
		s.router.doubt() // the topic's size limit may have been lowered
		s.giveUp(l, f.Err)
	case s.client.brokers.mismatched(err):
		s.giveUp(l, f.Err)
	case !l.window.Empty():
		l.cause, l.retryAt = f.Err, now.Add(max(l.pause.Next(), s.router.leastPause()))
	}
	if e := refusal(err); e != nil && e.Code == brokerapi.ErrorCode_OUT_OF_SEQUENCE {
		// All before this batch was acknowledged, yet the partition wants it again.
		if lost := record.NextSequence(p.attempt.Data.Sequence(), -e.ExpectedSequence); 0 < lost && lost < math.MaxInt32/2 {
			s.buffer.noteLoss(errorf(ErrLost, "topic %q partition %d may have lost up to %d acknowledged messages",
				s.router.topic.Name, l.partition, lost))
		}
	}
}

func classify(err error) sequence.Failure {
	e := refusal(err)
	if e == nil {
		return sequence.Failure{Err: public(err), Unknown: !errors.Is(err, rpc.ErrNotSent)}
	}
	return sequence.Failure{
		Err:     public(err),
		Unknown: e.OutcomeUnknown,
		Never:   e.NeverStored || e.Code == brokerapi.ErrorCode_WRONG_LAYOUT,
		Renew:   e.Code == brokerapi.ErrorCode_OUT_OF_SEQUENCE || e.Code == brokerapi.ErrorCode_PRODUCER_EXPIRED,
		Floor:   e.ProducerFloor,
	}
}

// settle passes a batch that has left its window on to the callbacks.
func (s *sender) settle(b *batch, result sequence.Result) {
	l := s.lanes[b.partition]
	s.forgive(l)
	if result.Outcome != sequence.NotStored {
		l.lastSettled = max(l.lastSettled, b.last())
	}
	switch result.Outcome {
	case sequence.Stored:
		b.offset = result.Offset
	case sequence.NotStored:
		b.offset, b.err = -1, b.errorFor(result.Err)
	case sequence.Unknown:
		b.offset, b.err = -1, unknown(result.Err)
	}
	s.settled.post(b)
}

// forgive forgets the failures of a batch that has left a lane's window.
func (s *sender) forgive(l *lane) {
	l.cause, l.pause, l.retryAt = nil, backoff.Backoff{}, time.Time{}
}

// giveUp fails all of a lane's messages, since to store the later ones alone
// would break their order.
func (s *sender) giveUp(l *lane, reason error) {
	// Taken first, so that a message sent in answer to a failure is not among them.
	behind := s.buffer.takeAll(l.partition)
	if !l.window.Empty() {
		l.window.GiveUp(reason)
	}
	for _, b := range behind {
		s.settle(b, sequence.Result{Outcome: sequence.NotStored, Err: reason})
	}
}
