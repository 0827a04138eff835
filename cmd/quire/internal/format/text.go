package format

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

const bufferSize = 64 << 10

// The warnings of input that may not be read as its author expects.
const (
	converting = "the input is UTF-16; sending it as UTF-8"
	onlyCRs    = "the input has carriage returns but no newline, so it is all one line"
)

var (
	errLongLine = errors.New("line is too long")
	errUTF16    = errors.New("the input begins as UTF-16, but this line is not valid UTF-16")
	errUTF32    = errors.New("the input is UTF-32; save it as UTF-8")
)

// A splitter cuts its input into lines. It returns each as soon as it has
// arrived, and holds little more than limit bytes however long a line is.
type splitter struct {
	in    *bufio.Reader
	limit int
	warn  func(string)
	// ended remembers the end, which a terminal reports only once.
	ended bool
	// line is the number of the line last asked for.
	line int64
}

// next returns a line without its ending, in memory of its own and never nil.
func (s *splitter) next() ([]byte, error) {
	if s.ended {
		return nil, io.EOF
	}
	if s.line++; s.line == 1 {
		if err := s.readMark(); err != nil {
			return nil, err
		}
	}
	line := []byte{}
	for {
		part, err := s.in.ReadSlice('\n')
		if len(line)+len(part) > s.limit+len("\r\n") {
			return nil, errLongLine
		}
		line = append(line, part...)
		switch {
		case err == nil:
			line = bytes.TrimSuffix(line[:len(line)-1], []byte("\r"))
		case errors.Is(err, bufio.ErrBufferFull):
			continue
		case !errors.Is(err, io.EOF) || len(line) == 0:
			return nil, err
		default:
			s.ended = true
			if s.line == 1 && bytes.IndexByte(line, '\r') >= 0 {
				s.warn(onlyCRs)
			}
		}
		if len(line) > s.limit {
			return nil, errLongLine
		}
		return line, nil
	}
}

// readMark acts on a leading byte-order mark.
func (s *splitter) readMark() error {
	// The searches below drop errors, and the end must not be lost among them.
	if _, err := s.in.Peek(1); err != nil {
		return err
	}
	switch {
	case s.begins("\xef\xbb\xbf"):
		_, err := s.in.Discard(3)
		return err
	case s.begins("\xff\xfe\x00\x00"), s.begins("\x00\x00\xfe\xff"):
		if s.looksWide("\n\x00\x00\x00") || s.looksWide("\x00\x00\x00\n") {
			return errUTF32
		}
	case s.begins("\xff\xfe") && s.looksWide("\n\x00"):
		return s.convert(binary.LittleEndian)
	case s.begins("\xfe\xff") && s.looksWide("\x00\n"):
		return s.convert(binary.BigEndian)
	}
	return nil
}

// begins looks ahead one byte at a time, so that a short first line typed at a
// terminal does not wait for a second.
func (s *splitter) begins(mark string) bool {
	for n := 1; n <= len(mark); n++ {
		if head, _ := s.in.Peek(n); string(head) != mark[:n] {
			return false
		}
	}
	return true
}

// looksWide tells text in the encoding of the given newline from binary lines
// that begin like its mark. Text starts with a Latin character, or has that
// newline in step with its characters.
func (s *splitter) looksWide(newline string) bool {
	width := len(newline)
	_, _ = s.in.Peek(2 * width)
	head, _ := s.in.Peek(s.in.Buffered())
	if len(head) >= 2*width {
		first := head[width : 2*width]
		if first[strings.IndexByte(newline, '\n')] != 0 && bytes.Count(first, []byte{0}) == width-1 {
			return true
		}
	}
	for unit := range slices.Chunk(head, width) {
		if string(unit) == newline {
			return true
		}
	}
	return false
}

func (s *splitter) convert(order binary.ByteOrder) error {
	s.warn(converting)
	_, err := s.in.Discard(2)
	s.in = bufio.NewReaderSize(&utf16Reader{in: s.in, order: order}, bufferSize)
	return err
}

// A utf16Reader converts UTF-16 to UTF-8. It fails at a broken character, where
// the usual converters would put in a replacement.
type utf16Reader struct {
	in    *bufio.Reader
	order binary.ByteOrder
	// out is converted and not yet read; err follows it.
	out bytes.Buffer
	err error
}

func (r *utf16Reader) Read(p []byte) (int, error) {
	for r.err == nil && r.out.Len() < len(p) {
		var c rune
		if c, r.err = r.readRune(); r.err == nil {
			r.out.WriteRune(c)
		}
		// To read past a line's end might be to wait.
		if c == '\n' {
			break
		}
	}
	if r.out.Len() == 0 {
		return 0, r.err
	}
	return r.out.Read(p)
}

func (r *utf16Reader) readRune() (rune, error) {
	first, err := r.readUnit()
	if err != nil || !utf16.IsSurrogate(first) {
		return first, err
	}
	second, err := r.readUnit()
	if err != nil && !errors.Is(err, io.EOF) {
		return 0, err
	}
	if c := utf16.DecodeRune(first, second); c != utf8.RuneError {
		return c, nil
	}
	return 0, errUTF16
}

func (r *utf16Reader) readUnit() (rune, error) {
	unit, err := r.in.Peek(2)
	if len(unit) == 1 && errors.Is(err, io.EOF) {
		return 0, errUTF16
	}
	if err != nil {
		return 0, err
	}
	c := rune(r.order.Uint16(unit))
	_, err = r.in.Discard(2)
	return c, err
}
