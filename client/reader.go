package client

import (
	"cmp"
	"context"
	"errors"
	"io"
	"iter"
	"time"

	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/client/internal/fetch"
	"github.com/quire-mq/quire/internal/xslices"
)

const defaultPrefetchBytes = 16 << 20

// A Position is a place in a partition at which to start reading. The zero value is Earliest.
type Position struct {
	inner fetch.Position
}

// Earliest is the oldest message that the partition holds.
func Earliest() Position { return Position{} }

// Latest is the partition's end: only later messages are read.
func Latest() Position { return BeforeEnd(0) }

// AtOffset is the given offset. One that is no longer held yields a Gap, and one past the end is ErrOffsetOutOfRange.
func AtOffset(offset int64) Position {
	return Position{fetch.Position{Kind: fetch.AtOffset, N: offset}}
}

// BeforeEnd is n messages before the partition's end, or Earliest if it holds fewer. The offsets of a gap do not count.
func BeforeEnd(n int64) Position { return Position{fetch.Position{Kind: fetch.BeforeEnd, N: n}} }

// AtTime is the first message appended in the millisecond of t or later, or Latest if there is none.
func AtTime(t time.Time) Position { return Position{fetch.Position{Kind: fetch.AtTime, Time: &t}} }

// ReaderConfig says what to read.
type ReaderConfig struct {
	// Topics names at least one topic.
	Topics []string
	// Partitions chooses the partitions to read, of each topic. The default is all, which follows a resize: an added
	// partition is read from its beginning, and a removed one to its end. Only a Consumer keeps a key's messages in order
	// across a resize.
	Partitions []int
	// From is where to start in each partition. The default is Earliest.
	From Position
	// UntilEnd stops at the ends that the partitions had when the reader was made.
	UntilEnd bool
	// BufferBytes bounds what is fetched ahead of Next, give or take one batch from each broker. The default is 16 MiB.
	BufferBytes int
	// OnWait, if set, is told why a partition has been unreadable for two seconds, as when the only bookie that has its
	// next message is offline. The wait goes on, and ends by itself or at Config.Timeout. Each reason is given at most
	// once a minute. If many arise together, OnWait gets three, and the third counts the others. It runs inside NewReader
	// and Next, and must not call the reader. Without it, a reader that has no timeout logs the reasons with log/slog.
	OnWait func(reason error)
}

// A Reader reads chosen partitions. It keeps no cursor in the cluster.
//
// Each partition's messages come in order of offset, and partitions take turns, a batch at a time. Only Close may be
// called while another of its methods is running.
type Reader struct {
	inner *fetch.Reader
}

// NewReader returns a reader, once it has found where to start in every partition. ctx bounds only this call. Fetching
// begins with the first Next, so Seek can first give each partition its own start without wasting a fetch.
func (c *Client) NewReader(ctx context.Context, cfg ReaderConfig) (*Reader, error) {
	if len(cfg.Topics) == 0 {
		return nil, errs.New(ErrInvalid, "a reader needs at least one topic")
	}
	if cfg.BufferBytes < 0 {
		return nil, errs.New(ErrInvalid, "a reader's buffer size cannot be negative")
	}
	inner, err := fetch.NewReader(ctx, c.conn, fetch.Config{
		Topics: xslices.Distinct(cfg.Topics), From: cfg.From.inner, UntilEnd: cfg.UntilEnd,
		BufferBytes: cmp.Or(cfg.BufferBytes, defaultPrefetchBytes), OnWait: cfg.OnWait,
	}, cfg.Partitions)
	if err != nil {
		return nil, err
	}
	return &Reader{inner}, nil
}

// Next returns the next message, waiting for one if need be. The message's bytes are the caller's to keep, though they
// share memory with the rest of its batch.
//
// After these errors, call Next again to go on; no message is lost:
//   - a *Gap, for offsets that hold nothing to read;
//   - the context's error, when it has ended;
//   - ErrUnavailable, when a partition could not be read for Config.Timeout,
//     which by default applies only with UntilEnd;
//   - ErrTLS, when no broker can be trusted.
//
// Any other is returned again at every call: io.EOF at the end that UntilEnd set, ErrTopicNotFound, ErrClosed, or a
// fault such as ErrCorrupt or ErrUnauthenticated. Seek clears a partition's end or fault.
func (r *Reader) Next(ctx context.Context) (Message, error) {
	var item fetch.Item
	if err := r.inner.Next(ctx, &item); err != nil {
		return Message{}, err
	}
	return messageFrom(&item)
}

// All yields what Next returns. It goes on after a *Gap, and ends after any other error, or quietly at io.EOF.
func (r *Reader) All(ctx context.Context) iter.Seq2[Message, error] { return messages(ctx, r.Next) }

// Buffered reports whether Next has something to return without waiting. When it is false, flush any output.
func (r *Reader) Buffered() bool { return r.inner.Buffered() }

// Seek moves one of the reader's partitions, forwards or back, and discards what had been fetched from it. It blocks to
// find the position; if that fails or ctx ends, nothing changes. It does not move the end that UntilEnd set.
func (r *Reader) Seek(ctx context.Context, topic string, partition int, to Position) error {
	return r.inner.SeekTo(ctx, topic, partition, to.inner)
}

// Close disconnects the reader, and makes Next return ErrClosed even if it is waiting. It may be called more than once.
func (r *Reader) Close() { r.inner.Close() }

// messages yields what next returns, up to the first error that is not a gap.
func messages(ctx context.Context, next func(context.Context) (Message, error)) iter.Seq2[Message, error] {
	return func(yield func(Message, error) bool) {
		for {
			m, err := next(ctx)
			if err == io.EOF || !yield(m, err) { //nolint:errorlint // a callback's error that wraps it is not the end
				return
			}
			if _, gap := errors.AsType[*Gap](err); err != nil && !gap {
				return
			}
		}
	}
}
