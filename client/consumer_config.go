package client

import (
	"cmp"
	"context"
	"time"

	"github.com/quire-mq/quire/internal/limits"
)

const (
	defaultSession  = 10 * time.Second
	shortestSession = time.Second
	longestSession  = time.Hour
)

// A CommitMode says when a consumer moves its group's cursor past a message.
type CommitMode int

const (
	// CommitAfter commits a message once it has been processed: when its handler
	// returns nil, or the next message is asked for. Each is processed at least
	// once, and more often only after a fault.
	CommitAfter CommitMode = iota
	// CommitBefore hands a message out only once its commit is confirmed. Each is
	// processed at most once, and costs a write to the metastore.
	CommitBefore
	// CommitManual commits only what is given to Mark or MarkAll. Mark what has
	// been processed whenever Buffered is false, and in OnLost: a group reads past
	// a resize only once all that came before it is committed.
	CommitManual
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
// Its callbacks run inside Next, Run and Close, between messages and one at a
// time. They may call Mark, MarkAll, Commit, Pause and Resume.
type ConsumerConfig struct {
	// Group is named as topics are. It is made if need be.
	Group string
	// Topics names at least one topic. Members may differ in their topics.
	Topics []string
	// From is where to start in a partition that has no cursor, as it lay when
	// the consumer was made. The default is Earliest, which is also where a
	// partition that is added later starts.
	From Position
	// UntilEnd stops once the group has reached the ends that the partitions had
	// when the consumer was made: this member has returned all of its own, and
	// the rest are committed that far.
	UntilEnd bool
	// Commit is CommitAfter by default.
	Commit CommitMode

	// Member is a fixed id, named as topics are. The default is a new one for
	// each consumer. With a fixed id Close does not leave the group, so a
	// restart within SessionTimeout finds the same partitions and moves no others.
	Member string
	// SessionTimeout is how long the member may go unheard before it loses its
	// partitions: from a second to an hour, by default 10 seconds. It has nothing
	// to do with how long a message takes.
	SessionTimeout time.Duration
	// Plan shares out the partitions while this member leads the group, so give
	// every member the same. The default is the coordinator's sticky plan, which
	// is even and moves as few as it can.
	Plan Planner
	// BufferBytes is as in ReaderConfig.
	BufferBytes int

	// OnGained is told of partitions before any of their messages, with the
	// group's cursors. To start elsewhere, as from offsets in a store of your own,
	// it changes their Offset; NoOffset means From. If it fails, Next returns its
	// error, and calls it again the next time.
	OnGained func(ctx context.Context, gained []Cursor) error
	// OnLost is told of partitions after the last of their messages, with the
	// offset that follows it. Next or Close returns its error.
	//
	// A clean loss is a handover, or Close. With CommitManual the partitions go to
	// nobody else until OnLost returns, and what it marks is committed first. In the
	// other modes they may have gone already, with all that was processed committed.
	// After a loss that is not clean, nothing more can be committed, and another
	// member may be repeating what was not.
	OnLost func(ctx context.Context, lost []Cursor, clean bool) error
	// OnGap, if set, is given each gap in place of Next or Run returning it. If it
	// fails, they return its error, and the gap comes again.
	OnGap func(ctx context.Context, gap *Gap) error
	// OnWait is as in ReaderConfig, and runs inside NewConsumer too. It is also told
	// when the coordinator is out of reach, and when UntilEnd waits for other members.
	OnWait func(reason error)
}

// settle checks cfg and fills in its defaults, other than the member's id.
func (cfg *ConsumerConfig) settle() error {
	if err := checkGroupName(cfg.Group); err != nil {
		return err
	}
	if err := limits.CheckName("member", cfg.Member); err != nil && cfg.Member != "" {
		return errorf(ErrInvalid, "%v", err)
	}
	cfg.Topics = distinct(cfg.Topics)
	cfg.SessionTimeout = cmp.Or(cfg.SessionTimeout, defaultSession)
	cfg.BufferBytes = cmp.Or(cfg.BufferBytes, defaultPrefetchBytes)
	switch {
	case len(cfg.Topics) == 0:
		return errorf(ErrInvalid, "a consumer needs at least one topic")
	case cfg.Commit < CommitAfter || cfg.Commit > CommitManual:
		return errorf(ErrInvalid, "there is no commit mode %d", cfg.Commit)
	case cfg.SessionTimeout < shortestSession || cfg.SessionTimeout > longestSession:
		return errorf(ErrInvalid, "the session timeout must be from 1s to 1h; got %v", cfg.SessionTimeout)
	case cfg.BufferBytes < 0:
		return errorf(ErrInvalid, "a consumer's buffer size cannot be negative")
	}
	return nil
}
