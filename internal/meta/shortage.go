package meta

import (
	"fmt"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// Shortage says why too few bookies take appends for a quorum, or returns "" if enough
// do. A bookie that is draining or leaving counts, since its open ledgers still work.
func (s *State) Shortage(quorum int32) string {
	var writable, down, readOnly int32
	for _, n := range s.Nodes(metaapi.Role_BOOKIE) {
		switch {
		case !n.Live:
			down++
		case n.ReadOnly != "":
			readOnly++
		default:
			writable++
		}
	}
	if writable >= quorum {
		return ""
	}
	return fmt.Sprintf("a quorum needs %d writable bookies, and the cluster has %d (%d down, %d read-only)",
		quorum, writable, down, readOnly)
}
