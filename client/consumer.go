package client

import (
	"cmp"
	"context"
	"io"
	"iter"
	"slices"
	"time"

	"github.com/quire-mq/quire/client/internal/consumer"
	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/client/internal/fetch"
	"github.com/quire-mq/quire/client/internal/group"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/xslices"
)

const defaultSessionTimeout = 10 * time.Second

// A CommitMode says when a consumer moves its group's cursor past a message.
type CommitMode int

const (
	// CommitAfter marks a message as processed when its handler returns nil, or the next message is asked for. The
	// marks are committed in the background, about every 100 ms. Each message is processed at least once, and more
	// often only after a fault.
	CommitAfter CommitMode = iota
	// CommitBefore returns a message only once its commit is confirmed. Each is processed at most once, and costs a write
	// to the metastore.
	CommitBefore
	// CommitManual commits only what is given to Mark or MarkAll. Mark what has been processed whenever Buffered is false,
	// and in OnLost: a group reads past a resize only once all that came before it is committed.
	CommitManual
	// CommitInTransaction commits a message with the transaction that received it, so that what the transaction sends is
	// stored exactly once. Read with Transactor.Process or Tx.Receive. Next, Run and All fail with ErrInvalid, and Mark
	// and MarkAll do nothing.
	CommitInTransaction
)

// NoOffset is the offset of a partition in which a group has never had a cursor.
const NoOffset int64 = -1

// A Cursor is a place in one partition.
type Cursor struct {
	Topic     string
	Partition int
	// Offset is the next to be processed, or NoOffset.
	Offset int64
}

// ConsumerConfig says which group to join, and how to read for it.
//
// Its callbacks run inside Next, Run and Close, between messages and one at a time. They may call Mark, MarkAll,
// Commit, Pause and Resume.
type ConsumerConfig struct {
	// Group is named as topics are. It is made if need be.
	Group string
	// Topics names at least one topic. Members may differ in their topics.
	Topics []string
	// From is where to start in a partition that has no cursor. It is turned into an offset when the consumer is made.
	// The default is Earliest, which is also where a partition that is added later starts.
	From Position
	// UntilEnd stops once the group has reached the ends that the partitions had when the consumer was made: this member
	// has read its own partitions to those ends, and the group has committed the others that far.
	UntilEnd bool
	// Commit is CommitAfter by default.
	Commit CommitMode

	// Member is a fixed id, named as topics are. The default is a new one for each consumer. With a fixed id Close does
	// not leave the group, so a restart within SessionTimeout finds the same partitions and moves no others.
	Member string
	// SessionTimeout is how long the member may go unheard before it loses its partitions: from a second to an hour, by
	// default 10 seconds. It has nothing to do with how long a message takes.
	SessionTimeout time.Duration
	// Plan assigns the partitions while this member is the group's oldest, so give every member the same Planner. The
	// default is the coordinator's sticky plan, which is even and moves as few partitions as it can.
	Plan Planner
	// BufferBytes is as in ReaderConfig.
	BufferBytes int

	// OnGained is told of partitions before any of their messages, with the group's cursors. To start elsewhere, as from
	// offsets in a store of your own, it changes their Offset; NoOffset means From. If it fails, Next returns its error,
	// and calls it again the next time.
	OnGained func(ctx context.Context, gained []Cursor) error
	// OnLost is told of partitions after the last of their messages, with the offset that follows it. Next or Close
	// returns its error.
	//
	// A clean loss is a handover, or Close. With CommitManual the partitions go to nobody else until OnLost returns, and
	// what it marks is committed first. In the other modes they may have gone already, after a commit of all that was
	// processed. After an unclean loss, nothing more can be committed, and another member may repeat the rest.
	OnLost func(ctx context.Context, lost []Cursor, clean bool) error
	// OnGap, if set, is given the gaps that Next or Run would return. If it fails, they return its error, and the gap
	// comes again.
	OnGap func(ctx context.Context, gap *Gap) error
	// OnWait is as in ReaderConfig, and runs inside NewConsumer too. It is also told when the coordinator is out of reach,
	// and when UntilEnd waits for other members.
	OnWait func(reason error)
}

func (cfg ConsumerConfig) check() error {
	if err := errs.CheckName("group", cfg.Group); err != nil {
		return err
	}
	if err := errs.CheckName("member", cfg.Member); err != nil && cfg.Member != "" {
		return err
	}
	switch {
	case len(cfg.Topics) == 0:
		return errs.New(ErrInvalid, "a consumer needs at least one topic")
	case cfg.Commit < CommitAfter || cfg.Commit > CommitInTransaction:
		return errs.New(ErrInvalid, "there is no commit mode %d", cfg.Commit)
	case cfg.SessionTimeout < time.Second || cfg.SessionTimeout > time.Hour:
		return errs.New(ErrInvalid, "the session timeout must be from 1s to 1h; got %v", cfg.SessionTimeout)
	case cfg.BufferBytes < 0:
		return errs.New(ErrInvalid, "a consumer's buffer size cannot be negative")
	}
	return nil
}

func (cfg ConsumerConfig) onGained(ctx context.Context, gained []group.View) (map[group.Key]int64, error) {
	if cfg.OnGained == nil {
		return nil, nil
	}
	cursors := xslices.Map(gained, cursorFrom)
	err := cfg.OnGained(ctx, cursors)
	// The callback may have sorted the cursors.
	starts := make(map[group.Key]int64, len(cursors))
	for _, c := range cursors {
		starts[group.Key{Topic: c.Topic, Partition: c.Partition}] = c.Offset
	}
	return starts, err
}

func (cfg ConsumerConfig) onLost(ctx context.Context, lost []group.View, clean bool) error {
	if cfg.OnLost == nil {
		return nil
	}
	return cfg.OnLost(ctx, xslices.Map(lost, cursorFrom), clean)
}

func cursorFrom(v group.View) Cursor { return Cursor{v.Topic, v.Partition, v.Next} }

// A Consumer is a member of a group. It reads the partitions that the group gives it, each in order, and moves the
// group's cursors as its CommitMode says. Heartbeats and commits go on in the background, however long a message takes.
//
// Run, All, Next and Buffered are for one goroutine at a time. The other methods are safe for concurrent use.
type Consumer struct {
	inner *consumer.Consumer
	// transactional is set with CommitInTransaction.
	transactional bool
}

// NewConsumer joins a group. ctx bounds only this call. Partitions may be given to the consumer from then on, so read
// from it or close it.
func (c *Client) NewConsumer(ctx context.Context, cfg ConsumerConfig) (*Consumer, error) {
	cfg.SessionTimeout = cmp.Or(cfg.SessionTimeout, defaultSessionTimeout)
	if err := cfg.check(); err != nil {
		return nil, err
	}
	transactional := cfg.Commit == CommitInTransaction
	settings := consumer.Config{
		Config: fetch.Config{
			Topics: xslices.Distinct(cfg.Topics), From: cfg.From.inner, UntilEnd: cfg.UntilEnd,
			BufferBytes: cmp.Or(cfg.BufferBytes, defaultPrefetchBytes), OnWait: cfg.OnWait,
		},
		Group: cfg.Group, Member: cfg.Member, SessionTimeout: cfg.SessionTimeout,
		CommitBefore: cfg.Commit == CommitBefore, CommitManual: cfg.Commit == CommitManual || transactional,
		OnGained: cfg.onGained, OnLost: cfg.onLost,
	}
	if cfg.Plan != nil {
		settings.Plan = cfg.Plan.answer
	}
	if cfg.OnGap != nil {
		settings.OnGap = func(ctx context.Context, item fetch.Item) error {
			return cfg.OnGap(ctx, new(gapFrom(item.Topic, item.Partition, item.Gap)))
		}
	}
	inner, err := consumer.New(ctx, c.conn, settings)
	if err != nil {
		return nil, err
	}
	return &Consumer{inner, transactional}, nil
}

// Run calls handle with each message in turn. With CommitAfter, a message counts as processed once handle returns nil,
// and its commit follows in the background.
//
// It returns nil at the end that UntilEnd set, and otherwise the first error from handle or from Next, which includes a
// *Gap unless OnGap is set. It may then be called again. A message that handle failed or panicked on is not committed
// and comes again, except with CommitBefore.
func (c *Consumer) Run(ctx context.Context, handle func(context.Context, Message) error) error {
	for {
		m, err := c.Next(ctx)
		if err == io.EOF { //nolint:errorlint // a callback's error that wraps it is not the end
			return nil
		}
		if err == nil {
			err = c.process(ctx, m, handle)
		}
		if err != nil {
			return err
		}
	}
}

func (c *Consumer) process(ctx context.Context, m Message, handle func(context.Context, Message) error) error {
	processed := false
	defer func() { c.inner.Finish(processed) }() // even if handle panics
	err := handle(ctx, m)
	processed = err == nil
	return err
}

// All yields what Next returns. It goes on after a *Gap, and ends after any other error, or quietly at io.EOF.
//
// A loop that breaks has not asked for another message, so its last one is committed only if you Mark it.
func (c *Consumer) All(ctx context.Context) iter.Seq2[Message, error] { return messages(ctx, c.Next) }

// Next returns the next message, waiting for one if need be. With CommitAfter, calling it says that the last message
// has been processed, even if ctx has ended.
//
// After these errors, call Next again to go on; no message is lost:
//   - a *Gap, which the cursor moves past as it would a message;
//   - the context's error, or a callback's;
//   - ErrUnavailable, when a partition or the coordinator could not be reached
//     for Config.Timeout, which by default applies only with UntilEnd;
//   - ErrTLS, when no broker can be trusted;
//   - ErrInvalid, when the coordinator refused the plan and made its own.
//
// Any other is returned again at every call: io.EOF at the end that UntilEnd set, ErrMemberReplaced, ErrTopicNotFound,
// ErrUnauthenticated, ErrForbidden, ErrClosed, or a partition's fault such as ErrCorrupt, which lasts until Seek is
// called on the partition, or the member loses it.
func (c *Consumer) Next(ctx context.Context) (Message, error) {
	if c.transactional {
		return Message{}, errs.New(ErrInvalid, "with CommitInTransaction, read with Transactor.Process or Tx.Receive")
	}
	var item fetch.Item
	if err := c.inner.Next(ctx, &item); err != nil {
		return Message{}, err
	}
	return messageFrom(&item)
}

// Buffered reports whether Next has something to return without waiting. When it is false, flush any output and mark
// the messages that it came from.
func (c *Consumer) Buffered() bool { return c.inner.Buffered() }

// Mark says that a message has been processed, as have all before it in its partition. It does not block: the commit
// follows within about 100 ms, and is retried while the partition is held. Mark ignores a lost partition.
func (c *Consumer) Mark(m Message) {
	if !c.transactional {
		c.inner.Member.Mark(group.Key{Topic: m.Topic, Partition: m.Partition}, m.Offset+1)
	}
}

// MarkAll marks every message that has been returned, the last one included.
func (c *Consumer) MarkAll() {
	if !c.transactional {
		c.inner.Member.MarkAll()
	}
}

// Commit commits what has been marked, by the user or by CommitAfter, and waits until that is in the metastore. It
// fails with ErrNotHeld if a partition was taken away first, unless Next has dealt with that loss already. After
// ErrUnavailable or cancellation the consumer goes on trying.
func (c *Consumer) Commit(ctx context.Context) error { return c.inner.Commit(ctx) }

// Pause stops a partition's messages until Resume, and discards what had been fetched from it. The member keeps the
// partition, and the pause outlasts a rebalance. To pause them all, just stop asking for messages.
func (c *Consumer) Pause(topic string, partition int) {
	c.inner.Member.SetPaused(group.Key{Topic: topic, Partition: partition}, true)
}

// Resume undoes Pause, and wakes a Next that is waiting.
func (c *Consumer) Resume(topic string, partition int) {
	c.inner.Member.SetPaused(group.Key{Topic: topic, Partition: partition}, false)
}

// Seek moves the group's cursor in a partition that this member holds, forwards or back, and blocks until that
// partition's next message is sure to come from the new position. It calls neither OnLost nor OnGained. It fails with
// ErrNotHeld if the partition is another's. After ErrUnavailable or cancellation the cursor may yet move.
func (c *Consumer) Seek(ctx context.Context, topic string, partition int, to Position) error {
	return c.inner.Seek(ctx, group.Key{Topic: topic, Partition: partition}, to.inner)
}

// Close calls OnLost, commits what has been marked and leaves the group, unless the member's id is fixed. It gives up
// on the cluster after 10 seconds, or Config.Timeout if that is less. Its errors are those of OnLost and Commit.
//
// A message that is still being processed is not committed unless it was marked, so to stop Run without a repeat, end
// its context and let it return first. A waiting Next returns ErrClosed. Close may be called more than once, but not
// from a callback.
func (c *Consumer) Close() error { return c.inner.Close() }

// A Planner shares out a group's partitions, by setting the Member of each share to one that subscribes to its topic.
// Members come in order of id, and shares topic by topic, in order of partition.
//
// It runs on a goroutine of its own, and Close waits for it. If it takes over 5 seconds or its plan is wrong, the
// coordinator makes a sticky one.
type Planner func(members []GroupMember, shares []Share)

func (plan Planner) answer(request *brokerapi.PlanRequest) []*brokerapi.Share {
	shares := xslices.Map(request.Shares, func(s *brokerapi.Share) Share {
		return Share{s.Topic, int(s.Partition), s.Member, s.Removed}
	})
	plan(membersFrom(request.Members), shares)
	return xslices.Map(shares, func(s Share) *brokerapi.Share {
		return &brokerapi.Share{Topic: s.Topic, Partition: int32(s.Partition), Member: s.Member, Removed: s.Removed}
	})
}

// A Share is a partition and the member that is to read it.
type Share struct {
	Topic     string
	Partition int
	// Member is the Planner's to set. It starts as the partition's member in the current plan, or empty.
	Member string
	// Removed says that a resize has removed the partition, so that it has little left to read.
	Removed bool
}

// PlanRange gives each member a run of consecutive partitions of each of its topics. Topics with the same size and
// subscribers are split alike, so equal keys meet in one member.
func PlanRange(members []GroupMember, shares []Share) {
	type kind struct {
		topic   string
		removed bool
	}
	runs := make(map[kind][]*Share)
	for i, s := range shares {
		k := kind{s.Topic, s.Removed}
		runs[k] = append(runs[k], &shares[i])
	}
	for k, run := range runs {
		readers := subscribers(members, k.topic)
		if len(readers) == 0 {
			continue
		}
		for i, s := range run {
			s.Member = members[readers[i*len(readers)/len(run)]].ID
		}
	}
}

// PlanRoundRobin deals the partitions of all topics to the members in turn.
func PlanRoundRobin(members []GroupMember, shares []Share) {
	var (
		topic   string
		readers []int
		turn    int
	)
	for _, removed := range []bool{false, true} {
		for i, s := range shares {
			if s.Topic != topic {
				topic, readers = s.Topic, subscribers(members, s.Topic)
			}
			if s.Removed == removed && len(readers) > 0 {
				next, _ := slices.BinarySearch(readers, turn)
				reader := readers[next%len(readers)]
				shares[i].Member, turn = members[reader].ID, reader+1
			}
		}
	}
}

// subscribers returns the indexes of the members that read a topic.
func subscribers(members []GroupMember, topic string) (indexes []int) {
	for i, m := range members {
		if slices.Contains(m.Topics, topic) {
			indexes = append(indexes, i)
		}
	}
	return indexes
}
