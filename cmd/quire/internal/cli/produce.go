package cli

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/cmd/quire/internal/format"
	"github.com/quire-mq/quire/cmd/quire/internal/stdio"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/units"
)

// interruptGrace is how long an interrupted produce waits for what it has sent.
const interruptGrace = 5 * time.Second

type produceOptions struct {
	file      string
	input     format.Options
	key       []byte
	headers   []client.Header
	partition int
	config    client.ProducerConfig
	receipts  bool

	atomic             bool
	transactionTimeout time.Duration
}

// A sender is a producer, or a transaction's messages to one topic.
type sender interface {
	SendAsync(ctx context.Context, m client.Message, done func(client.Receipt, error)) error
	SendToAsync(ctx context.Context, partition int, m client.Message, done func(client.Receipt, error)) error
}

func newProduce() *cobra.Command {
	p := &produceOptions{transactionTimeout: limits.DefaultTransactionTimeout}
	cmd := command("produce TOPIC", "Send one message for each line of input")
	cmd.Example = `  echo hello | quire produce greetings
  quire produce orders --file orders.txt --key-separator :
  quire consume old --until-end --json | quire produce new --format json`
	flags := cmd.Flags()
	flags.StringVar(&p.file, "file", "", "read `FILE`, not standard input")
	choiceFlag(cmd, &p.input.JSON, "format", map[string]bool{"lines": false, "json": true},
		"each line is a value, or an object as consume --json writes")
	flags.Func("key", "give every message this `KEY`", func(key string) error { p.key = []byte(key); return nil })
	flags.StringVar(&p.input.KeySeparator, "key-separator", "", "take the text before the first `SEPARATOR` as the key")
	flags.Func("header", "add the header `K=V` to every message; may be repeated", p.addHeader)
	partitionFlag(cmd, &p.partition, "send to this partition, whatever the key")
	choiceFlag(cmd, &p.config.Acks, "acks", map[string]client.Acks{
		"none": client.AcksNone, "one": client.AcksOne, "quorum": client.AcksQuorum, "all": client.AcksAll,
	}, "how many bookies must have a message before it counts as sent")
	choiceFlag(cmd, &p.config.Compression, "compression", map[string]client.Compression{
		"snappy": client.CompressionSnappy, "none": client.CompressionNone,
		"zstd": client.CompressionZstd, "lz4": client.CompressionLZ4, "gzip": client.CompressionGzip,
	}, "how to compress batches")
	flags.BoolVar(&p.config.AllowDuplicates, "allow-duplicates", false,
		"move messages without a key away from a failing partition even if it may have stored them")
	flags.BoolVar(&p.receipts, "receipts", false,
		"print each message's line, partition and offset once it is acknowledged")
	flags.BoolVar(&p.atomic, "atomic", false, "make all of the input readable, or none of it; receipts follow the commit")
	flags.Var(positiveDuration(&p.transactionTimeout), "transaction-timeout",
		"with --atomic, how long the input may take from its first line, at most 15m")
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		if err := p.check(flags); err != nil {
			return err
		}
		return p.run(ctx, c, args[0])
	})
	return cmd
}

func (p *produceOptions) addHeader(text string) error {
	key, value, ok := strings.Cut(text, "=")
	if !ok {
		return errors.New("want KEY=VALUE")
	}
	p.headers = append(p.headers, client.Header{Key: key, Value: []byte(value)})
	return nil
}

func (p *produceOptions) check(flags *pflag.FlagSet) error {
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
		return usagef("--allow-duplicates is for messages that may go to any partition, " +
			"so it does not apply with --key or --partition")
	case flags.Changed("transaction-timeout") && !p.atomic:
		return usagef("--transaction-timeout is for --atomic")
	case p.transactionTimeout > limits.TransactionTimeout:
		return usagef("--transaction-timeout is at most %s", units.Duration(limits.TransactionTimeout))
	case p.atomic && p.config.AllowDuplicates:
		return usagef("give --atomic or --allow-duplicates, not both")
	case p.atomic && (p.config.Acks == client.AcksNone || p.config.Acks == client.AcksOne):
		return usagef("--atomic needs --acks quorum or all")
	}
	return nil
}

func (p *produceOptions) run(ctx context.Context, c *connection, topic string) error {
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
		return c.suggestTopic(ctx, err, topic)
	}
	if count := producer.Topic().Partitions; p.partition >= count {
		return fmt.Errorf("topic %q has no partition %d that takes writes: those that do are 0 to %d",
			topic, p.partition, count-1)
	}
	p.input.MaxMessage = producer.Topic().MaxMessageBytes
	p.input.Warn = func(warning string) { warnf("%s", warning) }
	if p.atomic {
		_ = producer.Close(ctx) // It has only looked the topic up.
		return p.runAtomic(ctx, c, topic, in)
	}

	// A failed send ends both the reading and the wait for other sends. A signal ends the reading at once, and the wait
	// after some grace.
	reading, stopReading := context.WithCancel(ctx)
	defer stopReading()
	waiting, stopWaiting := context.WithCancel(context.WithoutCancel(ctx))
	defer stopWaiting()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(interruptGrace, stopWaiting) })()

	results := newSendResults(p.receipts, os.Stdout, func() { stopReading(); stopWaiting() })
	lines := format.NewReader(stdio.NewReader(reading, in), p.input)
	line, err := p.send(reading, producer, lines, results)
	if err != nil && reading.Err() != nil {
		err = errInterrupted
	}
	return results.finish(line, err, producer.Close(waiting))
}

// send reads and sends until the input ends, or returns the line it stopped at.
func (p *produceOptions) send(
	ctx context.Context, producer sender, lines *format.Reader, results *sendResults,
) (int64, error) {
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
		done := func(r client.Receipt, err error) { results.record(line, r, err) }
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

// sendResults counts the outcomes of a produce's sends, prints its receipts and says how far it got. Until finish, only
// the producer's callbacks use it, and they run one at a time.
type sendResults struct {
	// abort is called when there is no point in going on.
	abort func()

	acknowledged, unknown int64
	// failure is the error of the first send to fail, and failedLine the lowest line of any that has failed.
	failure    error
	failedLine int64

	receipts chan receipt // nil unless they are printed
	printer  sync.WaitGroup
	printErr error
}

type receipt struct {
	line int64
	client.Receipt
}

func newSendResults(printReceipts bool, to io.Writer, abort func()) *sendResults {
	s := &sendResults{abort: abort}
	if printReceipts {
		s.receipts = make(chan receipt, 4096)
		s.printer.Go(func() { s.print(to) })
	}
	return s
}

func (s *sendResults) record(line int64, r client.Receipt, err error) {
	if err == nil {
		s.acknowledged++
		if s.receipts != nil {
			s.receipts <- receipt{line, r}
		}
		return
	}
	if errors.Is(err, client.ErrOutcomeUnknown) {
		s.unknown++
	}
	if s.failure == nil {
		s.failure, s.failedLine = err, line
		s.abort()
	}
	s.failedLine = min(s.failedLine, line)
}

// print flushes whenever it has caught up, so no receipt waits for a later one.
func (s *sendResults) print(to io.Writer) {
	out := bufio.NewWriter(to)
	for r := range s.receipts {
		_, err := fmt.Fprintf(out, `{"line":%d,"partition":%d,"offset":%d}`+"\n", r.line, r.Partition, r.Offset)
		if len(s.receipts) == 0 {
			err = out.Flush()
		}
		if err != nil && s.printErr == nil {
			s.printErr = err
			s.abort()
		}
	}
}

// stopPrinting waits for the last receipt to be printed. Every callback must have run.
func (s *sendResults) stopPrinting() {
	if s.receipts != nil {
		close(s.receipts)
		s.printer.Wait()
		s.receipts = nil
	}
}

// finish returns the outcome of the whole produce, given where and why reading stopped early, if it did, and what
// closing the producer returned.
func (s *sendResults) finish(line int64, readErr, closeErr error) error {
	s.stopPrinting()
	var err error
	switch {
	case s.printErr != nil:
		err = fmt.Errorf("cannot print receipts: %w", s.printErr)
	case errors.Is(s.failure, client.ErrClosed):
		err = fmt.Errorf("line %d: %w", s.failedLine, errInterrupted)
	case s.failure != nil:
		err = fmt.Errorf("line %d: %w", s.failedLine, s.failure)
	case readErr != nil:
		err = fmt.Errorf("line %d: %w", line, readErr)
	case closeErr != nil:
		err = closeErr
	default:
		return nil
	}
	progress := counted(s.acknowledged, "message") + " acknowledged"
	if s.unknown > 0 {
		progress += fmt.Sprintf("; %d more may have been stored", s.unknown)
	}
	return fmt.Errorf("%w (%s)", err, progress)
}
