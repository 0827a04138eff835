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
	// stragglerWait is how long recovery waits for bookies that it can do without. Each one that answers in that time
	// is one copy less to repair.
	stragglerWait = 50 * time.Millisecond
	fenceTimeout  = 5 * time.Second
	// copyTimeout may cut a long copy short. The next attempt goes on from where it stopped.
	copyTimeout = 10 * time.Second
)

// A Recovery ends the ledgers that a partition's earlier owners left open. One goroutine uses it.
type Recovery struct {
	client *Client
	claim  *metaapi.Claim
	// waitingSince is when the recovery wait began. It is zero unless every awaited member is down.
	waitingSince time.Time
}

// NewRecovery returns the recovery for one epoch of a partition.
func (c *Client) NewRecovery(claim *metaapi.Claim) *Recovery {
	return &Recovery{client: c, claim: claim}
}

// Recovered is what a ledger is to be closed with.
type Recovered struct {
	Length int64
	// Doubtful means that there may have been acknowledged entries past Length.
	Doubtful bool
	// Holders are the bookies that hold all Length entries: a quorum or more.
	Holders []string
	// Last is the last entry, if there is one.
	Last []byte
}

// Recover makes one attempt to fence a recovering ledger, find its end and copy it to a quorum. It ends the ledger no
// later than limit, for a caller that knows that no entry from there on was acknowledged.
//
// After an error, call it again. A bookie that has found an entry damaged gives a shorter answer the next time.
func (r *Recovery) Recover(ctx context.Context, ledger *metaapi.Ledger, limit int64) (Recovered, error) {
	answers := r.client.fence(ctx, ledger, nil)
	verdict, err := r.decide(ledger, answers)
	if err = cmp.Or(ctx.Err(), err); err != nil {
		return Recovered{}, err
	}
	longest := r.newReplication(ledger, limit)
	recovered, err := longest.run(ctx, answers, verdict)
	_, refused := errors.AsType[*metaapi.MetaError](err)
	if err == nil || refused || verdict.Doubtful || longest.missingCopies() <= 0 {
		return recovered, err
	}

	// The longest copy could not be brought to a quorum. If the other members' answers are enough to end the ledger,
	// its extra entries were never acknowledged, and its holders can be treated as if they had not answered.
	answers = r.client.fence(ctx, ledger, longest.excludeHolders(ctx))
	if verdict, decided := quorum.Decide(answers, int(ledger.Quorum)); decided && !verdict.Doubtful {
		return r.newReplication(ledger, limit).run(ctx, answers, verdict)
	}
	return Recovered{}, err
}

// fence fences the write set, and returns once the answers decide the end or no more are coming. The bookies in
// excluded are not asked, and count as the kind given there.
func (c *Client) fence(ctx context.Context, ledger *metaapi.Ledger, excluded map[string]quorum.Kind) []quorum.Answer {
	type memberAnswer struct {
		member int
		answer quorum.Answer
	}
	replies := make(chan memberAnswer, len(ledger.WriteSet))
	answers := make([]quorum.Answer, len(ledger.WriteSet))
	asked := 0
	for i, member := range ledger.WriteSet {
		if kind, ok := excluded[member.Bookie]; ok || ctx.Err() != nil {
			answers[i].Kind = kind
			continue
		}
		if c.diskFailed(member.Bookie) {
			answers[i].Kind = quorum.Failed
		}
		asked++
		c.startFence(ledger, *member, func(answer quorum.Answer) { replies <- memberAnswer{i, answer} })
	}

	timer := time.NewTimer(c.speedup.ShortenInTests(fenceTimeout))
	defer timer.Stop()
	enough := false
	for range asked {
		select {
		case r := <-replies:
			if r.answer.Kind != quorum.Silent {
				answers[r.member] = r.answer
			}
		case <-timer.C:
			return answers
		case <-ctx.Done():
			return answers
		}
		if _, decided := quorum.Decide(answers, int(ledger.Quorum)); decided && !enough {
			enough = true
			timer.Reset(stragglerWait)
		}
	}
	return answers
}

// startFence fences one member, and calls done with its answer. It starts no goroutine, since all the ledgers of a
// dead broker are recovered at once.
func (c *Client) startFence(ledger *metaapi.Ledger, member metaapi.Member, done func(quorum.Answer)) {
	n := c.node(member.Bookie)
	if n == nil {
		done(quorum.Answer{Kind: quorum.Forgotten})
		return
	}
	args := &bookieapi.BookieFenceArgs{Request: fenceRequest(ledger, member)}
	var result bookieapi.BookieFenceResult
	c.otherConns.Conn(n.Address).Go("fence", args, &result, func(err error) {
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

func fenceRequest(ledger *metaapi.Ledger, member metaapi.Member) *bookieapi.FenceRequest {
	return &bookieapi.FenceRequest{Bookie: member.Bookie, Run: member.Run, Ledger: ledger.ID, Buffered: ledger.Buffered}
}

// diskFailed reports whether a bookie has taken its disk offline, or a bookie with an empty disk has replaced it.
func (c *Client) diskFailed(bookie string) (failed bool) {
	c.mirror.View(func(s *meta.State) {
		if n := s.Node(bookie); n != nil && !n.Live {
			// Only a first run counts. An older bookie may just have been given the address, after both restarted.
			replaces := func(other *metaapi.Node) bool {
				return other.Live && other.Address == n.Address && other.Run == 1
			}
			failed = n.Offline != "" || slices.ContainsFunc(s.Nodes(metaapi.Role_BOOKIE), replaces)
		}
	})
	return failed
}

// decide returns the verdict on some answers, or an error that names the members it waits for. After the recovery wait,
// if there is one, it goes on without members that are down or read-only, provided that enough others know of no loss.
func (r *Recovery) decide(ledger *metaapi.Ledger, answers []quorum.Answer) (quorum.Verdict, error) {
	if verdict, decided := quorum.Decide(answers, int(ledger.Quorum)); decided {
		r.waitingSince = time.Time{}
		return verdict, nil
	}
	var awaited []string
	afterWait := slices.Clone(answers)
	r.client.mirror.View(func(s *meta.State) {
		for i, answer := range answers {
			n := s.Node(ledger.WriteSet[i].Bookie)
			if n == nil || answer.Fenced() {
				continue
			}
			awaited = append(awaited, fmt.Sprintf("%s at %s", n.ID, n.Address))
			if (!n.Live || n.ReadOnly != "") && answer.Kind == quorum.Silent {
				afterWait[i].Kind = quorum.Overdue
			}
		}
	})
	wait := r.client.recoveryWait
	advice := fmt.Sprintf("start it, or after %v (--recovery-wait) the partition goes on with a gap", wait)
	switch verdict, decided := quorum.Decide(afterWait, int(ledger.Quorum)); {
	case !decided || wait == 0:
		r.waitingSince = time.Time{}
		advice = "bring it back, or forget it if it is gone for good"
	case r.waitingSince.IsZero():
		r.waitingSince = time.Now()
	case time.Since(r.waitingSince) >= wait:
		return verdict, nil
	}
	return quorum.Verdict{}, fmt.Errorf("waiting for bookie %s, which may hold acknowledged messages; %s",
		strings.Join(awaited, " or "), advice)
}

// A replication is one attempt to copy a fenced ledger, up to its end, until a quorum of bookies holds it.
type replication struct {
	*Recovery
	ledger *metaapi.Ledger
	// length is the ledger's end, which is at most limit. Each of holders has that many entries.
	limit, length int64
	holders       []string
	// failures describes the copies that failed through a fault of their target.
	failures []string
	// unfetched is an entry that a target could not fetch from the holders, if there was one.
	unfetched *int64
}

func (r *Recovery) newReplication(ledger *metaapi.Ledger, limit int64) *replication {
	return &replication{Recovery: r, ledger: ledger, limit: limit}
}

func (r *replication) run(ctx context.Context, answers []quorum.Answer, verdict quorum.Verdict) (Recovered, error) {
	r.length = min(verdict.Length, r.limit)
	if verdict.Doubtful {
		if err := r.searchOtherBookies(ctx); err != nil {
			return Recovered{}, err
		}
	}
	if r.length == 0 {
		return Recovered{Doubtful: verdict.Doubtful}, nil
	}

	var short []string
	for i, member := range r.ledger.WriteSet {
		switch {
		case !answers[i].Fenced():
		case answers[i].Length >= r.length:
			r.holders = append(r.holders, member.Bookie)
		default:
			short = append(short, member.Bookie)
		}
	}
	if err := r.reachQuorum(ctx, short); err != nil { //mutant:copy-before-close
		return Recovered{}, err
	}
	request := bookieapi.ReadRequest{Ledger: r.ledger.ID, First: r.length - 1, Limit: r.length}
	last, err := r.client.readFromAny(ctx, r.holders, request)
	if err != nil {
		return Recovered{}, err
	}
	return Recovered{Length: r.length, Doubtful: verdict.Doubtful, Holders: r.holders, Last: last[0]}, nil
}

// searchOtherBookies looks outside the write set for a longer copy of a doubtful ledger. Metadata from a backup may
// show a ledger as open that has since been closed and moved.
func (r *replication) searchOtherBookies(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, r.client.speedup.ShortenInTests(fenceTimeout))
	defer cancel()
	for _, n := range r.client.bookies() {
		if !n.Live || r.inWriteSet(n.ID) {
			continue
		}
		answer, err := r.client.api(n.ID).Fence(ctx, fenceRequest(r.ledger, metaapi.Member{Bookie: n.ID, Run: n.Run}))
		if err != nil {
			return errors.New(r.client.explain(n.ID, err))
		}
		if length := min(answer.Length, r.limit); length > r.length {
			if _, err := r.recordCopy(ctx, n.ID); err != nil {
				return err
			}
			r.length, r.holders = length, []string{n.ID}
		}
	}
	return nil
}

// reachQuorum copies to the members whose copies are short, and then to as many spare bookies as it takes.
func (r *replication) reachQuorum(ctx context.Context, short []string) error {
	stamps := make(map[string]int64)
	for _, held := range r.ledger.Copies {
		if slices.Contains(short, held.Bookie) {
			stamps[held.Bookie] = held.Stamp
		}
	}
	if err := r.copyTo(ctx, stamps); err != nil || r.missingCopies() <= 0 {
		return err
	}
	for _, spare := range r.spares(short) {
		stamp, err := r.recordCopy(ctx, spare)
		if err == nil {
			err = r.copyTo(ctx, map[string]int64{spare: stamp})
		}
		if err != nil || r.missingCopies() <= 0 {
			return err
		}
	}
	waiting := fmt.Sprintf("waiting for %d more writable bookies to hold ledger %d", r.missingCopies(), r.ledger.ID)
	return errors.New(strings.Join(append([]string{waiting}, r.failures...), "; "))
}

// spares lists the other bookies to copy to. Last come those being drained, and members of the write set that did not
// answer the fence in time and so may be hung.
func (r *replication) spares(tried []string) []string {
	var first, last []string
	for _, n := range r.client.bookies() {
		switch {
		case !n.Live || slices.Contains(r.holders, n.ID) || slices.Contains(tried, n.ID):
		case n.Draining || r.inWriteSet(n.ID):
			last = append(last, n.ID)
		default:
			first = append(first, n.ID)
		}
	}
	return append(first, last...)
}

// recordCopy enters a copy in the metadata before it is made or relied on, so that it cannot leak.
func (r *replication) recordCopy(ctx context.Context, bookie string) (stamp int64, err error) {
	add := &metaapi.AddCopy{Claim: r.claim, Ledger: r.ledger.ID, Bookie: bookie}
	return r.client.mirror.Propose(ctx, &metaapi.Command{AddCopy: add})
}

// copyTo asks each bookie in stamps to fetch the ledger from the holders, and adds those that do to the holders. It
// fails only if the holders cannot supply the ledger, since then no other target would do better.
func (r *replication) copyTo(ctx context.Context, stamps map[string]int64) error {
	var sources []*bookieapi.Source
	for _, holder := range r.holders {
		if n := r.client.node(holder); n != nil {
			sources = append(sources, &bookieapi.Source{Bookie: n.ID, Address: n.Address})
		}
	}
	copies := newFanOut[struct{}](ctx, copyTimeout)
	defer copies.close()
	for bookie, stamp := range stamps {
		copies.start(bookie, func(ctx context.Context) (struct{}, error) {
			return struct{}{}, r.client.api(bookie).Copy(ctx, &bookieapi.CopyRequest{
				Bookie: bookie, Ledger: r.ledger.ID, Stamp: stamp, Length: r.length, Sources: sources,
			})
		})
	}

	var noSource error
	var giveUp <-chan time.Time
	for range stamps {
		if r.missingCopies() <= 0 && giveUp == nil {
			giveUp = time.After(stragglerWait)
		}
		switch result, ok := copies.next(giveUp); {
		case !ok:
			return nil
		case result.err == nil:
			r.holders = append(r.holders, result.bookie)
		case refusedWith(result.err, bookieapi.Code_NO_SOURCE):
			r.unfetched = &refusalOf(result.err).Entry
			noSource = errors.New(r.client.explain(result.bookie, result.err))
		default:
			r.failures = append(r.failures, r.client.explain(result.bookie, result.err))
		}
	}
	if r.missingCopies() <= 0 {
		return nil
	}
	return noSource
}

// excludeHolders says what each holder of a failed replication counts as, in place of its answer: Failed if its disk
// gives an error for the entry that could not be fetched, and otherwise Silent.
func (r *replication) excludeHolders(ctx context.Context) map[string]quorum.Kind {
	ctx, cancel := context.WithTimeout(ctx, r.client.speedup.ShortenInTests(fenceTimeout))
	defer cancel()
	kinds := make(map[string]quorum.Kind)
	for _, holder := range r.holders {
		kinds[holder] = quorum.Silent
		if id := r.unfetched; id != nil {
			request := &bookieapi.ReadRequest{Bookie: holder, Ledger: r.ledger.ID, First: *id, Limit: *id + 1}
			_, err := r.client.api(holder).Read(ctx, request)
			if refusal := refusalOf(err); refusal != nil && refusal.DiskFailed {
				kinds[holder] = quorum.Failed
			}
		}
	}
	return kinds
}

func (r *replication) missingCopies() int { return int(r.ledger.Quorum) - len(r.holders) }

func (r *replication) inWriteSet(bookie string) bool {
	return slices.ContainsFunc(r.ledger.WriteSet, func(m *metaapi.Member) bool { return m.Bookie == bookie })
}
