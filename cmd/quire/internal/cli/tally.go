package cli

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/quire-mq/quire/client"
)

// A tally follows the outcomes of a produce, prints its receipts and says how
// far it got. Only the producer's callbacks, which run one at a time, touch it
// until finish.
type tally struct {
	// abort is called when there is no point in going on.
	abort func()

	acknowledged, unknown int64
	// failure is the first send to fail, and failedLine the earliest.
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

func newTally(printReceipts bool, abort func()) *tally {
	t := &tally{abort: abort}
	if printReceipts {
		t.receipts = make(chan receipt, 4096)
		t.printer.Go(t.print)
	}
	return t
}

func (t *tally) record(line int64, r client.Receipt, err error) {
	if err == nil {
		t.acknowledged++
		if t.receipts != nil {
			t.receipts <- receipt{line, r}
		}
		return
	}
	if errors.Is(err, client.ErrOutcomeUnknown) {
		t.unknown++
	}
	if t.failure == nil {
		t.failure, t.failedLine = err, line
		t.abort()
	}
	t.failedLine = min(t.failedLine, line)
}

// print flushes whenever it has caught up, so no receipt waits for a later one.
func (t *tally) print() {
	out := bufio.NewWriter(os.Stdout)
	for r := range t.receipts {
		_, err := fmt.Fprintf(out, `{"line":%d,"partition":%d,"offset":%d}`+"\n", r.line, r.Partition, r.Offset)
		if len(t.receipts) == 0 {
			err = out.Flush()
		}
		if err != nil && t.printErr == nil {
			t.printErr = err
			t.abort()
		}
	}
}

// finish returns the outcome of the whole produce, given where and why reading
// stopped early, if it did, and what closing the producer returned.
func (t *tally) finish(line int64, readErr, closeErr error) error {
	if t.receipts != nil {
		close(t.receipts)
		t.printer.Wait()
	}
	var err error
	switch {
	case t.printErr != nil:
		err = fmt.Errorf("cannot print receipts: %w", t.printErr)
	case errors.Is(t.failure, client.ErrClosed):
		err = fmt.Errorf("line %d: %w", t.failedLine, errInterrupted)
	case t.failure != nil:
		err = fmt.Errorf("line %d: %w", t.failedLine, t.failure)
	case readErr != nil:
		err = fmt.Errorf("line %d: %w", line, readErr)
	case closeErr != nil:
		err = closeErr
	default:
		return nil
	}
	progress := counted(t.acknowledged, "message") + " acknowledged"
	if t.unknown > 0 {
		progress += fmt.Sprintf("; %d more may have been stored", t.unknown)
	}
	return fmt.Errorf("%w (%s)", err, progress)
}
