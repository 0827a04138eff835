package record

import (
	"slices"
	"strings"

	"github.com/quire-mq/quire/internal/limits"
)

// A dead letter is its message with letterHeaders more. Their keys all begin with
// DeadLetterPrefix, and the first is DeadLetterQueueHeader.
const (
	DeadLetterPrefix      = "quire-dead-"
	DeadLetterQueueHeader = DeadLetterPrefix + "queue"
	letterHeaders         = 6
)

// SplitHeaders returns a message's own headers, and those that made it a dead letter, if it is one.
func SplitHeaders(headers []Header) (own, added []Header) {
	at := len(headers) - letterHeaders
	foreign := func(h Header) bool { return !strings.HasPrefix(h.Key, DeadLetterPrefix) }
	if at < 0 || headers[at].Key != DeadLetterQueueHeader || slices.ContainsFunc(headers[at:], foreign) {
		return headers, nil
	}
	return headers[:at], headers[at:]
}

// checkOwn keeps the extra room of a dead-letter topic for a letter's added headers. A
// queue may read that topic too, and a message that took the room could never be a letter.
func (r Record) checkOwn() error {
	r.Headers, _ = SplitHeaders(r.Headers)
	return r.Check(limits.MessageBytes)
}
