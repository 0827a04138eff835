package cli

import (
	"fmt"
	"testing"

	"github.com/quire-mq/quire/client"
)

func TestFailedProduceSaysWhatIsKnownAndWhatIsNot(t *testing.T) {
	aborted := false
	results := newSendResults(false, nil, func() { aborted = true })
	results.record(1, client.Receipt{}, nil)
	results.record(3, client.Receipt{}, fmt.Errorf("%w: gave up", client.ErrOutcomeUnknown))
	results.record(2, client.Receipt{}, fmt.Errorf("%w: %w", client.ErrNotStored, client.ErrClosed))
	const want = "line 2: outcome unknown: gave up (1 message acknowledged; 1 more may have been stored)"
	if err := results.finish(4, errInterrupted, nil); err == nil || err.Error() != want || !aborted {
		t.Fatalf("got %v, aborted %v", err, aborted)
	}
}
