package format

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"unicode/utf16"

	"github.com/quire-mq/quire/client"
)

// readAll returns the messages before the first error, and that error's line.
func readAll(in io.Reader, options Options) (messages []client.Message, line int64, err error) {
	for r := NewReader(in, options); ; {
		m, err := r.Next()
		if errors.Is(err, io.EOF) {
			return messages, 0, nil
		}
		if err != nil {
			return messages, r.Line(), err
		}
		messages = append(messages, m)
	}
}

func values(texts ...string) []client.Message {
	var messages []client.Message
	for _, text := range texts {
		messages = append(messages, client.Message{Value: []byte(text)})
	}
	return messages
}

func asUTF16(order binary.AppendByteOrder, text string) string {
	var data []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + text)) {
		data = order.AppendUint16(data, unit)
	}
	return string(data)
}

func TestLinesReadAsPeopleSaveThem(t *testing.T) {
	long := strings.Repeat("x", 3*bufferSize-1)
	for name, c := range map[string]struct {
		input string
		want  []client.Message
	}{
		"nothing":            {"", nil},
		"only a mark":        {"\ufeff", nil},
		"no final newline":   {"a\nb", values("a", "b")},
		"CRLF":               {"a\r\n\r\nb\r\n", values("a", "", "b")},
		"other CRs are data": {"a\rb\r\r\nc\r", values("a\rb\r", "c\r")},
		"only the first BOM": {"\ufeffa\n\ufeffb\n", values("a", "\ufeffb")},
		"half a BOM":         {"\xef\xbb", values("\xef\xbb")},
		"not UTF-8":          {"caf\xe9\n\x00\xff\n", values("caf\xe9", "\x00\xff")},
		"binary after a BOM": {"\ufeffcaf\xe9\n", values("caf\xe9")},
		"binary like a mark": {"\xff\xd8\x00\x01raw\n\xff\xfe\n", values("\xff\xd8\x00\x01raw", "\xff\xfe")},
		"UTF-32BE is binary": {"\x00\x00\xfe\xff\x00\x00\x00a", values("\x00\x00\xfe\xff\x00\x00\x00a")},
		"at the limit":       {long + "\r\n" + long, values(long, long)},
		"UTF-16LE":           {asUTF16(binary.LittleEndian, "aé\r\n上😀"), values("aé", "上😀")},
		"UTF-16BE":           {asUTF16(binary.BigEndian, "aé\n上😀\n"), values("aé", "上😀")},
		"UTF-16, not Latin":  {asUTF16(binary.LittleEndian, "上海\n"), values("上海")},
		"UTF-16, long":       {asUTF16(binary.LittleEndian, long+"\n"), values(long)},
	} {
		converted := false
		got, _, err := readAll(strings.NewReader(c.input), Options{MaxMessage: len(long), Warn: func(w string) { converted = converted || w == warnUTF16 }})
		if err != nil || !reflect.DeepEqual(got, c.want) || converted != strings.HasPrefix(name, "UTF-16") {
			t.Errorf("%s: got %d messages, error %v, converted %v", name, len(got), err, converted)
		}
	}
}

func TestLinesEndedByCarriageReturnsAloneDrawAWarning(t *testing.T) {
	var warning string
	got, _, err := readAll(strings.NewReader("a\rb\r"), Options{MaxMessage: 8, Warn: func(w string) { warning = w }})
	if err != nil || !reflect.DeepEqual(got, values("a\rb\r")) || warning != warnOnlyCRs {
		t.Fatalf("got %v, %v and the warning %q", got, err, warning)
	}
}

func TestKeyIsTheTextBeforeTheFirstSeparator(t *testing.T) {
	got, _, err := readAll(strings.NewReader("k::a::b\n::v\nk::\n\n"), Options{KeySeparator: "::", MaxMessage: 5})
	want := []client.Message{
		{Key: []byte("k"), Value: []byte("a::b")}, {Key: []byte{}, Value: []byte("v")}, {Key: []byte("k"), Value: []byte{}}, {Value: []byte{}},
	}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Fatalf("got %v, %v", got, err)
	}
}

func TestBadLineIsNamedAfterTheGoodOnes(t *testing.T) {
	for _, c := range []struct {
		input, separator string
		line             int64
		want             string
	}{
		{"ok\n123456789\n", "", 2, "limit of 8"},
		{"ok\n123456789", "", 2, "limit of 8"},
		{"k=v\nk=v\nplain\n", "=", 3, `separator "=" is missing`},
		{asUTF16(binary.LittleEndian, "ok\nb") + "\x00\xd8\n\x00", "", 2, "not valid UTF-16"},
		{asUTF16(binary.LittleEndian, "ok\nb") + "c", "", 2, "not valid UTF-16"},
		{"\xff\xfe\x00\x00a\x00\x00\x00", "", 1, "UTF-32"},
		{"\xff\xfe\x00\x01r\n\x01", "", 1, "value_base64"},
		{asUTF16(binary.BigEndian, "ok\n\ufffd\n"), "", 2, "U+FFFD"},
	} {
		got, line, err := readAll(strings.NewReader(c.input), Options{KeySeparator: c.separator, MaxMessage: 8})
		if err == nil || !strings.Contains(err.Error(), c.want) || line != c.line || len(got) != int(c.line-1) {
			t.Errorf("%q: got %d messages, then on line %d: %v", c.input, len(got), line, err)
		}
	}
}

func TestLongLineIsRefusedBeforeItIsRead(t *testing.T) {
	for _, isJSON := range []bool{false, true} {
		in := bytes.NewReader(make([]byte, 8<<20))
		_, _, err := readAll(in, Options{JSON: isJSON, MaxMessage: 1024})
		if read := in.Size() - int64(in.Len()); err == nil || read > 2*bufferSize {
			t.Errorf("read %d bytes, then: %v", read, err)
		}
	}
}

func TestLineCutShortByAReadErrorIsNoMessage(t *testing.T) {
	broken := errors.New("broken")
	got, line, err := readAll(io.MultiReader(strings.NewReader("a\nhal"), iotest.ErrReader(broken)), Options{MaxMessage: 8})
	if len(got) != 1 || line != 2 || !errors.Is(err, broken) {
		t.Fatalf("got %v, then on line %d: %v", got, line, err)
	}
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func TestWholeLineDoesNotWaitForMore(t *testing.T) {
	for _, input := range []string{"\n", "a\n", "\x00\n", "\ufeff\n", asUTF16(binary.LittleEndian, "a\n")} {
		waits := readerFunc(func([]byte) (int, error) {
			t.Errorf("%q: read past the line", input)
			return 0, io.EOF
		})
		if _, err := NewReader(io.MultiReader(strings.NewReader(input), waits), Options{MaxMessage: 8}).Next(); err != nil {
			t.Errorf("%q: %v", input, err)
		}
	}
}

func TestEndOfATerminalIsAskedForOnce(t *testing.T) {
	for _, typed := range []string{"", "a\n", "a"} {
		ends := 0
		terminal := strings.NewReader(typed)
		_, _, err := readAll(readerFunc(func(p []byte) (int, error) {
			if terminal.Len() == 0 {
				ends++
			}
			return terminal.Read(p)
		}), Options{MaxMessage: 8})
		if err != nil || ends != 1 {
			t.Errorf("%q: the end was read %d times, then: %v", typed, ends, err)
		}
	}
}

func TestWrittenLinesReadBack(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	pieces := []string{"a", " ", "\t", "é", "上", "😀", "\x00", "\rx", "\ufeff", "\ufffd"}
	for range 500 {
		lines, text := []string{"first"}, "first"
		for range random.IntN(8) {
			var line strings.Builder
			for range random.IntN(5) {
				line.WriteString(pieces[random.IntN(len(pieces))])
			}
			lines = append(lines, line.String())
			text += []string{"\n", "\r\n"}[random.IntN(2)] + line.String()
		}
		if strings.HasSuffix(text, "\n") || random.IntN(2) == 0 {
			text += "\n"
		}
		// In UTF-16, a line that might have been altered is refused.
		refusedAt := slices.IndexFunc(lines, func(line string) bool { return strings.ContainsAny(line, "\x00\ufffd") })
		for i, saved := range []string{text, "\ufeff" + text, asUTF16(binary.LittleEndian, text), asUTF16(binary.BigEndian, text)} {
			want, wantErr := lines, error(nil)
			if i >= 2 && refusedAt >= 0 {
				want, wantErr = lines[:refusedAt], errNotUTF16
			}
			got, _, err := readAll(iotest.OneByteReader(strings.NewReader(saved)), Options{MaxMessage: 16})
			if !errors.Is(err, wantErr) || !reflect.DeepEqual(got, values(want...)) {
				t.Fatalf("%q: got %v, %v", saved, got, err)
			}
		}
	}
}

func FuzzLines(f *testing.F) {
	for _, seed := range []string{"a\r\n\nb", "\ufeffa\xff\n", asUTF16(binary.LittleEndian, "a😀\r\nb")} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, input string) {
		const limit = 32
		converted := false
		got, line, err := readAll(strings.NewReader(input), Options{MaxMessage: limit, Warn: func(w string) { converted = converted || w == warnUTF16 }})
		if converted {
			return
		}
		lines := strings.Split(strings.ReplaceAll(strings.TrimPrefix(input, "\ufeff"), "\r\n", "\n"), "\n")
		if lines[len(lines)-1] == "" {
			lines = lines[:len(lines)-1]
		}
		bad := slices.IndexFunc(lines, func(line string) bool { return len(line) > limit })
		if bad >= 0 {
			lines = lines[:bad]
		}
		if !reflect.DeepEqual(got, values(lines...)) || line != int64(bad+1) {
			t.Fatalf("got %v, then on line %d: %v; want %q", got, line, err, lines)
		}
	})
}
