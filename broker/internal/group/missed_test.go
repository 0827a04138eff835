package group

import (
	"strings"
	"testing"
)

func TestOnlyAVastCountOfMissesIsQualified(t *testing.T) {
	for skipped, qualified := range map[int64]bool{8: false, 1_000_000: false, 1<<32 - 100: true, 1 << 50: true} {
		if note := ExplainMisses(skipped, 0)[0]; strings.Contains(note, "may hide no message") != qualified {
			t.Errorf("the note for %d is %q", skipped, note)
		}
	}
}
