package cli

import (
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/cmd/quire/internal/demo"
)

func newDemo() *cobra.Command {
	cmd := &cobra.Command{Use: "demo", Short: "Show a cluster of real processes losing and gaining nodes under load", Args: takes()}
	cmd.Long = cmd.Short + ".\n\nIt uses free loopback ports and a temporary directory, and cleans up within a minute."
	keep := cmd.Flags().Bool("keep", false, "leave the cluster running, and say how to use and stop it")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		// A terminal that closes must not leave the cluster's files behind either.
		ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGHUP)
		defer stop()
		return demo.Run(ctx, os.Stdout, *keep)
	}
	return cmd
}
