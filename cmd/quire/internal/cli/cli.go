// Package cli defines quire's commands, one family a file. To add one, write its
// constructor and list it in newRoot or in its family.
//
// Scripts rely on what every command keeps to. Data goes to standard output and
// all else to standard error. An error is one line. The exit code is 0 only if
// all of the work was done, 1 after a failure and 2 after bad usage.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/internal/node"
)

const (
	exitFailure = 1
	exitUsage   = 2
)

var errInterrupted = errors.New("interrupted")

// Run runs a command line and returns its exit code. The end of ctx asks the
// command to stop.
func Run(ctx context.Context, args []string) int {
	root := newRoot()
	root.SetArgs(args)
	// Whatever cobra refuses before it runs a command is bad usage.
	parsed := false
	root.PersistentPreRun = func(*cobra.Command, []string) { parsed = true }

	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	if ctx.Err() != nil && (errors.Is(err, context.Canceled) || errors.Is(err, context.Cause(ctx))) {
		err = errInterrupted
	}
	message := strings.ReplaceAll(strings.TrimSpace(err.Error()), "\n", "; ")
	if _, misused := errors.AsType[usageError](err); misused || !parsed {
		warnf("%s (see '%s --help')", message, cmd.CommandPath())
		return exitUsage
	}
	warnf("%s", message)
	return exitFailure
}

func newRoot() *cobra.Command {
	root := family("quire", "Quire is a replicated message queue",
		newServe(), newTopic(), newProduce(), newConsume(), newGroup(), newQueue(), newCluster(), newToken(), newSecurity(), newBench(), newDemo(), newHealth(), newVersion())
	root.Example = `  quire serve
  quire topic create greetings
  echo hello | quire produce greetings
  quire consume greetings`
	root.Version = node.Version()
	root.SetVersionTemplate("quire {{.Version}}\n")
	root.SilenceErrors, root.SilenceUsage = true, true

	// Cobra's own two commands would succeed whatever followed them.
	root.InitDefaultCompletionCmd()
	root.InitDefaultHelpCmd()
	for _, cmd := range root.Commands() {
		switch cmd.Name() {
		case "completion":
			requireSubcommand(cmd)
		case "help":
			cmd.Args = namesCommand
		}
	}
	return root
}

func newVersion() *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Print the version",
		Args:  takes(),
		RunE: func(*cobra.Command, []string) error {
			_, err := fmt.Println("quire", node.Version())
			return err
		},
	}
}

// warnf tells the user something that is not the command's data.
func warnf(format string, args ...any) {
	fmt.Fprintln(os.Stderr, "quire:", printable(fmt.Sprintf(format, args...)))
}
