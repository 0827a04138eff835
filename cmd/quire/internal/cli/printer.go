package cli

import (
	"cmp"
	"context"
	"errors"
	"io"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/cmd/quire/internal/format"
)

const largeChunk = 64 << 10

// A source is a client's reader or consumer.
type source interface {
	Next(context.Context) (client.Message, error)
	Buffered() bool
}

// A printer writes messages as lines, and knows which of them got out.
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
	if p.text = append(p.text, '\n'); len(p.text) > p.chunk {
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

// write writes the first n bytes, which hold every pending line. If it fails it
// drops all that is left, so that no line is ever printed past a missing one.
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
	p.text, p.lines = append(p.text[:0], p.text[n:]...), p.lines[:0]
	return err
}
