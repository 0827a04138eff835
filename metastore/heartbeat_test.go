package metastore

import (
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/node"
)

func TestTheClockLogKeepsTheJumpsThatStandAcrossRestarts(t *testing.T) {
	var skew time.Duration
	env := node.Env{FS: disktest.New(1).Mount(), WallClock: func() time.Time { return time.Now().Add(skew) }}
	if err := env.FS.MkdirAll("/data"); err != nil {
		t.Fatal(err)
	}
	minutes := func(skewMinutes int64) (sizes []int64) {
		skew = time.Duration(skewMinutes) * time.Minute
		l, err := openClockLog(env, "/data")
		if err != nil {
			t.Fatal(err)
		}
		for _, jump := range l.read().Jumps {
			sizes = append(sizes, int64((time.Duration(jump.SizeMillis) * time.Millisecond).Round(time.Minute).Minutes()))
		}
		if err := l.save(); err != nil {
			t.Fatal(err)
		}
		return sizes
	}
	for _, step := range []struct {
		skew int64
		want []int64
	}{
		{0, nil}, {10, []int64{10}}, {10, []int64{10}}, {90_000, []int64{10, 89_990}},
		{15, []int64{10, 5}}, {-100, nil}, {0, []int64{100}},
	} {
		if got := minutes(step.skew); !slices.Equal(got, step.want) {
			t.Fatalf("with the clock %d minutes off, the jumps are %v, want %v", step.skew, got, step.want)
		}
	}
	for i := range int64(maxJumps) {
		minutes(2 * (i + 1))
	}
	if got := minutes(2 * maxJumps); len(got) != maxJumps || got[0] != 102 {
		t.Fatalf("the jumps are %v", got)
	}
}
