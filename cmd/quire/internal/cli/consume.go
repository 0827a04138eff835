package cli

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"math"
	"os"
	"sync"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/cmd/quire/internal/format"
	"github.com/quire-mq/quire/cmd/quire/internal/stdio"
)

// noCount is --count when it is not given.
const noCount = -1

type consume struct {
	partition int
	from      position
	count     int
	untilEnd  bool
	json      bool
}

func newConsume() *cobra.Command {
	o := &consume{partition: anyPartition, from: position{text: "earliest"}, count: noCount}
	cmd := &cobra.Command{
		Use:   "consume TOPIC...",
		Short: "Print messages as they arrive",
		Example: `  quire consume greetings
  quire consume orders --from -10 --until-end --json
  quire consume orders --from 2026-03-01T09:00:00Z`,
		Args: topicNames,
	}
	flags := cmd.Flags()
	flags.Var(number{&o.partition, 0, math.MaxInt}, "partition", "read only this partition")
	flags.Var(&o.from, "from", "where to start in each partition: earliest, latest, an offset, -N for the last N, or a time")
	flags.Var(number{&o.count, 0, math.MaxInt}, "count", "stop after this many messages")
	flags.BoolVar(&o.untilEnd, "until-end", false, "stop at the ends that the partitions have now")
	flags.BoolVar(&o.json, "json", false, "print each message whole, as one JSON object")
	connect(cmd, o.run)
	return cmd
}

func (o *consume) run(ctx context.Context, c *connection, topics []string) error {
	// Without this, consume | head would last until the topic's next message.
	reading, stop := context.WithCancelCause(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		if stdio.AwaitClosed(reading, os.Stdout) {
			stop(syscall.EPIPE)
		}
	})
	defer watcher.Wait()
	defer stop(nil)

	err := o.read(reading, c, topics)
	switch {
	case errors.Is(err, syscall.EPIPE), errors.Is(context.Cause(reading), syscall.EPIPE):
		return nil
	case errors.Is(err, context.Canceled) && !o.untilEnd && o.count == noCount:
		return nil // A signal is the only end that was asked for.
	}
	return c.suggestCreate(ctx, err, topics...)
}

func (o *consume) read(ctx context.Context, c *connection, topics []string) error {
	cfg := client.ReaderConfig{Topics: topics, From: o.from.Position, UntilEnd: o.untilEnd}
	if o.partition != anyPartition {
		cfg.Partitions = []int{o.partition}
	}
	r, err := c.NewReader(ctx, cfg)
	if err != nil {
		return err
	}
	defer r.Close()
	out := bufio.NewWriterSize(os.Stdout, 64<<10)
	err = o.print(ctx, r, out)
	return cmp.Or(out.Flush(), err)
}

func (o *consume) print(ctx context.Context, r *client.Reader, out *bufio.Writer) error {
	for printed := 0; printed != o.count; {
		if !r.Buffered() {
			if err := out.Flush(); err != nil {
				return err
			}
		}
		m, err := r.Next(ctx)
		if errors.Is(err, io.EOF) {
			break
		}
		if gap, ok := errors.AsType[*client.Gap](err); ok {
			warnf("%v", gap)
			continue
		}
		if err != nil {
			return err
		}
		line := m.Value
		if o.json {
			line = format.AppendJSON(out.AvailableBuffer(), &m)
		}
		_, _ = out.Write(line) // out keeps the first error.
		if err := out.WriteByte('\n'); err != nil {
			return err
		}
		printed++
	}
	return nil
}
