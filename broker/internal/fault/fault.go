// Package fault makes the errors of the public protocol.
package fault

import (
	"fmt"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// Error is what a client is told. It is a value in results as often as it is an
// error, so functions return it as itself, and one may be shared: never modify it.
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
	GroupNotFound    = brokerapi.ErrorCode_GROUP_NOT_FOUND
	GroupInUse       = brokerapi.ErrorCode_GROUP_IN_USE
	UnknownMember    = brokerapi.ErrorCode_UNKNOWN_MEMBER
	MemberReplaced   = brokerapi.ErrorCode_MEMBER_REPLACED
	StaleGrant       = brokerapi.ErrorCode_STALE_GRANT
	QueueNotFound    = brokerapi.ErrorCode_QUEUE_NOT_FOUND
	QueueExists      = brokerapi.ErrorCode_QUEUE_EXISTS
	LeaseLost        = brokerapi.ErrorCode_LEASE_LOST
	WrongLayout      = brokerapi.ErrorCode_WRONG_LAYOUT
	Unauthenticated  = brokerapi.ErrorCode_UNAUTHENTICATED
	Forbidden        = brokerapi.ErrorCode_FORBIDDEN
	TokenExists      = brokerapi.ErrorCode_TOKEN_EXISTS
	TokenNotFound    = brokerapi.ErrorCode_TOKEN_NOT_FOUND
	StaleCall        = brokerapi.ErrorCode_STALE_CALL
	OverRate         = brokerapi.ErrorCode_OVER_RATE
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

// Passing reports whether e is an error that time may cure.
func Passing(e *Error) bool {
	return e != nil && (e.Code == NotOwner || e.Code == Unavailable || e.Code == NotEnoughBookies)
}
