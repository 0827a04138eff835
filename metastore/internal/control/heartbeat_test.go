package control

import (
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/metastore/internal/simtest"
)

func TestClusterTimeGivesEachMachineOneVote(t *testing.T) {
	const (
		off = 192 * time.Hour
		// A node is on the machine that its letter names. These two give no clock.
		older, unheard = '1', '?'
	)
	skews := map[rune]time.Duration{'+': off, '*': off, '-': -off}
	for _, c := range []struct {
		// machines places a metastore node, a broker, and then the bookies.
		machines  string
		skew      time.Duration
		agreement metaapi.Agreement
		wrong     int
	}{
		{"+abcd", 0, metaapi.Agreement_AGREED, 1},
		{"----ab", 0, metaapi.Agreement_AGREED, 4},
		{"ab?", 0, metaapi.Agreement_AGREED, 0},
		{"+++", off, metaapi.Agreement_AGREED, 0},
		{"+++a", off, metaapi.Agreement_UNCONFIRMED, 1},
		{"---a", 0, metaapi.Agreement_UNCONFIRMED, 3},
		{"+++1", off, metaapi.Agreement_UNCONFIRMED, 0},
		{"+*ab", off, metaapi.Agreement_UNCONFIRMED, 2},
		{"+ab?", 0, metaapi.Agreement_PENDING, 0},
		{"?ab", 0, metaapi.Agreement_PENDING, 0},
		{"+++?", off, metaapi.Agreement_PENDING, 0},
		{"++", off, metaapi.Agreement_PENDING, 0},
	} {
		nodes := []*metaapi.Node{peer("m", "m"), simtest.Broker("b")}
		for id := range strings.SplitSeq("1234"[:len(c.machines)-2], "") {
			nodes = append(nodes, simtest.Bookie(id, id))
		}
		w := newWorld(t, nodes...)
		w.NewLeader()
		for i, machine := range c.machines {
			beat := &metaapi.Heartbeat{Node: nodes[i]}
			if machine != older {
				wall := w.Now.Add(skews[machine])
				beat.Clock = &metaapi.ClockReading{Machine: string(machine), WallMillis: wall.UnixMilli()}
			}
			if machine != unheard {
				w.Live.Record(beat, nil, 0, w.Now)
			}
		}
		w.Now = w.Now.Add(time.Second)
		told, report := clusterTime(w.view()), w.report()
		skew := time.UnixMilli(told.Millis).Sub(w.Now)
		if skew != c.skew || told.Agreement != c.agreement || report.WrongClocks != c.wrong {
			t.Errorf("%s: the time is off by %v and %v, with %d wrong clocks",
				c.machines, skew, told.Agreement, report.WrongClocks)
		}
	}
}

func TestTheClusterTimeIsSteadyFromItsLastJump(t *testing.T) {
	var timer jumpTimer
	began := time.Now()
	for _, c := range []struct {
		after, skew, want time.Duration
		agreement         metaapi.Agreement
	}{
		{0, 0, 0, metaapi.Agreement_AGREED},
		{time.Hour, smallestJump / 2, time.Hour, metaapi.Agreement_AGREED},
		{2 * time.Hour, time.Hour, 0, metaapi.Agreement_UNCONFIRMED},
		{3 * time.Hour, 0, 3 * time.Hour, metaapi.Agreement_AGREED},
		{4 * time.Hour, time.Minute, 0, metaapi.Agreement_AGREED},
		{5 * time.Hour, time.Minute, time.Hour, metaapi.Agreement_AGREED},
		{6 * time.Hour, 0, 0, metaapi.Agreement_AGREED},
	} {
		now := began.Add(c.after)
		told := &metaapi.ClusterTime{Millis: now.Add(c.skew).UnixMilli(), Agreement: c.agreement}
		if got := timer.note(told, now); got != c.want {
			t.Errorf("after %v the time has been steady for %v, want %v", c.after, got, c.want)
		}
	}
}
