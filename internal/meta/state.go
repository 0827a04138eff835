// Package meta holds the cluster's metadata as every role sees it, and the client through which other nodes reach the
// metastore.
//
// The metastore decides on changes, and State merges them. A broker's Mirror merges the same changes in the same order,
// so it is always a state that the metastore once had. A record is never modified once it is published, only replaced,
// so any goroutine may keep one.
package meta

import (
	"cmp"
	"iter"
	"maps"
	"slices"
	"strings"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
)

// EraShift is the position of the era in ids, epochs, stamps, versions and offsets. Below it there is room for 35 years
// of a million messages a second, and the first eight eras stay exact as JSON numbers.
const EraShift = limits.EraShift

// Era returns the era of an id, epoch, stamp, version or offset.
func Era(n int64) int64 { return n >> EraShift }

// A PartitionKey names a partition.
type PartitionKey struct {
	Topic     int64
	Partition int32
}

// Compare orders keys by topic, then partition.
func (k PartitionKey) Compare(other PartitionKey) int {
	return cmp.Or(cmp.Compare(k.Topic, other.Topic), cmp.Compare(k.Partition, other.Partition))
}

// KeyOf returns a partition's key.
func KeyOf(p *metaapi.Partition) PartitionKey { return PartitionKey{p.Topic, p.ID} }

// CursorKey returns the key of a cursor's partition.
func CursorKey(c *metaapi.Cursor) PartitionKey { return PartitionKey{c.Topic, c.Partition} }

// State is the metadata at one version. It is not safe for concurrent use. The records that it returns are shared and
// never change, so they may be kept.
type State struct {
	version       int64
	cluster       *metaapi.Cluster
	nodes         map[string]*metaapi.Node
	topics        map[int64]*metaapi.Topic
	topicsByName  map[string]*metaapi.Topic
	partitions    map[PartitionKey]*metaapi.Partition
	ledgers       map[int64]*metaapi.Ledger
	chains        map[PartitionKey][]int64
	tombstones    map[string]map[int64]*metaapi.Tombstone
	groups        map[int64]*metaapi.Group
	groupIDs      map[string]int64
	cursors       map[int64]map[PartitionKey]*metaapi.Cursor
	tokens        map[string]*metaapi.Token
	queues        map[int64]*metaapi.Queue
	queueIDs      map[string]int64
	queueCursors  map[int64]map[int32]*metaapi.QueueCursor
	queueReceipts map[int64]*metaapi.QueueReceipts
	receipts      []*metaapi.Receipt
}

// NewState returns the empty metadata of a cluster that does not exist yet.
func NewState() *State {
	return &State{
		cluster:       &metaapi.Cluster{},
		nodes:         make(map[string]*metaapi.Node),
		topics:        make(map[int64]*metaapi.Topic),
		topicsByName:  make(map[string]*metaapi.Topic),
		partitions:    make(map[PartitionKey]*metaapi.Partition),
		ledgers:       make(map[int64]*metaapi.Ledger),
		chains:        make(map[PartitionKey][]int64),
		tombstones:    make(map[string]map[int64]*metaapi.Tombstone),
		groups:        make(map[int64]*metaapi.Group),
		groupIDs:      make(map[string]int64),
		cursors:       make(map[int64]map[PartitionKey]*metaapi.Cursor),
		tokens:        make(map[string]*metaapi.Token),
		queues:        make(map[int64]*metaapi.Queue),
		queueIDs:      make(map[string]int64),
		queueCursors:  make(map[int64]map[int32]*metaapi.QueueCursor),
		queueReceipts: make(map[int64]*metaapi.QueueReceipts),
	}
}

// Version returns the version of the last update.
func (s *State) Version() int64 { return s.version }

// Cluster returns the cluster's record, which is blank until the first leader has given it an id.
func (s *State) Cluster() *metaapi.Cluster { return s.cluster }

// Node returns a node, or nil.
func (s *State) Node(id string) *metaapi.Node { return s.nodes[id] }

// Nodes returns the nodes of a role, in order of id.
func (s *State) Nodes(role metaapi.Role) []*metaapi.Node {
	var nodes []*metaapi.Node
	for _, n := range s.nodes {
		if n.Role == role {
			nodes = append(nodes, n)
		}
	}
	slices.SortFunc(nodes, func(a, b *metaapi.Node) int { return strings.Compare(a.ID, b.ID) })
	return nodes
}

// AllNodes returns the brokers, then the bookies, then the metastore's nodes.
func (s *State) AllNodes() []*metaapi.Node {
	return slices.Concat(s.Nodes(metaapi.Role_BROKER), s.Nodes(metaapi.Role_BOOKIE), s.Nodes(metaapi.Role_METASTORE))
}

// Topic returns a topic, or nil.
func (s *State) Topic(id int64) *metaapi.Topic { return s.topics[id] }

// TopicNamed returns a topic, or nil.
func (s *State) TopicNamed(name string) *metaapi.Topic { return s.topicsByName[name] }

// Topics returns the topics in order of name.
func (s *State) Topics() []*metaapi.Topic { return byName(s.topics) }

func byName[R interface{ GetName() string }](records map[int64]R) []R {
	return slices.SortedFunc(maps.Values(records), func(a, b R) int { return strings.Compare(a.GetName(), b.GetName()) })
}

// Partition returns a partition, or nil.
func (s *State) Partition(key PartitionKey) *metaapi.Partition { return s.partitions[key] }

// Partitions yields every partition, in no order.
func (s *State) Partitions() iter.Seq[*metaapi.Partition] { return maps.Values(s.partitions) }

// Ledger returns a ledger, or nil.
func (s *State) Ledger(id int64) *metaapi.Ledger { return s.ledgers[id] }

// Ledgers yields every ledger, in no order.
func (s *State) Ledgers() iter.Seq[*metaapi.Ledger] { return maps.Values(s.ledgers) }

// Chain returns a partition's ledgers, oldest first.
func (s *State) Chain(key PartitionKey) []*metaapi.Ledger {
	chain := make([]*metaapi.Ledger, len(s.chains[key]))
	for i, id := range s.chains[key] {
		chain[i] = s.ledgers[id]
	}
	return chain
}

// Tombstone returns a bookie's tombstone for a ledger, or nil.
func (s *State) Tombstone(bookie string, ledger int64) *metaapi.Tombstone {
	return s.tombstones[bookie][ledger]
}

// Tombstones yields a bookie's tombstones, in no order.
func (s *State) Tombstones(bookie string) iter.Seq[*metaapi.Tombstone] {
	return maps.Values(s.tombstones[bookie])
}

// TombstoneCount returns how many tombstones a bookie has.
func (s *State) TombstoneCount(bookie string) int { return len(s.tombstones[bookie]) }

// Group returns a group, or nil.
func (s *State) Group(id int64) *metaapi.Group { return s.groups[id] }

// GroupNamed returns a group, or nil.
func (s *State) GroupNamed(name string) *metaapi.Group { return s.groups[s.groupIDs[name]] }

// Groups returns the groups in order of name.
func (s *State) Groups() []*metaapi.Group { return byName(s.groups) }

// Cursor returns a group's cursor in a partition, or nil.
func (s *State) Cursor(group int64, key PartitionKey) *metaapi.Cursor { return s.cursors[group][key] }

// Cursors returns a group's cursors, in order of topic id and partition.
func (s *State) Cursors(group int64) []*metaapi.Cursor {
	return slices.SortedFunc(maps.Values(s.cursors[group]), func(a, b *metaapi.Cursor) int {
		return CursorKey(a).Compare(CursorKey(b))
	})
}

// Token returns the token that has a hash, in hexadecimal, or nil. It may be revoked.
func (s *State) Token(hash string) *metaapi.Token { return s.tokens[hash] }

// TokenNamed returns the latest token of a name, or nil. Any earlier one is revoked.
func (s *State) TokenNamed(name string) (latest *metaapi.Token) {
	for _, t := range s.tokens {
		if t.Name == name && (latest == nil || t.ID > latest.ID) {
			latest = t
		}
	}
	return latest
}

// Tokens returns the tokens in order of name, then of id, then of hash.
func (s *State) Tokens() []*metaapi.Token {
	return slices.SortedFunc(maps.Values(s.tokens), func(a, b *metaapi.Token) int {
		return cmp.Or(strings.Compare(a.Name, b.Name), cmp.Compare(a.ID, b.ID), strings.Compare(a.Hash, b.Hash))
	})
}

// RevokedHashes returns the hashes of the revoked tokens, in no order.
func (s *State) RevokedHashes() (hashes []string) {
	for hash, token := range s.tokens {
		if token.Revoked {
			hashes = append(hashes, hash)
		}
	}
	return hashes
}

// Export returns the full update that makes this state. Equal states give equal updates.
func (s *State) Export() *metaapi.Update {
	changes := []*metaapi.Change{{Cluster: s.cluster}}
	for _, id := range slices.Sorted(maps.Keys(s.nodes)) {
		changes = append(changes, &metaapi.Change{Node: s.nodes[id]})
	}
	for _, t := range s.Topics() {
		changes = append(changes, &metaapi.Change{Topic: t})
	}
	for _, key := range slices.SortedFunc(maps.Keys(s.partitions), PartitionKey.Compare) {
		changes = append(changes, &metaapi.Change{Partition: s.partitions[key]})
	}
	for _, id := range slices.Sorted(maps.Keys(s.ledgers)) {
		changes = append(changes, &metaapi.Change{Ledger: s.ledgers[id]})
	}
	for _, bookie := range slices.Sorted(maps.Keys(s.tombstones)) {
		for _, ledger := range slices.Sorted(maps.Keys(s.tombstones[bookie])) {
			changes = append(changes, &metaapi.Change{Tombstone: s.tombstones[bookie][ledger]})
		}
	}
	for _, g := range s.Groups() {
		changes = append(changes, &metaapi.Change{Group: g})
		for _, c := range s.Cursors(g.ID) {
			changes = append(changes, &metaapi.Change{Cursor: c})
		}
	}
	for _, q := range s.Queues() {
		changes = append(changes, &metaapi.Change{Queue: q})
		for _, c := range s.QueueCursors(q.ID) {
			changes = append(changes, &metaapi.Change{QueueCursor: c})
		}
		if r := s.queueReceipts[q.ID]; r != nil {
			changes = append(changes, &metaapi.Change{QueueReceipts: r})
		}
	}
	for _, t := range s.Tokens() {
		changes = append(changes, &metaapi.Change{Token: t})
	}
	for _, r := range s.receipts {
		changes = append(changes, &metaapi.Change{Receipt: r})
	}
	return &metaapi.Update{Version: s.version, Full: true, Changes: changes}
}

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
		s.topicsByName[c.Topic.Name] = c.Topic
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
	delete(s.topicsByName, topic.Name)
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
	s.chains[key] = slices.Delete(s.chains[key], i, i+1)
	if len(s.chains[key]) == 0 {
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
	delete(s.tombstones[t.Bookie], t.Ledger)
	if len(s.tombstones[t.Bookie]) == 0 {
		delete(s.tombstones, t.Bookie)
	}
}

func (s *State) putGroup(g *metaapi.Group) {
	if s.groups[g.ID] == nil {
		s.groupIDs[g.Name] = g.ID
		s.cursors[g.ID] = make(map[PartitionKey]*metaapi.Cursor)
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
