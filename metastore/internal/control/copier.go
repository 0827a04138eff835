package control

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

const (
	// copyTime may cut a slow copy short. The next attempt goes on from there.
	copyTime    = 10 * time.Minute
	inquestTime = 10 * time.Second
)

// carryOut has a job's target copy its ledger. No data passes through the controller.
func (j *job) carryOut(ctx context.Context, pool *rpc.Pool) result {
	request := &bookieapi.CopyRequest{
		Bookie: j.bookie, Ledger: j.ledger, Stamp: machine.CopyOn(j.record, j.bookie).Stamp, Length: j.record.Extent.Length, Repair: true,
	}
	for _, n := range j.sources {
		request.Sources = append(request.Sources, &bookieapi.Source{Bookie: n.ID, Address: n.Address})
	}
	for _, r := range j.record.Lost {
		request.Lost = append(request.Lost, &bookieapi.Range{First: r.First, Limit: r.Limit})
	}
	call, cancel := context.WithTimeout(ctx, copyTime)
	defer cancel()
	err := bookieapi.NewBookieClient(pool.Conn(j.target.Address)).Copy(call, request)
	refusal, refused := errors.AsType[*bookieapi.BookieError](err)
	switch {
	case !refused:
		return result{err: err}
	case refusal.Code != bookieapi.Code_NO_SOURCE:
		return result{err: errors.New(refusal.Message)}
	}
	return verdict(j.record, refusal.Entry, j.inquire(ctx, pool, refusal.Entry))
}

// inquire asks every live bookie for an entry, and returns the errors by bookie.
func (j *job) inquire(ctx context.Context, pool *rpc.Pool, entry int64) map[string]error {
	ctx, cancel := context.WithTimeout(ctx, inquestTime)
	defer cancel()
	var (
		wg      sync.WaitGroup
		mu      sync.Mutex
		answers = make(map[string]error)
	)
	for _, n := range append(slices.Clip(j.sources), j.target) {
		wg.Go(func() {
			request := &bookieapi.ReadRequest{Bookie: n.ID, Ledger: j.ledger, First: entry, Limit: entry + 1}
			_, err := bookieapi.NewBookieClient(pool.Conn(n.Address)).Read(ctx, request)
			mu.Lock()
			defer mu.Unlock()
			answers[n.ID] = err
		})
	}
	wg.Wait()
	return answers
}

// verdict judges an entry that a target could not fetch. It is lost only if every
// live bookie and every recorded copy definitely lacks it, and then so are those
// up to the first that any of them may have.
func verdict(l *metaapi.Ledger, entry int64, answers map[string]error) result {
	var silent []string
	for _, c := range l.Copies {
		if _, asked := answers[c.Bookie]; !asked {
			silent = append(silent, c.Bookie)
		}
	}
	limit := l.Extent.Length
	for bookie, err := range answers {
		refusal, refused := errors.AsType[*bookieapi.BookieError](err)
		switch {
		case err == nil:
			return result{err: fmt.Errorf("it could not fetch entry %d, which bookie %s has", entry, bookie)}
		case !refused || refusal.Code != bookieapi.Code_DAMAGED && refusal.Code != bookieapi.Code_NO_ENTRY:
			silent = append(silent, bookie)
		case refusal.Code == bookieapi.Code_DAMAGED && refusal.Entry != 0:
			limit = min(limit, max(refusal.Entry, entry+1))
		}
	}
	switch known := func(r *metaapi.Range) bool { return r.First <= entry && entry < r.Limit }; {
	case len(silent) > 0:
		return result{blameless: true, err: fmt.Errorf("waiting for bookie %s, which may hold the only copy of entry %d", slices.Min(silent), entry)}
	case entry < 0 || entry >= limit || slices.ContainsFunc(l.Lost, known):
		return result{err: fmt.Errorf("it asks for entry %d, which is not one to be copied", entry)}
	}
	return result{lost: &metaapi.Range{First: entry, Limit: limit}}
}
