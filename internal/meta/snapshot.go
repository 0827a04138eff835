package meta

import (
	"bytes"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/versioned"
)

// pageWeight is the Weight at which a page ends, which is a megabyte or two.
const pageWeight = 8192

// Weight estimates a change's size, in units of a small record. It counts 1 more for every four elements of the lists
// that can be long.
func Weight(c *metaapi.Change) int {
	elements := 0
	switch {
	case c.Group != nil:
		elements = membersElements(c.Group.Members)
	case c.Cursor != nil:
		elements = len(c.Cursor.Metadata) / elementBytes
	case c.Transactor != nil:
		for _, o := range c.Transactor.Offsets {
			elements += 1 + len(o.Commit.Metadata)/elementBytes
		}
	case c.QueueCursor != nil:
		elements = cursorElements(c.QueueCursor)
	case c.Queue != nil:
		elements = len(c.Queue.Discarded)
	case c.QueueReceipts != nil:
		elements = len(c.QueueReceipts.Packed) / QueueReceiptBytes
	case c.PackedLedgers != nil:
		elements = len(c.PackedLedgers.Ledgers)
	}
	return 1 + elements/4
}

// elementBytes is about what one element of a list takes.
const elementBytes = 64

// cursorElements counts each 16 bytes of packed spans as an element, since they hold several spans to decode.
func cursorElements(c *metaapi.QueueCursor) int {
	elements := len(c.Spans)
	for _, block := range c.Blocks {
		elements += len(block) / 16
	}
	return elements
}

func membersElements(members []*metaapi.GroupMember) (elements int) {
	for _, m := range members {
		elements += 1 + len(m.Topics)/8
		if k := m.Kafka; k != nil {
			elements += 2 + (len(k.Metadata)+len(k.Assignment))/elementBytes
		}
	}
	return elements
}

// A Snapshot is the metadata at one version, to be copied elsewhere. It never changes, so it needs no lock.
type Snapshot struct{ records }

// Snapshot takes the same short time however large the cluster is. It counts as reading the state.
func (s *State) Snapshot() *Snapshot {
	s.cloning.Lock()
	defer s.cloning.Unlock()
	return &Snapshot{records{
		version: s.version, cluster: s.cluster, nodes: maps.Clone(s.nodes), tokens: maps.Clone(s.tokens),
		topics: s.topics.clone(), partitions: s.partitions.clone(),
		ledgers: s.ledgers.clone(), bookies: slices.Clip(s.bookies), tombstones: s.tombstones.clone(),
		groups: s.groups.clone(), cursors: s.cursors.clone(),
		queues: s.queues.clone(), queueCursors: s.queueCursors.clone(), queueReceipts: s.queueReceipts.clone(),
		receipts: slices.Clone(s.receipts), transactors: s.transactors.clone(), participants: s.participants.clone(),
	}}
}

// Export returns the full update that makes this state, in one piece. Equal states give equal updates.
func (s *State) Export() *metaapi.Update { return s.Snapshot().whole() }

func (s *Snapshot) whole() *metaapi.Update {
	return &metaapi.Update{Version: s.version, Full: true, Changes: slices.Collect(s.Changes())}
}

// Changes yields a change that puts each record.
func (s *Snapshot) Changes() iter.Seq[*metaapi.Change] {
	return s.changes(each(s.Ledgers(), func(l *metaapi.Ledger) metaapi.Change { return metaapi.Change{Ledger: l} }))
}

// Pages yields the updates that make the state, when they are merged in order. Nodes of format 1 know neither pages nor
// packed ledgers, so at that format there is one page, which holds everything.
func (s *Snapshot) Pages() iter.Seq[*metaapi.Update] {
	return func(yield func(*metaapi.Update) bool) {
		if s.Format() < 2 {
			yield(s.whole())
			return
		}
		page, weight := &metaapi.Update{Version: s.version, Full: true}, 0
		for c := range s.changes(s.packedLedgers) {
			if weight >= pageWeight {
				if page.More = true; !yield(page) {
					return
				}
				page, weight = &metaapi.Update{Version: s.version}, 0
			}
			page.Changes, weight = append(page.Changes, c), weight+Weight(c)
		}
		yield(page)
	}
}

func (s *Snapshot) packedLedgers(yield func(*metaapi.Change) bool) {
	var batch []packedLedger
	left := s.ledgers.len()
	for packed := range s.ledgers.values() {
		batch, left = append(batch, packed), left-1
		if len(batch) == pageWeight || left == 0 {
			if !yield(&metaapi.Change{PackedLedgers: &metaapi.PackedLedgers{Bookies: s.bookies, Ledgers: batch}}) {
				return
			}
			batch = nil
		}
	}
}

// changes yields a change that puts each record, after those that the record refers to. It is given the ledgers'.
func (s *Snapshot) changes(ledgers iter.Seq[*metaapi.Change]) iter.Seq[*metaapi.Change] {
	type change = metaapi.Change
	return concat(
		slices.Values([]*change{{Cluster: s.cluster}}),
		each(slices.Values(slices.Sorted(maps.Keys(s.nodes))), func(id string) change { return change{Node: s.nodes[id]} }),
		each(s.topics.values(), func(t *metaapi.Topic) change { return change{Topic: t} }),
		each(s.partitions.values(), func(p *metaapi.Partition) change { return change{Partition: p} }),
		ledgers,
		each(s.tombstones.values(), func(t *metaapi.Tombstone) change { return change{Tombstone: t} }),
		eachWithParts(s.groups.values(), func(g *metaapi.Group) []*change {
			changes := []*change{{Group: g}}
			for _, c := range s.Cursors(g.ID) {
				changes = append(changes, &change{Cursor: c})
			}
			return changes
		}),
		eachWithParts(s.queues.values(), func(q *metaapi.Queue) []*change {
			changes := []*change{{Queue: q}}
			for _, c := range s.QueueCursors(q.ID) {
				changes = append(changes, c.changes(s.Format())...)
			}
			if r := s.queueReceipts.get(q.ID); r != nil {
				changes = append(changes, &change{QueueReceipts: r})
			}
			return changes
		}),
		each(s.transactors.values(), func(t *metaapi.Transactor) change { return change{Transactor: t} }),
		each(s.participants.values(), func(p *metaapi.Participant) change { return change{Participant: p} }),
		each(slices.Values(s.Tokens()), func(t *metaapi.Token) change { return change{Token: t} }),
		each(slices.Values(s.receipts), func(r *metaapi.Receipt) change { return change{Receipt: r} }),
	)
}

func each[R any](records iter.Seq[R], put func(R) metaapi.Change) iter.Seq[*metaapi.Change] {
	return eachWithParts(records, func(r R) []*metaapi.Change { return []*metaapi.Change{new(put(r))} })
}

func eachWithParts[R any](records iter.Seq[R], put func(R) []*metaapi.Change) iter.Seq[*metaapi.Change] {
	return func(yield func(*metaapi.Change) bool) {
		for r := range records {
			for _, c := range put(r) {
				if !yield(c) {
					return
				}
			}
		}
	}
}

func concat[T any](sequences ...iter.Seq[T]) iter.Seq[T] {
	return func(yield func(T) bool) {
		for _, sequence := range sequences {
			for item := range sequence {
				if !yield(item) {
					return
				}
			}
		}
	}
}

// Encode returns the contents of a file that holds the snapshot: its pages, one after another. The file is marked with
// the cluster's format.
func (s *Snapshot) Encode(format versioned.Format) ([]byte, error) {
	var pages [][]byte
	for page := range s.Pages() {
		encoded, err := rpc.Marshal(page)
		if err != nil {
			return nil, err
		}
		pages = append(pages, encoded)
	}
	return format.At(s.Format()).Wrap(pages...), nil
}

// DecodeState returns the state in a file that Encode made. Its error matches versioned.ErrDamaged or
// versioned.ErrNewer.
func DecodeState(format versioned.Format, data []byte) (*State, error) {
	rest, err := format.Unwrap(data)
	if err != nil {
		return nil, err
	}
	state := NewState()
	for page := (metaapi.Update{More: true}); page.More; {
		page = metaapi.Update{}
		if rest, err = rpc.UnmarshalFirst(rest, &page); err != nil {
			return nil, fmt.Errorf("%s %w: %w", format.Name, versioned.ErrDamaged, err)
		}
		if slices.ContainsFunc(page.Changes, func(c *metaapi.Change) bool { return c.CountSetFieldsChange() != 1 }) {
			return nil, fmt.Errorf("%s %w: it has a record that this release does not know", format.Name, versioned.ErrNewer)
		}
		state.Merge(&page)
	}
	return state, nil
}

var backupFormat = versioned.Format{Name: "backup", Magic: [4]byte{'Q', 'B', 'A', 'K'}, Version: node.Format}

// EncodeBackup returns the contents of a backup file.
func EncodeBackup(s *Snapshot) ([]byte, error) { return s.Encode(backupFormat) }

// DecodeBackup returns the state in a backup file.
func DecodeBackup(data []byte) (*State, error) {
	// An operator picks the file, so the wrong one is likelier than damage.
	switch {
	case len(data) == 0:
		return nil, errors.New("it is empty")
	case !bytes.HasPrefix(data, backupFormat.Magic[:]):
		return nil, errors.New("it does not begin as a Quire backup does; if it is compressed, unpack it first")
	}
	return DecodeState(backupFormat, data)
}
