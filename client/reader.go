package client

import (
	"cmp"
	"context"
	"io"
	"iter"
	"math"
	"slices"
)

const defaultPrefetchBytes = 16 << 20

// ReaderConfig says what to read.
type ReaderConfig struct {
	// Topics names at least one topic.
	Topics []string
	// Partitions chooses the partitions to read, of each topic. The default is all,
	// which follows a resize: an added partition is read from its beginning, and a
	// removed one to its end. Only a Consumer keeps a key's order across a resize.
	Partitions []int
	// From is where to start in each partition. The default is Earliest.
	From Position
	// UntilEnd stops at the ends that the partitions had when the reader was made.
	UntilEnd bool
	// BufferBytes bounds what is fetched ahead of Next, give or take one batch
	// from each broker. The default is 16 MiB.
	BufferBytes int
	// OnWait, if set, is told why a partition has been unreadable for two seconds,
	// as when the only bookie that has its next message is offline. The wait goes
	// on, and ends by itself or at Config.Timeout. Each reason is given at most once
	// a minute. Of many that arise together it gets three, and the last counts the
	// rest. It runs inside NewReader and Next, and must not call the reader.
	// Without it, a reader that has no timeout logs the reasons with log/slog.
	OnWait func(reason error)
}

// A Reader reads chosen partitions. It keeps no cursor in the cluster.
//
// Each partition's messages come in order of offset, and partitions take turns,
// a batch at a time. Only Close may be called while another of its methods is running.
type Reader struct {
	client  *Client
	life    context.Context
	stop    context.CancelFunc
	fetcher *fetcher
	sources map[sourceKey]*source
	// known is how many partitions of each topic the reader has taken up.
	known map[*router]int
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
	reading := c
	if !cfg.UntilEnd {
		reading = c.endless()
	}
	f := newFetcher(reading, cmp.Or(cfg.BufferBytes, defaultPrefetchBytes), cfg.OnWait)
	r := &Reader{client: c, fetcher: f, sources: make(map[sourceKey]*source), known: make(map[*router]int)}
	if len(cfg.Partitions) == 0 && !cfg.UntilEnd {
		f.watch = r.followResizes
	}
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
	ctx = r.fetcher.notices.attach(ctx)
	router, err := r.client.newRouter(ctx, topic, r.fetcher.events)
	if err != nil {
		return err
	}
	partitions, err := choose(topic, cfg.Partitions, len(router.owners))
	if err != nil {
		return err
	}
	var spans []span
	if cfg.From == Earliest() && !cfg.UntilEnd {
		spans, err = r.client.starts(ctx, router.topic, partitions)
	} else {
		spans, err = r.client.locate(ctx, router.topic, partitions, cfg.From)
	}
	if err != nil {
		return err
	}
	r.fetcher.routers, r.known[router] = append(r.fetcher.routers, router), len(router.owners)
	for i, partition := range partitions {
		if !cfg.UntilEnd {
			spans[i].end = math.MaxInt64
		}
		r.add(router, partition, spans[i])
	}
	return nil
}

func (r *Reader) add(router *router, partition int, over span) {
	s := &source{course: course{partition: partition}, router: router, end: over.end}
	r.sources[sourceKey{router.topic.Name, partition}] = s
	r.fetcher.seek(s, over.from)
}

// followResizes takes up the partitions that have been added. Starting at zero
// reports as a gap whatever expired before the reader heard of them.
func (r *Reader) followResizes() {
	for _, router := range r.fetcher.routers {
		for ; r.known[router] < len(router.owners); r.known[router]++ {
			r.add(router, r.known[router], span{end: math.MaxInt64})
		}
	}
}

// Next returns the next message, waiting for one if need be. The message's bytes
// are the caller's to keep, though they share memory with the rest of its batch.
//
// After these errors, call Next again to go on; no message is lost:
//   - a *Gap, for offsets that hold nothing to read;
//   - the context's error, when it has ended;
//   - ErrUnavailable, when a partition could not be read for Config.Timeout,
//     which by default applies only with UntilEnd;
//   - ErrTLS, when no broker can be trusted.
//
// Any other is returned again at every call: io.EOF at the end that UntilEnd
// set, ErrTopicNotFound, ErrClosed, or a fault such as ErrCorrupt or
// ErrUnauthenticated. Seek clears a partition's end or fault.
func (r *Reader) Next(ctx context.Context) (Message, error) {
	if r.life.Err() != nil {
		return Message{}, errReaderClosed()
	}
	if err := ctx.Err(); err != nil {
		return Message{}, err
	}
	for r.fetcher.head.empty() {
		if err := r.replenish(ctx); err != nil {
			return Message{}, err
		}
	}
	m, gap := r.fetcher.pop()
	if gap != nil {
		return Message{}, gap
	}
	return m, nil
}

// replenish decodes the next batch, or else waits for one.
func (r *Reader) replenish(ctx context.Context) error {
	if r.life.Err() != nil {
		return errReaderClosed()
	}
	if loaded, err := r.fetcher.load(); loaded || err != nil {
		return err
	}
	if r.fetcher.finished() {
		return io.EOF
	}
	return r.fetcher.wait(ctx, r.life)
}

// All yields what Next returns. It goes on after a *Gap, and ends after any
// other error, or quietly at io.EOF.
func (r *Reader) All(ctx context.Context) iter.Seq2[Message, error] {
	return messages(ctx, r.Next)
}

// Buffered reports whether Next has something at hand, and so will not wait.
// When it is false, it is time to flush any output.
func (r *Reader) Buffered() bool { return r.fetcher.atHand() }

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
	r.fetcher.seek(s, spans[0].from)
	return nil
}

// Close releases the reader's connections, and makes Next return ErrClosed even
// if it is waiting. It may be called more than once.
func (r *Reader) Close() {
	r.stop()
	r.fetcher.pool.Close()
}

func errReaderClosed() error { return errorf(ErrClosed, "reader is closed") }

func distinct[T cmp.Ordered](items []T) []T {
	return slices.Compact(slices.Sorted(slices.Values(items)))
}
