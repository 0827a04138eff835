package access

import (
	"context"
	"encoding/hex"
	"time"

	"github.com/quire-mq/quire/internal/authtoken"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
)

const (
	// syncTime bounds the wait for a consistent reading. It outlasts an election.
	syncTime = 2 * time.Second
	// inquirySpacing is the least time between the readings that strangers cause.
	inquirySpacing = 100 * time.Millisecond
	seedInterval   = time.Second
)

// An inquiry shares consistent readings among callers whose tokens are unknown.
// Each reading is an entry in Raft's log, and anybody can ask for one.
type inquiry struct {
	// turn is held by the caller that is reading, and guards the rest.
	turn chan struct{}
	// These are when the last reading began, and the last that succeeded.
	began, succeeded time.Time
}

// share reports whether a call of read that began after this call has succeeded.
func (q *inquiry) share(ctx context.Context, read func(context.Context) bool) bool {
	arrived := time.Now()
	select {
	case q.turn <- struct{}{}:
		defer func() { <-q.turn }()
	case <-ctx.Done():
		return false
	}
	if q.succeeded.After(arrived) {
		return true
	}
	if !backoff.Sleep(ctx, time.Until(q.began.Add(inquirySpacing))) {
		return false
	}
	if q.began = time.Now(); !read(ctx) {
		return false
	}
	q.succeeded = q.began
	return true
}

// inquire gives the mirror the chance to learn of a token that was made a moment
// ago. It reports whether one that is still missing is certainly unknown.
func (g *Guard) inquire(ctx context.Context, hash authtoken.Hash) bool {
	if !g.mirror.Connected() {
		return false
	}
	ctx, cancel := g.mirror.WithTimeout(ctx, syncTime)
	defer cancel()
	if admin, ok := g.credentials.AdminHash(); ok && admin == hash {
		return g.seed(ctx, admin)
	}
	return g.inquiry.share(ctx, g.sync)
}

// sync brings the mirror up to date, and reports whether it could.
func (g *Guard) sync(ctx context.Context) bool {
	ctx, cancel := g.mirror.WithTimeout(ctx, syncTime)
	defer cancel()
	return g.mirror.Connected() && g.mirror.Sync(ctx) == nil
}

// KeepAdmin sees to it, until ctx ends, that the hash in the broker's
// credentials has been given to the metastore.
func (g *Guard) KeepAdmin(ctx context.Context) {
	if g.credentials == nil {
		return
	}
	for backoff.Sleep(ctx, backoff.UntilTick(seedInterval)) {
		admin, ok := g.credentials.AdminHash()
		if token, restoring := g.lookUp(admin); ok && token == nil && !restoring && g.mirror.Connected() {
			g.seed(ctx, admin)
		}
	}
}

func (g *Guard) seed(ctx context.Context, admin authtoken.Hash) bool {
	_, err := g.mirror.Propose(ctx, &metaapi.Command{SeedAdmin: &metaapi.SeedAdmin{Hash: hex.EncodeToString(admin[:])}})
	if err == nil {
		g.logger.Info("took the admin token from admin.sha256")
	}
	return err == nil
}
