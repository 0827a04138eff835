package producer

import (
	"cmp"
	"slices"

	"github.com/quire-mq/quire/client/internal/conn"
	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// A producer has batches of only one layout on their way, and follows a resize in three steps:
//
//  1. Its router learns of the new layout. A WRONG_LAYOUT refusal needs no special case: as after any failure, the
//     partition asks for a fresh route, and retries until it times out.
//  2. Windows take no more from the buffer. Each goes on sending what it has, by the old layout, until that is stored
//     or certainly not, and gives the rest back.
//  3. Once every window is empty, the buffer routes all that it holds by the latest layout, however many have come.
//
// So a key's messages that are stored under one layout were all accepted before those stored under a later layout. A
// restore that undoes a resize is followed in the same way.

// A layoutState is the layout that the sender is sending by. It lags the router's during a resize.
type layoutState struct {
	topic conn.Topic
	// era is the era that the router had when it and the sender last had the same layout.
	era int64
	// acknowledged is set once a batch of this layout has been acknowledged.
	acknowledged bool
	// waiters are closed once the sender has the router's layout.
	waiters []chan<- struct{}
}

// mergeRoute gives the sender a route, from any goroutine. The channel that it returns is closed once messages are
// routed by that route or a newer one.
func (s *sender) mergeRoute(route *brokerapi.Route) <-chan struct{} {
	caughtUp := make(chan struct{})
	s.loop.Post(func(error) {
		s.router.Merge(route)
		s.layout.waiters = append(s.layout.waiters, caughtUp)
	}, nil)
	return caughtUp
}

// resizing reports whether the sender is completing the batches of an old layout.
func (s *sender) resizing() bool {
	// At cluster format 1, a resize after a restore may give a layout's number a second meaning.
	return s.router.Topic.Layout != s.layout.topic.Layout || s.router.Topic.Partitions != s.layout.topic.Partitions
}

// layoutUndone reports, during a resize, whether a restore has undone the layout of a partition's batches.
func (s *sender) layoutUndone(p *partitionState) bool {
	return s.router.Topic.Layout <= s.layout.topic.Layout || p.Partition >= s.router.Existing
}

// recall gives a window's batches back to the buffer if none can be stored, and reports whether the window is empty.
func (s *sender) recall(p *partitionState) bool {
	if s.layoutUndone(p) {
		// The restored topic serves none of that layout's ledgers.
		for b := range p.window.Payloads() {
			b.mayHaveBeenRead = b.mayHaveBeenRead || p.window.MayBeStored()
		}
		p.window.MarkNeverStored()
	}
	if recalled := p.window.Recall(); len(recalled) > 0 {
		s.buffer.putBackAll(p.Partition, recalled)
	}
	if p.window.Empty() {
		p.ResetRetries()
	}
	return p.window.Empty()
}

// followTopic adopts the router's topic, unless batches of the old layout have yet to complete.
func (s *sender) followTopic() {
	switch {
	case s.router.Topic == s.layout.topic:
	case !s.resizing():
		s.layout.topic = s.router.Topic
		s.buffer.topic.Store(new(s.router.Topic))
	case len(s.active) == 0:
		s.changeLayout(s.router.Topic)
	default:
		return
	}
	for _, waiter := range s.layout.waiters {
		close(waiter)
	}
	s.layout.waiters = nil
	s.layout.era = s.router.Era
}

func (s *sender) changeLayout(topic conn.Topic) {
	restored := s.router.Era != s.layout.era
	if restored && s.layout.acknowledged {
		s.buffer.reportLoss("a restore of topic %q may have lost acknowledged messages", topic.Name)
	}
	// A removed partition may forget its producers once it is emptied, and a sequence carried on from before would then
	// look like loss. Any partition may have been removed by a layout that this producer never saw.
	missedLayout := restored || topic.Layout > s.layout.topic.Layout+1
	for _, p := range s.partitions {
		if p != nil && (missedLayout || p.Partition >= topic.Partitions) {
			p.window.RequireNewID()
		}
	}
	s.partitions = append(s.partitions, make([]*partitionState, max(topic.Partitions-len(s.partitions), 0))...)
	s.layout.topic, s.layout.acknowledged = topic, false
	s.updateOwners()
	for _, failed := range s.buffer.reroute(topic) {
		s.completed.Post(failed)
	}
}

// reroute changes to a new layout, and moves every queued message to where that puts it. Every batch that was taken
// must have completed or been put back. It returns, with their errors set, batches of the messages that can go nowhere.
// It holds the lock throughout, so that no later message comes between the others.
func (b *buffer) reroute(topic conn.Topic) (failed []*batch) {
	b.mu.Lock()
	defer b.mu.Unlock()
	var old []*batch
	for i := range b.queues {
		old = append(old, b.queues[i].popAll()...)
	}
	b.topic.Store(&topic)
	b.queues = make([]queue, max(len(b.queues), topic.Partitions))
	b.sticky %= topic.Partitions
	return b.repack(old, func(m *message) (int, error) { return b.newPartition(&topic, m) })
}

// newPartition returns a queued message's partition in a new layout.
func (b *buffer) newPartition(topic *conn.Topic, m *message) (int, error) {
	removed := m.from.partition >= topic.Partitions
	switch {
	case m.to.Pinned && removed:
		return 0, errs.New(errs.Invalid, "partition %d of topic %q has been removed: its partitions are now 0 to %d",
			m.from.partition, topic.Name, topic.Partitions-1)
	case m.to.Partition == anyPartition && !removed:
		// It stays where it is, because any other partition may have stored a later message.
		return m.from.partition, nil
	}
	var partitioner func(int) int
	if b.cfg.Repartition != nil {
		partitioner = func(partitions int) int { return b.cfg.Repartition(m.Record, partitions) }
	}
	to, err := m.to.resolve(topic, m.Key, partitioner)
	return to.Partition, err
}

// repack puts the messages of batches that are in no queue into new batches, in the order in which they were accepted.
// The queues that partitionOf chooses must be empty. It returns, with their errors set, batches of the messages for
// which partitionOf fails.
func (b *buffer) repack(old []*batch, partitionOf func(*message) (int, error)) (failed []*batch) {
	var all []message
	for _, from := range old {
		if !from.inDoubt {
			if messages, err := from.unpack(); err == nil {
				all = append(all, messages...)
				continue
			}
		}
		// A batch that is in doubt, or cannot be decoded, stays whole, so that no other message shares its outcome.
		from.partition %= b.topic.Load().Partitions
		b.queues[from.partition].push(from)
		b.changed.Post(from.partition)
	}
	slices.SortFunc(all, func(x, y message) int { return cmp.Compare(x.number, y.number) })

	// failing is the batch that the next failure may join.
	var failing *batch
	for i := range all {
		m := &all[i]
		if i > 0 && b.flushes.between(all[i-1].number, m.number) {
			b.sealAll()
			failing = nil
		}
		cost := costOf(&m.Record)
		partition, err := partitionOf(m)
		if err == nil {
			into := b.put(partition, &m.Record, &m.messageInfo, cost)
			into.movedAt = cmp.Or(into.movedAt, m.from.movedAt)
			into.mayHaveBeenRead = into.mayHaveBeenRead || m.from.mayHaveBeenRead
			continue
		}
		err = m.from.failure(err)
		if failing == nil || failing.partition != m.from.partition || failing.err.Error() != err.Error() {
			failing = &batch{partition: m.from.partition, offset: -1, err: err}
			failed = append(failed, failing)
		}
		failing.track(&m.messageInfo, cost)
	}
	b.sealAll()
	return failed
}
