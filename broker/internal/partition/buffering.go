package partition

import (
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// A syncWindow is what has been sent to a ledger since the last entry that was to
// be synced at once. Bookies keep to the topic's interval, and the owner to its
// count and size: the entry that reaches either is confirmed only once synced, and
// nothing later is acknowledged before it.
type syncWindow struct {
	topic           *metaapi.Topic
	messages, bytes int64
}

// admit returns how long an entry's sync may be put off.
func (w *syncWindow) admit(messages int32, bytes int) time.Duration {
	w.messages, w.bytes = w.messages+int64(messages), w.bytes+int64(bytes)
	if t := w.topic; t.SyncCount > 0 && w.messages >= t.SyncCount || t.SyncBytes > 0 && w.bytes >= t.SyncBytes {
		w.messages, w.bytes = 0, 0
		return 0
	}
	return time.Duration(w.topic.SyncIntervalMs) * time.Millisecond
}
