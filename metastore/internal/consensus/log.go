package consensus

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/wake"
)

const (
	// A snapshot is due once the log has grown by snapshotAfterBytes, or by the last snapshot's size if that is more. So
	// writing snapshots never costs much more than writing the log. A small one is also due after SnapshotEvery entries.
	snapshotAfterBytes = 8 << 20
	// trailingBytes bounds the entries that a snapshot leaves in the log, for followers that are a little behind.
	trailingBytes = 2 << 20
)

// The keys under which Raft keeps its term and its vote.
const (
	termKey     = "CurrentTerm"
	voteTermKey = "LastVoteTerm"
	voteKey     = "LastVoteCand"
)

// A position is the term and index of a log's last entry.
type position struct{ term, index int64 }

// before reports whether a log that ends at p is less up to date than one that ends at q.
func (p position) before(q position) bool {
	return p.term < q.term || p.term == q.term && p.index < q.index
}

// logContents is the state and the entries that result from replaying a log file's records.
type logContents struct {
	state metaapi.LogState
	// entries have consecutive indexes.
	entries []*metaapi.LogEntry
}

// add stores entries, replacing any that it holds from their first index on. If it does not hold the entry just before
// them, it drops all that it held: the new entries then either replace those or follow a snapshot that covers them.
func (c *logContents) add(entries []*metaapi.LogEntry) {
	if len(entries) == 0 {
		return
	}
	keep := 0
	if previous := c.entry(entries[0].Index - 1); previous != nil {
		keep = int(previous.Index-c.entries[0].Index) + 1
	}
	c.entries = append(slices.Delete(c.entries, keep, len(c.entries)), entries...)
}

func (c *logContents) entry(index int64) *metaapi.LogEntry {
	if len(c.entries) == 0 || index < c.entries[0].Index || index > c.last().index {
		return nil
	}
	return c.entries[index-c.entries[0].Index]
}

func (c *logContents) last() position {
	if len(c.entries) == 0 {
		return position{}
	}
	last := c.entries[len(c.entries)-1]
	return position{last.Term, last.Index}
}

func storedEntry(e *raft.Log) *metaapi.LogEntry {
	return &metaapi.LogEntry{Index: int64(e.Index), Term: int64(e.Term), Kind: int8(e.Type), Data: e.Data}
}

func raftEntry(e *metaapi.LogEntry) raft.Log {
	return raft.Log{Index: uint64(e.Index), Term: uint64(e.Term), Type: raft.LogType(e.Kind), Data: e.Data}
}

// A logStore is Raft's log, term and vote: it implements raft.LogStore and raft.StableStore. Snapshots bound it in
// bytes, so all of it is in memory too, and its file is read only at a start. A write that fails stops the node.
type logStore struct {
	reserve *reserve
	// trailing bounds the number of entries that a snapshot leaves.
	trailing int
	// soleVoter says that the Raft group had one voter when the log was opened.
	soleVoter bool
	fail      func(error)
	// noteWrite is called after each successful write, with the time at which it began.
	noteWrite func(began time.Time)
	// snapshotDue is signalled when the log has grown enough for a snapshot.
	snapshotDue wake.Signal

	// writing is held while the file is used. It is taken before mu.
	writing sync.Mutex
	file    *logFile
	// rewrittenEnd is where the file ended when it was last rewritten.
	rewrittenEnd int64
	err          error

	mu sync.RWMutex
	logContents
	// voteTerm is the term of the vote that Raft is about to store.
	voteTerm int64
	// unsaved is set when the state has been updated since the last write began.
	unsaved bool
	// snapshot is where the latest snapshot ends.
	snapshot      position
	snapshotBytes int64
}

func (s *logStore) StoreLog(entry *raft.Log) error { return s.StoreLogs([]*raft.Log{entry}) }

func (s *logStore) StoreLogs(entries []*raft.Log) error {
	stored := make([]*metaapi.LogEntry, len(entries))
	for i, entry := range entries {
		stored[i] = storedEntry(entry)
	}
	return s.write(stored, func(state *metaapi.LogState) { state.Writes++ })
}

// write stores entries, and applies change to the state. Readers see neither until both are durable.
//
// change is called twice: first on the copy of the state that is written, and then on the state in memory. The copy
// cannot simply replace that state, which may have been updated during the write.
func (s *logStore) write(entries []*metaapi.LogEntry, change func(*metaapi.LogState)) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	if s.err != nil {
		return s.err
	}
	began := time.Now()
	if err := s.file.syncDirOnce(); err != nil {
		return s.haltUnlessShortage(err)
	}
	s.mu.Lock()
	state := s.state
	s.unsaved = false
	limit := max(snapshotAfterBytes, s.snapshotBytes)
	s.mu.Unlock()
	change(&state)
	payload, err := rpc.Marshal(&metaapi.LogRecord{State: &state, Entries: entries})
	if err == nil {
		err = s.file.append(payload)
	}
	if err != nil {
		return s.halt(err)
	}
	s.mu.Lock()
	change(&s.state)
	s.add(entries)
	manyEntries := s.snapshotBytes < snapshotAfterBytes && s.last().index-s.snapshot.index > int64(s.trailing)
	s.mu.Unlock()
	s.noteWrite(began)

	if s.reserve.short.Load() {
		limit = growthBytes // The disk is short of space, so an earlier snapshot keeps the log small.
	}
	if manyEntries || s.file.end-s.rewrittenEnd > limit {
		s.snapshotDue.Notify()
	}
	return nil
}

// halt refuses all further writes, and stops the node. The caller holds writing.
func (s *logStore) halt(err error) error {
	s.err = diskError(err)
	s.fail(s.err)
	return s.err
}

// haltUnlessShortage handles the error of a step that may be tried again. A shortage of space or descriptors may pass,
// and anything else stops the node.
func (s *logStore) haltUnlessShortage(err error) error {
	if err == nil || isShortage(err) {
		return err
	}
	return s.halt(err)
}

func isShortage(err error) bool { return disk.IsFull(err) || disk.IsExhausted(err) }

func diskError(err error) error {
	if disk.IsFull(err) {
		return fmt.Errorf("the disk is full: %w", err)
	}
	return err
}

// updateState changes the state in memory. The next write, or save, makes that durable.
func (s *logStore) updateState(change func(*metaapi.LogState)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	before := s.state
	change(&s.state)
	s.unsaved = s.unsaved || !before.Equals(&s.state)
}

// save makes the state durable, if it has been updated.
func (s *logStore) save() error {
	s.mu.RLock()
	unsaved := s.unsaved
	s.mu.RUnlock()
	if !unsaved {
		return nil
	}
	return s.write(nil, func(*metaapi.LogState) {})
}

// current returns the state, and where the log ends, in an entry or in the snapshot.
func (s *logStore) current() (metaapi.LogState, position) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if last := s.last(); last.index >= s.snapshot.index {
		return s.state, last
	}
	return s.state, s.snapshot
}

// contradicts reports whether any of some entries would replace one that is committed.
func (s *logStore) contradicts(entries []*raft.Log, committed uint64) bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.ContainsFunc(entries, func(e *raft.Log) bool {
		// What is left in the log under an installed snapshot may never have been committed.
		held := s.entry(int64(e.Index))
		return held != nil && held.Index > s.snapshot.index && e.Index <= committed && held.Term != int64(e.Term)
	})
}

func (s *logStore) GetLog(index uint64, entry *raft.Log) error {
	s.mu.RLock()
	defer s.mu.RUnlock()
	stored := s.entry(int64(index))
	if stored == nil {
		return raft.ErrLogNotFound
	}
	*entry = raftEntry(stored)
	return nil
}

func (s *logStore) FirstIndex() (uint64, error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if len(s.entries) == 0 {
		return 0, nil
	}
	return uint64(s.entries[0].Index), nil
}

func (s *logStore) LastIndex() (uint64, error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return uint64(s.last().index), nil
}

func (s *logStore) noteSnapshot(end position, bytes int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if end.index >= s.snapshot.index {
		s.snapshot, s.snapshotBytes = end, bytes
	}
}

// dropContradicted removes the entries up to the snapshot's index if the log has another term there, which shows that
// they cannot be trusted. Raft would keep them, and send them to followers if this node became the leader. Later
// entries stay until a leader replaces them, since Raft caches the log's last index.
func (s *logStore) dropContradicted() error {
	s.writing.Lock()
	defer s.writing.Unlock()
	s.mu.RLock()
	contents, end := s.logContents, s.snapshot
	s.mu.RUnlock()
	held := contents.entry(end.index)
	if s.err != nil || held == nil || held.Term == end.term {
		return s.err
	}
	contents.entries = slices.Clone(contents.entries[end.index-contents.entries[0].Index+1:])
	return s.haltUnlessShortage(s.rewrite(contents))
}

// followsSnapshot reports whether a request's entries come directly after the latest snapshot.
func (s *logStore) followsSnapshot(r *raft.AppendEntriesRequest) bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.snapshot == position{int64(r.PrevLogTerm), int64(r.PrevLogEntry)}
}

// DeleteRange implements raft.LogStore. Raft deletes the start of the log once it has a snapshot of it. It deletes the
// end only to store other entries there, which replace it in one write.
func (s *logStore) DeleteRange(from, to uint64) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	// Only the holder of writing changes the entries.
	s.mu.RLock()
	contents, snapshot := s.logContents, s.snapshot
	s.mu.RUnlock()
	// A range that has an entry before it, or that goes past the snapshot, is the end of the log. Nothing is deleted
	// then, since the next write replaces those entries.
	if s.err != nil || contents.entry(int64(from)-1) != nil || int64(to) > snapshot.index {
		return s.err
	}
	room := trailingBytes
	if s.reserve.short.Load() {
		room = 0
	}
	// The entries after to are kept. So are those just before it, for slow followers, up to a limit in bytes and count.
	first := len(contents.entries)
	for ; first > 0; first-- {
		entry := contents.entries[first-1]
		room -= len(entry.Data)
		if entry.Index <= int64(to) && (room <= 0 || len(contents.entries)-first >= s.trailing) {
			break
		}
	}
	// Raft compares its snapshot with the log's last index, so the last entry stays.
	contents.entries = slices.Clone(contents.entries[max(0, min(first, len(contents.entries)-1)):])
	if err := s.rewrite(contents); err != nil {
		return s.haltUnlessShortage(err)
	}
	return s.haltUnlessShortage(s.refill())
}

// rewrite replaces the log file with a new one that has the given contents. The caller holds writing.
func (s *logStore) rewrite(contents logContents) error {
	// The state has a record to itself, so that it outlasts damage to the entries.
	state, err := rpc.Marshal(&metaapi.LogRecord{State: &contents.state})
	if err != nil {
		return err
	}
	entries, err := rpc.Marshal(&metaapi.LogRecord{State: &contents.state, Entries: contents.entries})
	if err != nil {
		return err
	}
	file, err := createLogFile(s.reserve, state, entries)
	if err != nil {
		return err
	}
	if s.file != nil {
		_ = s.file.file.Close() // It has been synced, and replaced.
	}
	s.file, s.rewrittenEnd = file, file.end
	s.mu.Lock()
	s.entries = contents.entries
	s.mu.Unlock()
	return file.syncDirOnce()
}

// refillIfShort refills a reserve that is short, in case the disk has room again.
func (s *logStore) refillIfShort() {
	s.writing.Lock()
	defer s.writing.Unlock()
	if s.err == nil && s.reserve.short.Load() {
		_ = s.haltUnlessShortage(s.refill())
	}
}

func (s *logStore) refill() error {
	s.mu.RLock()
	bytes := s.snapshotBytes
	s.mu.RUnlock()
	return s.reserve.fill(bytes)
}

// SetUint64 implements raft.StableStore. It writes nothing, and so cannot fail, which would make Raft panic. A term is
// stored with the first vote or entry of that term. Until then the node has promised nothing in it, so forgetting the
// term is no worse than missing a message.
func (s *logStore) SetUint64(key []byte, n uint64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if string(key) == termKey {
		s.state.Term = max(s.state.Term, int64(n))
	} else {
		s.voteTerm = int64(n)
	}
	return nil
}

func (s *logStore) GetUint64(key []byte) (uint64, error) {
	state, _ := s.current()
	if string(key) == termKey {
		return uint64(state.Term), nil
	}
	return uint64(state.VoteTerm), nil
}

// Set implements raft.StableStore. Raft's one value that is not a number is its vote.
func (s *logStore) Set(_, vote []byte) error {
	s.mu.RLock()
	term := s.voteTerm
	s.mu.RUnlock()
	return s.write(nil, func(state *metaapi.LogState) {
		state.VoteTerm, state.Vote = term, string(vote)
		state.Writes++
	})
}

// Get implements raft.StableStore. It returns nil if the node has never voted.
func (s *logStore) Get([]byte) ([]byte, error) {
	if state, _ := s.current(); state.Vote != "" {
		return []byte(state.Vote), nil
	}
	return nil, nil
}

// Close closes the files. Whatever was acknowledged is already durable.
func (s *logStore) Close() error {
	s.writing.Lock()
	defer s.writing.Unlock()
	s.err = raft.ErrRaftShutdown
	err := s.reserve.file.Close()
	if s.file != nil {
		err = errors.Join(err, s.file.file.Close())
	}
	return err
}
