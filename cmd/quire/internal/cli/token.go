package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/units"
)

func newToken() *cobra.Command {
	return family("token", "Create, list and revoke the tokens of a secure cluster", newTokenCreate(), newTokenList(), newTokenRevoke())
}

func takesTokenName(cmd *cobra.Command, args []string) error {
	if err := takes("NAME")(cmd, args); err != nil {
		return err
	}
	if err := limits.CheckName("token", args[0]); err != nil {
		return usageError{err}
	}
	return nil
}

func newTokenCreate() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "create NAME",
		Short: "Make a token, and print its secret this once",
		Long: `Make a token, and print its secret this once.

A right is on topics, groups and queues. orders is that name alone, 'orders*' is every
name that begins so, and '*' is everything. Quote a * to keep it from the shell.`,
		Example: `  quire token create shop --produce orders --produce-rate 10MiB > shop.token
  quire token create billing --consume orders --consume 'billing*' > billing.token`,
		Args:              takesTokenName,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	var settings client.TokenSettings
	flags := cmd.Flags()
	flags.StringArrayVar(&settings.Produce, "produce", nil, "may write to the topic `NAME`, or to those that match 'PREFIX*'; repeatable")
	flags.StringArrayVar(&settings.Consume, "consume", nil,
		"may read the topic, join the group and work on the queue `NAME`, or 'PREFIX*'; repeatable")
	flags.StringArrayVar(&settings.Admin, "admin", nil, "may also create, change and delete `NAME`, or 'PREFIX*'; repeatable")
	flags.Var(positive{(*units.Size)(&settings.ProduceRate)}, "produce-rate", "the most that it writes in a second at each broker (default no limit)")
	flags.Var(positive{(*units.Size)(&settings.ConsumeRate)}, "consume-rate", "the most that it reads in a second at each broker (default no limit)")
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if len(settings.Produce)+len(settings.Consume)+len(settings.Admin) == 0 {
			return usagef("give --produce, --consume or --admin")
		}
		return createToken(ctx, c, args[0], settings)
	})
	return cmd
}

// createToken leaves no token behind, if it can help it, whose secret it has not printed.
func createToken(ctx context.Context, c *connection, name string, settings client.TokenSettings) error {
	secret, err := c.CreateToken(ctx, name, settings)
	if secret == "" {
		return blameUsage(err)
	}
	_, unprinted := fmt.Println(secret)
	switch {
	case err != nil:
		// Not wrapped, or an interrupt would hide this advice.
		return fmt.Errorf("%v; token %s may have been made, so see quire token list", err.Error(), name)
	case unprinted == nil:
		warnf("made token %s; its secret cannot be shown again", name)
		return nil
	}
	if err := c.RevokeToken(ctx, name); err != nil {
		return errors.Join(unprinted, fmt.Errorf("revoke token %s, whose secret is lost: %w", name, err))
	}
	return fmt.Errorf("%w; token %s has been revoked", unprinted, name)
}

func newTokenList() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List the tokens, without their secrets", Args: takes()}
	all := cmd.Flags().Bool("all", false, "also list those that have been revoked")
	show := jsonFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, _ []string) error {
		tokens, err := c.ListTokens(ctx)
		if err != nil {
			return err
		}
		list := tokenList{}
		for _, t := range tokens {
			if *all || !t.Revoked {
				list = append(list, tokenSummary{t.Name, orEmpty(t.Produce), orEmpty(t.Consume), orEmpty(t.Admin), t.ProduceRate, t.ConsumeRate, t.Revoked})
			}
		}
		return show(list)
	})
	return cmd
}

type tokenList []tokenSummary

type tokenSummary struct {
	Name        string   `json:"name"`
	Produce     []string `json:"produce"`
	Consume     []string `json:"consume"`
	Admin       []string `json:"admin"`
	ProduceRate int64    `json:"produce_rate"`
	ConsumeRate int64    `json:"consume_rate"`
	Revoked     bool     `json:"revoked"`
}

func (l tokenList) text(p *page) {
	spell := func(right []string) string { return strings.Join(right, ",") }
	rate := func(bytes int64) string {
		if bytes == 0 {
			return ""
		}
		return units.Size(bytes).String() + "/s"
	}
	p.row("TOKEN", "STATE", "PRODUCE", "CONSUME", "ADMIN", "PRODUCE-RATE", "CONSUME-RATE")
	for _, t := range l {
		state := "active"
		if t.Revoked {
			state = "revoked"
		}
		p.row(t.Name, state, spell(t.Produce), spell(t.Consume), spell(t.Admin), rate(t.ProduceRate), rate(t.ConsumeRate))
	}
}

func newTokenRevoke() *cobra.Command {
	cmd := &cobra.Command{
		Use:               "revoke NAME",
		Short:             "Revoke a token for good, on open connections too",
		Args:              takesTokenName,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if err := c.RevokeToken(ctx, args[0]); err != nil {
			return err
		}
		_, err := fmt.Println("revoked token", args[0])
		return err
	})
	return cmd
}
