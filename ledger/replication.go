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

// A replication brings a recovered ledger to a quorum of bookies.
type replication struct {
	client *Client
	claim  *metaapi.Claim
	ledger *metaapi.Ledger
	// limit is the most that length may be.
	limit, length int64
	holders       []string
	faults        []string
	// unsupplied is an entry that a copy could not fetch from the holders, if there was one.
	unsupplied *int64
}

func (r *Recovery) newReplication(ledger *metaapi.Ledger, limit int64) *replication {
	return &replication{client: r.client, claim: r.claim, ledger: ledger, limit: limit}
}

// run has a quorum hold the ledger as far as a verdict on some answers says.
func (r *replication) run(ctx context.Context, answers []quorum.Answer, verdict quorum.Verdict) (Recovered, error) {
	r.length = min(verdict.Length, r.limit)
	if verdict.Doubtful {
		if err := r.searchElsewhere(ctx); err != nil {
			return Recovered{}, err
		}
	}
	if r.length == 0 {
		return Recovered{Doubtful: verdict.Doubtful}, nil
	}

	var short []string
	for i, answer := range answers {
		if bookie := r.ledger.WriteSet[i].Bookie; answer.Fenced() && answer.Length >= r.length {
			r.holders = append(r.holders, bookie)
		} else if answer.Fenced() {
			short = append(short, bookie)
		}
	}
	if err := r.reachQuorum(ctx, short); err != nil { //mutant:copy-before-close
		return Recovered{}, err
	}
	request := bookieapi.ReadRequest{Ledger: r.ledger.ID, First: r.length - 1, Limit: r.length}
	last, err := r.client.readFrom(ctx, r.holders, request)
	if err != nil {
		return Recovered{}, err
	}
	return Recovered{Length: r.length, Doubtful: verdict.Doubtful, Holders: r.holders, Last: last[0]}, nil
}

// suppliers returns the holders of a replication that has failed, each as what it is to count
// for without its answer. One whose disk cannot read the entry that was wanted has failed.
func (r *replication) suppliers(ctx context.Context) map[string]quorum.Kind {
	ctx, cancel := context.WithTimeout(ctx, r.client.speedup.Shorten(fenceTime))
	defer cancel()
	kinds := make(map[string]quorum.Kind)
	for _, holder := range r.holders {
		kinds[holder] = quorum.Silent
		if r.unsupplied == nil {
			continue
		}
		_, err := call(r.client, holder, func(api *bookieapi.BookieClient) ([][]byte, error) {
			return api.Read(ctx, &bookieapi.ReadRequest{
				Bookie: holder, Ledger: r.ledger.ID, First: *r.unsupplied, Limit: *r.unsupplied + 1,
			})
		})
		if refusal, ok := errors.AsType[*bookieapi.BookieError](err); ok && refusal.DiskFailed {
			kinds[holder] = quorum.Failed
		}
	}
	return kinds
}

func (r *replication) lacking() int { return int(r.ledger.Quorum) - len(r.holders) }

func (r *replication) member(bookie string) bool {
	return slices.ContainsFunc(r.ledger.WriteSet, func(m *metaapi.Member) bool { return m.Bookie == bookie })
}

// record enters a copy in the metadata before it is made or relied on, so that it cannot leak.
func (r *replication) record(ctx context.Context, bookie string) (stamp int64, err error) {
	return r.client.mirror.Propose(ctx, &metaapi.Command{AddCopy: &metaapi.AddCopy{Claim: r.claim, Ledger: r.ledger.ID, Bookie: bookie}})
}

// searchElsewhere looks outside the write set for more of a doubtful ledger.
// Metadata from a backup may show as open one that has since been closed and moved.
func (r *replication) searchElsewhere(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, r.client.speedup.Shorten(fenceTime))
	defer cancel()
	for _, n := range r.client.bookies() {
		if !n.Live || r.member(n.ID) {
			continue
		}
		answer, err := r.client.fenceOne(ctx, r.ledger, metaapi.Member{Bookie: n.ID, Run: n.Run})
		if err != nil {
			return errors.New(r.client.explain(n.ID, err))
		}
		if length := min(answer.Length, r.limit); length > r.length {
			if _, err := r.record(ctx, n.ID); err != nil {
				return err
			}
			r.length, r.holders = length, []string{n.ID}
		}
	}
	return nil
}

// reachQuorum copies to the short members of the write set, and then to as many
// spare bookies as it takes.
func (r *replication) reachQuorum(ctx context.Context, short []string) error {
	stamps := make(map[string]int64)
	for _, held := range r.ledger.Copies {
		if slices.Contains(short, held.Bookie) {
			stamps[held.Bookie] = held.Stamp
		}
	}
	if err := r.copyTo(ctx, stamps); err != nil || r.lacking() <= 0 {
		return err
	}
	for _, spare := range r.spares(short) {
		stamp, err := r.record(ctx, spare)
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
		case n.Draining || r.member(n.ID):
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
		refusal, _ := errors.AsType[*bookieapi.BookieError](result.err)
		switch {
		case !ok:
			return nil
		case result.err == nil:
			r.holders = append(r.holders, result.bookie)
		case refusal != nil && refusal.Code == bookieapi.Code_NO_SOURCE:
			r.unsupplied = &refusal.Entry
			noSource = errors.New(r.client.explain(result.bookie, result.err))
		default:
			r.faults = append(r.faults, r.client.explain(result.bookie, result.err))
		}
	}
	if r.lacking() <= 0 {
		return nil
	}
	return noSource
}
