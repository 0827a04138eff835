package client

import "github.com/quire-mq/quire/client/internal/errs"

// Every failed send matches exactly one of these, as well as its reason.
var (
	// ErrNotStored means that the message is not in the topic and never will be. Sending it again cannot duplicate it.
	ErrNotStored = errs.NotStored
	// ErrOutcomeUnknown means that the message may be stored, once, now or later. Sending it again may duplicate it.
	// From Transact, it means that the transaction may have committed, or may yet: see Client.ResolveTransaction.
	ErrOutcomeUnknown = errs.OutcomeUnknown
)

// The errors of transactions.
var (
	// ErrAborted means that a transaction has not committed and never will. The error matches the reason too.
	ErrAborted = errs.Aborted
	// ErrFenced means that another transactor has taken this one's id. Every later transaction fails with it.
	ErrFenced = errs.Fenced
	// ErrTransactionExpired means that a transaction was open for longer than its timeout, or that ResolveTransaction
	// has aborted it.
	ErrTransactionExpired = errs.TransactionExpired
	// ErrTransactorNotFound means that the cluster has forgotten a transactional id, as after a restore, or how one of its
	// transactions ended. A transactor takes its id anew for the next transaction.
	ErrTransactorNotFound = errs.TransactorNotFound
)

// The reasons for which calls fail. Of these, only ErrUnavailable and ErrNotEnoughBookies are worth retrying unchanged.
var (
	// ErrUnavailable means that the cluster could not be reached or used for Config.Timeout. The error's text gives the
	// cause. While the metastore is down, a call that needs it fails within seconds, unless the timeout is Forever.
	ErrUnavailable = errs.Unavailable
	// ErrNotEnoughBookies means that too few bookies can take writes for the topic's settings.
	ErrNotEnoughBookies = errs.NotEnoughBookies
	// ErrTopicNotFound means that the topic does not exist. A producer, reader or consumer gets it once its topic is
	// deleted, even if another has taken the name.
	ErrTopicNotFound = errs.TopicNotFound
	// ErrTopicExists means that the name is taken.
	ErrTopicExists = errs.TopicExists
	// ErrGroupNotFound means that the group does not exist.
	ErrGroupNotFound = errs.GroupNotFound
	// ErrGroupInUse means that the group has members.
	ErrGroupInUse = errs.GroupInUse
	// ErrMemberReplaced means that another consumer has joined under this one's fixed id, and has its partitions.
	ErrMemberReplaced = errs.MemberReplaced
	// ErrNotHeld means that a partition is not this consumer's, or is no longer.
	ErrNotHeld = errs.NotHeld
	// ErrQueueNotFound means that the queue does not exist. A worker gets it once its queue is deleted, even if another
	// has taken the name.
	ErrQueueNotFound = errs.QueueNotFound
	// ErrQueueExists means that the name is taken.
	ErrQueueExists = errs.QueueExists
	// ErrLeaseLost means that a job is no longer this worker's, or soon may not be.
	ErrLeaseLost = errs.LeaseLost
	// ErrJobNotFound means that a queue has no such job, or that the job is not in a state that the call is for.
	ErrJobNotFound = errs.JobNotFound
	// ErrJobTimedOut means that a handler has run for its queue's JobTimeout.
	ErrJobTimedOut = errs.JobTimedOut
	// ErrInvalid means that an argument or setting is wrong.
	ErrInvalid = errs.Invalid
	// ErrTooLarge means that something is over a limit, which the error names.
	ErrTooLarge = errs.TooLarge
	// ErrOffsetOutOfRange means that an offset is past its partition's end.
	ErrOffsetOutOfRange = errs.OffsetOutOfRange
	// ErrCorrupt means that a batch failed its checksum or could not be decoded.
	ErrCorrupt = errs.Corrupt
	// ErrLost means that a partition no longer knows of messages that it had acknowledged, as AcksOne and AcksNone allow.
	// The producer carries on.
	ErrLost = errs.Lost
	// ErrFailedEarlier is what Flush and Close return when the only failures are ones that another Flush reports.
	ErrFailedEarlier = errs.FailedEarlier
	// ErrUnauthenticated means that the cluster wants a token, and the client's is missing, unknown or revoked.
	ErrUnauthenticated = errs.Unauthenticated
	// ErrForbidden means that the client's token lacks a right, which the error names.
	ErrForbidden = errs.Forbidden
	// ErrTLS means that no broker has a certificate that Config.TLS trusts, or that only one side speaks TLS.
	ErrTLS = errs.TLS
	// ErrTokenExists means that a token in force has the name.
	ErrTokenExists = errs.TokenExists
	// ErrTokenNotFound means that no token has ever had the name.
	ErrTokenNotFound = errs.TokenNotFound
	// ErrClosed means that the client, producer, reader or consumer has been closed.
	ErrClosed = errs.Closed
)
