package bench

import (
	"bytes"
	"fmt"

	"github.com/quire-mq/quire/client"
)

// An audit checks that what is read back is exactly what a run wrote: count
// payloads, with serial numbers from first. It passes over other writers'
// messages.
type audit struct {
	first, count uint64
	found        uint64
	seen         []uint64 // a bit for each message
	want         []byte
}

func newAudit(first, count uint64, size int) *audit {
	return &audit{first: first, count: count, seen: make([]uint64, count/64+1), want: make([]byte, size)}
}

func (a *audit) check(m *client.Message) error {
	serial, ok := serialOf(m.Value)
	n := serial - a.first
	if !ok || n >= a.count {
		return nil
	}
	fill(a.want, serial)
	word, bit := &a.seen[n/64], uint64(1)<<(n%64)
	var fault string
	switch {
	case !bytes.Equal(m.Value, a.want):
		fault = "is altered"
	case *word&bit != 0:
		fault = "is a duplicate"
	default:
		*word |= bit
		a.found++
		return nil
	}
	return fmt.Errorf("the message at partition %d offset %d %s", m.Partition, m.Offset, fault)
}

func (a *audit) finish() error {
	if a.found < a.count {
		return fmt.Errorf("%d of %d acknowledged messages are lost", a.count-a.found, a.count)
	}
	return nil
}
