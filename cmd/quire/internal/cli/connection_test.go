package cli

import (
	"context"
	"testing"
	"time"

	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/client"
)

func TestOnlyATimeoutThatTheUserGaveReachesTheClient(t *testing.T) {
	for name, c := range map[string]struct {
		flags    []string
		variable string
		want     time.Duration
	}{
		"none":       {},
		"a flag":     {flags: []string{"--timeout", "30s"}, want: 30 * time.Second},
		"a variable": {variable: "7s", want: 7 * time.Second},
		"for ever":   {flags: []string{"--timeout", "0"}, want: client.Forever},
	} {
		t.Setenv("QUIRE_TIMEOUT", c.variable)
		got, cmd := time.Duration(-1), new(cobra.Command)
		connect(cmd, func(_ context.Context, c *connection, _ []string) error { got = c.config().Timeout; return nil })
		cmd.SetArgs(append(c.flags, "orders"))
		if err := cmd.Execute(); err != nil || got != c.want {
			t.Errorf("%s: the client's timeout is %v, want %v; error: %v", name, got, c.want, err)
		}
	}
}
