// Package format turns lines of text into messages and back: plain lines, and the JSON form that keeps every byte of a
// message.
//
// A Reader takes files as people save them, spends memory only within the message limit, and never guesses: a line that
// it cannot read exactly is an error.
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
	"github.com/quire-mq/quire/internal/userfile"
)

const bufferSize = 64 << 10

// The warnings of input that may not be read as its author expects.
const (
	warnUTF16   = "the input is UTF-16; sending it as UTF-8"
	warnOnlyCRs = "the input has carriage returns but no newline, so it is all one line"
)

var errNotUTF16 = errors.New("the input begins as UTF-16, but this line is not valid UTF-16, or has a NUL or U+FFFD; " +
	"save text, UTF-32 too, as UTF-8, and send other bytes as value_base64 with --format json")

// Options say how to read.
type Options struct {
	// JSON reads what AppendJSON writes. Otherwise each line is a value.
	JSON bool
	// KeySeparator, if set, ends the key at the start of a plain line.
	KeySeparator string
	// MaxMessage is the message limit, by which lines are bounded.
	MaxMessage int
	// Warn, if set, is told of input that may not be read as its author expects.
	Warn func(string)
}

// A Reader reads one message a line.
type Reader struct {
	Options
	in      *bufio.Reader
	maxLine int
	line    int64
	isUTF16 bool
	// ended remembers the end of the input, which a terminal reports only once.
	ended bool
}

// NewReader returns a reader of in.
func NewReader(in io.Reader, options Options) *Reader {
	maxLine := options.MaxMessage + len(options.KeySeparator)
	if options.JSON {
		// A byte may take six as an escape, and the fields need names.
		maxLine = 6*options.MaxMessage + 64*limits.Headers + 4096
	}
	if options.Warn == nil {
		options.Warn = func(string) {}
	}
	return &Reader{Options: options, in: bufio.NewReaderSize(in, bufferSize), maxLine: maxLine}
}

// Line returns the number, from 1, of the line that Next last read or failed at.
func (r *Reader) Line() int64 { return r.line }

// Next returns the next message as soon as its line is whole, or io.EOF at the end. It must not be called again after
// an error.
func (r *Reader) Next() (client.Message, error) {
	for !r.ended {
		line, err := r.readLine()
		switch {
		case err != nil:
			return client.Message{}, err
		case len(line) > r.maxLine:
			limit := units.Size(r.MaxMessage)
			return client.Message{}, fmt.Errorf("too long for the topic's message size limit of %s", limit)
		case r.isUTF16 && bytes.ContainsAny(line, "\x00\ufffd"):
			// These are what the decoder makes of UTF-32 and of broken characters, and neither may be sent.
			return client.Message{}, errNotUTF16
		case !r.JSON:
			return parsePlain(line, r.KeySeparator)
		case len(bytes.TrimSpace(line)) > 0:
			return parseJSON(line)
		}
	}
	return client.Message{}, io.EOF
}

// readLine returns a line without its ending, in memory of its own and never nil. Of a line that is over maxLine, it
// reads only enough to show that.
func (r *Reader) readLine() ([]byte, error) {
	r.line++
	if r.line == 1 {
		if err := r.startDecoding(); err != nil {
			return nil, err
		}
	}
	line := []byte{}
	for len(line) <= r.maxLine+len("\r") {
		part, err := r.in.ReadSlice('\n')
		line = append(line, part...)
		switch {
		case err == nil:
			return bytes.TrimSuffix(line[:len(line)-1], []byte("\r")), nil
		case errors.Is(err, io.EOF) && len(line) > 0:
			r.ended = true
			if r.line == 1 && bytes.IndexByte(line, '\r') >= 0 {
				r.Warn(warnOnlyCRs)
			}
			return line, nil
		case !errors.Is(err, bufio.ErrBufferFull):
			return nil, err
		}
	}
	return line, nil
}

// startDecoding bypasses the decoder if the first byte can begin no byte-order mark. The decoder waits for three bytes,
// and so would hold back a first line as short as "a".
func (r *Reader) startDecoding() error {
	if first, err := r.in.Peek(1); err != nil || first[0] < 0xef {
		return err
	}
	if mark, _ := r.in.Peek(2); string(mark) == "\xff\xfe" || string(mark) == "\xfe\xff" {
		r.isUTF16 = true
		r.Warn(warnUTF16)
	}
	r.in = bufio.NewReaderSize(userfile.Decode(r.in), bufferSize)
	return nil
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
