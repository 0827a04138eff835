package main

import (
	"strings"
	"testing"
)

func TestBadOptionsSayWhatIsWanted(t *testing.T) {
	for _, c := range []struct{ seed, duration, faults, want string }{
		{"x", "5m", "all", "whole number"},
		{"1", "5", "all", "with a unit"},
		{"1", "0s", "all", "above 0"},
		{"1", "5m", "bogus", "[kill restart pause partition "},
		{"1", "5m", "power-cut", `no fault "power-cut"`},
	} {
		if _, err := options(c.seed, c.duration, c.faults); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%v: got %v", c, err)
		}
	}
}
