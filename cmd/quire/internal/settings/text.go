package settings

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"strings"
	"unicode/utf16"
)

// unreadable stands in for bytes of an unknown encoding.
const unreadable = "\ufffd"

// decode returns a file's text. Windows saves UTF-16, or a local code page that
// cannot be told from any other. The latter's letters become unreadable, which
// does no harm in a comment.
func decode(data []byte) string {
	var order binary.ByteOrder
	switch {
	// Without a byte-order mark, UTF-16 shows by the zero in its first character.
	case len(data) < 2 || len(data)%2 != 0:
	case bytes.HasPrefix(data, []byte{0xff, 0xfe}) || data[1] == 0:
		order = binary.LittleEndian
	case bytes.HasPrefix(data, []byte{0xfe, 0xff}) || data[0] == 0:
		order = binary.BigEndian
	}
	if order == nil {
		return strings.ToValidUTF8(string(data), unreadable)
	}
	units := make([]uint16, len(data)/2)
	for i := range units {
		units[i] = order.Uint16(data[2*i:])
	}
	return string(utf16.Decode(units))
}

// likelyCause looks in text that is not valid YAML for what the eye passes over,
// and the parser does not name. It returns words to add to the error, or none.
func likelyCause(text string) string {
	for i, line := range strings.Split(text, "\n") {
		line, _, _ = strings.Cut(line, "#")
		switch {
		case strings.HasPrefix(strings.TrimLeft(line, " "), "\t"):
			return fmt.Sprintf("; line %d is indented with a tab, so use spaces", i+1)
		case strings.Contains(line, "\u00a0"):
			return fmt.Sprintf("; line %d has a no-break space, so type it again", i+1)
		case strings.HasPrefix(line, "```"):
			return fmt.Sprintf("; line %d is a Markdown fence, so remove it", i+1)
		}
	}
	return ""
}
