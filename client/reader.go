package client

import (
	"cmp"
	"context"
	"errors"
	"io"
	"iter"
	"math"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/rpc"
)

const defaultPrefetchBytes = 16 << 20

// ReaderConfig says what to read.
type ReaderConfig struct {
	// Topics names at least one topic.
	Topics []string
	// Partitions chooses the partitions to read, of each topic. The default is all.
	Partitions []int
	// From is where to start in each partition. The default is Earliest.
	From Position
	// UntilEnd stops at the ends that the partitions had when the reader was made.
	UntilEnd bool
	// BufferBytes bounds what is fetched ahead of Next, give or take one batch
	// from each broker. The default is 16 MiB.
	BufferBytes int
}

// A Reader reads chosen partitions. It keeps no cursor in the cluster.
//
// Each partition's messages come in order of offset, and partitions take turns.
// Only Close may be called while another of its methods is running.
type Reader struct {
	client  *Client
	life    context.Context
	stop    context.CancelFunc
	fetcher *fetcher
	sources map[sourceKey]*source

	// records[next:] is what is left to return of current.
	current chunk
	records []record.Record
	next    int
}

type sourceKey struct {
	topic     string
	partition int
}

// NewReader returns a reader, once it has found where to start in every
// partition. ctx bounds only this call. Fetching begins with the first Next, so
// Seek can first give each partition its own start at no cost in messages.
func (c *Client) NewReader(ctx context.Context, cfg ReaderConfig) (*Reader, error) {
	if len(cfg.Topics) == 0 {
		return nil, errorf(ErrInvalid, "a reader needs at least one topic")
	}
	if cfg.BufferBytes < 0 {
		return nil, errorf(ErrInvalid, "a reader's buffer size cannot be negative")
	}
	f := newFetcher(c, rpc.NewPool(c.dial, silence), cmp.Or(cfg.BufferBytes, defaultPrefetchBytes))
	r := &Reader{client: c, fetcher: f, sources: make(map[sourceKey]*source)}
	for _, topic := range distinct(cfg.Topics) {
		if err := r.addTopic(ctx, topic, cfg); err != nil {
			return nil, err
		}
	}
	r.life, r.stop = context.WithCancel(c.tasks.ctx)
	if !c.tasks.start(func() { <-r.life.Done(); f.pool.Close() }) {
		return nil, ErrClosed
	}
	return r, nil
}

func (r *Reader) addTopic(ctx context.Context, topic string, cfg ReaderConfig) error {
	router, err := r.client.newRouter(ctx, topic, r.fetcher.events)
	if err != nil {
		return err
	}
	partitions := distinct(cfg.Partitions)
	if len(partitions) == 0 {
		partitions = upTo(len(router.owners))
	}
	spans, err := r.client.locate(ctx, router.topic, partitions, cfg.From)
	if err != nil {
		return err
	}
	r.fetcher.routers = append(r.fetcher.routers, router)
	for i, partition := range partitions {
		s := &source{course: course{partition: partition}, router: router, end: math.MaxInt64}
		if cfg.UntilEnd {
			s.end = spans[i].end
		}
		r.sources[sourceKey{topic, partition}] = s
		r.fetcher.seek(s, spans[i].from)
	}
	return nil
}

// Next returns the next message, waiting for one if need be. The message's bytes
// are the caller's to keep, though they share memory with the rest of its batch.
//
// After these errors, call Next again to go on; no message is lost:
//   - a *Gap, for offsets that hold nothing to read;
//   - the context's error, when it has ended;
//   - ErrUnavailable, when a partition could not be read for Config.Timeout.
//
// Any other is returned again at every call: io.EOF at the end that UntilEnd
// set, ErrTopicNotFound, ErrClosed, or a fault such as ErrCorrupt. Seek clears a
// partition's end or fault.
func (r *Reader) Next(ctx context.Context) (Message, error) {
	if r.life.Err() != nil {
		return Message{}, errReaderClosed()
	}
	if err := ctx.Err(); err != nil {
		return Message{}, err
	}
	for r.next == len(r.records) {
		if err := r.load(ctx); err != nil {
			return Message{}, err
		}
	}
	rec, from := &r.records[r.next], r.current.source
	r.next++
	return Message{
		Key:        rec.Key,
		Value:      rec.Value,
		Headers:    convert(rec.Headers, func(h record.Header) Header { return Header(h) }),
		Timestamp:  time.UnixMilli(rec.Timestamp),
		Topic:      from.router.topic.Name,
		Partition:  from.partition,
		Offset:     rec.Offset,
		AppendTime: time.UnixMilli(r.current.appendTime),
	}, nil
}

// All yields what Next returns. It goes on after a *Gap, and ends after any
// other error, or quietly at io.EOF.
func (r *Reader) All(ctx context.Context) iter.Seq2[Message, error] {
	return func(yield func(Message, error) bool) {
		for {
			m, err := r.Next(ctx)
			if errors.Is(err, io.EOF) || !yield(m, err) {
				return
			}
			if _, gap := errors.AsType[*Gap](err); err != nil && !gap {
				return
			}
		}
	}
}

// Buffered reports whether Next has something at hand, and so will not wait.
// When it is false, it is time to flush any output.
func (r *Reader) Buffered() bool {
	return r.next < len(r.records) || len(r.fetcher.ready) > 0
}

// Seek moves one of the reader's partitions, forwards or back, and discards what
// had been fetched from it. It blocks to find the position; if that fails or ctx
// ends, nothing changes. It does not move the end that UntilEnd set.
func (r *Reader) Seek(ctx context.Context, topic string, partition int, to Position) error {
	if r.life.Err() != nil {
		return errReaderClosed()
	}
	s := r.sources[sourceKey{topic, partition}]
	if s == nil {
		return errorf(ErrInvalid, "the reader does not read topic %q partition %d", topic, partition)
	}
	spans, err := r.client.locate(ctx, s.router.topic, []int{partition}, to)
	if err != nil {
		return err
	}
	if r.current.source == s {
		r.next = len(r.records)
	}
	r.fetcher.seek(s, spans[0].from)
	return nil
}

// Close releases the reader's connections, and makes Next return ErrClosed even
// if it is waiting. It may be called more than once.
func (r *Reader) Close() {
	r.stop()
	r.fetcher.pool.Close()
}

// load waits for the next batch and decodes it. A batch is checked whole before
// any of it is returned.
func (r *Reader) load(ctx context.Context) error {
	clear(r.records)
	r.records, r.next = r.records[:0], 0
	var err error
	if r.current, err = r.fetcher.next(ctx, r.life); err != nil {
		return err
	}
	s := r.current.source
	for rec, err := range r.current.batch.Records() {
		if err != nil {
			r.records = r.records[:0]
			r.fetcher.halt(s, s.faultAt(ErrCorrupt, r.current.from, err.Error()))
			break
		}
		if r.current.from <= rec.Offset && rec.Offset < s.end {
			r.records = append(r.records, rec)
		}
	}
	return nil
}

func errReaderClosed() error { return errorf(ErrClosed, "reader is closed") }

func distinct[T cmp.Ordered](items []T) []T {
	return slices.Compact(slices.Sorted(slices.Values(items)))
}
