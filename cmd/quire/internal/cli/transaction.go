package cli

// This file has produce --atomic, and the command that resolves its unknown outcome.

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/cmd/quire/internal/format"
	"github.com/quire-mq/quire/cmd/quire/internal/stdio"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/units"
)

func newTransaction() *cobra.Command {
	return commandGroup("transaction", "Find out how a transaction has ended", newTransactionResolve())
}

func newTransactionResolve() *cobra.Command {
	cmd := command("resolve ID", "Say whether a transaction has committed",
		"ID is in the error that reported an unknown outcome. A transaction that is still",
		"open is aborted, so the answer is final.")
	show := jsonFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, args []string) error {
		committed, err := c.ResolveTransaction(ctx, args[0])
		if err != nil {
			return invalidAsUsage(err)
		}
		return show(resolution{args[0], committed})
	})
	return cmd
}

type resolution struct {
	ID        string `json:"id"`
	Committed bool   `json:"committed"`
}

func (r resolution) text(p *page) {
	if r.Committed {
		p.linef("committed")
	} else {
		p.linef("aborted")
	}
}

// runAtomic sends the input in one transaction, and then prints the receipts.
func (p *produceOptions) runAtomic(ctx context.Context, c *connection, topic string, in *os.File) error {
	transactor, err := c.NewTransactor(ctx, client.TransactorConfig{Timeout: p.transactionTimeout, Producer: p.config})
	if err != nil {
		return err
	}
	defer transactor.Close()
	reading, stopReading := context.WithCancel(ctx)
	defer stopReading()
	receipts := new(spool)
	defer receipts.close()
	results := newSendResults(p.receipts, receipts, stopReading)

	var id string
	var line int64
	var readErr error
	err = transactor.Transact(ctx, func(tx *client.Tx) error {
		id = tx.ID()
		lines := format.NewReader(stdio.NewReader(reading, in), p.input)
		if line, readErr = p.send(reading, topicInTransaction{tx, topic}, lines, results); readErr != nil {
			return readErr
		}
		if err := tx.Flush(ctx); err != nil {
			return err
		}
		results.stopPrinting()
		return results.printErr
	})
	results.stopPrinting()

	// A signal must not hide the outcome, so none of these errors matches the context's.
	switch {
	case err == nil:
		if err := receipts.copyTo(os.Stdout); err != nil {
			return fmt.Errorf("cannot print receipts: %w (the input has been committed)", err)
		}
		return nil
	case errors.Is(err, client.ErrOutcomeUnknown):
		return fmt.Errorf("%s; to find out, run: %s", err.Error(), c.withFlags("quire transaction resolve "+id))
	case ctx.Err() != nil:
		err = errInterrupted
	case results.printErr != nil:
		err = fmt.Errorf("cannot keep receipts: %w", results.printErr)
	case errors.Is(err, client.ErrTransactionExpired) || errors.Is(results.failure, client.ErrTransactionExpired):
		err = fmt.Errorf("the input took longer than the transaction's timeout of %s; --transaction-timeout allows up to %s",
			units.Duration(p.transactionTimeout), units.Duration(limits.TransactionTimeout))
	case results.failure != nil && !errors.Is(results.failure, client.ErrClosed): // The abort fails the rest as closed.
		err = fmt.Errorf("line %d: %w", results.failedLine, results.failure)
	case readErr != nil:
		err = fmt.Errorf("line %d: %w", line, readErr)
	}
	return fmt.Errorf("%w (nothing was committed)", err)
}

type topicInTransaction struct {
	tx    *client.Tx
	topic string
}

func (t topicInTransaction) SendAsync(ctx context.Context, m client.Message, done func(client.Receipt, error)) error {
	return t.tx.Send(ctx, t.topic, m, done)
}

func (t topicInTransaction) SendToAsync(
	ctx context.Context, partition int, m client.Message, done func(client.Receipt, error),
) error {
	return t.tx.SendTo(ctx, t.topic, partition, m, done)
}

// spoolBytes is how much a spool keeps in memory.
const spoolBytes = 1 << 20

// A spool keeps output of any length until it may be printed. What does not fit in memory goes to a temporary file.
type spool struct {
	file   *os.File
	latest bytes.Buffer
}

func (s *spool) Write(data []byte) (_ int, err error) {
	if s.latest.Len() < spoolBytes {
		return s.latest.Write(data)
	}
	if s.file == nil {
		if s.file, err = os.CreateTemp("", "quire-receipts"); err != nil {
			return 0, err
		}
		_ = os.Remove(s.file.Name()) // It lasts until it is closed, so even a kill leaves nothing behind.
	}
	if _, err := s.latest.WriteTo(s.file); err != nil {
		return 0, err
	}
	return s.latest.Write(data)
}

func (s *spool) copyTo(out io.Writer) error {
	if s.file != nil {
		if _, err := s.file.Seek(0, io.SeekStart); err != nil {
			return err
		}
		if _, err := io.Copy(out, s.file); err != nil {
			return err
		}
	}
	_, err := s.latest.WriteTo(out)
	return err
}

func (s *spool) close() {
	if s.file != nil {
		_ = s.file.Close()
	}
}
