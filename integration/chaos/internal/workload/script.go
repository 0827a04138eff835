package workload

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/chaos/internal/history"
	"github.com/quire-mq/quire/internal/backoff"
)

// A script says what the handlers of a queue do with each message.
type script struct {
	queue  string
	seed   uint64
	faulty context.Context
	// handedBack holds the IDs of those that have been, since that happens once to each.
	handedBack sync.Map
}

// perform gives a handler's result. An error's text is its verdict, which a dead
// letter then has for its reason.
func (s *script) perform(id history.ID, attempt int) error {
	actor := uint64(checksum([]byte(s.queue + id.Producer)))
	switch lot := rand.New(rand.NewPCG(s.seed, actor<<32|uint64(id.Sequence))).IntN(100); {
	case lot == 0, lot < maxAttempts && attempt <= lot:
		return errors.New(history.Fail)
	case lot < maxAttempts:
	case lot == maxAttempts:
		return client.Reject(errors.New(history.Reject))
	case lot <= maxAttempts+2:
		if _, again := s.handedBack.LoadOrStore(id, true); !again {
			return client.ErrUntried
		}
	case attempt > 1 && lot%2 == 0:
		// A lease has expired. If its worker has stalled, that one's ack comes during this attempt.
		backoff.Sleep(s.faulty, stallTime-lease+lease/4)
	}
	return nil
}

func verdictOf(result error) string {
	switch {
	case result == nil:
		return history.Ack
	case errors.Is(result, client.ErrUntried):
		return history.HandBack
	}
	return result.Error()
}
