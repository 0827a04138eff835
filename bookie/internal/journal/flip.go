package journal

import (
	"hash/crc32"
	"math/bits"
)

// flipped reports whether the first thing wrong with the group at an offset is a single bit.
// A torn write loses whole sectors, so such a group was most likely synced and confirmed.
func (s *scanner) flipped(at int64) bool {
	g, ok := s.group(at)
	if !ok {
		header := s.read(at, groupHeaderSize)
		return len(header) == groupHeaderSize && s.salt.oneBitOff(header, at)
	}
	at += groupHeaderSize
	body := s.read(at, g.size)
	for i := 0; i+recordHeaderSize <= len(body); i += recordSize(body[i:]) {
		rest := body[i:]
		if _, ok := parseRecord(rest, s.salt, at+int64(i)); !ok {
			return s.salt.oneBitOff(rest[:recordHeaderSize], at+int64(i))
		}
		if data, ok := recordData(rest); !ok {
			return oneBitOff(crc32.Checksum(data, castagnoli), be.Uint32(rest[28:]), len(data))
		}
	}
	return false
}

func (s salt) oneBitOff(header []byte, at int64) bool {
	size := len(header) - sumSize
	return oneBitOff(s.sum(header, at), be.Uint32(header[size:]), size)
}

// oneBitOff reports whether one wrong bit, in so many bytes or in their stored checksum, accounts
// for the checksum that they have. A CRC is linear: the difference between the two depends only
// on how far from the end the bit is, and each step back shifts it once through the polynomial.
func oneBitOff(computed, stored uint32, size int) bool {
	difference := computed ^ stored
	if bits.OnesCount32(difference) == 1 {
		return true
	}
	effect := uint32(1)
	for range 8 * size {
		effect = effect>>1 ^ crc32.Castagnoli*(effect&1)
		if effect == difference {
			return true
		}
	}
	return false
}
