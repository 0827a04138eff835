package api

import (
	"fmt"
	"slices"
	"strings"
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

// holdsText is the latest account of the queues that keep bookies full.
type holdsText struct {
	mu   sync.Mutex
	text string
	at   time.Time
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

// withHolds adds, to a refusal for want of bookies, the queues that may be keeping those full.
// They may be of any topic, since all topics share the disks.
func (h *Handler) withHolds(err *fault.Error) *fault.Error {
	if err == nil || err.Code != fault.NotEnoughBookies {
		return err
	}
	latest := &h.holdsText
	latest.mu.Lock()
	defer latest.mu.Unlock()
	if time.Since(latest.at) > holdsTime {
		h.Mirror.View(func(s *meta.State) { latest.text = h.describeHolds(s) })
		latest.at = time.Now()
	}
	explained := *err
	explained.Message += latest.text
	return &explained
}

func (h *Handler) describeHolds(s *meta.State) string {
	if !slices.ContainsFunc(s.Nodes(metaapi.Role_BOOKIE), func(n *metaapi.Node) bool { return n.ReadOnly != "" }) {
		return ""
	}
	holds := h.holds(s, func(*metaapi.Topic) bool { return true })
	var text strings.Builder
	for _, hold := range holds[:min(len(holds), holdsNamed)] {
		fmt.Fprintf(&text, "; queue %s keeps %s of topic %s past its retention, until it is worked on or deleted",
			hold.Queue, humanize.IBytes(uint64(hold.Bytes)), hold.Topic)
	}
	return text.String()
}
