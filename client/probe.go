package client

import (
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/record"
)

// newProbeBatch returns a batch that can never be stored, provided that nothing else
// is sent under its id: a partition takes only sequence 0 from a new producer. It says
// so only once a quorum of its bookies has confirmed that it is still the owner, so the
// refusal tests and times the whole path of a write.
func newProbeBatch(id int64) record.Batch {
	var builder record.Builder
	builder.Add(record.Record{})
	probe := builder.Build(false)
	probe.SetProducer(id, 1)
	return probe
}

// probe finds out whether a lane's partition takes writes. It goes in a request of
// its own, since a reply waits for its slowest partition.
func (s *sender) probe(l *lane, now time.Time) {
	s.router.doubt() // it may have a new owner
	via, _ := s.router.path(&l.course, now)
	if via == l.probing {
		s.client.brokers.suspect(via.addr, now)
		return
	}
	l.probing = via
	request := &brokerapi.ProduceRequest{Batches: []*brokerapi.PartitionBatch{s.out.address(l.partition, s.probeBatch)}, Direct: via.direct}
	var result brokerapi.BrokerProduceResult
	s.out.pool.Conn(via.addr).Go("produce", &brokerapi.BrokerProduceArgs{Request: request}, &result, func(err error) {
		s.client.brokers.report(via.addr, err)
		if err == nil && result.Error != nil {
			err = result.Error
		}
		if err == nil && len(result.Success) == 1 && result.Success[0].Error != nil {
			err = result.Success[0].Error
		}
		s.events.post(func() { s.probed(l, via, now, err) })
	})
}

func (s *sender) probed(l *lane, via path, sent time.Time, err error) {
	if via != l.probing {
		return
	}
	now := time.Now()
	l.probing = path{}
	s.router.report(&l.course, via, err, now)
	if refusedWith(err, brokerapi.ErrorCode_OUT_OF_SEQUENCE, brokerapi.ErrorCode_PRODUCER_EXPIRED) {
		s.health.Worked(l.partition, sent, now)
	} else if !refusedWith(err, brokerapi.ErrorCode_OVER_RATE) {
		s.health.Failed(l.partition, now)
	}
}
