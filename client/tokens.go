package client

import (
	"context"
	"errors"
	"strings"

	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/internal/authtoken"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/xslices"
)

// TokenSettings say what the bearer of a token may do. To change them, make another token and revoke this one.
type TokenSettings struct {
	// Each right lists the topics, groups and queues that it covers. "orders" is that name alone, "orders*" is every name
	// that begins so, and "*" is everything, as is "". Admin includes the other two. Operating the cluster and managing
	// tokens take Admin on "*". ListTokens gives the exact names first.
	Produce, Consume, Admin []string
	// The rates are in bytes a second at each broker: at least 1,024, or 0 for no limit. A producer or reader that would
	// go faster is slowed, and does not fail.
	ProduceRate, ConsumeRate int64
}

// A Token is an access token as the cluster knows it, without its secret.
type Token struct {
	Name string
	// ID tells the token from any other that has had or will have its name.
	ID int64
	TokenSettings
	Revoked bool
}

// CreateToken makes a token, and returns the secret for Config.Token. The secret is drawn here and only its hash is
// sent, so it cannot be had again. It works at every broker at once. The error is ErrTokenExists only if the token is
// another's, not because of the call's own retries.
//
// If the error matches ErrOutcomeUnknown the token may exist, and its secret is returned all the same.
func (c *Client) CreateToken(ctx context.Context, name string, settings TokenSettings) (secret string, err error) {
	secret = authtoken.New()
	hash := authtoken.HashOf(secret)
	token := &brokerapi.Token{Name: name, ProduceRate: settings.ProduceRate, ConsumeRate: settings.ConsumeRate}
	token.ProduceNames, token.Produce = splitRight(settings.Produce)
	token.ConsumeNames, token.Consume = splitRight(settings.Consume)
	token.AdminNames, token.Admin = splitRight(settings.Admin)
	var made *brokerapi.Token
	inDoubt := false
	err = c.conn.Change(ctx, func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) (err error) {
		made, err = a.CreateToken(ctx, token, hash[:], call)
		inDoubt = inDoubt || errs.InDoubt(err)
		return err
	})
	switch {
	case err == nil && countNames(made) < countNames(token):
		// A broker of format 1 drops the fields that it does not know.
		return "", errors.Join(
			errs.New(ErrInvalid, "a right on an exact name needs cluster format 2, and the broker has not been upgraded"),
			c.RevokeToken(ctx, name))
	case err == nil:
		return secret, nil
	case inDoubt && !errors.Is(err, ErrTokenExists) && !errors.Is(err, ErrInvalid):
		return secret, errs.WrapUnknown(err)
	}
	return "", err
}

// ListTokens returns the tokens, with those revoked, in order of name and then of age.
func (c *Client) ListTokens(ctx context.Context) ([]Token, error) {
	tokens, err := get(ctx, c.conn, brokerClient.ListTokens)
	return xslices.Map(tokens, tokenFrom), err
}

// RevokeToken revokes a token for good, and frees its name. It returns once every live broker refuses the token, on
// open connections too. After ErrUnavailable or cancellation it may or may not be revoked; a repeat succeeds.
func (c *Client) RevokeToken(ctx context.Context, name string) error {
	tokens, err := get(ctx, c.conn.UpToDate(), brokerClient.ListTokens)
	if err != nil {
		return err
	}
	// The id keeps a retry from revoking a token that has taken the name since.
	var id int64
	for _, t := range tokens {
		if t.Name == name {
			id = t.ID
		}
	}
	return c.conn.Change(ctx, func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) error {
		return a.RevokeToken(ctx, name, id, call)
	})
}

func tokenFrom(t *brokerapi.Token) Token {
	return Token{Name: t.Name, ID: t.ID, Revoked: t.Revoked, TokenSettings: TokenSettings{
		Produce:     joinRight(t.ProduceNames, t.Produce),
		Consume:     joinRight(t.ConsumeNames, t.Consume),
		Admin:       joinRight(t.AdminNames, t.Admin),
		ProduceRate: t.ProduceRate, ConsumeRate: t.ConsumeRate,
	}}
}

// splitRight splits a right into the protocol's exact names and prefixes.
func splitRight(patterns []string) (names, prefixes []string) {
	for _, pattern := range patterns {
		if prefix, ok := strings.CutSuffix(pattern, "*"); ok || pattern == "" {
			prefixes = append(prefixes, prefix)
		} else {
			names = append(names, pattern)
		}
	}
	return names, prefixes
}

func joinRight(names, prefixes []string) []string {
	return append(names, xslices.Map(prefixes, func(prefix string) string { return prefix + "*" })...)
}

func countNames(t *brokerapi.Token) int {
	return len(t.ProduceNames) + len(t.ConsumeNames) + len(t.AdminNames)
}
