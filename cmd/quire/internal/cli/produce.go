package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/cmd/quire/internal/format"
	"github.com/quire-mq/quire/cmd/quire/internal/stdio"
)

const (
	// anyPartition is --partition when it is not given.
	anyPartition = -1
	// grace is how long an interrupted produce waits for what it has sent.
	grace = 5 * time.Second
)

type produce struct {
	file      string
	input     format.Options
	key       []byte
	headers   []client.Header
	partition int
	config    client.ProducerConfig
	receipts  bool
}

func newProduce() *cobra.Command {
	p := &produce{partition: anyPartition}
	cmd := &cobra.Command{
		Use:   "produce TOPIC",
		Short: "Send one message for each line of input",
		Example: `  echo hello | quire produce greetings
  quire produce orders --file orders.txt --key-separator :
  quire consume old --until-end --json | quire produce new --format json`,
	}
	flags := cmd.Flags()
	flags.StringVar(&p.file, "file", "", "read `FILE`, not standard input")
	choiceFlag(cmd, &p.input.JSON, "format", map[string]bool{"lines": false, "json": true}, "each line is a value, or an object as consume --json writes")
	flags.Func("key", "give every message this `KEY`", func(key string) error { p.key = []byte(key); return nil })
	flags.StringVar(&p.input.KeySeparator, "key-separator", "", "take the text before the first `SEPARATOR` as the key")
	flags.Func("header", "add the header `K=V` to every message; may be repeated", p.addHeader)
	flags.Var(number{&p.partition, 0, math.MaxInt}, "partition", "send to this partition, whatever the key")
	choiceFlag(cmd, &p.config.Acks, "acks", map[string]client.Acks{
		"none": client.AcksNone, "one": client.AcksOne, "quorum": client.AcksQuorum, "all": client.AcksAll,
	}, "how many bookies must have a message before it counts as sent")
	choiceFlag(cmd, &p.config.Compression, "compression", map[string]client.Compression{
		"snappy": client.CompressionSnappy, "none": client.CompressionNone,
	}, "how to compress batches")
	flags.BoolVar(&p.config.AllowDuplicates, "allow-duplicates", false, "move messages without a key away from a failing partition even if it may have stored them")
	flags.BoolVar(&p.receipts, "receipts", false, "print each message's line, partition and offset once it is acknowledged")
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if err := p.check(flags); err != nil {
			return err
		}
		return p.run(ctx, c, args[0])
	})
	return cmd
}

func (p *produce) addHeader(text string) error {
	key, value, ok := strings.Cut(text, "=")
	if !ok {
		return errors.New("want KEY=VALUE")
	}
	p.headers = append(p.headers, client.Header{Key: key, Value: []byte(value)})
	return nil
}

func (p *produce) check(flags *pflag.FlagSet) error {
	separated := flags.Changed("key-separator")
	switch {
	case flags.Changed("file") && p.file == "":
		return usagef("--file is empty")
	case separated && p.input.KeySeparator == "":
		return usagef("--key-separator is empty")
	case separated && p.key != nil:
		return usagef("give --key or --key-separator, not both")
	case p.input.JSON && (separated || p.key != nil):
		return usagef("--format json takes each key from its line, so --key and --key-separator do not apply")
	case p.config.AllowDuplicates && (p.key != nil || p.partition != anyPartition):
		return usagef("--allow-duplicates is for messages that may go to any partition, so it does not apply with --key or --partition")
	}
	return nil
}

func (p *produce) run(ctx context.Context, c *connection, topic string) error {
	in := os.Stdin
	if p.file != "" && p.file != "-" {
		var err error
		if in, err = os.Open(p.file); err != nil {
			return err
		}
		defer func() { _ = in.Close() }()
	}
	producer, err := c.NewProducer(ctx, topic, p.config)
	if err != nil {
		return c.suggestCreate(ctx, err, topic)
	}
	if count := producer.Topic().Partitions; p.partition >= count {
		return fmt.Errorf("topic %q has no partition %d that takes writes: those that do are 0 to %d", topic, p.partition, count-1)
	}
	p.input.MaxMessage = producer.Topic().MaxMessageBytes
	p.input.Warn = func(warning string) { warnf("%s", warning) }

	// A failed send ends both the reading and the wait for other sends. A signal
	// ends the reading at once, and the wait after some grace.
	reading, stopReading := context.WithCancel(ctx)
	defer stopReading()
	waiting, stopWaiting := context.WithCancel(context.WithoutCancel(ctx))
	defer stopWaiting()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(grace, stopWaiting) })()

	t := newTally(p.receipts, func() { stopReading(); stopWaiting() })
	line, err := p.send(reading, producer, in, t)
	if err != nil && reading.Err() != nil {
		err = errInterrupted
	}
	return t.finish(line, err, producer.Close(waiting))
}

// send reads and sends until the input ends, or returns the line it stopped at.
func (p *produce) send(ctx context.Context, producer *client.Producer, in *os.File, t *tally) (int64, error) {
	lines := format.NewReader(stdio.NewReader(ctx, in), p.input)
	for {
		m, err := lines.Next()
		line := lines.Line()
		if errors.Is(err, io.EOF) {
			return 0, nil
		}
		if err = cmp.Or(err, ctx.Err()); err != nil {
			return line, err
		}
		if p.key != nil {
			m.Key = p.key
		}
		m.Headers = append(m.Headers, p.headers...)
		done := func(r client.Receipt, err error) { t.record(line, r, err) }
		if p.partition == anyPartition {
			err = producer.SendAsync(ctx, m, done)
		} else {
			err = producer.SendToAsync(ctx, p.partition, m, done)
		}
		if err != nil {
			return line, err
		}
	}
}
