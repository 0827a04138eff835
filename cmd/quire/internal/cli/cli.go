// Package cli defines quire's commands, in a file for each group of them. To add one, write its constructor with
// command and connect, and list it in newRoot or in its group.
//
// Scripts rely on these rules, which every command keeps. Data goes to standard output and all else to standard error.
// An error is one line. The exit code is 0 only if all of the work was done, 1 after a failure and 2 after bad usage.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/cmd/quire/internal/demo"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/node"
)

const (
	exitFailure = 1
	exitUsage   = 2
)

var errInterrupted = errors.New("interrupted")

// A usageError is a mistake in how a command was called.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// invalidAsUsage makes a usageError of settings that the cluster has refused.
func invalidAsUsage(err error) error {
	if errors.Is(err, client.ErrInvalid) {
		return usageError{err}
	}
	return err
}

// Run runs a command line and returns its exit code. The end of ctx asks the command to stop.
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
	if _, isUsage := errors.AsType[usageError](err); isUsage || !parsed {
		warnf("%s (see '%s --help')", message, cmd.CommandPath())
		return exitUsage
	}
	warnf("%s", message)
	return exitFailure
}

func newRoot() *cobra.Command {
	root := commandGroup("quire", "Quire is a replicated message queue",
		newServe(), newTopic(), newProduce(), newConsume(), newGroup(), newQueue(), newTransaction(), newCluster(),
		newToken(), newSecurity(), newBench(), newDemo(), newHealth(), newVersion())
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
			cmd.Args = checkHelpArgs
		}
	}
	return root
}

func newVersion() *cobra.Command {
	cmd := command("version", "Print the version")
	cmd.RunE = func(*cobra.Command, []string) error { return sayf("quire %s", node.Version()) }
	return cmd
}

func newDemo() *cobra.Command {
	cmd := command("demo", "Show a cluster of real processes losing and gaining nodes under load",
		"It uses free loopback ports and a temporary directory, and cleans up within a minute.")
	keep := cmd.Flags().Bool("keep", false, "leave the cluster running, and say how to use and stop it")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		// A terminal that closes must not leave the cluster's files behind either.
		ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGHUP)
		defer stop()
		return demo.Run(ctx, os.Stdout, *keep)
	}
	return cmd
}

// command returns a command whose usage line also defines its arguments: they are the words between its name and its
// first flag. A last one that ends in "..." may be repeated, and in brackets it may be left out. The details are lines
// of help that follow the short description.
func command(use, short string, details ...string) *cobra.Command {
	cmd := &cobra.Command{Use: use, Short: short, Args: checkArgs}
	if len(details) > 0 {
		cmd.Long = short + ".\n\n" + strings.Join(details, "\n")
	}
	return cmd
}

// argName returns the name of a command's argument at an index, or "" if it takes none there.
func argName(cmd *cobra.Command, index int) string {
	names := argWords(cmd)
	if len(names) > 0 && strings.Contains(names[len(names)-1], "...") {
		index = min(index, len(names)-1)
	}
	if index >= len(names) {
		return ""
	}
	return strings.Trim(names[index], "[.]")
}

func argWords(cmd *cobra.Command) []string {
	use, _, _ := strings.Cut(cmd.Use, " --")
	return strings.Fields(use)[1:]
}

// nameKinds lists the arguments that must be valid names, and of what.
var nameKinds = map[string]string{"TOPIC": "topic", "GROUP": "group", "QUEUE": "queue", "NAME": "token"}

func checkArgs(cmd *cobra.Command, args []string) error {
	if words := argWords(cmd); len(args) < len(words) && words[len(args)][0] != '[' {
		return usagef("%s is missing", argName(cmd, len(args)))
	}
	for i, arg := range args {
		name := argName(cmd, i)
		if name == "" {
			return usagef("unexpected argument %q", arg)
		}
		if kind, ok := nameKinds[name]; ok {
			if err := limits.CheckName(kind, arg); err != nil {
				return usageError{err}
			}
		}
	}
	return nil
}

// commandGroup returns a command that only holds others.
func commandGroup(name, short string, members ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: short}
	cmd.AddCommand(members...)
	requireSubcommand(cmd)
	return cmd
}

// requireSubcommand makes a missing or mistyped subcommand bad usage, where cobra would print the help and succeed.
func requireSubcommand(cmd *cobra.Command) {
	cmd.Args = knownSubcommand
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return usagef("give a command: %s", subcommands(cmd))
	}
	// The flags are those of the subcommand that was meant, so the error should be about its name.
	cmd.FParseErrWhitelist.UnknownFlags = true
}

func knownSubcommand(cmd *cobra.Command, args []string) error {
	if len(args) > 0 {
		return usagef("unknown command %q; use %s", args[0], subcommands(cmd))
	}
	return nil
}

// checkHelpArgs requires the arguments to lead to a command.
func checkHelpArgs(help *cobra.Command, args []string) error {
	cmd, rest, err := help.Root().Find(args)
	if err != nil || !cmd.HasSubCommands() {
		return err
	}
	return knownSubcommand(cmd, rest)
}

func subcommands(cmd *cobra.Command) string {
	var names []string
	for _, sub := range cmd.Commands() {
		if sub.IsAvailableCommand() {
			names = append(names, sub.Name())
		}
	}
	return oneOf(names)
}

// listCommand returns a list command, which shows a summary of each item that the cluster has.
func listCommand[List interface {
	~[]Summary
	report
}, Item, Summary any](
	short string, list func(*client.Client, context.Context) ([]Item, error), summarize func(Item) Summary,
) *cobra.Command {
	cmd := command("list", short)
	show := jsonFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, _ []string) error {
		items, err := list(c.Client, ctx)
		if err != nil {
			return err
		}
		return show(List(convert(items, summarize)))
	})
	return cmd
}
