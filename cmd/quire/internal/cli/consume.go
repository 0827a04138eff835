package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/cmd/quire/internal/stdio"
	"github.com/quire-mq/quire/internal/units"
)

// noCount is --count when it is not given.
const noCount = -1

type consume struct {
	partition int
	from      position
	count     int
	untilEnd  bool
	json      bool

	group, member string
	session       time.Duration
}

func newConsume() *cobra.Command {
	o := &consume{partition: anyPartition, from: position{text: "earliest"}, count: noCount}
	cmd := &cobra.Command{
		Use:   "consume TOPIC...",
		Short: "Print messages as they arrive",
		Example: `  quire consume greetings
  quire consume orders --group billing
  quire consume orders --from -10 --until-end --json
  quire consume orders --from 2026-03-01T09:00:00Z`,
		Args: topicNames,
	}
	flags := cmd.Flags()
	flags.Var(number{&o.partition, 0, math.MaxInt}, "partition", "read only this partition")
	positionFlag(cmd, &o.from, "from", "where to start in each partition, unless the group has a cursor there")
	flags.Var(number{&o.count, 0, math.MaxInt}, "count", "stop after this many messages")
	flags.BoolVar(&o.untilEnd, "until-end", false, "stop at the ends that the partitions have now")
	flags.BoolVar(&o.json, "json", false, "print each message whole, as one JSON object")
	flags.Var(name{&o.group, "group"}, "group", "share the partitions with this group's members, and commit what is printed")
	flags.Var(name{&o.member, "member"}, "member", "a fixed `ID` in the group, which keeps its partitions across a restart")
	flags.Var(positive{(*units.Duration)(&o.session)}, "session-timeout", "how long the member may go unheard before it loses its partitions (default 10s)")
	c := connect(cmd, o.run)
	_ = cmd.RegisterFlagCompletionFunc("group", c.completer((*connection).existingGroups))
	return cmd
}

func (o *consume) run(ctx context.Context, c *connection, topics []string) error {
	switch {
	case o.group != "" && o.partition != anyPartition:
		return usagef("give --group or --partition, not both: a group shares out the partitions itself")
	case o.group == "" && (o.member != "" || o.session != 0):
		return usagef("--member and --session-timeout need --group")
	}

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

	read := o.readAlone
	if o.group != "" {
		read = o.readInGroup
	}
	err := read(reading, c, topics)
	switch {
	case !errors.Is(err, client.ErrOffsetOutOfRange) || o.partition != anyPartition:
		return c.suggestCreate(ctx, err, topics...)
	case o.group != "":
		return fmt.Errorf("%w; --from is for every partition, so to move only one use: quire group seek --partition", err)
	}
	return fmt.Errorf("%w; --from is for every partition, so to read only one add --partition", err)
}

func (o *consume) readAlone(ctx context.Context, c *connection, topics []string) error {
	cfg := client.ReaderConfig{Topics: topics, From: o.from.Position, UntilEnd: o.untilEnd, OnWait: c.explainWait}
	if o.partition != anyPartition {
		cfg.Partitions = []int{o.partition}
	}
	r, err := c.NewReader(ctx, cfg)
	if err != nil {
		return o.failure(ctx, err)
	}
	defer r.Close()
	p := &printer{out: os.Stdout, chunk: largeChunk, json: o.json}
	return o.failure(ctx, p.print(ctx, r, o.count))
}

func (o *consume) readInGroup(ctx context.Context, c *connection, topics []string) error {
	// A slow reader must hold up neither a handover nor a signal, so a write to one
	// waits for room and is then small enough not to block.
	p := &printer{out: stdio.NewWriter(ctx, os.Stdout), chunk: cmp.Or(stdio.Room(os.Stdout), largeChunk), json: o.json}
	member, err := c.NewConsumer(ctx, client.ConsumerConfig{
		Group: o.group, Topics: topics, From: o.from.Position, UntilEnd: o.untilEnd,
		Member: o.member, SessionTimeout: o.session, Commit: client.CommitManual, OnWait: c.explainWait,
		OnLost: func(context.Context, []client.Cursor, bool) error { return p.flush() },
	})
	if err != nil {
		return blameUsage(o.failure(ctx, err))
	}
	p.printed = member.Mark
	err = o.failure(ctx, p.print(ctx, member, o.count))
	if closeErr := member.Close(); err == nil && closeErr != nil {
		return fmt.Errorf("the last messages printed may come again: %w", closeErr)
	}
	return err
}

// failure returns err, unless it is only a way of being told to stop.
func (o *consume) failure(ctx context.Context, err error) error {
	// A signal leaves work undone only if an end was asked for and no cursor says
	// how far it got.
	endless := !o.untilEnd && o.count == noCount
	signalled := errors.Is(err, context.Canceled) && (endless || o.group != "")
	if signalled || errors.Is(err, syscall.EPIPE) || errors.Is(context.Cause(ctx), syscall.EPIPE) {
		return nil
	}
	return err
}
