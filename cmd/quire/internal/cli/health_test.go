package cli

import "testing"

func TestHealthAsksLoopbackForAWildcard(t *testing.T) {
	for addr, want := range map[string]string{":1": "127.0.0.1:1", "0.0.0.0:1": "127.0.0.1:1", "[::]:1": "127.0.0.1:1", "[::1]:1": "[::1]:1"} {
		if got := dialable(addr); got != want {
			t.Errorf("%s: got %s", addr, got)
		}
	}
}
