package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/units"
)

func newToken() *cobra.Command {
	return commandGroup("token", "Create, list and revoke the tokens of a secure cluster",
		newTokenCreate(), newTokenList(), newTokenRevoke())
}

func newTokenCreate() *cobra.Command {
	cmd := command("create NAME", "Make a token, and print its secret this once",
		"A right is on topics, groups and queues. orders is that name alone, 'orders*' is every",
		"name that begins so, and '*' is everything. Quote a * to keep it from the shell.")
	cmd.Example = `  quire token create shop --produce orders --produce-rate 10MiB > shop.token
  quire token create billing --consume orders --consume 'billing*' > billing.token`
	var want client.TokenSettings
	flags := cmd.Flags()
	flags.StringArrayVar(&want.Produce, "produce", nil,
		"may write to the topic `NAME`, or to those that match 'PREFIX*'; repeatable")
	flags.StringArrayVar(&want.Consume, "consume", nil,
		"may read the topic, join the group and work on the queue `NAME`, or 'PREFIX*'; repeatable")
	flags.StringArrayVar(&want.Admin, "admin", nil,
		"may also create, change and delete `NAME`, or 'PREFIX*'; repeatable")
	flags.Var(positiveSize(&want.ProduceRate), "produce-rate",
		"the most that it writes in a second at each broker (default no limit)")
	flags.Var(positiveSize(&want.ConsumeRate), "consume-rate",
		"the most that it reads in a second at each broker (default no limit)")
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if len(want.Produce)+len(want.Consume)+len(want.Admin) == 0 {
			return usagef("give --produce, --consume or --admin")
		}
		return createToken(ctx, c, args[0], want)
	})
	return cmd
}

// createToken revokes the token if its secret cannot be printed, since nobody could ever use it.
func createToken(ctx context.Context, c *connection, name string, want client.TokenSettings) error {
	secret, err := c.CreateToken(ctx, name, want)
	if secret == "" {
		return invalidAsUsage(err)
	}
	_, printErr := fmt.Println(secret)
	switch {
	case err != nil:
		// The error is not wrapped, or an interrupt would hide this advice.
		return fmt.Errorf("%v; token %s may have been made, so see quire token list", err.Error(), name)
	case printErr == nil:
		warnf("made token %s; its secret cannot be shown again", name)
		return nil
	}
	if err := c.RevokeToken(ctx, name); err != nil {
		return errors.Join(printErr, fmt.Errorf("revoke token %s, whose secret is lost: %w", name, err))
	}
	return fmt.Errorf("%w; token %s has been revoked", printErr, name)
}

func newTokenList() *cobra.Command {
	cmd := command("list", "List the tokens, without their secrets")
	all := cmd.Flags().Bool("all", false, "also list those that have been revoked")
	show := jsonFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, _ []string) error {
		tokens, err := c.ListTokens(ctx)
		if err != nil {
			return err
		}
		tokens = slices.DeleteFunc(tokens, func(t client.Token) bool { return t.Revoked && !*all })
		return show(tokenList(convert(tokens, summarizeToken)))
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

func summarizeToken(t client.Token) tokenSummary {
	return tokenSummary{
		t.Name, orEmpty(t.Produce), orEmpty(t.Consume), orEmpty(t.Admin), t.ProduceRate, t.ConsumeRate, t.Revoked,
	}
}

func (l tokenList) text(p *page) {
	join := func(right []string) string { return strings.Join(right, ",") }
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
		p.row(t.Name, state, join(t.Produce), join(t.Consume), join(t.Admin),
			rate(t.ProduceRate), rate(t.ConsumeRate))
	}
}

func newTokenRevoke() *cobra.Command {
	cmd := command("revoke NAME", "Revoke a token for good, on open connections too")
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if err := c.RevokeToken(ctx, args[0]); err != nil {
			return err
		}
		return sayf("revoked token %s", args[0])
	})
	return cmd
}
