package access_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/authtoken"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

func TestANameIsExactAndAStarEndsAPrefix(t *testing.T) {
	f := start(t)
	ctx := t.Context()
	must(f.admin.CreateTopic(ctx, "orders-payroll", client.TopicSettings{Replicas: 1}))(t)
	writable := func(secret string) (topics []string) {
		for _, topic := range on("orders", "orders-payroll", "payroll") {
			request := &brokerapi.SendRequest{Topic: topic, Messages: []*brokerapi.Message{{}}}
			err := partFault(f.bare(f.other, secret).Send(ctx, request))
			if err == nil {
				topics = append(topics, topic)
			} else {
				f.wantCode(err, brokerapi.ErrorCode_FORBIDDEN)
			}
		}
		return topics
	}
	listed := func(name string) string {
		tokens := must(f.admin.ListTokens(ctx))(t)
		i := slices.IndexFunc(tokens, func(t client.Token) bool { return t.Name == name })
		return strings.Join(tokens[i].Produce, ",")
	}
	for _, c := range []struct {
		right, want []string
		listed      string
	}{
		{on("orders"), on("orders"), "orders"},
		{on("orders*"), on("orders", "orders-payroll"), "orders*"},
		{on("pay*", "orders"), on("orders", "payroll"), "orders,pay*"},
		{on("*"), on("orders", "orders-payroll", "payroll"), "*"},
		{on(""), on("orders", "orders-payroll", "payroll"), "*"},
	} {
		app := f.mint(rights{Produce: c.right})
		if got := writable(app.secret); !slices.Equal(got, c.want) || listed(app.name) != c.listed {
			t.Errorf("%q writes to %q, and is listed as %q", c.right, got, listed(app.name))
		}
	}

	// This is the call, and the record, of the last release.
	secret := authtoken.New()
	hash := authtoken.HashOf(secret)
	old := &brokerapi.Token{Name: "old", Produce: on("orders")}
	must(f.bare(f.owner, f.Secrets.Token).CreateToken(ctx, old, hash[:]))(t)
	if got := writable(secret); len(got) != 2 || listed("old") != "orders*" {
		t.Errorf("a stored prefix writes to %q, and is listed as %q", got, listed("old"))
	}
	// A broker of the last release reads only the prefixes.
	exact := f.mint(rights{Produce: on("orders")})
	if stored := f.State().TokenNamed(exact.name); len(stored.Produce) > 0 {
		t.Errorf("an exact name is stored as the prefix %q", stored.Produce)
	}
	for _, wrong := range on("*orders", "or*ers*", "**", "..") {
		f.want(only(f.admin.CreateToken(ctx, "wrong", rights{Produce: on(wrong)})), client.ErrInvalid)
	}
}

func TestAQueuesNameDoesNotCoverItsDeadLetterTopic(t *testing.T) {
	f := start(t)
	ctx, settings := t.Context(), client.QueueSettings{Topic: "orders"}
	exact := f.as(f.mint(rights{Admin: on("jobs"), Consume: on("orders")}).secret)
	err := only(exact.CreateQueue(ctx, "jobs", settings))
	if f.want(err, client.ErrForbidden); err == nil || !strings.Contains(err.Error(), `"jobs.dead"`) {
		t.Fatalf("the refusal does not name the topic: %v", err)
	}
	both := f.as(f.mint(rights{Admin: on("jobs", "jobs.dead"), Consume: on("orders")}).secret)
	must(both.CreateQueue(ctx, "jobs", settings))(t)
	f.want(only(exact.DescribeTopic(ctx, "jobs.dead")), client.ErrForbidden)
	must(exact.RedriveQueue(ctx, "jobs"))(t)
}
