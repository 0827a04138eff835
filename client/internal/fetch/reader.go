package fetch

import (
	"context"
	"io"
	"math"

	"github.com/quire-mq/quire/client/internal/conn"
	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/client/internal/group"
)

var errClosed = errs.New(errs.Closed, "reader is closed")

// A Reader fetches chosen partitions. Only Close may be called while another of its methods is running.
type Reader struct {
	*Fetcher
	// client is for lookups and seeks. It has the ordinary timeout, whereas Fetcher.Client may have none.
	client  *conn.Client
	task    *conn.Task
	streams map[group.Key]*Stream
	// known is how many partitions of each topic the reader has seen.
	known map[*conn.Router]int
}

// NewReader returns a reader of the given partitions of each topic, or of all, once it has found their starts.
func NewReader(ctx context.Context, c *conn.Client, cfg Config, partitions []int) (r *Reader, err error) {
	r = &Reader{Fetcher: New(c, cfg), client: c, streams: map[group.Key]*Stream{}, known: map[*conn.Router]int{}}
	if len(partitions) == 0 && !cfg.UntilEnd {
		r.onRoutes = r.followResizes
	}
	for _, topic := range cfg.Topics {
		if err := r.addTopic(r.Waits.Attach(ctx), topic, partitions, cfg); err != nil {
			return nil, err
		}
	}
	r.task, err = c.Start(func(ctx context.Context) {
		<-ctx.Done()
		r.Loop.Close()
	})
	return r, err
}

func (r *Reader) addTopic(ctx context.Context, topic string, partitions []int, cfg Config) error {
	router, err := r.client.NewRouter(ctx, r.Loop, topic)
	if err != nil {
		return err
	}
	if partitions, err = Choose(topic, partitions, len(router.Owners)); err != nil {
		return err
	}
	var bounds []Bounds
	if cfg.From == Earliest && !cfg.UntilEnd {
		bounds, err = LocateEarliest(ctx, r.client, router.Topic, partitions)
	} else {
		bounds, err = Locate(ctx, r.client, router.Topic, partitions, cfg.From)
	}
	if err != nil {
		return err
	}
	r.known[router] = len(router.Owners)
	for i, partition := range partitions {
		if !cfg.UntilEnd {
			bounds[i].End = math.MaxInt64
		}
		r.addStream(router, partition, bounds[i])
	}
	return nil
}

func (r *Reader) addStream(router *conn.Router, partition int, bounds Bounds) {
	s := &Stream{PartitionRoute: conn.PartitionRoute{Router: router, Partition: partition}, End: bounds.End}
	r.streams[group.Key{Topic: router.Topic.Name, Partition: partition}] = s
	r.Seek(s, bounds.From)
}

// followResizes adds the new partitions. They start at zero, so that whatever has already expired is a gap.
func (r *Reader) followResizes() {
	for _, router := range r.Loop.Routers {
		for ; r.known[router] < len(router.Owners); r.known[router]++ {
			r.addStream(router, r.known[router], Bounds{End: math.MaxInt64})
		}
	}
}

// Next fills in the next item, waiting for one if need be. It returns io.EOF once every stream has finished.
func (r *Reader) Next(ctx context.Context, item *Item) error {
	for {
		if r.task.Ctx.Err() != nil {
			return errClosed
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		if !r.current.empty() {
			if r.Pop(item); !item.IsCompacted() {
				return nil
			}
		}
		switch loaded, err := r.Load(); {
		case err != nil:
			return err
		case loaded:
			continue
		case len(r.polls) == 0 && len(r.idle) == 0:
			return io.EOF
		}
		r.Loop.Wait(ctx)
	}
}

// SeekTo moves one of the reader's partitions.
func (r *Reader) SeekTo(ctx context.Context, topic string, partition int, to Position) error {
	if r.task.Ctx.Err() != nil {
		return errClosed
	}
	s := r.streams[group.Key{Topic: topic, Partition: partition}]
	if s == nil {
		return errs.New(errs.Invalid, "the reader does not read topic %q partition %d", topic, partition)
	}
	bounds, err := Locate(ctx, r.client, s.Router.Topic, []int{partition}, to)
	if err == nil {
		r.Seek(s, bounds[0].From)
	}
	return err
}

// Close closes the reader's connections, and ends a Next that is waiting.
func (r *Reader) Close() { r.task.Stop() }
