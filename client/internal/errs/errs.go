// Package errs makes the errors that the client's users see, and classifies the errors of calls to brokers.
//
// A call's error is raw until it has been through Translate. Classify raw errors, and give users translated ones.
package errs

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/tlsconn"
)

// Package client exports and documents these sentinels. A broker's refusal matches the one that has its code.
var (
	NotStored        = sentinel("not stored")
	OutcomeUnknown   = sentinel("outcome unknown")
	Unavailable      = sentinel("cluster is unavailable")
	NotEnoughBookies = sentinel("not enough bookies", brokerapi.ErrorCode_NOT_ENOUGH_BOOKIES)
	TopicNotFound    = sentinel("topic not found", brokerapi.ErrorCode_TOPIC_NOT_FOUND)
	TopicExists      = sentinel("topic exists", brokerapi.ErrorCode_TOPIC_EXISTS)
	GroupNotFound    = sentinel("group not found", brokerapi.ErrorCode_GROUP_NOT_FOUND)
	GroupInUse       = sentinel("group is in use", brokerapi.ErrorCode_GROUP_IN_USE)
	MemberReplaced   = sentinel("member replaced", brokerapi.ErrorCode_MEMBER_REPLACED)
	NotHeld          = sentinel("partition not held", brokerapi.ErrorCode_STALE_GRANT)
	QueueNotFound    = sentinel("queue not found", brokerapi.ErrorCode_QUEUE_NOT_FOUND)
	QueueExists      = sentinel("queue exists", brokerapi.ErrorCode_QUEUE_EXISTS)
	LeaseLost        = sentinel("lease lost", brokerapi.ErrorCode_LEASE_LOST)
	JobNotFound      = sentinel("job not found", brokerapi.ErrorCode_JOB_NOT_FOUND)
	JobTimedOut      = sentinel("job timed out")
	Untried          = sentinel("handed back untried")
	Invalid          = sentinel("invalid argument", brokerapi.ErrorCode_INVALID)
	TooLarge         = sentinel("too large", brokerapi.ErrorCode_TOO_LARGE)
	OffsetOutOfRange = sentinel("offset out of range", brokerapi.ErrorCode_OFFSET_OUT_OF_RANGE)
	Corrupt          = sentinel("corrupt batch", brokerapi.ErrorCode_CORRUPT_BATCH)
	Lost             = sentinel("acknowledged messages lost")
	FailedEarlier    = sentinel("an earlier message failed")
	Unauthenticated  = sentinel("not authenticated", brokerapi.ErrorCode_UNAUTHENTICATED)
	Forbidden        = sentinel("forbidden", brokerapi.ErrorCode_FORBIDDEN)
	TLS              = sentinel("TLS mismatch")
	TokenExists      = sentinel("token exists", brokerapi.ErrorCode_TOKEN_EXISTS)
	TokenNotFound    = sentinel("token not found", brokerapi.ErrorCode_TOKEN_NOT_FOUND)
	Closed           = sentinel("client is closed")

	Aborted            = sentinel("transaction aborted")
	Fenced             = sentinel("transactor fenced", brokerapi.ErrorCode_PRODUCER_FENCED)
	TransactionExpired = sentinel("transaction expired", brokerapi.ErrorCode_TRANSACTION_ENDED)
	TransactorNotFound = sentinel("transactor not found", brokerapi.ErrorCode_TRANSACTOR_NOT_FOUND)
)

var byCode = make(map[brokerapi.ErrorCode][]error)

func sentinel(text string, codes ...brokerapi.ErrorCode) error {
	err := errors.New(text)
	for _, code := range codes {
		byCode[code] = []error{err}
	}
	return err
}

// A matchingError matches other errors without repeating their text.
type matchingError struct {
	text    string
	matches []error
}

func (e *matchingError) Error() string   { return e.text }
func (e *matchingError) Unwrap() []error { return e.matches }

// New returns an error that has its own text and matches a sentinel.
func New(sentinel error, format string, args ...any) error {
	return &matchingError{fmt.Sprintf(format, args...), []error{sentinel}}
}

// WrapNotStored returns the error of a message that is certainly not stored.
func WrapNotStored(reason error) error { return fmt.Errorf("%w: %w", NotStored, reason) }

// WrapUnknown returns the error of a message or change that may have taken effect.
func WrapUnknown(reason error) error { return fmt.Errorf("%w: %w", OutcomeUnknown, reason) }

// WrapAborted returns the error of a transaction that has not committed, and never will.
func WrapAborted(reason error) error { return abortedError{reason} }

// An abortedError matches all that its reason does, except OutcomeUnknown, which would be said of the transaction.
type abortedError struct{ reason error }

func (e abortedError) Error() string      { return fmt.Sprintf("%v: %v", Aborted, e.reason) }
func (e abortedError) As(target any) bool { return errors.As(e.reason, target) }

func (e abortedError) Is(target error) bool {
	return target == Aborted || target != OutcomeUnknown && errors.Is(e.reason, target)
}

// TimedOut returns an error that matches both Unavailable and the cause of the wait.
func TimedOut(after time.Duration, cause error) error {
	return &matchingError{fmt.Sprintf("gave up after %v: %v", after, cause), []error{Unavailable, cause}}
}

// NoAnswer returns the error of a call that a broker has not answered in time.
func NoAnswer(addr string) error { return errors.New("no answer from " + addr) }

// CheckName checks the name of a topic, group, member, queue or worker.
func CheckName(kind, name string) error {
	if err := limits.CheckName(kind, name); err != nil {
		return New(Invalid, "%v", err)
	}
	return nil
}

// CheckPartition checks that a topic with count partitions has the given one.
func CheckPartition(topic string, partition, count int) error {
	if partition < 0 || partition >= count {
		return New(Invalid, "topic %q has no partition %d: its partitions are 0 to %d", topic, partition, count-1)
	}
	return nil
}

// Translate turns a call's error into one for users. A connection's error keeps only its text, so that a dial's
// deadline is not mistaken for the caller's own.
func Translate(err error) error {
	if TLSMismatch(err) {
		return New(TLS, "%v", err)
	}
	if e := Refusal(err); e != nil {
		return &matchingError{e.Message, byCode[e.Code]}
	}
	return errors.New(err.Error())
}

// Refusal returns the broker's answer in err, or nil if no broker answered.
func Refusal(err error) *brokerapi.QuireError {
	e, _ := errors.AsType[*brokerapi.QuireError](err)
	return e
}

// HasCode reports whether a broker refused a call with one of the codes.
func HasCode(err error, codes ...brokerapi.ErrorCode) bool {
	e := Refusal(err)
	return e != nil && slices.Contains(codes, e.Code)
}

// InDoubt reports whether a call failed in such a way that it may still have taken effect.
func InDoubt(err error) bool {
	if e := Refusal(err); e != nil {
		return e.OutcomeUnknown
	}
	return err != nil && !errors.Is(err, rpc.ErrNotSent)
}

// Retriable reports whether a call may succeed if it is repeated.
func Retriable(err error) bool {
	return Refusal(err) == nil || HasCode(err, brokerapi.ErrorCode_NOT_OWNER, brokerapi.ErrorCode_UNAVAILABLE)
}

// EndsTransaction reports whether a broker refused a batch because its transaction is not open, and never will be.
func EndsTransaction(err error) bool {
	return HasCode(err, brokerapi.ErrorCode_TRANSACTION_ENDED, brokerapi.ErrorCode_PRODUCER_FENCED,
		brokerapi.ErrorCode_TRANSACTOR_NOT_FOUND)
}

// Denied reports whether a broker refused a call because of the client's token.
func Denied(err error) bool {
	return HasCode(err, brokerapi.ErrorCode_UNAUTHENTICATED, brokerapi.ErrorCode_FORBIDDEN)
}

// TLSMismatch reports whether a connection failed because its ends disagree over TLS.
func TLSMismatch(err error) bool {
	return errors.Is(err, tlsconn.ErrUntrusted) || errors.Is(err, rpc.ErrNeedsTLS)
}
