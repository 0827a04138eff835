package group

import (
	"strings"
	"testing"
	"time"
)

func TestOnlyAHugeCountOfSkipsIsQualified(t *testing.T) {
	for skipped, qualified := range map[int64]bool{8: false, 1_000_000: false, 1<<32 - 100: true, 1 << 50: true} {
		if note := explainSkips(skipped, 0)[0]; strings.Contains(note, "may hide no message") != qualified {
			t.Errorf("the note for %d is %q", skipped, note)
		}
	}
}

func TestStallIsExplained(t *testing.T) {
	now := time.Now()
	for text, arrange := range map[string]func(*fixture, *lastHeartbeat){
		"no members":                          func(f *fixture, _ *lastHeartbeat) { f.group.Members = nil },
		"plan from the coordinator":           func(f *fixture, _ *lastHeartbeat) { f.cursors[0].Holder = "" },
		"m has been silent for 6s":            func(_ *fixture, p *lastHeartbeat) { p.at = now.Add(-6 * time.Second) },
		"hand the partition over":             func(f *fixture, _ *lastHeartbeat) { f.cursors[0].PlannedMember = "other" },
		"m has paused it":                     func(_ *fixture, p *lastHeartbeat) { p.paused = []int64{10} },
		"partition 1 must first be committed": func(f *fixture, _ *lastHeartbeat) { f.cursors[0].Offset = 10 },
		"m has committed nothing for 1m0s":    func(f *fixture, _ *lastHeartbeat) { f.cursors[0].Time = 0 },
		"":                                    func(*fixture, *lastHeartbeat) {},
	} {
		f, last := newFixture(), lastHeartbeat{at: now}
		f.cursors[0].Time = now.UnixMilli()
		arrange(f, &last)
		s := f.snapshot()
		got := s.explainStall(s.Partitions[0], map[string]lastHeartbeat{"m": last}, now.Add(-time.Minute), now)
		if !strings.Contains(got, text) || text == "" && got != "" {
			t.Errorf("got %q, want %q", got, text)
		}
	}
}
