package guarantees_test

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

func TestDeletionIsNotMisledByABrokerThatKnowsAnEarlierNamesake(t *testing.T) {
	t.Parallel()
	for name, kind := range map[string]struct {
		create func(context.Context, *client.Client) error
		remove func(*client.Client, context.Context, string) error
		exists func(*meta.State) bool
	}{
		"topic": {
			func(ctx context.Context, c *client.Client) error {
				return errorOf(c.CreateTopic(ctx, "x", client.TopicSettings{}))
			},
			(*client.Client).DeleteTopic,
			func(s *meta.State) bool { return s.TopicNamed("x") != nil },
		},
		"queue": {
			func(ctx context.Context, c *client.Client) error {
				return errorOf(c.CreateQueue(ctx, "x", client.QueueSettings{Topic: "orders"}))
			},
			(*client.Client).DeleteQueue,
			func(s *meta.State) bool { return s.QueueNamed("x") != nil },
		},
		"token": {
			func(ctx context.Context, c *client.Client) error {
				return errorOf(c.CreateToken(ctx, "x", client.TokenSettings{Produce: []string{"orders"}}))
			},
			(*client.Client).RevokeToken,
			func(s *meta.State) bool {
				return slices.ContainsFunc(s.Tokens(), func(t *metaapi.Token) bool { return t.Name == "x" && !t.Revoked })
			},
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := start(t, config{Brokers: 2, Secure: true}, client.TopicSettings{})
			ctx, stale, current := t.Context(), f.Brokers[0], f.Client(f.Brokers[1])
			f.succeed(kind.create(ctx, f.Client(stale)))
			f.Cut(stale, f.Metastores...)
			f.succeed(errors.Join(kind.remove(current, ctx, "x"), kind.create(ctx, current)))

			// A client tries its first address first.
			f.succeed(kind.remove(f.Client(stale, f.Brokers[1]), ctx, "x"))
			if kind.exists(f.State()) {
				t.Errorf("the %s is still there", name)
			}
		})
	}
}
