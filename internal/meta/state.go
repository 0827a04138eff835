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
	"sync"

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
	if k.Topic != other.Topic {
		return cmp.Compare(k.Topic, other.Topic)
	}
	return cmp.Compare(k.Partition, other.Partition)
}

// KeyOf returns a partition's key.
func KeyOf(p *metaapi.Partition) PartitionKey { return PartitionKey{p.Topic, p.ID} }

// CursorKey returns the key of a cursor's partition.
func CursorKey(c *metaapi.Cursor) PartitionKey { return PartitionKey{c.Topic, c.Partition} }

// records holds all of the metadata. Whatever can be large is in a table, so that a Snapshot can share it.
type records struct {
	version int64
	cluster *metaapi.Cluster
	nodes   map[string]*metaapi.Node
	tokens  map[string]*metaapi.Token
	// Topics, groups and queues are keyed by name.
	topics        table[string, *metaapi.Topic]
	partitions    table[PartitionKey, *metaapi.Partition]
	ledgers       table[int64, packedLedger]
	bookies       bookieList
	tombstones    table[tombstoneKey, *metaapi.Tombstone]
	groups        table[string, *metaapi.Group]
	cursors       table[cursorKey, *metaapi.Cursor]
	queues        table[string, *metaapi.Queue]
	queueCursors  table[cursorKey, *QueueCursor]
	queueReceipts table[int64, *metaapi.QueueReceipts]
	receipts      []*metaapi.Receipt
	transactors   table[string, *metaapi.Transactor]
	participants  table[participantKey, *metaapi.Participant]
}

// State is the metadata at one version. Any number of goroutines may read it while none merges. The records that it
// returns never change, so they may be kept.
type State struct {
	records
	// cloning orders the snapshots that readers take.
	cloning *sync.Mutex

	// The rest is worked out from the records as they are merged, so that no question needs a pass over all of them.
	topicsByID  map[int64]*metaapi.Topic
	groupsByID  map[int64]*metaapi.Group
	queuesByID  map[int64]*metaapi.Queue
	topicQueues map[int64][]int64
	chains      map[PartitionKey]chain
	staleChains []PartitionKey
	placements  map[string]*Placement
	usage       map[string]Usage
	totals      Totals
	// The transactors are also kept by number, the idle ones apart from the open ones, and the participants by
	// transaction.
	idleTransactors, openTransactors table[int64, *metaapi.Transactor]
	participantsByNumber             table[participantKey, *metaapi.Participant]
	// These count partitions, groups and tombstones, by the id of their node.
	owned, coordinated, tombstoneCounts map[string]int32
}

// NewState returns the empty metadata of a cluster that does not exist yet.
func NewState() *State {
	return &State{
		records: records{
			cluster:       &metaapi.Cluster{},
			nodes:         make(map[string]*metaapi.Node),
			tokens:        make(map[string]*metaapi.Token),
			topics:        newTable[string, *metaapi.Topic](strings.Compare),
			partitions:    newTable[PartitionKey, *metaapi.Partition](PartitionKey.Compare),
			ledgers:       newTable[int64, packedLedger](cmp.Compare),
			tombstones:    newTable[tombstoneKey, *metaapi.Tombstone](tombstoneKey.compare),
			groups:        newTable[string, *metaapi.Group](strings.Compare),
			cursors:       newTable[cursorKey, *metaapi.Cursor](cursorKey.compare),
			queues:        newTable[string, *metaapi.Queue](strings.Compare),
			queueCursors:  newTable[cursorKey, *QueueCursor](cursorKey.compare),
			queueReceipts: newTable[int64, *metaapi.QueueReceipts](cmp.Compare),
			transactors:   newTable[string, *metaapi.Transactor](strings.Compare),
			participants:  newTable[participantKey, *metaapi.Participant](participantKey.byPartition),
		},
		cloning:         new(sync.Mutex),
		topicsByID:      make(map[int64]*metaapi.Topic),
		groupsByID:      make(map[int64]*metaapi.Group),
		queuesByID:      make(map[int64]*metaapi.Queue),
		topicQueues:     make(map[int64][]int64),
		chains:          make(map[PartitionKey]chain),
		placements:      make(map[string]*Placement),
		usage:           make(map[string]Usage),
		owned:           make(map[string]int32),
		coordinated:     make(map[string]int32),
		tombstoneCounts: make(map[string]int32),

		idleTransactors:      newTable[int64, *metaapi.Transactor](cmp.Compare),
		openTransactors:      newTable[int64, *metaapi.Transactor](cmp.Compare),
		participantsByNumber: newTable[participantKey, *metaapi.Participant](participantKey.byNumber),
	}
}

// Totals counts what the metadata holds.
type Totals struct {
	Topics, Ledgers, Tombstones, Gaps, Groups, Members, Queues, Transactors, OpenTransactions int
	// Partitions includes those that a resize has removed, and Writable does not. Moving ones have a next owner.
	Partitions, Writable, Moving int
	// Cursors counts those of groups and of queues.
	Cursors int
}

// Totals returns the counts of the whole cluster.
func (s *State) Totals() Totals {
	t := s.totals
	t.Topics, t.Partitions, t.Groups, t.Queues = s.topics.len(), s.partitions.len(), s.groups.len(), s.queues.len()
	t.Ledgers, t.Tombstones, t.Cursors = s.ledgers.len(), s.tombstones.len(), s.cursors.len()+s.queueCursors.len()
	t.Transactors, t.OpenTransactions = s.transactors.len(), s.openTransactors.len()
	return t
}

// Version returns the version of the last update.
func (r *records) Version() int64 { return r.version }

// Cluster returns the cluster's record, which is blank until the first leader has given it an id.
func (r *records) Cluster() *metaapi.Cluster { return r.cluster }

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
func (s *State) Topic(id int64) *metaapi.Topic { return s.topicsByID[id] }

// TopicNamed returns a topic, or nil.
func (s *State) TopicNamed(name string) *metaapi.Topic { return s.topics.get(name) }

// Topics returns the topics in order of name.
func (s *State) Topics() []*metaapi.Topic { return slices.Collect(s.topics.values()) }

// TopicsFrom yields the topics in order of name, from a name on.
func (s *State) TopicsFrom(name string) iter.Seq[*metaapi.Topic] { return s.topics.valuesFrom(name) }

// Partition returns a partition, or nil.
func (s *State) Partition(key PartitionKey) *metaapi.Partition { return s.partitions.get(key) }

// Partitions yields every partition, in order of key.
func (s *State) Partitions() iter.Seq[*metaapi.Partition] { return s.partitions.values() }

// PartitionsOf returns a topic's partitions in order, including those that a resize has removed.
func (s *State) PartitionsOf(topic int64) []*metaapi.Partition {
	return s.partitions.valuesBetween(PartitionKey{Topic: topic}, PartitionKey{Topic: topic + 1})
}

// IsOrphan reports whether a partition's owner is dead or gone. A partition that has no owner is not an orphan.
func (s *State) IsOrphan(p *metaapi.Partition) bool {
	owner := s.nodes[p.Owner]
	return p.Owner != "" && (owner == nil || !owner.Live)
}

// Owned returns how many partitions a broker owns.
func (s *State) Owned(broker string) int { return int(s.owned[broker]) }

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
func (r *records) Tokens() []*metaapi.Token {
	return slices.SortedFunc(maps.Values(r.tokens), func(a, b *metaapi.Token) int {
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

// Merge applies an update. The state keeps the update's records.
func (s *State) Merge(update *metaapi.Update) {
	if update.Full {
		*s = *NewState()
	}
	for _, change := range update.Changes {
		s.merge(change)
	}
	s.version = update.Version
	if !update.More {
		s.recountGaps()
	}
}

func (s *State) merge(c *metaapi.Change) {
	switch {
	case c.Cluster != nil:
		s.cluster = c.Cluster
	case c.Node != nil:
		s.nodes[c.Node.ID] = c.Node
	case c.Topic != nil:
		s.putTopic(c.Topic)
	case c.Partition != nil:
		s.countPartition(s.partitions.put(KeyOf(c.Partition), c.Partition), -1)
		s.countPartition(c.Partition, 1)
	case c.Ledger != nil:
		s.putLedger(c.Ledger, s.bookies.pack(c.Ledger))
	case c.PackedLedgers != nil:
		s.putPackedLedgers(c.PackedLedgers)
	case c.Tombstone != nil:
		s.putTombstone(c.Tombstone)
	case c.Group != nil:
		s.putGroup(detached(c.Group))
	case c.MemberChange != nil:
		s.changeMember(c.MemberChange)
	case c.Cursor != nil:
		s.cursors.put(cursorKey{c.Cursor.Group, CursorKey(c.Cursor)}, c.Cursor)
	case c.Token != nil:
		s.tokens[c.Token.Hash] = c.Token
	case c.Queue != nil:
		s.putQueue(c.Queue)
	case c.QueueCursor != nil:
		s.mergeQueueCursor(c.QueueCursor)
	case c.Receipt != nil:
		s.putReceipt(c.Receipt)
	case c.Transactor != nil:
		s.putTransactor(c.Transactor)
	case c.Participant != nil:
		s.putParticipant(c.Participant)
	case c.RemovedTransactor != nil:
		s.removeTransactor(*c.RemovedTransactor)
	case c.RemovedParticipant != nil:
		s.removeParticipant(c.RemovedParticipant)
	case c.RemovedCursors != nil:
		s.cursors.removeRange(cursorsIn(c.RemovedCursors.Group, c.RemovedCursors.Topic))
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

func (s *State) putTopic(t *metaapi.Topic) {
	if old := s.topics.put(t.Name, t); old != nil {
		s.totals.Writable -= int(old.Partitions)
	}
	s.totals.Writable += int(t.Partitions)
	s.topicsByID[t.ID] = t
}

func (s *State) removeTopic(id int64) {
	topic := s.topicsByID[id]
	if topic == nil {
		return
	}
	for _, p := range s.PartitionsOf(id) {
		s.countPartition(s.partitions.remove(KeyOf(p)), -1)
		for _, participant := range s.Participants(KeyOf(p)) {
			s.removeParticipant(participant)
		}
	}
	for group := range s.groupsByID {
		s.cursors.removeRange(cursorsIn(group, id))
	}
	s.totals.Writable -= int(topic.Partitions)
	s.topics.remove(topic.Name)
	delete(s.topicsByID, id)
}

// countPartition adds a partition, which may be nil, to the totals. With a sign of -1 it takes the partition off.
func (s *State) countPartition(p *metaapi.Partition, sign int32) {
	if p == nil {
		return
	}
	addCount(s.owned, p.Owner, sign)
	if p.NextOwner != "" {
		s.totals.Moving += int(sign)
	}
	// A partition's gaps depend on its offsets too.
	s.editChain(KeyOf(p), func(*chain) {})
}
