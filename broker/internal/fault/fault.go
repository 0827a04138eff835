// Package fault makes the errors of the public protocol.
package fault

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
)

// Error is what a client is told. Replies hold it as a field as often as calls fail with it, so functions
// return this type and not error. One value may be shared by many replies, and must never be modified.
type Error = brokerapi.QuireError

// The codes of an Error.
const (
	Invalid          = brokerapi.ErrorCode_INVALID
	TooLarge         = brokerapi.ErrorCode_TOO_LARGE
	CorruptBatch     = brokerapi.ErrorCode_CORRUPT_BATCH
	TopicNotFound    = brokerapi.ErrorCode_TOPIC_NOT_FOUND
	TopicExists      = brokerapi.ErrorCode_TOPIC_EXISTS
	OffsetOutOfRange = brokerapi.ErrorCode_OFFSET_OUT_OF_RANGE
	NotOwner         = brokerapi.ErrorCode_NOT_OWNER
	Unavailable      = brokerapi.ErrorCode_UNAVAILABLE
	NotEnoughBookies = brokerapi.ErrorCode_NOT_ENOUGH_BOOKIES
	OutOfSequence    = brokerapi.ErrorCode_OUT_OF_SEQUENCE
	ProducerExpired  = brokerapi.ErrorCode_PRODUCER_EXPIRED
	ProducerFenced   = brokerapi.ErrorCode_PRODUCER_FENCED
	GroupNotFound    = brokerapi.ErrorCode_GROUP_NOT_FOUND
	GroupInUse       = brokerapi.ErrorCode_GROUP_IN_USE
	UnknownMember    = brokerapi.ErrorCode_UNKNOWN_MEMBER
	MemberReplaced   = brokerapi.ErrorCode_MEMBER_REPLACED
	StaleGrant       = brokerapi.ErrorCode_STALE_GRANT
	QueueNotFound    = brokerapi.ErrorCode_QUEUE_NOT_FOUND
	QueueExists      = brokerapi.ErrorCode_QUEUE_EXISTS
	JobNotFound      = brokerapi.ErrorCode_JOB_NOT_FOUND
	LeaseLost        = brokerapi.ErrorCode_LEASE_LOST
	WrongLayout      = brokerapi.ErrorCode_WRONG_LAYOUT
	Unauthenticated  = brokerapi.ErrorCode_UNAUTHENTICATED
	Forbidden        = brokerapi.ErrorCode_FORBIDDEN
	TokenExists      = brokerapi.ErrorCode_TOKEN_EXISTS
	TokenNotFound    = brokerapi.ErrorCode_TOKEN_NOT_FOUND
	StaleCall        = brokerapi.ErrorCode_STALE_CALL
	OverRate         = brokerapi.ErrorCode_OVER_RATE

	TransactionEnded   = brokerapi.ErrorCode_TRANSACTION_ENDED
	TransactorNotFound = brokerapi.ErrorCode_TRANSACTOR_NOT_FOUND
)

// New returns the error of a call that changed nothing.
func New(code brokerapi.ErrorCode, format string, args ...any) *Error {
	return &Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

// Unknown returns e as the error of a call that may have taken effect.
func Unknown(e *Error) *Error {
	unknown := *e
	unknown.OutcomeUnknown = true
	return &unknown
}

// NoRequest is the error of a call whose client left out an argument that is a struct.
func NoRequest() *Error { return New(Invalid, "the request is missing") }

// NoMetastore is the error of a call that needs the metastore while the broker is disconnected from it.
func NoMetastore() *Error { return New(Unavailable, "the broker cannot reach the metastore") }

// metastoreCodes has the public code of each refusal by the metastore. Any other refusal is Invalid.
var metastoreCodes = map[metaapi.Code]brokerapi.ErrorCode{
	metaapi.Code_CALL_FORGOTTEN:     StaleCall,
	metaapi.Code_CALL_OVERTAKEN:     StaleCall,
	metaapi.Code_OVER_CAPACITY:      TooLarge,
	metaapi.Code_TOPIC_EXISTS:       TopicExists,
	metaapi.Code_TOKEN_EXISTS:       TokenExists,
	metaapi.Code_QUEUE_EXISTS:       QueueExists,
	metaapi.Code_STALE_EPOCH:        Unavailable,
	metaapi.Code_STALE_GRANT:        StaleGrant,
	metaapi.Code_GROUP_IN_USE:       GroupInUse,
	metaapi.Code_NOT_ENOUGH_BOOKIES: NotEnoughBookies,

	metaapi.Code_PRODUCER_FENCED:      ProducerFenced,
	metaapi.Code_TRANSACTION_ENDED:    TransactionEnded,
	metaapi.Code_TRANSACTOR_NOT_FOUND: TransactorNotFound,
	metaapi.Code_MARKER_PENDING:       Unavailable,
	metaapi.Code_LATER_TRANSACTION:    StaleCall,
}

// FromMetastore translates the error of a command that the metastore refused, or did not answer.
func FromMetastore(err error) *Error {
	refusal, ok := errors.AsType[*metaapi.MetaError](err)
	if !ok {
		return Unknown(NoMetastore())
	}
	// A transactional id remembers only its last commit, so a repeat may be refused although the first try committed.
	forgotten := refusal.Code == metaapi.Code_PRODUCER_FENCED || refusal.Code == metaapi.Code_TRANSACTOR_NOT_FOUND
	return &Error{
		Code:           cmp.Or(metastoreCodes[refusal.Code], Invalid),
		Message:        refusal.Message,
		OutcomeUnknown: refusal.Code == metaapi.Code_CALL_FORGOTTEN || forgotten && meta.RefusedOnRepeat(err),
	}
}

// CheckName refuses a name that is not valid for its kind of thing, such as "topic".
func CheckName(kind, name string) *Error {
	if err := limits.CheckName(kind, name); err != nil {
		return New(Invalid, "%v", err)
	}
	return nil
}

// CheckRange refuses a number that is not from 1 to most. bound says in words what most is.
func CheckRange(what string, n, most int32, bound string) *Error {
	if n < 1 || n > most {
		return New(Invalid, "%s must be from 1 to %d, %s; got %d", what, most, bound, n)
	}
	return nil
}

// Is reports whether e, which may be nil, has a code.
func Is(e *Error, code brokerapi.ErrorCode) bool { return e != nil && e.Code == code }

// Retriable reports whether the same request may succeed later.
func Retriable(e *Error) bool {
	return Is(e, NotOwner) || Is(e, Unavailable) || Is(e, NotEnoughBookies)
}

// OrNil converts e to an error. A plain conversion would make an error that is not nil out of a nil e.
func OrNil(e *Error) error {
	if e == nil {
		return nil
	}
	return e
}

// Label spells a code as metrics do.
func Label(code brokerapi.ErrorCode) string { return strings.ToLower(code.String()) }
