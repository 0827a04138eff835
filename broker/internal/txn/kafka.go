package txn

// This file has the calls that only Kafka's clients make.

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/xslices"
)

// markerWait is how long Add waits for the markers of the producer's last transaction. They usually take one write,
// which is far less than a client waits before it tries again.
const markerWait = time.Second

// Add adds partitions or offsets to a transaction, and returns its number. It fills in the rest of the command. The
// metastore's refusal is returned as it is, since Kafka's codes tell apart more of those than Quire's do.
func (s *Service) Add(ctx context.Context, add metaapi.AddToTransaction) (int64, error) {
	if !s.Mirror.Connected() {
		return 0, fault.NoMetastore()
	}
	add.Time = s.Clock.Now().UnixMilli()
	if add.Offsets != nil {
		s.Groups.FillLostRanges(ctx, add.Offsets)
	}
	ctx, cancel := s.Mirror.WithTimeout(ctx, catalog.CommandTimeout)
	defer cancel()
	waiting, stopWaiting := context.WithTimeout(ctx, markerWait)
	defer stopWaiting()
	for {
		// A mirror that is behind shows no marker as pending. It has caught up by the time that the command is refused.
		late := s.Mirror.Await(waiting, func(state *meta.State) bool { return !awaitsMarker(state, &add) })
		number, err := s.Mirror.Propose(ctx, &metaapi.Command{AddToTransaction: &add})
		refusal, refused := errors.AsType[*metaapi.MetaError](err)
		if !refused || refusal.Code != metaapi.Code_MARKER_PENDING || late != nil {
			return number, err
		}
	}
}

// awaitsMarker reports whether any of the partitions has yet to finish an earlier transaction of the same epoch.
func awaitsMarker(state *meta.State, add *metaapi.AddToTransaction) bool {
	isEarlier := func(p *metaapi.Participant) bool {
		return p.State != metaapi.TransactionState_OPEN && p.Writer.Equals(add.Writer)
	}
	return slices.ContainsFunc(add.Partitions, func(p *metaapi.TopicPartition) bool {
		return slices.ContainsFunc(state.Participants(meta.PartitionKey(*p)), isEarlier)
	})
}

// A Record is a transactional id as the metadata has it.
type Record struct {
	*metaapi.Transactor
	// State is Kafka's name for the state of the latest transaction.
	State string
	// Partitions has those of that transaction which have yet to store its marker, in order.
	Partitions []Partition
}

// A Partition is a partition with the name of its topic.
type Partition struct {
	Topic string
	ID    int32
}

func recordOf(state *meta.State, t *metaapi.Transactor) *Record {
	if t == nil {
		return nil
	}
	r := &Record{Transactor: t}
	for _, p := range state.ParticipantsIn(t.Number) {
		r.Partitions = append(r.Partitions, Partition{state.Topic(p.Topic).Name, p.Partition})
	}
	phase, outcome := "Complete", "Abort"
	if len(r.Partitions) > 0 {
		phase = "Prepare"
	}
	if t.Committed {
		outcome = "Commit"
	}
	switch {
	case t.Open:
		r.State = "Ongoing"
	case t.Number == t.Taken:
		r.State = "Empty"
	default:
		r.State = phase + outcome
	}
	return r
}

// Records returns transactional ids with every change that was confirmed before the call. An unknown id is nil.
func (s *Service) Records(ctx context.Context, ids []string) ([]*Record, error) {
	if !catalog.New(s.Mirror).Refresh(ctx) {
		return nil, fault.NoMetastore()
	}
	return xslices.Map(ids, func(id string) (r *Record) {
		s.Mirror.View(func(state *meta.State) { r = recordOf(state, state.Transactor(id)) })
		return r
	}), nil
}

// ListRecords lists transactional ids in order.
func (s *Service) ListRecords(ctx context.Context, selected catalog.Selection) ([]*Record, error) {
	return catalog.List(ctx, s.Mirror, selected, (*meta.State).TransactorsFrom, recordOf)
}
