package api

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	// holdsNamed bounds the queues that one error names.
	holdsNamed = 3
	// holdsTime is how long those names are reused, since finding them walks the ledgers.
	holdsTime = time.Second
)

// A holdCache has the latest list of the queues that keep bookies full.
type holdCache struct {
	mu    sync.Mutex
	holds []meta.Hold
	at    time.Time
}

func (h *Handler) holds(s *meta.State, of func(*metaapi.Topic) bool) []meta.Hold {
	return s.Holds(h.Clock.Now().UnixMilli(), of)
}

func (h *Handler) holdsOf(s *meta.State, topic int64) (holds []*brokerapi.RetentionHold) {
	for _, hold := range h.holds(s, func(t *metaapi.Topic) bool { return t.ID == topic }) {
		holds = append(holds, &brokerapi.RetentionHold{Queue: hold.Queue, Bytes: hold.Bytes})
	}
	return holds
}

// withHolds adds, to a refusal for want of bookies, the queues that may be keeping those full. They may be
// of any topic, since all topics share the disks, but are named only to a caller with a right on that topic.
func (h *Handler) withHolds(ctx context.Context, err *fault.Error) *fault.Error {
	if err == nil || err.Code != fault.NotEnoughBookies {
		return err
	}
	holds := h.fillingHolds()
	explained, hidden := *err, false
	for _, hold := range holds[:min(len(holds), holdsNamed)] {
		if !h.Sees(ctx, hold.Topic) {
			hidden = true
			continue
		}
		explained.Message += fmt.Sprintf(
			"; queue %s keeps %s of topic %s past its retention, until it is worked on or deleted",
			hold.Queue, humanize.IBytes(uint64(hold.Bytes)), hold.Topic)
	}
	if hidden {
		explained.Message += "; a queue keeps messages past their retention, in a topic that the caller has no right on"
	}
	return &explained
}

// fillingHolds returns the holds on all topics, or none unless a bookie is read-only. They must not be modified.
func (h *Handler) fillingHolds() []meta.Hold {
	latest := &h.latestHolds
	latest.mu.Lock()
	defer latest.mu.Unlock()
	if time.Since(latest.at) > holdsTime {
		latest.holds = nil
		h.Mirror.View(func(s *meta.State) {
			if slices.ContainsFunc(s.Nodes(metaapi.Role_BOOKIE), func(n *metaapi.Node) bool { return n.ReadOnly != "" }) {
				latest.holds = h.holds(s, func(*metaapi.Topic) bool { return true })
			}
		})
		latest.at = time.Now()
	}
	return latest.holds
}
