package nemesis

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"
)

func rounds(seed uint64, count int) (all [][]step) {
	var nodes []Node
	for i, role := range []Role{Metastore, Metastore, Metastore, Bookie, Bookie, Bookie, Broker, Broker} {
		nodes = append(nodes, Node{Name: fmt.Sprint(role, i), Role: role})
	}
	p := newPlanner(seed, nodes, Kinds(), Kinds(), time.Second)
	for range count {
		all = append(all, p.round())
	}
	return all
}

func TestSeedDecidesTheSchedule(t *testing.T) {
	if !reflect.DeepEqual(rounds(1, 20), rounds(1, 20)) || reflect.DeepEqual(rounds(1, 20), rounds(2, 20)) {
		t.Fatal("equal seeds must give equal schedules, and others different ones")
	}
}

func TestEveryKindComesInTheFirstPass(t *testing.T) {
	for seed := range uint64(50) {
		first := slices.Concat(rounds(seed, 40)...)[:len(Kinds())+4]
		for _, kind := range Kinds() {
			if !slices.ContainsFunc(first, func(s step) bool { return s.Kind == kind }) {
				t.Fatalf("seed %d has no %s", seed, kind)
			}
		}
	}
}

func TestRoundsOverlapButDamageOneDiskAndStopANodeOnce(t *testing.T) {
	sizes, hit := make(map[int]bool), make(map[string]bool)
	for _, round := range rounds(1, 2000) {
		sizes[len(round)] = true
		disks, taken := 0, make(map[Node]bool)
		for _, s := range round {
			if s.Kind.onDisk() {
				disks++
			}
			for _, n := range s.Nodes {
				hit[fmt.Sprint(s.Kind, " ", n.Role)] = true
			}
			if s.Kind == Restore && len(round) > 1 {
				t.Fatalf("a restore is not alone: %+v", round)
			}
			if s.Kind.onNetwork() || s.Kind == WrongClock {
				continue
			}
			stopped := s.Nodes
			if s.Kind == OldDisk || s.Kind == TornWrite {
				if stopped = s.crash.stop.Nodes; !slices.Contains(stopped, s.Nodes[0]) {
					t.Fatalf("the disk of a running node is changed: %+v", s)
				}
			}
			for _, n := range stopped {
				if taken[n] || disks > 1 {
					t.Fatalf("these clash: %+v", round)
				}
				taken[n] = true
			}
		}
	}
	if !sizes[1] || !sizes[4] {
		t.Errorf("the rounds have the sizes %v", sizes)
	}
	for _, kind := range []Kind{Kill, Restart, Pause, PowerCut, Partition, OneWay, Partial, Loss, Delay, Reset, WrongClock} {
		for _, role := range []Role{Metastore, Bookie, Broker} {
			if !hit[fmt.Sprint(kind, " ", role)] {
				t.Errorf("no %s strikes a %s", kind, role)
			}
		}
	}
	for _, kind := range []Kind{Wipe, OldDisk, TornWrite, SlowSync} {
		if !hit[fmt.Sprint(kind, " ", Metastore)] || !hit[fmt.Sprint(kind, " ", Bookie)] {
			t.Errorf("%s does not strike both roles that have disks", kind)
		}
	}
}

func TestParseKinds(t *testing.T) {
	if kinds, err := ParseKinds("kill, wipe,kill", Kinds()); err != nil || !slices.Equal(kinds, []Kind{Kill, Wipe}) {
		t.Errorf("got %v, %v", kinds, err)
	}
	if _, err := ParseKinds("kill,flood", []Kind{Kill, Wipe}); err == nil || !strings.Contains(err.Error(), `"flood": choose from [kill wipe]`) {
		t.Errorf("got %v for an unknown kind", err)
	}
}
