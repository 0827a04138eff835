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

// maxListedLedgers bounds the answer of one ListLedgers.
const maxListedLedgers = 64 << 10

// service answers the calls of bookie.thrift.
type service struct{ *Server }

func (s service) Append(ctx context.Context, req *bookieapi.AppendRequest) ([]*bookieapi.Refusal, error) {
	if err := checkRequest(s, req); err != nil {
		return nil, err
	}
	if run := s.member.run.Load(); req.Run != run {
		return nil, refuse(bookieapi.Code_WRONG_RUN, "the bookie is in run %d, not %d", run, req.Run)
	}
	entries := make([]journal.Entry, len(req.Entries))
	for i, e := range req.Entries {
		syncWithin := time.Duration(e.SyncWithinMs) * time.Millisecond
		entries[i] = journal.Entry{Ledger: e.Ledger, ID: e.ID, Data: e.Data, SyncWithin: syncWithin}
	}
	completion, refused, err := s.journal.Append(ctx, entries)
	rpcserver.AllowNextRequest(ctx) // The entries are copied and in order, so the connection's next call may begin.
	if err == nil {
		err = completion.Wait(ctx) //mutant:sync-before-confirm
	}
	if err != nil {
		return nil, toBookieError(err)
	}
	s.metrics.appended.Add(float64(len(entries) - len(refused)))
	refusals := make([]*bookieapi.Refusal, len(refused))
	for i, r := range refused {
		refusals[i] = &bookieapi.Refusal{Index: int32(r.Index), Error: toBookieError(r.Err)}
	}
	return refusals, nil
}

func (s service) Fence(ctx context.Context, req *bookieapi.FenceRequest) (*bookieapi.FenceAnswer, error) {
	if err := checkRequest(s, req); err != nil {
		return nil, err
	}
	earlier := s.journal.Fence(req.Ledger) //mutant:fence
	rpcserver.AllowNextRequest(ctx)
	// A read-only journal can still answer, since the appends that it failed were never confirmed. But buffered entries
	// were confirmed, and the answer must not count any that are not synced.
	err := earlier.Wait(ctx)
	if err != nil && (!errors.Is(err, journal.ErrReadOnly) || req.Buffered && s.journal.Unsynced() > 0) {
		return nil, toBookieError(err)
	}
	length, sure := s.journal.Length(req.Ledger, req.Run)
	history := s.journal.History()
	return &bookieapi.FenceAnswer{
		Length:  length,
		Sure:    sure && (!req.Buffered || history.KeptBuffered(req.Run)),
		Crashed: history.CrashedSince(req.Run),
	}, nil
}

func (s service) Probe(_ context.Context, bookie string, ledgers []int64) ([]int64, error) {
	if err := s.checkServing(bookie); err != nil {
		return nil, err
	}
	return s.journal.Fenced(ledgers), nil
}

func (s service) Read(ctx context.Context, req *bookieapi.ReadRequest) ([][]byte, error) {
	if err := checkRequest(s, req); err != nil {
		return nil, err
	}
	reserve := func(bytes int) error { return rpcserver.ReserveReply(ctx, bytes) }
	entries, err := s.journal.ReadReserving(req.Ledger, req.First, req.Limit, int(req.MaxBytes), reserve)
	if errors.Is(err, context.Canceled) {
		return nil, toBookieError(err)
	} else if err != nil {
		refused := toBookieError(err)
		refused.DiskFailed = refused.Code == bookieapi.Code_UNAVAILABLE && !disk.IsExhausted(err)
		s.metrics.countFailedRead(refused.Code)
		return nil, refused
	}
	s.metrics.readBytes.Add(float64(totalSize(entries)))
	return entries, nil
}

func (s service) ListLedgers(_ context.Context, bookie string, era, after int64) ([]int64, error) {
	if err := s.checkServing(bookie); err != nil {
		return nil, err
	}
	_ = s.journal.Runs.EnterEra(era) // The journal logs a failure, and enforces the era all the same.
	ids := slices.DeleteFunc(s.journal.Ledgers(), func(id int64) bool { return id <= after || meta.Era(id) >= era })
	return ids[:min(len(ids), maxListedLedgers)], nil
}

// checkRequest is checkServing for a call whose argument is a struct, which a caller may have left out.
func checkRequest[T any, R interface {
	*T
	GetBookie() string
}](s service, req R) error {
	if req == nil {
		return refuse(bookieapi.Code_INVALID, "the call has no request")
	}
	return s.checkServing(req.GetBookie())
}

// checkServing refuses a call that is meant for another bookie, comes before the run has begun, or finds the bookie
// offline.
func (s service) checkServing(bookie string) error {
	if bookie != s.id {
		return refuse(bookieapi.Code_WRONG_BOOKIE, "%s is bookie %s, not %.64q", s.addr, s.id, bookie)
	}
	if s.member.run.Load() == 0 {
		// reached stays unset: this may be the call that a joining bookie makes to its address to find a duplicate.
		return toBookieError(errJoining)
	}
	if !s.member.reached.Load() {
		s.member.reached.Store(true)
	}
	if err := s.offline(); err != nil {
		return toBookieError(err)
	}
	return nil
}

// journalCodes has the protocol's code for each refusal of the journal. No error matches more than one.
var journalCodes = map[error]bookieapi.Code{
	journal.ErrFenced:     bookieapi.Code_FENCED,
	journal.ErrOutOfOrder: bookieapi.Code_OUT_OF_ORDER,
	journal.ErrBelowFloor: bookieapi.Code_BELOW_FLOOR,
	journal.ErrReadOnly:   bookieapi.Code_READ_ONLY,
	journal.ErrNoEntry:    bookieapi.Code_NO_ENTRY,
	journal.ErrInvalid:    bookieapi.Code_INVALID,
}

func toBookieError(err error) *bookieapi.BookieError {
	if refused, ok := errors.AsType[*bookieapi.BookieError](err); ok {
		return refused
	}
	if damage, ok := errors.AsType[*journal.DamageError](err); ok {
		return &bookieapi.BookieError{Code: bookieapi.Code_DAMAGED, Message: err.Error(), Entry: damage.Next}
	}
	for refusal, code := range journalCodes {
		if errors.Is(err, refusal) {
			return refuse(code, "%v", err)
		}
	}
	return refuse(bookieapi.Code_UNAVAILABLE, "%v", err)
}

func refuse(code bookieapi.Code, format string, args ...any) *bookieapi.BookieError {
	return &bookieapi.BookieError{Code: code, Message: fmt.Sprintf(format, args...)}
}
