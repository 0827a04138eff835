package client

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"sync"
	"time"
)

const (
	// noticeDelay is how long a wait goes unreported. It outlasts a move or an election.
	noticeDelay = 2 * time.Second
	// reminder is how long it is before the same reason is given again.
	reminder = time.Minute
	// maxNotices bounds the reasons given at one time, since each of thousands of partitions may have its own.
	maxNotices = 3
)

// notices tells a reader's, consumer's or worker's user why it waits. Many partitions may
// wait for one reason, and each meets it at every retry, so repeats are held back.
type notices struct {
	onWait func(reason error)

	mu sync.Mutex
	// told holds when each reason was given, and latest the last such time.
	told   map[string]time.Time
	latest time.Time
}

// orLog returns onWait. In its absence a wait that may never end is logged, lest it look like a quiet topic.
func (c *Client) orLog(onWait func(error)) func(error) {
	if onWait == nil && c.timeout == Forever {
		return func(reason error) { slog.Warn("quire client is waiting", "reason", reason) }
	}
	return onWait
}

func newNotices(onWait func(error)) *notices {
	return &notices{onWait: onWait, told: make(map[string]time.Time)}
}

// waiting gives those of the reasons that are news. Callers repeat it for as long
// as they wait, so it may pass over some to space out a reason whose wording varies.
func (n *notices) waiting(now time.Time, reasons ...error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.onWait == nil || now.Sub(n.latest) < noticeDelay {
		return
	}
	maps.DeleteFunc(n.told, func(_ string, at time.Time) bool { return now.Sub(at) >= reminder })
	var fresh []error
	for _, reason := range reasons {
		if _, old := n.told[reason.Error()]; !old {
			n.told[reason.Error()], n.latest = now, now
			fresh = append(fresh, reason)
		}
	}
	if more := len(fresh) - maxNotices; more > 0 {
		fresh = fresh[:maxNotices]
		fresh[maxNotices-1] = fmt.Errorf("%w (and %d more for other partitions)", fresh[maxNotices-1], more)
	}
	for _, reason := range fresh {
		n.onWait(reason)
	}
}

type noticesKey struct{}

// attach returns a context whose calls report their waits.
func (n *notices) attach(ctx context.Context) context.Context {
	return context.WithValue(ctx, noticesKey{}, n)
}

// noticeRetry reports why a call that began at the given time is being retried,
// if that is long ago and its context has notices attached.
func noticeRetry(ctx context.Context, began time.Time, reason error) {
	if n, ok := ctx.Value(noticesKey{}).(*notices); ok && time.Since(began) > noticeDelay {
		n.waiting(time.Now(), reason)
	}
}
