package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/cmd/quire/internal/format"
	"github.com/quire-mq/quire/cmd/quire/internal/stdio"
)

// noCount is --count when it is not given.
const noCount = -1

type consumeOptions struct {
	partition int
	from      positionValue
	count     int
	untilEnd  bool
	json      bool

	group, member string
	session       time.Duration
}

func newConsume() *cobra.Command {
	o := &consumeOptions{from: positionValue{text: "earliest"}, count: noCount}
	cmd := command("consume TOPIC...", "Print messages as they arrive")
	cmd.Example = `  quire consume greetings
  quire consume orders --group billing
  quire consume orders --from -10 --until-end --json
  quire consume orders --from 2026-03-01T09:00:00Z`
	flags := cmd.Flags()
	partitionFlag(cmd, &o.partition, "read only this partition")
	positionFlag(cmd, &o.from, "from", "where to start in each partition, unless the group has a cursor there")
	flags.Var(number{&o.count, 0, math.MaxInt}, "count", "stop after this many messages")
	flags.BoolVar(&o.untilEnd, "until-end", false, "stop at the ends that the partitions have now")
	flags.BoolVar(&o.json, "json", false, "print each message whole, as one JSON object")
	flags.Var(nameValue{&o.group, "group"}, "group",
		"share the partitions with this group's members, and commit what is printed")
	flags.Var(nameValue{&o.member, "member"}, "member",
		"a fixed `ID` in the group, which keeps its partitions across a restart")
	flags.Var(positiveDuration(&o.session), "session-timeout",
		"how long the member may go unheard before it loses its partitions (default 10s)")
	c := connect(cmd, o.run)
	_ = cmd.RegisterFlagCompletionFunc("group", c.complete("GROUP"))
	return cmd
}

func (o *consumeOptions) run(ctx context.Context, c *connection, topics []string) error {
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
		return c.suggestTopic(ctx, err, topics...)
	case o.group != "":
		return fmt.Errorf("%w; --from is for every partition, so to move only one use: quire group seek --partition", err)
	}
	return fmt.Errorf("%w; --from is for every partition, so to read only one add --partition", err)
}

func (o *consumeOptions) readAlone(ctx context.Context, c *connection, topics []string) error {
	r, err := c.NewReader(ctx, client.ReaderConfig{
		Topics: topics, Partitions: partitionList(o.partition), From: o.from.Position, UntilEnd: o.untilEnd,
		OnWait: c.explainWait,
	})
	if err != nil {
		return o.ignoreStop(ctx, err)
	}
	defer r.Close()
	p := &printer{out: os.Stdout, chunk: largeChunk, json: o.json}
	return o.ignoreStop(ctx, p.print(ctx, r, o.count))
}

func (o *consumeOptions) readInGroup(ctx context.Context, c *connection, topics []string) error {
	// A slow reader of the output must hold up neither a rebalance nor a signal, so each write waits for room and is
	// then small enough not to block.
	chunk := cmp.Or(stdio.NonblockingSize(os.Stdout), largeChunk)
	p := &printer{out: stdio.NewWriter(ctx, os.Stdout), chunk: chunk, json: o.json}
	member, err := c.NewConsumer(ctx, client.ConsumerConfig{
		Group: o.group, Topics: topics, From: o.from.Position, UntilEnd: o.untilEnd,
		Member: o.member, SessionTimeout: o.session, Commit: client.CommitManual, OnWait: c.explainWait,
		OnLost: func(context.Context, []client.Cursor, bool) error { return p.flush() },
	})
	if err != nil {
		return invalidAsUsage(o.ignoreStop(ctx, err))
	}
	p.printed = member.Mark
	err = o.ignoreStop(ctx, p.print(ctx, member, o.count))
	if closeErr := member.Close(); err == nil && closeErr != nil {
		return fmt.Errorf("the last messages printed may come again: %w", closeErr)
	}
	return err
}

// ignoreStop returns err, unless it is only a way of being told to stop.
func (o *consumeOptions) ignoreStop(ctx context.Context, err error) error {
	// A signal leaves work undone only if an end was asked for and no cursor says how far it got.
	endless := !o.untilEnd && o.count == noCount
	signalled := errors.Is(err, context.Canceled) && (endless || o.group != "")
	if signalled || errors.Is(err, syscall.EPIPE) || errors.Is(context.Cause(ctx), syscall.EPIPE) {
		return nil
	}
	return err
}

const largeChunk = 64 << 10

// A source is a client's reader or consumer.
type source interface {
	Next(context.Context) (client.Message, error)
	Buffered() bool
}

// A printer writes messages as lines, and knows which of them have been written.
type printer struct {
	out io.Writer
	// chunk bounds a write, except that a line is never split.
	chunk int
	json  bool
	// printed, if set, is told of each message whose whole line has been written.
	printed func(client.Message)

	text  []byte
	lines []pendingLine
}

// A pendingLine is a message's place in its topic, and the end of its text.
type pendingLine struct {
	topic     string
	partition int
	offset    int64
	end       int
}

// print prints count messages, or all if that is noCount. It leaves nothing to flush.
func (p *printer) print(ctx context.Context, from source, count int) error {
	for taken := 0; taken != count; {
		if !from.Buffered() {
			if err := p.flush(); err != nil {
				return err
			}
		}
		m, err := from.Next(ctx)
		if errors.Is(err, io.EOF) {
			break
		}
		if gap, ok := errors.AsType[*client.Gap](err); ok {
			warnf("%v", gap)
			continue
		}
		if err != nil {
			return cmp.Or(p.flush(), err)
		}
		if err := p.add(&m); err != nil {
			return err
		}
		taken++
	}
	return p.flush()
}

func (p *printer) add(m *client.Message) error {
	before := len(p.text)
	if p.json {
		p.text = format.AppendJSON(p.text, m)
	} else {
		p.text = append(p.text, m.Value...)
	}
	p.text = append(p.text, '\n')
	if len(p.text) > p.chunk {
		if err := p.write(before); err != nil {
			return err
		}
	}
	if p.printed != nil {
		p.lines = append(p.lines, pendingLine{m.Topic, m.Partition, m.Offset, len(p.text)})
	}
	return nil
}

func (p *printer) flush() error { return p.write(len(p.text)) }

// write writes the first n bytes, which hold every pending line. If it fails it drops all that is left, so that no line
// is ever printed past a missing one.
func (p *printer) write(n int) error {
	if n == 0 {
		return nil
	}
	written, err := p.out.Write(p.text[:n])
	for _, line := range p.lines {
		if line.end <= written {
			p.printed(client.Message{Topic: line.topic, Partition: line.partition, Offset: line.offset})
		}
	}
	if err != nil {
		n = len(p.text)
	}
	p.text = append(p.text[:0], p.text[n:]...)
	p.lines = p.lines[:0]
	return err
}
