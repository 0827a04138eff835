package ledger

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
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

// A Recovery ends the ledgers that a partition's earlier owners left open. One goroutine uses it.
type Recovery struct {
	client *Client
	claim  *metaapi.Claim
	// waitingSince is when the members that are down were first all that held it up.
	waitingSince time.Time
}

// NewRecovery returns the recovery for one epoch of a partition.
func (c *Client) NewRecovery(claim *metaapi.Claim) *Recovery {
	return &Recovery{client: c, claim: claim}
}

// Recover makes one attempt to fence a recovering ledger, find its end and copy it to a quorum.
// The caller may know that no entry from limit on was acknowledged. After an error, try again
// from the start: a bookie that has found an entry damaged gives a shorter answer the next time.
func (r *Recovery) Recover(ctx context.Context, ledger *metaapi.Ledger, limit int64) (Recovered, error) {
	answers := r.client.fence(ctx, ledger, nil)
	verdict, err := r.decide(ledger, answers)
	if err = cmp.Or(ctx.Err(), err); err != nil {
		return Recovered{}, err
	}
	longest := r.newReplication(ledger, limit)
	recovered, err := longest.run(ctx, answers, verdict)
	if _, refused := errors.AsType[*metaapi.MetaError](err); err == nil || refused || verdict.Doubtful {
		return recovered, err
	}

	// If the other members end the ledger by themselves, the entries that could not be
	// had were never acknowledged, and it is as if their holders had not answered.
	if len(longest.holders) >= int(ledger.Quorum) {
		return Recovered{}, err
	}
	answers = r.client.fence(ctx, ledger, longest.suppliers(ctx))
	if verdict, decided := quorum.Decide(answers, int(ledger.Quorum)); decided && !verdict.Doubtful {
		return r.newReplication(ledger, limit).run(ctx, answers, verdict)
	}
	return Recovered{}, err
}

// decide returns the verdict on some answers, or says which members it waits for. It goes on
// without those that stay down or read-only, but only if enough of the others know of no loss.
func (r *Recovery) decide(ledger *metaapi.Ledger, answers []quorum.Answer) (quorum.Verdict, error) {
	if verdict, decided := quorum.Decide(answers, int(ledger.Quorum)); decided {
		r.waitingSince = time.Time{}
		return verdict, nil
	}
	var awaited []string
	answers = slices.Clone(answers)
	r.client.mirror.View(func(s *meta.State) {
		for i, answer := range answers {
			n := s.Node(ledger.WriteSet[i].Bookie)
			if n == nil || answer.Fenced() {
				continue
			}
			awaited = append(awaited, fmt.Sprintf("%s at %s", n.ID, n.Address))
			if (!n.Live || n.ReadOnly != "") && answer.Kind == quorum.Silent {
				answers[i].Kind = quorum.Overdue
			}
		}
	})
	advice := fmt.Sprintf("start it, or after %v (--recovery-wait) the partition goes on with a gap",
		r.client.recoveryWait)
	switch verdict, decided := quorum.Decide(answers, int(ledger.Quorum)); {
	case !decided:
		r.waitingSince, advice = time.Time{}, "bring it back, or forget it if it is gone for good"
	case r.waitingSince.IsZero():
		r.waitingSince = time.Now()
	case time.Since(r.waitingSince) >= r.client.recoveryWait:
		return verdict, nil
	}
	return quorum.Verdict{}, fmt.Errorf("waiting for bookie %s, which may hold acknowledged messages; %s",
		strings.Join(awaited, " or "), advice)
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
		case answer.Sure && answer.Crashed:
			done(quorum.Answer{Kind: quorum.Crashed, Length: answer.Length}) //mutant:crashed
		case answer.Sure:
			done(quorum.Answer{Kind: quorum.Sure, Length: answer.Length})
		default:
			done(quorum.Answer{Kind: quorum.Unsure, Length: answer.Length}) //mutant:unsure
		}
	})
}

// diskFailed reports whether a bookie has gone offline, or an empty disk has taken its place.
func (c *Client) diskFailed(bookie string) (failed bool) {
	c.mirror.View(func(s *meta.State) {
		if n := s.Node(bookie); n != nil && !n.Live {
			// An older bookie at the address may only have been given it, as after a restart of both.
			replaces := func(other *metaapi.Node) bool {
				return other.Live && other.Address == n.Address && other.Run == 1
			}
			failed = n.Offline != "" || slices.ContainsFunc(s.Nodes(metaapi.Role_BOOKIE), replaces)
		}
	})
	return failed
}

// fence fences the write set, and returns once the answers decide the end or no more are coming.
// The bookies in setAside are not asked, and count as the kind given there.
func (c *Client) fence(ctx context.Context, ledger *metaapi.Ledger, setAside map[string]quorum.Kind) []quorum.Answer {
	type reply struct {
		member int
		answer quorum.Answer
	}
	replies := make(chan reply, len(ledger.WriteSet))
	answers := make([]quorum.Answer, len(ledger.WriteSet))
	awaited := 0
	for i, member := range ledger.WriteSet {
		if kind, aside := setAside[member.Bookie]; aside || ctx.Err() != nil {
			answers[i].Kind = kind
			continue
		}
		if c.diskFailed(member.Bookie) {
			answers[i].Kind = quorum.Failed
		}
		awaited++
		c.startFence(ledger, *member, func(answer quorum.Answer) { replies <- reply{i, answer} })
	}

	timer := time.NewTimer(c.speedup.Shorten(fenceTime))
	defer timer.Stop()
	for enough := false; awaited > 0; awaited-- {
		select {
		case r := <-replies:
			if r.answer.Kind != quorum.Silent {
				answers[r.member] = r.answer
			}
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
	return answers
}
