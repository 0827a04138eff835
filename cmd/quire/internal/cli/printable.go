package cli

import (
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// printable spells out, as Go would, whatever a terminal might obey and not show:
// control characters, marks that reorder text, and bytes that are not UTF-8. All
// text for people passes through it, since much of it comes from other machines.
func printable(text string) string {
	var out strings.Builder
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		char := text[:size]
		if !unicode.IsGraphic(r) || r == utf8.RuneError {
			char = strings.Trim(strconv.Quote(char), `"`)
		}
		out.WriteString(char)
		text = text[size:]
	}
	return out.String()
}

// printableJSON escapes the control characters that JSON lets stand in a string.
// The value stays the same.
func printableJSON(text string) string {
	var out strings.Builder
	for _, r := range text {
		if r > '~' && unicode.IsControl(r) {
			fmt.Fprintf(&out, `\u%04x`, r)
		} else {
			out.WriteRune(r)
		}
	}
	return out.String()
}

// sayf prints a line that tells what a command has done.
func sayf(format string, args ...any) error {
	_, err := fmt.Println(printable(fmt.Sprintf(format, args...)))
	return err
}
