package bookie

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/quire-mq/quire/bookie/internal/journal"
	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
)

// listedLedgers bounds the answer of one ListLedgers.
const listedLedgers = 64 << 10

// service answers the calls of bookie.thrift.
type service struct{ *Server }

func refuse(code bookieapi.Code, format string, args ...any) *bookieapi.BookieError {
	return &bookieapi.BookieError{Code: code, Message: fmt.Sprintf(format, args...)}
}

func noRequest() error { return refuse(bookieapi.Code_INVALID, "the call has no request") }

// refusal puts an error of the journal in the protocol's terms.
func refusal(err error) *bookieapi.BookieError {
	if refused, ok := errors.AsType[*bookieapi.BookieError](err); ok {
		return refused
	}
	if damage, ok := errors.AsType[*journal.DamageError](err); ok {
		return &bookieapi.BookieError{Code: bookieapi.Code_DAMAGED, Message: err.Error(), Entry: damage.Next}
	}
	code := bookieapi.Code_UNAVAILABLE
	switch {
	case errors.Is(err, journal.ErrFenced):
		code = bookieapi.Code_FENCED
	case errors.Is(err, journal.ErrOutOfOrder):
		code = bookieapi.Code_OUT_OF_ORDER
	case errors.Is(err, journal.ErrBelowFloor):
		code = bookieapi.Code_BELOW_FLOOR
	case errors.Is(err, journal.ErrReadOnly):
		code = bookieapi.Code_READ_ONLY
	case errors.Is(err, journal.ErrNoEntry):
		code = bookieapi.Code_NO_ENTRY
	case errors.Is(err, journal.ErrInvalid):
		code = bookieapi.Code_INVALID
	}
	return refuse(code, "%v", err)
}

// admit refuses a call that is for another disk, or that comes before the run or after its disk is given up.
func (s service) admit(bookie string) error {
	if bookie != s.id {
		return refuse(bookieapi.Code_WRONG_BOOKIE, "%s is bookie %s, not %.64q", s.addr, s.id, bookie)
	}
	if s.run.Load() == 0 {
		// This may be the bookie's own probe for a duplicate, which does not show that others reach it.
		return refusal(errJoining)
	}
	if !s.reached.Load() {
		s.reached.Store(true)
	}
	if err := s.offline(); err != nil {
		return refusal(err)
	}
	return nil
}

func (s service) Append(ctx context.Context, req *bookieapi.AppendRequest) ([]*bookieapi.Refusal, error) {
	if req == nil {
		return nil, noRequest()
	}
	if err := s.admit(req.Bookie); err != nil {
		return nil, err
	}
	if run := s.run.Load(); req.Run != run {
		return nil, refuse(bookieapi.Code_WRONG_RUN, "the bookie is in run %d, not %d", run, req.Run)
	}
	entries := make([]journal.Entry, len(req.Entries))
	for i, e := range req.Entries {
		entries[i] = journal.Entry{Ledger: e.Ledger, ID: e.ID, Data: e.Data, SyncWithin: time.Duration(e.SyncWithinMs) * time.Millisecond}
	}
	commit, refused, err := s.journal.Append(ctx, entries)
	rpcserver.Release(ctx)
	if err == nil {
		err = commit.Wait(ctx) //mutant:sync-before-confirm
	}
	if err != nil {
		return nil, refusal(err)
	}
	s.metrics.appended.Add(float64(len(entries) - len(refused)))
	refusals := make([]*bookieapi.Refusal, len(refused))
	for i, r := range refused {
		refusals[i] = &bookieapi.Refusal{Entry: int32(r.Index), Error: refusal(r.Err)}
	}
	return refusals, nil
}

func (s service) Fence(ctx context.Context, req *bookieapi.FenceRequest) (*bookieapi.FenceAnswer, error) {
	if req == nil {
		return nil, noRequest()
	}
	if err := s.admit(req.Bookie); err != nil {
		return nil, err
	}
	earlier := s.journal.Fence(req.Ledger) //mutant:fence
	rpcserver.Release(ctx)
	// Appends that failed were not confirmed, so the answer holds without them.
	// Buffered ones were, and the answer must not count any that are not synced.
	if err := earlier.Wait(ctx); err != nil && (!errors.Is(err, journal.ErrReadOnly) || req.Buffered && s.journal.Unsynced() > 0) {
		return nil, refusal(err)
	}
	length, sure := s.journal.Length(req.Ledger, req.Run)
	return &bookieapi.FenceAnswer{
		Length:  length,
		Sure:    sure && (!req.Buffered || s.journal.KeptBuffered(req.Run)),
		Crashed: s.journal.CrashedSince(req.Run),
	}, nil
}

func (s service) Probe(_ context.Context, bookie string, ledgers []int64) ([]int64, error) {
	if err := s.admit(bookie); err != nil {
		return nil, err
	}
	return s.journal.Fenced(ledgers), nil
}

func (s service) Read(_ context.Context, req *bookieapi.ReadRequest) ([][]byte, error) {
	if req == nil {
		return nil, noRequest()
	}
	if err := s.admit(req.Bookie); err != nil {
		return nil, err
	}
	entries, err := s.journal.Read(req.Ledger, req.First, req.Limit, int(req.MaxBytes))
	if err != nil {
		refused := refusal(err)
		refused.DiskFailed = refused.Code == bookieapi.Code_UNAVAILABLE && !disk.IsExhausted(err)
		s.metrics.failedRead(refused.Code)
		return nil, refused
	}
	s.metrics.readBytes.Add(float64(size(entries)))
	return entries, nil
}

func (s service) ListLedgers(_ context.Context, bookie string, era, after int64) ([]int64, error) {
	if err := s.admit(bookie); err != nil {
		return nil, err
	}
	// A journal that cannot save the era says so itself, and keeps to it all the same.
	_ = s.journal.EnterEra(era)
	ids := slices.DeleteFunc(s.journal.Ledgers(), func(id int64) bool { return id <= after || meta.Era(id) >= era })
	return ids[:min(len(ids), listedLedgers)], nil
}
