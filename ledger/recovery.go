package ledger

import (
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

// Recover makes one attempt to fence a recovering ledger, find its end and copy
// it to a quorum. After an error, try again from the start: a bookie that could
// not supply an entry gives a shorter answer the next time.
func (c *Client) Recover(ctx context.Context, claim *metaapi.Claim, ledger *metaapi.Ledger) (Recovered, error) {
	answers, verdict, err := c.fence(ctx, ledger)
	recovered := Recovered{Length: verdict.Length, Doubtful: verdict.Doubtful}
	if err != nil || verdict.Length == 0 {
		return recovered, err
	}

	r := replication{client: c, claim: claim, ledger: ledger, length: verdict.Length}
	var short []string
	for i, answer := range answers {
		if bookie := ledger.WriteSet[i].Bookie; answer.Fenced() && answer.Length == verdict.Length {
			r.holders = append(r.holders, bookie)
		} else if answer.Fenced() {
			short = append(short, bookie)
		}
	}
	if err := r.reachQuorum(ctx, short); err != nil {
		return recovered, err
	}
	recovered.Holders = r.holders
	last, err := c.readFrom(ctx, r.holders, bookieapi.ReadRequest{Ledger: ledger.ID, First: verdict.Length - 1, Limit: verdict.Length})
	if err != nil {
		return recovered, err
	}
	recovered.Last = last[0]
	return recovered, nil
}

// fence fences the write set, and returns once the answers decide the end.
func (c *Client) fence(ctx context.Context, ledger *metaapi.Ledger) ([]quorum.Answer, quorum.Verdict, error) {
	type reply struct {
		member int
		answer *bookieapi.FenceAnswer
		err    error
	}
	fences := newFanOut[reply](ctx, fenceTime)
	defer fences.close()
	for i, member := range ledger.WriteSet {
		fences.start(func(ctx context.Context) reply {
			answer, err := call(c, member.Bookie, func(api *bookieapi.BookieClient) (*bookieapi.FenceAnswer, error) {
				return api.Fence(ctx, &bookieapi.FenceRequest{Bookie: member.Bookie, Run: member.Run, Ledger: ledger.ID})
			})
			return reply{i, answer, err}
		})
	}

	answers := make([]quorum.Answer, len(ledger.WriteSet))
	var enough <-chan time.Time
	for range answers {
		r, ok := fences.next(enough)
		if !ok {
			break
		}
		switch {
		case errors.Is(r.err, errForgotten):
			answers[r.member].Kind = quorum.Forgotten
		case r.err == nil && r.answer.Sure:
			answers[r.member] = quorum.Answer{Kind: quorum.Sure, Length: r.answer.Length}
		case r.err == nil:
			answers[r.member] = quorum.Answer{Kind: quorum.Unsure, Length: r.answer.Length}
		}
		if _, decided := quorum.Decide(answers, int(ledger.Quorum)); decided && enough == nil {
			enough = time.After(briefChance)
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

// A replication brings a recovered ledger to a quorum of bookies.
type replication struct {
	client  *Client
	claim   *metaapi.Claim
	ledger  *metaapi.Ledger
	length  int64
	holders []string
	faults  []string
}

func (r *replication) lacking() int { return int(r.ledger.Quorum) - len(r.holders) }

// reachQuorum copies to the short members of the write set, and then to as many
// spare bookies as it takes.
func (r *replication) reachQuorum(ctx context.Context, short []string) error {
	stamps := make(map[string]int64)
	for _, bookie := range short {
		stamps[bookie] = r.ledger.ID
	}
	if err := r.copyTo(ctx, stamps); err != nil || r.lacking() <= 0 {
		return err
	}
	for _, spare := range r.spares(short) {
		// The copy is recorded first, so that it cannot leak.
		stamp, err := r.client.mirror.Propose(ctx, &metaapi.Command{
			AddCopy: &metaapi.AddCopy{Claim: r.claim, Ledger: r.ledger.ID, Bookie: spare},
		})
		if err == nil {
			err = r.copyTo(ctx, map[string]int64{spare: stamp})
		}
		if err != nil || r.lacking() <= 0 {
			return err
		}
	}
	return fmt.Errorf("waiting for %d more writable bookies to hold ledger %d%s",
		r.lacking(), r.ledger.ID, strings.Join(append([]string{""}, r.faults...), "; "))
}

// spares lists the other bookies to try. Those being drained come last, with
// members of the write set that missed their brief chance and so may be hung.
func (r *replication) spares(tried []string) []string {
	var others, last []string
	for _, n := range r.client.bookies() {
		switch {
		case !n.Live || slices.Contains(r.holders, n.ID) || slices.Contains(tried, n.ID):
		case n.Draining || slices.ContainsFunc(r.ledger.WriteSet, func(m *metaapi.Member) bool { return m.Bookie == n.ID }):
			last = append(last, n.ID)
		default:
			others = append(others, n.ID)
		}
	}
	return append(others, last...)
}

// copyTo has bookies fetch the ledger from its holders, and adds those that do.
// It fails only if the holders cannot supply the ledger, since then no other
// target would do better.
func (r *replication) copyTo(ctx context.Context, stamps map[string]int64) error {
	var sources []*bookieapi.Source
	r.client.mirror.View(func(s *meta.State) {
		for _, holder := range r.holders {
			if n := s.Node(holder); n != nil {
				sources = append(sources, &bookieapi.Source{Bookie: n.ID, Address: n.Address})
			}
		}
	})
	type reply struct {
		bookie string
		err    error
	}
	copies := newFanOut[reply](ctx, copyTime)
	defer copies.close()
	for bookie, stamp := range stamps {
		copies.start(func(ctx context.Context) reply {
			_, err := call(r.client, bookie, func(api *bookieapi.BookieClient) (struct{}, error) {
				return struct{}{}, api.Copy(ctx, &bookieapi.CopyRequest{
					Bookie: bookie, Ledger: r.ledger.ID, Stamp: stamp, Length: r.length, Sources: sources,
				})
			})
			return reply{bookie, err}
		})
	}

	var noSource error
	var enough <-chan time.Time
	for range stamps {
		if r.lacking() <= 0 && enough == nil {
			enough = time.After(briefChance)
		}
		result, ok := copies.next(enough)
		switch {
		case !ok:
			return nil
		case result.err == nil:
			r.holders = append(r.holders, result.bookie)
		case refused(result.err, bookieapi.Code_NO_SOURCE):
			noSource = errors.New(explain(result.bookie, result.err))
		default:
			r.faults = append(r.faults, explain(result.bookie, result.err))
		}
	}
	if r.lacking() <= 0 {
		return nil
	}
	return noSource
}
