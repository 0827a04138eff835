package meta

import (
	"cmp"
	"iter"
	"math"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// CompareEpochs orders the epochs of one transactional id, which takes a higher producer id when its epochs run out.
func CompareEpochs(a, b *metaapi.ProducerEpoch) int {
	return cmp.Or(cmp.Compare(a.Producer, b.Producer), cmp.Compare(a.Epoch, b.Epoch))
}

// Transactor returns the record of a transactional id, or nil.
func (s *State) Transactor(name string) *metaapi.Transactor { return s.transactors.get(name) }

// TransactorsFrom yields the transactors in order of name, from a name on.
func (s *State) TransactorsFrom(name string) iter.Seq[*metaapi.Transactor] {
	return s.transactors.valuesFrom(name)
}

// OpenTransactors yields the transactors that have an open transaction, the oldest first.
func (s *State) OpenTransactors() iter.Seq[*metaapi.Transactor] { return s.openTransactors.values() }

// LongestIdle returns the transactor that has gone longest without a transaction, or nil if all have one open.
func (s *State) LongestIdle() *metaapi.Transactor {
	for t := range s.idleTransactors.values() {
		return t
	}
	return nil
}

func (s *State) putTransactor(t *metaapi.Transactor) {
	s.removeTransactor(t.Name)
	s.transactors.put(t.Name, t)
	if t.Open {
		s.openTransactors.put(t.Number, t)
	} else {
		s.idleTransactors.put(t.Number, t)
	}
}

func (s *State) removeTransactor(name string) {
	if old := s.transactors.remove(name); old != nil {
		s.openTransactors.remove(old.Number)
		s.idleTransactors.remove(old.Number)
	}
}

// A participantKey is a partition, and the number of a transaction that it is in.
type participantKey struct {
	PartitionKey
	number int64
}

func (k participantKey) byPartition(other participantKey) int {
	return cmp.Or(k.Compare(other.PartitionKey), cmp.Compare(k.number, other.number))
}

func (k participantKey) byNumber(other participantKey) int {
	return cmp.Or(cmp.Compare(k.number, other.number), k.Compare(other.PartitionKey))
}

// ParticipantKey returns the key of a participant's partition.
func ParticipantKey(p *metaapi.Participant) PartitionKey { return PartitionKey{p.Topic, p.Partition} }

// Participant returns a partition's record in the transaction that has a number, or nil.
func (s *State) Participant(key PartitionKey, number int64) *metaapi.Participant {
	return s.participants.get(participantKey{key, number})
}

// Participants returns a partition's records in all the transactions that it is in, the oldest first.
func (s *State) Participants(key PartitionKey) []*metaapi.Participant {
	return s.participants.valuesBetween(participantKey{key, 0}, participantKey{key, math.MaxInt64})
}

// ParticipantsIn returns the partitions of the transaction that has a number, in order.
func (s *State) ParticipantsIn(number int64) []*metaapi.Participant {
	return s.participantsByNumber.valuesBetween(participantKey{number: number}, participantKey{number: number + 1})
}

func (s *State) putParticipant(p *metaapi.Participant) {
	key := participantKey{ParticipantKey(p), p.Number}
	s.participants.put(key, p)
	s.participantsByNumber.put(key, p)
}

func (s *State) removeParticipant(p *metaapi.Participant) {
	key := participantKey{ParticipantKey(p), p.Number}
	s.participants.remove(key)
	s.participantsByNumber.remove(key)
}
