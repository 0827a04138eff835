package machine

import (
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

func TestTwoCopiesOfABookiesDirectoryCannotShareARun(t *testing.T) {
	s := newScript(t)
	second := bookie("k1", 1)
	second.Address = "elsewhere:1"
	s.refused(register(second), metaapi.Code_REJECTED, "has begun run 1 at k1:1, from another copy")
	second.Run++
	s.do(register(second))
}
