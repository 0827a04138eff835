package bench

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/bits"

	"github.com/quire-mq/quire/client"
)

// An audit checks that what is read back is exactly what a run wrote: count payloads, with serial numbers from first.
// It passes over other writers' messages.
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

// MinSize is the smallest payload: an 8-byte seed, and enough of its stream to recognise it by.
const MinSize = 16

// Multiplying by scatter spreads consecutive numbers over all 64 bits, and multiplying by gather undoes it.
const (
	scatter = 0x9e3779b97f4a7c15
	gather  = 0xf1de83e19937733d
)

// fill writes the payload with the given serial number: a seed, which is the number scattered, and then the
// pseudo-random stream of that seed. No part of it compresses, yet all of it can be checked with nothing remembered.
func fill(payload []byte, serial uint64) {
	state := serial * scatter
	word := state
	for ; len(payload) >= 8; payload = payload[8:] {
		binary.LittleEndian.PutUint64(payload, word)
		state += 0xa0761d6478bd642f
		high, low := bits.Mul64(state, state^0xe7037ed1a0b428db)
		word = high ^ low
	}
	for i := range payload {
		payload[i] = byte(word >> (8 * i))
	}
}

// serialOf returns a payload's serial number, or false if no benchmark wrote it.
func serialOf(payload []byte) (uint64, bool) {
	if len(payload) < MinSize {
		return 0, false
	}
	serial := binary.LittleEndian.Uint64(payload) * gather
	var want [MinSize]byte
	fill(want[:], serial)
	return serial, bytes.HasPrefix(payload, want[:])
}
