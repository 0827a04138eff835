package limits

import (
	"strings"
	"unicode/utf8"
)

// ValidText replaces each run of bytes that are not UTF-8 with "?". The usual U+FFFD takes
// three bytes, and so could take a message or a frame past its limit.
func ValidText(text string) string {
	if utf8.ValidString(text) {
		return text
	}
	return strings.ToValidUTF8(text, "?")
}
