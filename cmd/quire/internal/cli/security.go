package cli

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/internal/trust"
)

func newSecurity() *cobra.Command {
	return commandGroup("security", "Make and renew a cluster's certificates and first admin token",
		certificateCommand("init", "Make a cluster's certificates and first admin token, in a new directory",
			trust.Create, `Made the cluster's secrets. Keep %[1]s private.

  For every server:  --tls-dir %[2]s
  For a client:      --tls-ca %[3]s --token-file %[4]s
  For Prometheus:    the files in %[5]s
`),
		certificateCommand("renew", "Replace the certificates of nodes and monitors with new ones", trust.Renew,
			"Renewed. Copy %[2]s to every node, which needs no restart, and %[5]s to Prometheus.\n"),
		secretsCommand("reset-admin", "Make a new admin token, in place of one that is lost", trust.ResetAdmin,
			"Made %[4]s. It takes the old one's place once a broker has the new files of %[2]s.\n"))
}

func certificateCommand(verb, short string, do func(string, []string) error, advice string) *cobra.Command {
	var hosts []string
	cmd := secretsCommand(verb, short, func(dir string) error {
		for _, host := range hosts {
			if err := trust.CheckHost(host); err != nil {
				return usagef("--host: %w", err)
			}
		}
		return do(dir, hosts)
	}, advice)
	cmd.Flags().StringSliceVar(&hosts, "host", nil,
		"a further `NAME` or IP address that browsers or Kafka clients use; may be repeated")
	return cmd
}

// secretsCommand makes a command that changes a directory of secrets, and then prints advice. The advice's five
// arguments are the directory, and in it the nodes' files, the CA certificate, the admin token and the monitors' files.
func secretsCommand(verb, short string, do func(dir string) error, advice string) *cobra.Command {
	cmd := command(verb+" DIR", short)
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		dir := args[0]
		if dir == "" {
			return usagef("DIR cannot be empty")
		}
		if err := do(dir); err != nil {
			return err
		}
		in := func(name string) string { return filepath.Join(dir, name) }
		fmt.Fprintf(os.Stderr, advice,
			dir, in(trust.NodeDir), in(trust.CAFile), in(trust.AdminTokenFile), in(trust.MonitorDir))
		return nil
	}
	return cmd
}
