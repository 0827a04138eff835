package bench

import (
	"bytes"
	"encoding/binary"
	"math/bits"
)

// MinSize is the smallest payload: a token, and enough of its stream to
// recognise it by.
const MinSize = 16

// Multiplying by scatter spreads consecutive numbers over all 64 bits, and
// multiplying by gather undoes it.
const (
	scatter = 0x9e3779b97f4a7c15
	gather  = 0xf1de83e19937733d
)

// fill writes the payload with the given serial number: a token that is the
// number scattered, then a pseudo-random stream seeded by the token. No part of
// it compresses, yet all of it can be checked with nothing remembered.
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
