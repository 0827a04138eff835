package journal

import (
	"bytes"
	"testing"
)

func TestOneWrongBitIsToldFromATornWrite(t *testing.T) {
	l := segmentID{Number: 1, Nonce: 0x0123456789abcdef}
	group := make([]byte, groupHeaderSize)
	for _, e := range entries(1, 0, 3) {
		group = appendRecord(group, record{kindEntry, e.Ledger, e.ID, e.Ledger}, e.Data[:20])
	}
	finishGroup(group, l, firstGroup, position{})
	unknownLoss := func(corruption func(group []byte)) bool {
		file := append(make([]byte, firstGroup), group...)
		corruption(file[firstGroup:])
		scan := newScanner(bytes.NewReader(file), int64(len(file)), l)
		outcome, err := scan.replay(firstGroup, false, func(record, slot) {})
		if err != nil || outcome.end != firstGroup {
			t.Fatalf("the segment ends at %d, with error %v", outcome.end, err)
		}
		return outcome.unknownLoss
	}
	for bit := range 8 * len(group) {
		if !unknownLoss(func(group []byte) { group[bit/8] ^= 1 << (bit % 8) }) {
			t.Fatalf("a flip of bit %d passes for a torn write", bit)
		}
	}
	for kept := range len(group) - 4 {
		if unknownLoss(func(group []byte) { clear(group[kept:]) }) {
			t.Fatalf("a write that was torn after %d bytes passes for damage", kept)
		}
	}
}

func TestSearchFindsAGroupAcrossAnyChunkBoundary(t *testing.T) {
	for at := int64(firstGroup + scanChunk - 40); at < firstGroup+scanChunk+10; at++ {
		segment := make([]byte, at+groupHeaderSize)
		finishGroup(segment[at:], testID(), at, position{})
		if got, _, ok := newScanner(bytes.NewReader(segment), int64(len(segment)), testID()).nextGroup(firstGroup); !ok || got != at {
			t.Fatalf("found %d, %t; want %d", got, ok, at)
		}
	}
}
