package kafka

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"unicode"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// These are Kafka's error codes, by Kafka's names. classic.thrift has those of a group's rebalance.
const (
	offsetOutOfRange            int16 = 1
	unknownTopicOrPartition     int16 = 3
	leaderNotAvailable          int16 = 5
	notLeaderOrFollower         int16 = 6
	requestTimedOut             int16 = 7
	messageTooLarge             int16 = 10
	offsetMetadataTooLarge      int16 = 12
	coordinatorLoadInProgress   int16 = 14
	coordinatorNotAvailable     int16 = 15
	invalidTopic                int16 = 17
	notEnoughReplicas           int16 = 19
	invalidRequiredAcks         int16 = 21
	invalidGroupID              int16 = 24
	invalidCommitOffsetSize     int16 = 28
	topicAuthorizationFailed    int16 = 29
	groupAuthorizationFailed    int16 = 30
	clusterAuthorizationFailed  int16 = 31
	unsupportedSASLMechanism    int16 = 33
	illegalSASLState            int16 = 34
	unsupportedVersion          int16 = 35
	topicAlreadyExists          int16 = 36
	invalidPartitions           int16 = 37
	invalidReplicationFactor    int16 = 38
	invalidReplicaAssignment    int16 = 39
	invalidConfig               int16 = 40
	invalidRequest              int16 = 42
	unsupportedForMessageFormat int16 = 43
	policyViolation             int16 = 44
	outOfOrderSequenceNumber    int16 = 45
	invalidProducerEpoch        int16 = 47
	invalidTxnState             int16 = 48
	invalidTransactionTimeout   int16 = 50
	concurrentTransactions      int16 = 51
	transactionalIDForbidden    int16 = 53 // TRANSACTIONAL_ID_AUTHORIZATION_FAILED
	operationNotAttempted       int16 = 55
	saslAuthenticationFailed    int16 = 58
	unknownProducerID           int16 = 59
	nonEmptyGroup               int16 = 68
	groupIDNotFound             int16 = 69
	fetchSessionIDNotFound      int16 = 70
	groupSubscribedToTopic      int16 = 86
	invalidRecord               int16 = 87
	unstableOffsetCommit        int16 = 88
	producerFenced              int16 = 90
	unknownTopicID              int16 = 100
	transactionalIDNotFound     int16 = 105
	transactionAbortable        int16 = 120
)

// A refusal is an error code with its message. The zero value is success.
type refusal struct {
	code    int16
	message *string
}

func refuse(code int16, format string, args ...any) refusal {
	return refusal{code, new(printable(fmt.Sprintf(format, args...)))}
}

// A translation has the Kafka code for each of Quire's codes, in one kind of request.
type translation struct {
	codes map[brokerapi.ErrorCode]int16
	// otherwise is for the remaining codes, all of which may pass. It must make clients try again.
	otherwise int16
}

var (
	// forPartitions is for reads and writes.
	forPartitions = translation{otherwise: notLeaderOrFollower, codes: map[brokerapi.ErrorCode]int16{
		fault.Invalid:          unknownTopicOrPartition,
		fault.TopicNotFound:    unknownTopicOrPartition,
		fault.Forbidden:        topicAuthorizationFailed,
		fault.OffsetOutOfRange: offsetOutOfRange,
		fault.TooLarge:         messageTooLarge,
		fault.CorruptBatch:     invalidRecord,
		fault.NotEnoughBookies: notEnoughReplicas,
		fault.OutOfSequence:    outOfOrderSequenceNumber,
		fault.ProducerExpired:  unknownProducerID,
		fault.ProducerFenced:   invalidProducerEpoch,
		fault.OverRate:         requestTimedOut,
	}}
	// forMetadata is for finding a topic by its name.
	forMetadata = translation{otherwise: leaderNotAvailable, codes: map[brokerapi.ErrorCode]int16{
		fault.Invalid:          invalidTopic,
		fault.TooLarge:         policyViolation,
		fault.TopicNotFound:    unknownTopicOrPartition,
		fault.Forbidden:        topicAuthorizationFailed,
		fault.NotEnoughBookies: invalidReplicationFactor,
	}}
	// forTopics is for administering topics.
	forTopics = translation{otherwise: requestTimedOut, codes: map[brokerapi.ErrorCode]int16{
		fault.Invalid:          invalidConfig,
		fault.TopicNotFound:    unknownTopicOrPartition,
		fault.TopicExists:      topicAlreadyExists,
		fault.TooLarge:         policyViolation,
		fault.Forbidden:        topicAuthorizationFailed,
		fault.NotEnoughBookies: invalidReplicationFactor,
	}}
	forGroups = translation{otherwise: coordinatorLoadInProgress, codes: map[brokerapi.ErrorCode]int16{
		fault.Invalid:       invalidGroupID,
		fault.GroupNotFound: groupIDNotFound,
		fault.GroupInUse:    nonEmptyGroup,
		fault.TopicNotFound: unknownTopicOrPartition,
		fault.Forbidden:     groupAuthorizationFailed,
	}}
	forTransactions = translation{otherwise: coordinatorNotAvailable, codes: map[brokerapi.ErrorCode]int16{
		fault.Invalid:   invalidRequest,
		fault.Forbidden: transactionalIDForbidden,
	}}
	// forCursors is for finding the topic of a group's cursor, or of a transaction's partition.
	forCursors = translation{otherwise: coordinatorLoadInProgress, codes: map[brokerapi.ErrorCode]int16{
		fault.Invalid:       unknownTopicOrPartition,
		fault.TopicNotFound: unknownTopicOrPartition,
		fault.Forbidden:     topicAuthorizationFailed,
	}}
)

// of translates an error of the guard, which may be nil or a nil *fault.Error. A token that has just been revoked gets
// the code that makes its client try again, and the next request ends the connection.
func (t translation) of(err error) refusal {
	f, isFault := errors.AsType[*fault.Error](err)
	switch {
	case err == nil || isFault && f == nil:
		return refusal{}
	case isFault:
		return refuse(cmp.Or(t.codes[f.Code], t.otherwise), "%s", f.Message)
	}
	return refuse(t.otherwise, "%v", err)
}

// maxTextBytes bounds the text of a refusal, which may quote what a client has sent.
const maxTextBytes = 512

// printable returns the start of a client's text, with "?" for whatever cannot be shown.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if r == unicode.ReplacementChar || !unicode.IsPrint(r) {
			return '?'
		}
		return r
	}, text[:min(len(text), maxTextBytes)])
}

// valueOf returns what a nullable string holds, or "".
func valueOf(text *string) string { return *cmp.Or(text, new("")) }

// nullable returns null for "".
func nullable(text string) *string {
	if text == "" {
		return nil
	}
	return &text
}
