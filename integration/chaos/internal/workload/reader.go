package workload

import (
	"bytes"
	"context"
	"errors"
	"io"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

// A readRecorder records what one reader or member is given.
type readRecorder struct {
	log          *history.Recorder
	actor, group string
	// topic is set for a plain reader, whose errors concern only that.
	topic string
}

func (w readRecorder) event(op history.Op) history.Event {
	return history.Event{Op: op, Start: w.log.Now(), Actor: w.actor, Group: w.group, Topic: w.topic}
}

// observe records a result of Next. It returns how many offsets that passed, and
// the error if it is one to stop at.
func (w readRecorder) observe(ctx context.Context, m client.Message, err error) (int64, error) {
	if gap, ok := errors.AsType[*client.Gap](err); ok {
		e := w.event(history.Gap)
		e.Topic, e.Partition, e.Offset, e.Next, e.Note = gap.Topic, gap.Partition, gap.First, gap.Next, string(gap.Reason)
		w.log.Record(e, nil)
		return gap.Next - gap.First, nil
	}
	switch {
	case err == nil:
		e := withMessage(w.event(history.Read), m)
		e.Stamped = m.AppendTime.Sub(w.log.Began())
		if strings.HasSuffix(m.Topic, deadSuffix) {
			e = asLetter(e, m)
		}
		w.log.Record(e, nil)
		return 1, nil
	case ctx.Err() != nil:
		return 0, err
	case transient(err):
		w.log.Record(w.event(history.Poll), err)
		return 0, nil
	case !errors.Is(err, io.EOF):
		e := w.event(history.Poll)
		e.Outcome = history.Failed
		w.log.Record(e, err)
	}
	return 0, err
}

// withMessage returns an event with a message's place and contents.
func withMessage(e history.Event, m client.Message) history.Event {
	e.Topic, e.Partition, e.Offset = m.Topic, m.Partition, m.Offset
	e.ID, e.Key, e.Sum, e.Size = identify(m.Value), string(m.Key), digest(m), len(m.Value)
	e.Tombstone, e.Amount = m.Value == nil, amountOf(m)
	for _, h := range m.Headers {
		if h.Key == idHeader {
			e.ID = identify(h.Value)
		}
	}
	return e
}

// identify returns the id that a value begins with, or one that nobody has.
func identify(value []byte) history.ID {
	producer, rest, _ := bytes.Cut(value, []byte(" "))
	digits, _, _ := bytes.Cut(rest, []byte(" "))
	sequence, err := strconv.Atoi(string(digits))
	if err != nil {
		return history.ID{Producer: "?"}
	}
	return history.ID{Producer: string(producer), Sequence: sequence}
}

// liveReader is the actor that follows each topic throughout.
const liveReader = "reader"

// A plainReader reads one topic outside any group.
type plainReader struct {
	readRecorder
	reader *client.Reader
	// passed counts the offsets that it has read or been told are gaps.
	passed atomic.Int64
	// pastFirst is the offset after its first message, or 0. It belongs to the goroutine that calls run.
	pastFirst int64
}

func (w *Workload) newPlainReader(ctx context.Context, actor string, cfg client.ReaderConfig) (*plainReader, error) {
	recorder := readRecorder{log: w.log, actor: actor, topic: cfg.Topics[0]}
	e := recorder.event(history.Open)
	reader, err := w.admin.NewReader(ctx, cfg)
	w.log.Record(e, err)
	if err != nil {
		return nil, err
	}
	return &plainReader{readRecorder: recorder, reader: reader}, nil
}

// run returns nil at the end that UntilEnd set.
func (f *plainReader) run(ctx context.Context) error {
	defer f.reader.Close()
	for {
		m, err := f.reader.Next(ctx)
		if err == nil && f.pastFirst == 0 {
			f.pastFirst = m.Offset + 1
		}
		passed, err := f.observe(ctx, m, err)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		f.passed.Add(passed)
	}
}
