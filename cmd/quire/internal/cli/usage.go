package cli

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/quire-mq/quire/internal/limits"
)

// A usageError is a mistake in how a command was called.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// family returns a command that only holds others.
func family(name, short string, members ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: short}
	cmd.AddCommand(members...)
	requireSubcommand(cmd)
	return cmd
}

// requireSubcommand makes a missing or mistyped subcommand bad usage, where
// cobra would print the help and succeed.
func requireSubcommand(cmd *cobra.Command) {
	cmd.Args = knownSubcommand
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return usagef("give a command: %s", subcommands(cmd))
	}
	// The flags are those of the subcommand that was meant, so blame its name.
	cmd.FParseErrWhitelist.UnknownFlags = true
}

func knownSubcommand(cmd *cobra.Command, args []string) error {
	if len(args) > 0 {
		return usagef("unknown command %q; use %s", args[0], subcommands(cmd))
	}
	return nil
}

// namesCommand requires the arguments to lead to a command.
func namesCommand(help *cobra.Command, args []string) error {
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

// oneOf lists two or more words as "a, b or c".
func oneOf(words []string) string {
	last := len(words) - 1
	if last < 1 {
		return strings.Join(words, "")
	}
	return strings.Join(words[:last], ", ") + " or " + words[last]
}

// takes requires exactly the named arguments.
func takes(names ...string) cobra.PositionalArgs {
	return func(_ *cobra.Command, args []string) error {
		switch {
		case len(args) < len(names):
			return usagef("%s is missing", names[len(args)])
		case len(args) > len(names):
			return usagef("unexpected argument %q", args[len(names)])
		}
		return nil
	}
}

// A choice is a flag that takes one of a few words.
type choice[T comparable] struct {
	value *T
	words map[string]T
}

// choiceFlag defines a choice, with its completions. The default is *value.
func choiceFlag[T comparable](cmd *cobra.Command, value *T, name string, words map[string]T, usage string) {
	c := choice[T]{value, words}
	cmd.Flags().Var(c, name, usage)
	_ = cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(c.sorted(), cobra.ShellCompDirectiveNoFileComp))
}

func (c choice[T]) sorted() []string { return slices.Sorted(maps.Keys(c.words)) }

func (c choice[T]) Set(word string) error {
	value, ok := c.words[strings.ToLower(word)]
	if !ok {
		return fmt.Errorf("want %s", oneOf(c.sorted()))
	}
	*c.value = value
	return nil
}

func (c choice[T]) String() string {
	for word, value := range c.words {
		if value == *c.value {
			return word
		}
	}
	return ""
}

func (c choice[T]) Type() string { return strings.Join(c.sorted(), "|") }

// A number is a flag that takes a decimal integer within bounds. pflag's own
// would read 010 as eight.
type number struct {
	value       *int
	least, most int
}

func (n number) Set(text string) error {
	value, err := strconv.Atoi(text)
	if strings.HasPrefix(text, "+") {
		return errors.New("want the total, not a number to add")
	}
	if err != nil || value < n.least || value > n.most {
		if n.most == math.MaxInt {
			return fmt.Errorf("want a whole number, at least %d", n.least)
		}
		return fmt.Errorf("want a whole number from %d to the limit of %d", n.least, n.most)
	}
	*n.value = value
	return nil
}

// String hides a default that is out of bounds, and so stands for "not given".
func (n number) String() string {
	if *n.value < n.least {
		return ""
	}
	return strconv.Itoa(*n.value)
}

func (number) Type() string { return "N" }

// A name is a flag that names something of a kind, such as a group.
type name struct {
	value *string
	kind  string
}

func (n name) Set(text string) error {
	*n.value = text
	return limits.CheckName(n.kind, text)
}

func (n name) String() string { return *n.value }
func (n name) Type() string   { return strings.ToUpper(n.kind) }

// A positive is a size or duration that may not be given as zero, which its
// reader would silently take for the default.
type positive struct{ pflag.Value }

func (p positive) Set(text string) error {
	if err := p.Value.Set(text); err != nil {
		return err
	}
	if p.String() == "0" {
		return errors.New("want more than 0")
	}
	return nil
}
