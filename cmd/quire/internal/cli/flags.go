package cli

import (
	"bufio"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/cmd/quire/internal/stdio"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/position"
	"github.com/quire-mq/quire/internal/units"
)

// A choice is a flag that takes one of a few words.
type choice[T comparable] struct {
	value *T
	words map[string]T
}

// choiceFlag defines a choice, with its completions. The default is *value.
func choiceFlag[T comparable](cmd *cobra.Command, value *T, name string, words map[string]T, usage string) {
	c := choice[T]{value, words}
	cmd.Flags().Var(c, name, usage)
	_ = cmd.RegisterFlagCompletionFunc(name, completeWords(c.sorted()...))
}

func completeWords(words ...string) cobra.CompletionFunc {
	return cobra.FixedCompletions(words, cobra.ShellCompDirectiveNoFileComp)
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

// A number is a flag that takes a decimal integer within bounds. pflag's own would read 010 as eight.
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

// A nameValue is a flag that names something of a kind, such as a group.
type nameValue struct {
	value *string
	kind  string
}

func (n nameValue) Set(text string) error {
	*n.value = text
	return limits.CheckName(n.kind, text)
}

func (n nameValue) String() string { return *n.value }
func (n nameValue) Type() string   { return strings.ToUpper(n.kind) }

// A positive is a size or duration that may not be given as zero, which would silently be taken for the default.
type positive struct{ pflag.Value }

func positiveSize(bytes *int64) positive         { return positive{(*units.Size)(bytes)} }
func positiveDuration(d *time.Duration) positive { return positive{(*units.Duration)(d)} }

func (p positive) Set(text string) error {
	if err := p.Value.Set(text); err != nil {
		return err
	}
	if p.String() == "0" {
		return errors.New("want more than 0")
	}
	return nil
}

// An orWord is a flag that also takes one word, such as "forever", in place of a value.
type orWord[T any] struct {
	pflag.Value
	word string
	// The word sets *target to meaning.
	target  *T
	meaning T
}

func (o orWord[T]) Set(text string) error {
	if strings.EqualFold(text, o.word) {
		*o.target = o.meaning
	} else if err := o.Value.Set(text); err != nil {
		return fmt.Errorf("%w, or %s", err, o.word)
	}
	return nil
}

// A positionValue is a flag that names a place in each partition.
type positionValue struct {
	client.Position
	text string
}

// positionFlag defines a position, with its completions.
func positionFlag(cmd *cobra.Command, p *positionValue, name, usage string) {
	cmd.Flags().Var(p, name, usage+": earliest, latest, an offset, -N for the last N, or a time")
	_ = cmd.RegisterFlagCompletionFunc(name, completeWords("earliest", "latest"))
}

func (p *positionValue) Set(text string) error {
	parsed, err := position.Parse(text, time.Now(), time.Local)
	switch parsed.Kind {
	case position.Earliest:
		p.Position = client.Earliest()
	case position.Latest:
		p.Position = client.Latest()
	case position.AtOffset:
		p.Position = client.AtOffset(parsed.N)
	case position.BeforeEnd:
		p.Position = client.BeforeEnd(parsed.N)
	case position.AtTime:
		p.Position = client.AtTime(parsed.Time)
	}
	p.text = text
	return err
}

func (p *positionValue) String() string { return p.text }

func (*positionValue) Type() string { return "POSITION" }

// settingDefiner returns a function that defines the flag of a setting. Only a command that creates shows its default.
func settingDefiner(flags *pflag.FlagSet, creating bool) func(value pflag.Value, name, usage, byDefault string) {
	return func(value pflag.Value, name, usage, byDefault string) {
		if creating {
			usage += " (default " + byDefault + ")"
		}
		flags.Var(value, name, usage)
	}
}

// anyPartition is --partition when it is not given.
const anyPartition = -1

func partitionFlag(cmd *cobra.Command, partition *int, usage string) {
	*partition = anyPartition
	cmd.Flags().Var(number{partition, 0, math.MaxInt}, "partition", usage)
}

// partitionList returns --partition as the client takes it, where no list means every partition.
func partitionList(partition int) []int {
	if partition == anyPartition {
		return nil
	}
	return []int{partition}
}

// confirmFlag defines --yes. Unless that is given, the function that it returns asks the person at the terminal, and
// fails if they do not agree.
func confirmFlag(cmd *cobra.Command) func(question string) error {
	yes := cmd.Flags().BoolP("yes", "y", false, "do not ask first")
	return func(question string) error {
		if *yes {
			return nil
		}
		if !term.IsTerminal(int(os.Stdin.Fd())) {
			return usagef("there is no terminal to ask at; add --yes to go ahead")
		}
		fmt.Fprint(os.Stderr, printable(question), " [y/N] ")
		answer, err := bufio.NewReader(stdio.NewReader(cmd.Context(), os.Stdin)).ReadString('\n')
		if err != nil {
			fmt.Fprintln(os.Stderr)
		} else if answer = strings.ToLower(strings.TrimSpace(answer)); answer == "y" || answer == "yes" {
			return nil
		}
		return errors.New("not confirmed; nothing was changed")
	}
}

// ignoredYesFlag lets a script give --yes to every delete command alike.
func ignoredYesFlag(cmd *cobra.Command) {
	cmd.Flags().BoolP("yes", "y", false, "accepted, as by topic delete; nothing is asked")
}

// flagsExcept returns the flags other than those named.
func flagsExcept(flags *pflag.FlagSet, names ...string) *pflag.FlagSet {
	rest := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.VisitAll(func(flag *pflag.Flag) {
		if !slices.Contains(names, flag.Name) {
			rest.AddFlag(flag)
		}
	})
	return rest
}
