package bookie

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
)

// copyBytes is how much a copy fetches and syncs at a time.
const copyBytes = 4 << 20

func (s service) Copy(ctx context.Context, req *bookieapi.CopyRequest) error {
	if req == nil {
		return noRequest()
	}
	if err := s.admit(req.Bookie); err != nil {
		return err
	}
	if req.Ledger <= 0 || req.Stamp < req.Ledger || req.Length < 0 {
		return refuse(bookieapi.Code_INVALID, "no copy has ledger %d, stamp %d and length %d", req.Ledger, req.Stamp, req.Length)
	}
	err := s.journal.Adopt(ctx, req.Ledger, req.Stamp)
	for err == nil {
		first, limit := s.journal.Lacks(req.Ledger, req.Length)
		if first == limit {
			return nil
		}
		var entries [][]byte
		if entries, err = s.fetch(ctx, req, first, limit); err != nil {
			return err
		}
		if err = s.journal.Store(ctx, req.Ledger, req.Stamp, first, entries); err == nil {
			s.metrics.copied.Add(float64(len(entries)))
		}
	}
	return refusal(err)
}

// fetch returns one or more entries from first on. A source that fails goes to
// the back of the request's list, so that a hung one is waited for only once.
func (s service) fetch(ctx context.Context, req *bookieapi.CopyRequest, first, limit int64) ([][]byte, error) {
	var failures []string
	for range len(req.Sources) {
		source := req.Sources[0]
		entries, err := bookieapi.NewBookieClient(s.pool.Conn(source.Address)).Read(ctx, &bookieapi.ReadRequest{
			Bookie: source.Bookie, Ledger: req.Ledger, First: first, Limit: limit, MaxBytes: copyBytes,
		})
		if ctx.Err() != nil {
			return nil, refusal(ctx.Err())
		}
		if err == nil && len(entries) > 0 && int64(len(entries)) <= limit-first {
			return entries, nil
		}
		if refused, ok := errors.AsType[*bookieapi.BookieError](err); ok {
			err = fmt.Errorf("%s: %s", source.Address, refused.Message)
		} else if err == nil {
			err = fmt.Errorf("%s sent %d entries", source.Address, len(entries))
		}
		failures = append(failures, err.Error())
		req.Sources = append(req.Sources[1:], source)
	}
	return nil, refuse(bookieapi.Code_NO_SOURCE, "none of %d sources supplied entry %d of ledger %d: %s",
		len(req.Sources), first, req.Ledger, strings.Join(failures, "; "))
}
