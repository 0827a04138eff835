package dispatch

import (
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

func TestAGapThatAnEarlierBoardPassedOverCountsAsNoMessages(t *testing.T) {
	const restored = 1 << 50
	r := Progress{ahead: []*metaapi.Span{{First: 5, Limit: 7}, {First: 8, Limit: restored + 3}}}
	gaps := []meta.Gap{{First: 10, Next: restored}, {First: restored + 20, Next: 2 * restored}}
	if got := r.Ahead(gaps); got != 7 {
		t.Errorf("%d messages are ahead, want 7", got)
	}
}
