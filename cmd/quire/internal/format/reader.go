// Package format turns lines of text into messages and back: plain lines, and
// the JSON form that keeps every byte of a message.
//
// A Reader takes files as people save them, spends memory only within the
// message limit, and never guesses: a line that it cannot read exactly is an
// error.
package format

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/units"
)

// Options say how to read.
type Options struct {
	// JSON reads what AppendJSON writes. Otherwise each line is a value.
	JSON bool
	// KeySeparator, if set, ends the key at the start of a plain line.
	KeySeparator string
	// MaxMessage is the message limit, by which lines are bounded.
	MaxMessage int
	// Warn, if set, hears of input that may not be read as its author expects.
	Warn func(string)
}

// A Reader reads one message a line.
type Reader struct {
	options Options
	lines   splitter
}

// NewReader returns a reader of in.
func NewReader(in io.Reader, options Options) *Reader {
	limit := options.MaxMessage + len(options.KeySeparator)
	if options.JSON {
		// A byte may take six as an escape, and the fields need names.
		limit = 6*options.MaxMessage + 64*limits.Headers + 4096
	}
	if options.Warn == nil {
		options.Warn = func(string) {}
	}
	return &Reader{options, splitter{in: bufio.NewReaderSize(in, bufferSize), limit: limit, warn: options.Warn}}
}

// Line returns the number, from 1, of the line that Next last read or failed at.
func (r *Reader) Line() int64 { return r.lines.line }

// Next returns the next message as soon as its line is whole, or io.EOF at the
// end. It must not be called again after an error.
func (r *Reader) Next() (client.Message, error) {
	for {
		line, err := r.lines.next()
		switch {
		case errors.Is(err, errLongLine):
			return client.Message{}, fmt.Errorf("too long for the topic's message size limit of %s", units.Size(r.options.MaxMessage))
		case err != nil:
			return client.Message{}, err
		case !r.options.JSON:
			return parsePlain(line, r.options.KeySeparator)
		case len(bytes.TrimSpace(line)) > 0:
			return parseJSON(line)
		}
	}
}

func parsePlain(line []byte, separator string) (client.Message, error) {
	if separator == "" || len(line) == 0 {
		return client.Message{Value: line}, nil
	}
	key, value, ok := bytes.Cut(line, []byte(separator))
	if !ok {
		return client.Message{}, fmt.Errorf("the key separator %q is missing", separator)
	}
	return client.Message{Key: key, Value: value}, nil
}
