package control

import (
	"context"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// transactionTimeouts aborts the transactions that stay open too long. It times each from when this leader first saw
// it, so no wall clock can abort one early, and an election gives each its whole timeout again.
type transactionTimeouts struct {
	*leader
	// seenAt has the open transactions, by number.
	seenAt map[int64]time.Time
}

func (t *transactionTimeouts) abortOverdue(ctx context.Context) error {
	var commands []*metaapi.Command
	seenAt := make(map[int64]time.Time)
	t.view(func(v view) {
		for open := range v.OpenTransactors() {
			since, seen := t.seenAt[open.Number]
			if !seen {
				since = v.now
			}
			seenAt[open.Number] = since
			if v.now.Sub(since).Milliseconds() > int64(open.TimeoutMs) {
				expire := &metaapi.ExpireTransaction{Name: open.Name, Number: open.Number}
				commands = append(commands, &metaapi.Command{ExpireTransaction: expire})
			}
		}
	})
	t.seenAt = seenAt
	if len(commands) > 0 {
		t.cfg.Logger.Warn("aborting transactions that have outlasted their timeouts",
			"count", len(commands), "oldest", commands[0].ExpireTransaction.Name)
	}
	return t.propose(ctx, commands...)
}
