package api

import (
	"context"
	"slices"
	"sync"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// tellBookies has every live bookie keep the hash of a revoked token, so that no restore undoes
// the revocation. It fails only if all of them do; the controller catches up those that missed it.
func (h *Handler) tellBookies(ctx context.Context, hash string) error {
	ctx, cancel := context.WithTimeout(ctx, commandTime)
	defer cancel()
	var bookies []*metaapi.Node
	h.Mirror.View(func(s *meta.State) { bookies = s.Nodes(metaapi.Role_BOOKIE) })
	bookies = slices.DeleteFunc(bookies, func(n *metaapi.Node) bool { return !n.Live || !meta.KeepsRevoked(n) })
	errs := make([]error, len(bookies))
	var calls sync.WaitGroup
	for i, n := range bookies {
		calls.Go(func() {
			errs[i] = bookieapi.NewBookieClient(h.Peers.Conn(n.Address)).KeepRevoked(ctx, n.ID, []string{hash})
		})
	}
	calls.Wait()
	if len(errs) == 0 || slices.Contains(errs, nil) {
		return nil
	}
	return errs[0]
}
