package trial

import (
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

func TestLogNotesGiveTheBuildTheStartInUTCAndTheNodes(t *testing.T) {
	got := logNotes(time.Date(2030, 1, 2, 4, 0, 0, 5e6, time.FixedZone("east", 3600)), []history.Event{
		{Op: history.Node, Actor: "bookie-1", Key: "10.0.0.2:7650"},
		{Op: history.Build, Note: "v1"},
		{Op: history.Node, Actor: "broker-3", Key: "10.0.0.9:7650"},
	})
	want := []string{"Quire version: v1. Times count from 2030-01-02T03:00:00.005Z.", "Nodes: bookie-1 10.0.0.2:7650, broker-3 10.0.0.9:7650."}
	if !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}
