package access

// This file has the rules for transactional ids. Whoever may use an id can fence its producer, so a token needs produce
// on the id as if it were a topic. A token that may produce to anything also has ids of its own, which the guard makes
// up.

import (
	"context"
	"fmt"
	"strings"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// ownIDPrefix begins the ids that are made up for a token. No topic's name can begin so.
func ownIDPrefix(t *metaapi.Token) string { return fmt.Sprintf("~%d-", t.ID) }

func (g *Guard) requireTransactor(t *metaapi.Token, id string) error {
	if mayProduce(t) && strings.HasPrefix(id, ownIDPrefix(t)) {
		return nil
	}
	return g.require(t, need{produce, "transactional id", id})
}

func (g *Guard) allowTransactor(ctx context.Context, id string) error {
	t, err := g.allow(ctx)
	if err != nil {
		return err
	}
	return g.requireTransactor(t, id)
}

// InitTransactor needs produce on the transactional id or, to have one made up, on anything.
func (g *Guard) InitTransactor(
	ctx context.Context, request *brokerapi.InitTransactorRequest,
) (*brokerapi.Transactor, error) {
	t, err := g.allow(ctx)
	if err != nil {
		return nil, err
	}
	named := *orZero(request)
	if named.ID == "" {
		named.ID = fmt.Sprintf("%s%x", ownIDPrefix(t), uint64(named.Nonce))
	}
	if err := g.requireTransactor(t, named.ID); err != nil {
		return nil, err
	}
	transactor, refusal := g.next.Transactions.Init(ctx, &named, nil)
	return transactor, fault.OrNil(refusal)
}

// EndTransaction needs produce on the transactional id, and what Commit does for each group.
func (g *Guard) EndTransaction(
	ctx context.Context, request *brokerapi.EndTransactionRequest,
) (*brokerapi.TransactionOutcome, error) {
	request = orZero(request)
	err := g.allowTransactor(ctx, orZero(request.Transactor).ID)
	for i := 0; err == nil && i < len(request.Cursors); i++ {
		err = g.allowCommits(ctx, request.Cursors[i].Group, request.Cursors[i].Commits)
	}
	switch {
	case err != nil:
		return nil, err
	case request.Transactor == nil:
		return nil, fault.NoRequest()
	}
	outcome, refusal := g.next.Transactions.End(ctx, request, nil)
	return outcome, fault.OrNil(refusal)
}
