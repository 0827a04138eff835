package cli

import "testing"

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
