// Package history records what the clients of a trial did and saw, and what was
// done to the cluster meanwhile. Events are kept in the order that they ended.
package history

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
)

// An Op is a kind of event.
type Op string

// What clients do.
const (
	// Write is a send, with its place if it succeeded.
	Write Op = "write"
	// Warning is a producer being told that acknowledged messages may have been lost.
	Warning Op = "warning"
	// Open is the making of a plain reader, which finds its start some time after Start.
	Open Op = "open"
	// Read is a message handed to a reader or a group's member.
	Read Op = "read"
	// Gap is a report that Offset up to Next holds nothing, for the reason in Note.
	Gap Op = "gap"
	// Poll is a read that gave an error. It failed if the error is there to stay.
	Poll Op = "poll"
	// Join and Leave begin and end a member.
	Join  Op = "join"
	Leave Op = "leave"
	// Gain gives a member a partition, with the group's cursor in Offset. The cursor
	// was read some time after Start.
	Gain Op = "gain"
	// Commit moves a group's cursor to Offset.
	Commit Op = "commit"
	// Work is a handler beginning a job, at End. The lease was taken some time after Start.
	Work Op = "work"
	// Settle is a handler's verdict, in Note, which it gave no sooner than Start.
	Settle Op = "settle"
	// Quit ends a worker. It failed if the worker met an error that is there to stay.
	Quit Op = "quit"
	// Letter is a dead letter that was read, with the place, attempts and reason in its headers.
	Letter Op = "letter"
)

// What clients do in the transaction that an event's Transaction names.
const (
	// Send is a message of the transaction, with its place if it was stored.
	Send Op = "send"
	// Fence is another producer taking the transactional id, while the transaction is open.
	Fence Op = "fence"
	// End is the producer's decision, in Note, which it acted on no sooner than Start. It succeeded if the transaction
	// committed.
	End Op = "end"
	// Resolve asks how a transaction ended whose outcome was unknown. It succeeded if that committed.
	Resolve Op = "resolve"
	// Forgotten is a producer being told that the cluster no longer knows the transaction.
	Forgotten Op = "forgotten"
)

// A producer's decisions. One that abandons a transaction goes away without a word.
const (
	TryCommit = "commit"
	Abort     = "abort"
	Abandon   = "abandon"
)

// What the operator does.
const (
	// Change is the admin call in Actor, which gives the object in Key the state in Note.
	Change Op = "change"
	// State says that the object in Key had the state in Note, at some moment between Start and End.
	State Op = "state"
	// Steer is the call in Note on a queue or, with Partition and Offset, on one of its jobs.
	Steer Op = "steer"
	// Compact is a call that compacts all that Topic held at Start.
	Compact Op = "compact"
	// Truncate is a call that drops the messages of Topic below Offset.
	Truncate Op = "truncate"
)

// The calls that steer a queue.
const (
	Alter      = "alter"
	Pause      = "pause"
	Resume     = "resume"
	Purge      = "purge"
	RetryJob   = "retry"
	DiscardJob = "discard"
	RedriveJob = "redrive"
)

// DeadSuffix follows a queue's name in that of its dead-letter topic.
const DeadSuffix = ".dead"

// A handler's verdicts. The client makes HandBack of a Fail if the worker is stopping.
const (
	Ack      = "ack"
	Fail     = "fail"
	Reject   = "reject"
	HandBack = "hand back"
	// Postpone fails the attempt, and asks for a retry long after the trial.
	Postpone = "postpone"
)

// What the trial does.
const (
	// Node says that the node named in Actor has the address in Key.
	Node Op = "node"
	// Build gives the servers' version in Note.
	Build Op = "build"
	// Fault is one of the kind in Actor, on the target in Key. It succeeded if it was
	// confirmed, by the evidence in Note.
	Fault Op = "fault"
	// Backup is the taking of the backup that the next restore uses.
	Backup Op = "backup"
	// Repaired says that the cluster has got over all damage to disks so far.
	Repaired Op = "repaired"
	// Healed marks the end of all faults.
	Healed Op = "healed"
	// Await is a wait for what Note says, which a sound cluster brings about.
	Await Op = "await"
	// Audit gives the checksum of each copy of a ledger that could be read whole. It
	// failed if it met damage in a copy that the cluster took for whole.
	Audit Op = "audit"
)

// An Outcome says how an operation ended.
type Outcome string

// An operation that failed has not happened and never will. One whose outcome is
// unknown may have, or may yet.
const (
	Succeeded Outcome = "succeeded"
	Failed    Outcome = "failed"
	Unknown   Outcome = "unknown"
)

// FinalReader is the actor that reads each topic through once the writes have ended.
const FinalReader = "final"

// KafkaReader is the actor that follows the topics of transactions through Kafka's protocol, in no group.
const KafkaReader = "kafka-reader"

// An ID names a message by its producer, and how many that had sent before it.
type ID struct {
	Producer string `json:"producer"`
	Sequence int    `json:"sequence"`
}

// An Event is one operation. Its times count from the start of the trial.
type Event struct {
	Op      Op            `json:"op"`
	Start   time.Duration `json:"start_ns"`
	End     time.Duration `json:"end_ns"`
	Outcome Outcome       `json:"outcome"`
	Error   string        `json:"error,omitempty"`
	Actor   string        `json:"actor,omitempty"`
	Group   string        `json:"group,omitempty"`
	Queue   string        `json:"queue,omitempty"`
	Attempt int           `json:"attempt,omitempty"`

	Topic     string `json:"topic,omitempty"`
	Partition int    `json:"partition"`
	Offset    int64  `json:"offset"`
	Next      int64  `json:"next,omitempty"`

	ID  ID     `json:"id,omitzero"`
	Key string `json:"key,omitempty"`
	// Sum is that of a message's value and own headers, and Size that of its value.
	Sum  uint32 `json:"sum,omitempty"`
	Size int    `json:"size,omitempty"`
	// Tombstone says that the value is nil.
	Tombstone bool `json:"tombstone,omitempty"`
	// Stamped is the append time of a message that was read.
	Stamped time.Duration `json:"stamped_ns,omitempty"`

	Transaction string `json:"transaction,omitempty"`
	// Amount is what a message adds to its partition's balance, and Origin the message that it is a copy of.
	Amount int `json:"amount,omitempty"`
	Origin ID  `json:"origin,omitzero"`

	// Bookies names those among a fault's nodes. It struck between Start and Confirmed.
	Bookies   []string      `json:"bookies,omitempty"`
	Confirmed time.Duration `json:"confirmed_ns,omitempty"`
	// Bits is how many a torn-write has inverted.
	Bits int `json:"bits,omitempty"`

	Ledger int64    `json:"ledger,omitempty"`
	Copies []uint32 `json:"copies,omitempty"`
	Note   string   `json:"note,omitempty"`
}

// A Recorder collects events. It is safe for concurrent use.
type Recorder struct {
	began time.Time

	mu     sync.Mutex
	events []Event
}

// NewRecorder starts the trial's clock.
func NewRecorder() *Recorder { return &Recorder{began: time.Now()} }

// Began returns when the trial began.
func (r *Recorder) Began() time.Time { return r.began }

// Now returns the time since the trial began.
func (r *Recorder) Now() time.Duration { return time.Since(r.began) }

// Record adds an event that ends now. Without an error it succeeded, and with one
// it has the outcome that it was given, or else an unknown one.
func (r *Recorder) Record(e Event, err error) {
	if err == nil {
		e.Outcome = Succeeded
	} else if e.Error = err.Error(); e.Outcome == "" {
		e.Outcome = Unknown
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	e.End = r.Now()
	r.events = append(r.events, e)
}

// Events returns what has been recorded so far.
func (r *Recorder) Events() []Event {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clip(r.events)
}

// Encode writes events as JSON, one to a line.
func Encode(w io.Writer, events []Event) error {
	buffered := bufio.NewWriter(w)
	encoder := json.NewEncoder(buffered)
	for _, e := range events {
		if err := encoder.Encode(e); err != nil {
			return err
		}
	}
	return buffered.Flush()
}

const pollInterval = 50 * time.Millisecond

// Retry calls try until it returns nil, or patience has run out. It then returns
// the last error that was not merely the end of the wait.
func Retry(ctx context.Context, patience time.Duration, try func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var cause error
	for {
		err := try(ctx)
		if err == nil {
			return nil
		}
		if cause == nil || ctx.Err() == nil {
			cause = err
		}
		if !backoff.Sleep(ctx, pollInterval) {
			return cause
		}
	}
}

// Await is Retry, recorded as a wait for something that a sound cluster must do.
func (r *Recorder) Await(ctx context.Context, patience time.Duration, what string, try func(context.Context) error) error {
	e := Event{Op: Await, Start: r.Now(), Note: what, Outcome: Failed}
	err := Retry(ctx, patience, try)
	if ctx.Err() != nil {
		e.Outcome = Unknown
	}
	r.Record(e, err)
	if err != nil {
		return fmt.Errorf("waiting until %s: %w", what, err)
	}
	return nil
}
