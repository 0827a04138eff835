package journal

import (
	"bytes"
	"testing"
)

func TestOneWrongBitIsToldFromATornWrite(t *testing.T) {
	l := label{Number: 1, Mark: 0x0123456789abcdef}
	group := make([]byte, groupHeaderSize)
	for _, e := range entries(1, 0, 3) {
		group = appendRecord(group, record{kindEntry, e.Ledger, e.ID, e.Ledger}, e.Data[:20])
	}
	signGroup(group, l, firstGroup, position{})
	blind := func(harm func(group []byte)) bool {
		file := append(make([]byte, firstGroup), group...)
		harm(file[firstGroup:])
		scan := newScanner(bytes.NewReader(file), int64(len(file)), l)
		outcome, err := scan.replay(firstGroup, false, func(record, slot) {})
		if err != nil || outcome.end != firstGroup {
			t.Fatalf("the segment ends at %d, with error %v", outcome.end, err)
		}
		return outcome.blind
	}
	for bit := range 8 * len(group) {
		if !blind(func(group []byte) { group[bit/8] ^= 1 << (bit % 8) }) {
			t.Fatalf("a flip of bit %d passes for a torn write", bit)
		}
	}
	for kept := range len(group) - 4 {
		if blind(func(group []byte) { clear(group[kept:]) }) {
			t.Fatalf("a write that was torn after %d bytes passes for damage", kept)
		}
	}
}

func TestOnlyARecordedRunThatWasClosedHasEndedCleanly(t *testing.T) {
	r := newRig(t)
	for _, c := range []struct {
		name    string
		end     func()
		crashed bool
	}{
		{"closed", r.stop, false},
		{"killed", r.kill, true},
		{"without power", r.cutPower, true},
		{"abandoned", func() { r.AbandonRun(); r.stop() }, true},
	} {
		run := r.run
		c.end()
		// A clean run that follows changes nothing.
		r.start()
		r.stop()
		r.start()
		if r.CrashedSince(run) != c.crashed || r.CrashedSince(run+1) {
			t.Errorf("a run that was %s counts as crashed: %t, and the next: %t",
				c.name, r.CrashedSince(run), r.CrashedSince(run+1))
		}
	}
}
