package meta

import (
	"maps"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// Merge applies an update. The state keeps the update's records.
func (s *State) Merge(update *metaapi.Update) {
	if update.Full {
		*s = *NewState()
	}
	for _, change := range update.Changes {
		s.merge(change)
	}
	s.version = update.Version
}

func (s *State) merge(c *metaapi.Change) {
	switch {
	case c.Cluster != nil:
		s.cluster = c.Cluster
	case c.Node != nil:
		s.nodes[c.Node.ID] = c.Node
	case c.Topic != nil:
		s.topics[c.Topic.ID] = c.Topic
		s.named[c.Topic.Name] = c.Topic
	case c.Partition != nil:
		s.partitions[KeyOf(c.Partition)] = c.Partition
	case c.Ledger != nil:
		s.putLedger(c.Ledger)
	case c.Tombstone != nil:
		s.putTombstone(c.Tombstone)
	case c.Group != nil:
		s.putGroup(c.Group)
	case c.Cursor != nil:
		s.cursors[c.Cursor.Group][CursorKey(c.Cursor)] = c.Cursor
	case c.Token != nil:
		s.tokens[c.Token.Hash] = c.Token
	case c.Queue != nil:
		s.putQueue(c.Queue)
	case c.QueueCursor != nil:
		s.advanceQueue(c.QueueCursor)
	case c.Receipt != nil:
		s.putReceipt(c.Receipt)
	case c.RemovedCursors != nil:
		s.removeCursors(c.RemovedCursors.Group, c.RemovedCursors.Topic)
	case c.QueueReceipts != nil:
		s.addQueueReceipts(c.QueueReceipts)
	case c.RemovedQueue != nil:
		s.removeQueue(*c.RemovedQueue)
	case c.RemovedGroup != nil:
		s.removeGroup(*c.RemovedGroup)
	case c.RemovedNode != nil:
		delete(s.nodes, *c.RemovedNode)
	case c.RemovedTopic != nil:
		s.removeTopic(*c.RemovedTopic)
	case c.RemovedLedger != nil:
		s.removeLedger(*c.RemovedLedger)
	case c.RemovedTombstone != nil:
		s.removeTombstone(c.RemovedTombstone)
	}
}

func (s *State) removeTopic(id int64) {
	topic := s.topics[id]
	if topic == nil {
		return
	}
	for p := range topic.Width {
		delete(s.partitions, PartitionKey{id, p})
	}
	for group := range s.cursors {
		s.removeCursors(group, id)
	}
	delete(s.named, topic.Name)
	delete(s.topics, id)
}

func (s *State) removeCursors(group, topic int64) {
	maps.DeleteFunc(s.cursors[group], func(key PartitionKey, _ *metaapi.Cursor) bool { return key.Topic == topic })
}

func (s *State) putLedger(l *metaapi.Ledger) {
	key := PartitionKey{l.Topic, l.Partition}
	if i, found := slices.BinarySearch(s.chains[key], l.ID); !found {
		s.chains[key] = slices.Insert(s.chains[key], i, l.ID)
	}
	s.ledgers[l.ID] = l
}

func (s *State) removeLedger(id int64) {
	l := s.ledgers[id]
	if l == nil {
		return
	}
	key := PartitionKey{l.Topic, l.Partition}
	i, _ := slices.BinarySearch(s.chains[key], id)
	if s.chains[key] = slices.Delete(s.chains[key], i, i+1); len(s.chains[key]) == 0 {
		delete(s.chains, key)
	}
	delete(s.ledgers, id)
}

func (s *State) putTombstone(t *metaapi.Tombstone) {
	if s.tombstones[t.Bookie] == nil {
		s.tombstones[t.Bookie] = make(map[int64]*metaapi.Tombstone)
	}
	s.tombstones[t.Bookie][t.Ledger] = t
}

func (s *State) removeTombstone(t *metaapi.Tombstone) {
	if delete(s.tombstones[t.Bookie], t.Ledger); len(s.tombstones[t.Bookie]) == 0 {
		delete(s.tombstones, t.Bookie)
	}
}

func (s *State) putGroup(g *metaapi.Group) {
	if s.groups[g.ID] == nil {
		s.groupIDs[g.Name], s.cursors[g.ID] = g.ID, make(map[PartitionKey]*metaapi.Cursor)
	}
	s.groups[g.ID] = g
}

func (s *State) removeGroup(id int64) {
	if g := s.groups[id]; g != nil {
		delete(s.groupIDs, g.Name)
	}
	delete(s.groups, id)
	delete(s.cursors, id)
}
