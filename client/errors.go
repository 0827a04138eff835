package client

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/tlsconn"
)

// Every failed send matches exactly one of these, as well as its reason.
var (
	// ErrNotStored means that the message is not in the topic and never will be.
	// Sending it again cannot duplicate it.
	ErrNotStored = errors.New("not stored")
	// ErrOutcomeUnknown means that the message may be in the topic, once, or may
	// yet get there. Sending it again may duplicate it.
	ErrOutcomeUnknown = errors.New("outcome unknown")
)

// The reasons for which calls fail. Of these, only ErrUnavailable and
// ErrNotEnoughBookies are worth retrying unchanged.
var (
	// ErrUnavailable means that the cluster could not be reached or used for
	// Config.Timeout. The error's text gives the cause. While the metastore is
	// down, a call that needs it fails within seconds, unless that is Forever.
	ErrUnavailable = errors.New("cluster is unavailable")
	// ErrNotEnoughBookies means that too few bookies can take writes for the
	// topic's settings.
	ErrNotEnoughBookies = errors.New("not enough bookies")
	// ErrTopicNotFound means that the topic does not exist. A producer, reader or
	// consumer gets it once its topic is deleted, even if another has taken the name.
	ErrTopicNotFound = errors.New("topic not found")
	// ErrTopicExists means that the name is taken.
	ErrTopicExists = errors.New("topic exists")
	// ErrGroupNotFound means that the group does not exist.
	ErrGroupNotFound = errors.New("group not found")
	// ErrGroupInUse means that the group has members.
	ErrGroupInUse = errors.New("group is in use")
	// ErrMemberReplaced means that another consumer has joined under this one's
	// fixed id, and has its partitions.
	ErrMemberReplaced = errors.New("member replaced")
	// ErrNotHeld means that a partition is not this consumer's, or is no longer.
	ErrNotHeld = errors.New("partition not held")
	// ErrQueueNotFound means that the queue does not exist. A worker gets it once its
	// queue is deleted, even if another has taken the name.
	ErrQueueNotFound = errors.New("queue not found")
	// ErrQueueExists means that the name is taken.
	ErrQueueExists = errors.New("queue exists")
	// ErrLeaseLost means that a job is no longer this worker's, or soon may not be.
	ErrLeaseLost = errors.New("lease lost")
	// ErrInvalid means that an argument or setting is wrong.
	ErrInvalid = errors.New("invalid argument")
	// ErrTooLarge means that something is over a limit, which the error names.
	ErrTooLarge = errors.New("too large")
	// ErrOffsetOutOfRange means that an offset is past its partition's end.
	ErrOffsetOutOfRange = errors.New("offset out of range")
	// ErrCorrupt means that a batch failed its checksum or could not be decoded.
	ErrCorrupt = errors.New("corrupt batch")
	// ErrLost means that a partition no longer knows of messages that it had
	// acknowledged, as AcksOne and AcksNone allow. The producer carries on.
	ErrLost = errors.New("acknowledged messages lost")
	// ErrFailedEarlier is what Flush and Close return when the only messages that
	// have failed are ones that another Flush reports.
	ErrFailedEarlier = errors.New("an earlier message failed")
	// ErrUnauthenticated means that the cluster wants a token, and the client's is
	// missing, unknown or revoked.
	ErrUnauthenticated = errors.New("not authenticated")
	// ErrForbidden means that the client's token lacks a right, which the error names.
	ErrForbidden = errors.New("forbidden")
	// ErrTLS means that no broker has a certificate that Config.TLS trusts, or that
	// only one side speaks TLS.
	ErrTLS = errors.New("TLS mismatch")
	// ErrTokenExists means that a token in force has the name.
	ErrTokenExists = errors.New("token exists")
	// ErrTokenNotFound means that no token has ever had the name.
	ErrTokenNotFound = errors.New("token not found")
	// ErrClosed means that the client, producer, reader or consumer has been closed.
	ErrClosed = errors.New("client is closed")
)

// A failure is one line of text that matches sentinels without repeating theirs.
type failure struct {
	text    string
	matches []error
}

func (f *failure) Error() string   { return f.text }
func (f *failure) Unwrap() []error { return f.matches }

func errorf(sentinel error, format string, args ...any) error {
	return &failure{fmt.Sprintf(format, args...), []error{sentinel}}
}

func notStored(reason error) error { return fmt.Errorf("%w: %w", ErrNotStored, reason) }
func unknown(reason error) error   { return fmt.Errorf("%w: %w", ErrOutcomeUnknown, reason) }

func timedOut(after time.Duration, cause error) error {
	return &failure{fmt.Sprintf("gave up after %v: %v", after, cause), []error{ErrUnavailable, cause}}
}

// refusal returns the broker's answer in err, or nil if no broker answered.
func refusal(err error) *brokerapi.QuireError {
	e, _ := errors.AsType[*brokerapi.QuireError](err)
	return e
}

// refusedWith reports whether a broker answered with one of the codes.
func refusedWith(err error, codes ...brokerapi.ErrorCode) bool {
	e := refusal(err)
	return e != nil && slices.Contains(codes, e.Code)
}

// mayHaveWorked reports whether a call that failed may have taken effect.
func mayHaveWorked(err error) bool {
	if e := refusal(err); e != nil {
		return e.OutcomeUnknown
	}
	return !errors.Is(err, rpc.ErrNotSent)
}

// public turns the error of a call into one for users. That of a connection
// keeps only its text, lest a dial's deadline be taken for the caller's own.
func public(err error) error {
	e := refusal(err)
	if tlsMismatch(err) {
		return errorf(ErrTLS, "%v", err)
	}
	if e == nil {
		return &failure{text: err.Error()}
	}
	f := &failure{text: e.Message}
	switch e.Code {
	case brokerapi.ErrorCode_INVALID:
		f.matches = []error{ErrInvalid}
	case brokerapi.ErrorCode_TOO_LARGE:
		f.matches = []error{ErrTooLarge}
	case brokerapi.ErrorCode_CORRUPT_BATCH:
		f.matches = []error{ErrCorrupt}
	case brokerapi.ErrorCode_TOPIC_NOT_FOUND:
		f.matches = []error{ErrTopicNotFound}
	case brokerapi.ErrorCode_TOPIC_EXISTS:
		f.matches = []error{ErrTopicExists}
	case brokerapi.ErrorCode_OFFSET_OUT_OF_RANGE:
		f.matches = []error{ErrOffsetOutOfRange}
	case brokerapi.ErrorCode_NOT_ENOUGH_BOOKIES:
		f.matches = []error{ErrNotEnoughBookies}
	case brokerapi.ErrorCode_GROUP_NOT_FOUND:
		f.matches = []error{ErrGroupNotFound}
	case brokerapi.ErrorCode_QUEUE_NOT_FOUND:
		f.matches = []error{ErrQueueNotFound}
	case brokerapi.ErrorCode_QUEUE_EXISTS:
		f.matches = []error{ErrQueueExists}
	case brokerapi.ErrorCode_LEASE_LOST:
		f.matches = []error{ErrLeaseLost}
	case brokerapi.ErrorCode_GROUP_IN_USE:
		f.matches = []error{ErrGroupInUse}
	case brokerapi.ErrorCode_MEMBER_REPLACED:
		f.matches = []error{ErrMemberReplaced}
	case brokerapi.ErrorCode_STALE_GRANT:
		f.matches = []error{ErrNotHeld}
	case brokerapi.ErrorCode_UNAUTHENTICATED:
		f.matches = []error{ErrUnauthenticated}
	case brokerapi.ErrorCode_FORBIDDEN:
		f.matches = []error{ErrForbidden}
	case brokerapi.ErrorCode_TOKEN_EXISTS:
		f.matches = []error{ErrTokenExists}
	case brokerapi.ErrorCode_TOKEN_NOT_FOUND:
		f.matches = []error{ErrTokenNotFound}
	}
	return f
}

// passing reports whether a call that failed with err may succeed if repeated.
func passing(err error) bool {
	e := refusal(err)
	return e == nil || e.Code == brokerapi.ErrorCode_NOT_OWNER || e.Code == brokerapi.ErrorCode_UNAVAILABLE
}

// misrouted reports whether err suggests that a call went to the wrong place.
// An advertised address may lead anywhere, so even a missing topic is believed
// only when a fresh route confirms it.
func misrouted(err error) bool {
	e := refusal(err)
	return e == nil || e.Code == brokerapi.ErrorCode_NOT_OWNER || e.Code == brokerapi.ErrorCode_TOPIC_NOT_FOUND
}

// denied reports whether a broker refused a call because of the client's token.
func denied(err error) bool {
	return refusedWith(err, brokerapi.ErrorCode_UNAUTHENTICATED, brokerapi.ErrorCode_FORBIDDEN)
}

// tlsMismatch reports whether a connection failed because its ends disagree over TLS.
func tlsMismatch(err error) bool {
	return errors.Is(err, tlsconn.ErrUntrusted) || errors.Is(err, rpc.ErrNeedsTLS)
}

// hopeless reports whether err blames a partition's request itself, so that no
// retry can help.
func hopeless(err error) bool {
	return denied(err) || refusedWith(err,
		brokerapi.ErrorCode_INVALID,
		brokerapi.ErrorCode_TOO_LARGE,
		brokerapi.ErrorCode_CORRUPT_BATCH,
		brokerapi.ErrorCode_OFFSET_OUT_OF_RANGE,
	)
}
