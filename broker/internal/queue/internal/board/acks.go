package board

import "github.com/quire-mq/quire/internal/gen/brokerapi"

// acksKept is how many of the latest acks are sure to be known when they are repeated.
const acksKept = 50_000

// acks holds the tickets under which a board has lately taken acks.
type acks struct {
	newer, older map[brokerapi.Ticket]struct{}
}

func (a *acks) add(t brokerapi.Ticket) {
	if len(a.newer) == acksKept {
		clear(a.older)
		a.newer, a.older = a.older, a.newer
	}
	if a.newer == nil {
		a.newer = make(map[brokerapi.Ticket]struct{})
	}
	a.newer[t] = struct{}{}
}

func (a *acks) has(t brokerapi.Ticket) bool {
	_, newer := a.newer[t]
	_, older := a.older[t]
	return newer || older
}
