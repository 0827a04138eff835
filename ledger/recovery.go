package ledger

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/ledger/internal/quorum"
)

const (
	// briefChance is how long recovery waits for bookies that it can do without.
	// Each that makes it is one copy less to repair.
	briefChance = 50 * time.Millisecond
	fenceTime   = 5 * time.Second
	// copyTime may cut a long copy short. The next attempt goes on from there.
	copyTime = 10 * time.Second
)

// Recovered is what a ledger is to be closed with.
type Recovered struct {
	Length int64
	// Doubtful means that acknowledged entries may have lain past Length.
	Doubtful bool
	// Holders are the bookies that hold all Length entries: a quorum or more.
	Holders []string
	// Last is the last entry, if there is one.
	Last []byte
}

// Recover makes one attempt to fence a recovering ledger, find its end and copy
// it to a quorum. After an error, try again from the start: a bookie that could
// not supply an entry gives a shorter answer the next time.
func (c *Client) Recover(ctx context.Context, claim *metaapi.Claim, ledger *metaapi.Ledger) (Recovered, error) {
	answers, verdict, err := c.fence(ctx, ledger)
	if err != nil {
		return Recovered{}, err
	}
	r := replication{client: c, claim: claim, ledger: ledger, length: verdict.Length}
	if verdict.Doubtful {
		if err := r.searchElsewhere(ctx); err != nil {
			return Recovered{}, err
		}
	}
	recovered := Recovered{Length: r.length, Doubtful: verdict.Doubtful}
	if r.length == 0 {
		return recovered, nil
	}

	var short []string
	for i, answer := range answers {
		if bookie := ledger.WriteSet[i].Bookie; answer.Fenced() && answer.Length == r.length {
			r.holders = append(r.holders, bookie)
		} else if answer.Fenced() {
			short = append(short, bookie)
		}
	}
	if err := r.reachQuorum(ctx, short); err != nil {
		return recovered, err
	}
	recovered.Holders = r.holders
	last, err := c.readFrom(ctx, r.holders, bookieapi.ReadRequest{Ledger: ledger.ID, First: r.length - 1, Limit: r.length})
	if err != nil {
		return recovered, err
	}
	recovered.Last = last[0]
	return recovered, nil
}

func (c *Client) fenceOne(ctx context.Context, ledger *metaapi.Ledger, member metaapi.Member) (*bookieapi.FenceAnswer, error) {
	return call(c, member.Bookie, func(api *bookieapi.BookieClient) (*bookieapi.FenceAnswer, error) {
		return api.Fence(ctx, fenceRequest(ledger, member))
	})
}

func fenceRequest(ledger *metaapi.Ledger, member metaapi.Member) *bookieapi.FenceRequest {
	return &bookieapi.FenceRequest{Bookie: member.Bookie, Run: member.Run, Ledger: ledger.ID, Buffered: ledger.Buffered}
}

// startFence fences one member, and calls done with its answer. It takes no
// goroutine, since a dead broker's ledgers are all recovered at once.
func (c *Client) startFence(ledger *metaapi.Ledger, member metaapi.Member, done func(quorum.Answer)) {
	addr, err := c.address(member.Bookie)
	if errors.Is(err, errForgotten) {
		done(quorum.Answer{Kind: quorum.Forgotten})
		return
	}
	var result bookieapi.BookieFenceResult
	c.others.Conn(addr).Go("fence", &bookieapi.BookieFenceArgs{Request: fenceRequest(ledger, member)}, &result, func(err error) {
		switch answer := result.Success; {
		case err != nil || answer == nil:
			done(quorum.Answer{Kind: quorum.Silent})
		case answer.Sure:
			done(quorum.Answer{Kind: quorum.Sure, Length: answer.Length})
		default:
			done(quorum.Answer{Kind: quorum.Unsure, Length: answer.Length})
		}
	})
}

// fence fences the write set, and returns once the answers decide the end.
func (c *Client) fence(ctx context.Context, ledger *metaapi.Ledger) ([]quorum.Answer, quorum.Verdict, error) {
	if err := ctx.Err(); err != nil {
		return nil, quorum.Verdict{}, err
	}
	type reply struct {
		member int
		answer quorum.Answer
	}
	replies := make(chan reply, len(ledger.WriteSet))
	for i, member := range ledger.WriteSet {
		c.startFence(ledger, *member, func(answer quorum.Answer) { replies <- reply{i, answer} })
	}

	answers := make([]quorum.Answer, len(ledger.WriteSet))
	timer := time.NewTimer(fenceTime)
	defer timer.Stop()
	for awaited, enough := len(answers), false; awaited > 0; awaited-- {
		select {
		case r := <-replies:
			answers[r.member] = r.answer
		case <-timer.C:
			awaited = 0
		case <-ctx.Done():
			awaited = 0
		}
		if _, decided := quorum.Decide(answers, int(ledger.Quorum)); decided && !enough {
			enough = true
			timer.Reset(briefChance)
		}
	}
	verdict, decided := quorum.Decide(answers, int(ledger.Quorum))
	if decided {
		return answers, verdict, nil
	}
	var silent []string
	for i, answer := range answers {
		if answer.Kind == quorum.Silent {
			addr, _ := c.address(ledger.WriteSet[i].Bookie)
			silent = append(silent, fmt.Sprintf("%s at %s", ledger.WriteSet[i].Bookie, addr))
		}
	}
	return nil, verdict, fmt.Errorf("waiting for bookie %s, which may hold acknowledged messages", strings.Join(silent, " or "))
}
