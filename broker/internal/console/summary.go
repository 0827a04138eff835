package console

import (
	"encoding/binary"
	"hash/fnv"
)

// A topicSummary sums up a topic's partitions.
type topicSummary struct {
	Messages int64 `json:"messages,string"`
	// Written is the sum of the ends of the partitions that answered, and may wrap.
	// Two with the same Basis are of the same partitions, and so give a rate.
	Written uint64 `json:"written,string"`
	Basis   uint64 `json:"basis,string"`
	// These count partitions.
	Answered   int `json:"answered"`
	Unserved   int `json:"unserved"`
	Unwritable int `json:"unwritable"`
	Short      int `json:"short"`
	WithGaps   int `json:"with_gaps"`
}

func summarise(topic int64, partitions []partitionRow) *topicSummary {
	s, basis := new(topicSummary), binary.BigEndian.AppendUint64(nil, uint64(topic))
	for _, p := range partitions {
		s.Messages += p.Messages
		if p.Error == "" {
			s.Answered++
			s.Written += uint64(p.End)
			basis = binary.BigEndian.AppendUint32(basis, uint32(p.ID))
		}
		switch {
		case p.Error != "":
			s.Unserved++
		case p.Unwritable:
			s.Unwritable++
		case p.ShortLedgers > 0:
			s.Short++
		}
		if p.Gaps > 0 {
			s.WithGaps++
		}
	}
	digest := fnv.New64a()
	digest.Write(basis)
	s.Basis = digest.Sum64()
	return s
}
