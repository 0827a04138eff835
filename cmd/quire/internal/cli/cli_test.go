package cli

import (
	"fmt"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
)

// The commands are tested as processes, in integration/e2e. These are the parts
// that a test there cannot reach, or not without opening a port to the world.

func TestListeningBeyondLoopbackNeedsInsecure(t *testing.T) {
	for addr, loopback := range map[string]bool{
		"127.0.0.1:1": true, "127.9.9.9:0": true, "[::1]:1": true, "[::ffff:127.0.0.1]:1": true, "LocalHost:1": true,
		":1": false, "0.0.0.0:1": false, "[::]:1": false, "192.0.2.1:1": false, "localhost.example:1": false,
	} {
		if err := checkListen("--listen", addr, false); (err == nil) != loopback {
			t.Errorf("%s: got %v", addr, err)
		}
		if err := checkListen("--listen", addr, true); err != nil {
			t.Errorf("%s with --insecure: %v", addr, err)
		}
	}
}

func TestHealthAsksLoopbackForAWildcard(t *testing.T) {
	for addr, want := range map[string]string{":1": "127.0.0.1:1", "0.0.0.0:1": "127.0.0.1:1", "[::]:1": "127.0.0.1:1", "[::1]:1": "[::1]:1"} {
		if got := dialable(addr); got != want {
			t.Errorf("%s: got %s", addr, got)
		}
	}
}

func TestTimesReadInTheUsersZone(t *testing.T) {
	now := time.Date(2026, 3, 1, 12, 0, 0, 0, time.FixedZone("", 2*3600))
	for text, want := range map[string]string{
		"2026-03-01T09:00:00Z":        "09:00:00",
		"2026-03-01t09:00:00.25z":     "09:00:00.25",
		"2026-03-01 09:00:00+01:00":   "08:00:00",
		"2026-03-01T09:00-0130":       "10:30:00",
		"2026-03-01 09:00":            "07:00:00",
		"2026-03-02":                  "22:00:00",
		"15M":                         "09:45:00",
		"-1h":                         "09:00:00",
		"01/03/2026":                  "",
		"2026-03-01T09:00:00 Mars/II": "",
	} {
		got := ""
		if at, ok := parseTime(text, now); ok {
			got = at.UTC().Format("15:04:05.999")
		}
		if got != want {
			t.Errorf("%s: got %q, want %q", text, got, want)
		}
	}
}

func TestFailedProduceSaysWhatIsKnownAndWhatIsNot(t *testing.T) {
	aborted := false
	tally := newTally(false, func() { aborted = true })
	tally.record(1, client.Receipt{}, nil)
	tally.record(3, client.Receipt{}, fmt.Errorf("%w: gave up", client.ErrOutcomeUnknown))
	tally.record(2, client.Receipt{}, fmt.Errorf("%w: %w", client.ErrNotStored, client.ErrClosed))
	const want = "line 2: outcome unknown: gave up (1 message acknowledged; 1 more may have been stored)"
	if err := tally.finish(4, errInterrupted, nil); err == nil || err.Error() != want || !aborted {
		t.Fatalf("got %v, aborted %v", err, aborted)
	}
}
