package cli

import (
	"fmt"
	"testing"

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
