package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/cmd/quire/internal/settings"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/units"
)

// lookupTimeout bounds a look-up that only improves a hint or a completion.
const lookupTimeout = time.Second

// A connection is how a client command reaches the cluster.
type connection struct {
	// These two are set while the command runs.
	*client.Client
	dialer *dialer
	// flags are those that every client takes, and the only ones with variables.
	flags   *pflag.FlagSet
	brokers settings.Addresses
	timeout units.Duration
	files   credentials
}

// connect makes cmd a client command that does run. Unless cmd says otherwise,
// its one argument is a topic.
func connect(cmd *cobra.Command, run func(ctx context.Context, c *connection, args []string) error) *connection {
	c := &connection{flags: pflag.NewFlagSet("", pflag.ContinueOnError), timeout: units.Duration(30 * time.Second)}
	c.flags.Var(&c.brokers, "brokers", "any of the cluster's brokers, also set by QUIRE_BROKERS (default "+defaultBroker+")")
	c.flags.Var(&c.timeout, "timeout", "the longest to go without the cluster, or 0 for ever; also set by QUIRE_TIMEOUT")
	c.flags.Var(&c.files.ca, "tls-ca", "a secure cluster's ca.crt; also set by QUIRE_TLS_CA")
	c.flags.Var(&c.files.tokenFile, "token-file", "a file that holds a token for it; also set by QUIRE_TOKEN_FILE")
	cmd.Flags().AddFlagSet(c.flags)

	if cmd.Args == nil {
		cmd.Args = cobra.MatchAll(takes("TOPIC"), topicNames)
	}
	if cmd.ValidArgsFunction == nil {
		cmd.ValidArgsFunction = c.completeTopics
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if err := c.open(); err != nil {
			return usageError{err}
		}
		defer c.close()
		return c.files.advise(run(cmd.Context(), c, args))
	}
	return c
}

func (c *connection) open() (err error) {
	if err := settings.FromEnv(c.flags); err != nil {
		return err
	}
	c.dialer = newDialer(c.patience())
	cfg := c.config()
	if err := c.files.load(&cfg); err != nil {
		return err
	}
	c.Client, err = client.New(cfg)
	return err
}

// config passes on only a timeout that the user gave. The client's own default is as long,
// and does not apply to what is meant to run for ever.
func (c *connection) config() client.Config {
	cfg := client.Config{Brokers: c.brokers, Dial: c.dialer.dial}
	if c.flags.Changed("timeout") {
		cfg.Timeout = c.patience()
	}
	return cfg
}

func (c *connection) close() {
	c.dialer.hush()
	c.Close()
}

func (c *connection) patience() time.Duration {
	if c.timeout == 0 {
		return client.Forever
	}
	return time.Duration(c.timeout)
}

// explainWait tells the user why a command that has reached the cluster is not
// getting on. Otherwise that looks like a quiet topic. Until then the dialer does.
func (c *connection) explainWait(reason error) {
	if c.patience() > shortPatience && c.dialer.hushed() {
		warnf("waiting: %v", reason)
	}
}

func topicNames(_ *cobra.Command, args []string) error {
	if len(args) == 0 {
		return usagef("TOPIC is missing")
	}
	for _, name := range args {
		if err := limits.CheckName("topic", name); err != nil {
			return usageError{err}
		}
	}
	return nil
}

// existingTopics returns the names of the topics, or none if they are slow to
// come.
func (c *connection) existingTopics(ctx context.Context) []string {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	topics, _ := c.ListTopics(ctx)
	names := make([]string, len(topics))
	for i, topic := range topics {
		names[i] = topic.Name
	}
	return names
}

// existingGroups is existingTopics for groups.
func (c *connection) existingGroups(ctx context.Context) []string {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	groups, _ := c.ListGroups(ctx)
	names := make([]string, len(groups))
	for i, group := range groups {
		names[i] = group.Name
	}
	return names
}

// completer returns a completion from the names that list finds.
func (c *connection) completer(list func(*connection, context.Context) []string) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, prefix string) ([]string, cobra.ShellCompDirective) {
		if c.open() != nil {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		defer c.close()
		names := slices.DeleteFunc(list(c, cmd.Context()), func(name string) bool { return !strings.HasPrefix(name, prefix) })
		return names, cobra.ShellCompDirectiveNoFileComp
	}
}

func (c *connection) completeTopics(cmd *cobra.Command, args []string, prefix string) ([]string, cobra.ShellCompDirective) {
	// A topic fits here if the command would take one more.
	if cmd.ValidateArgs(append(args, "topic")) != nil {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	return c.completer((*connection).existingTopics)(cmd, args, prefix)
}

// suggestCreate adds, to the error of a missing topic, the command to create it.
// It returns any other error as it is.
func (c *connection) suggestCreate(ctx context.Context, err error, topics ...string) error {
	if !errors.Is(err, client.ErrTopicNotFound) {
		return err
	}
	missing := topics[0]
	if len(topics) > 1 {
		existing := c.existingTopics(ctx)
		missing = topics[max(0, slices.IndexFunc(topics, func(name string) bool { return !slices.Contains(existing, name) }))]
	}
	return c.suggest(err, "quire topic create "+missing)
}

// suggest adds to an error the command that creates what is missing, as this cluster takes it.
func (c *connection) suggest(err error, command string) error {
	if len(c.brokers) > 0 {
		command += " --brokers " + c.brokers.String()
	}
	if c.files.ca != "" {
		command += fmt.Sprintf(" --tls-ca %s --token-file %s", c.files.ca, c.files.tokenFile)
	}
	return fmt.Errorf("%w; create it with: %s", err, command)
}
