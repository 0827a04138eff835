package meta

import (
	"fmt"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// Shortage says why too few bookies take appends for a quorum, or returns "" if enough
// do. A bookie that is draining or leaving counts, since its open ledgers still work.
func (s *State) Shortage(quorum int32) string {
	var writable, down, readOnly int32
	var cause string
	for _, n := range s.Nodes(metaapi.Role_BOOKIE) {
		switch {
		case !n.Live:
			down++
		case n.ReadOnly != "":
			readOnly++
			cause = ReadOnlyCause(n)
		default:
			writable++
		}
	}
	if writable >= quorum {
		return ""
	}
	return fmt.Sprintf("a quorum needs %s, and the cluster has %d (%d down, %d read-only)%s",
		WritableBookies(int(quorum)), writable, down, readOnly, cause)
}

// WritableBookies spells a count of writable bookies.
func WritableBookies(count int) string {
	if count == 1 {
		return "1 writable bookie"
	}
	return fmt.Sprintf("%d writable bookies", count)
}

// ReadOnlyCause is what the report of a shortage adds about a bookie that is read-only.
func ReadOnlyCause(n *metaapi.Node) string {
	return fmt.Sprintf("; bookie %s is read-only: %s", n.Address, n.ReadOnly)
}
