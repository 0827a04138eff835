package cli

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/internal/units"
	"github.com/quire-mq/quire/internal/xslices"
)

// sayf prints a line that tells what a command has done.
func sayf(format string, args ...any) error {
	_, err := fmt.Println(printable(fmt.Sprintf(format, args...)))
	return err
}

// warnf tells the user something that is not the command's data.
func warnf(format string, args ...any) {
	fmt.Fprintln(os.Stderr, "quire:", printable(fmt.Sprintf(format, args...)))
}

// A report is what a command that lists or describes prints: as its own JSON, or as text for people.
type report interface{ text(*page) }

// jsonFlag defines --json, and returns the function that prints accordingly.
func jsonFlag(cmd *cobra.Command) func(report) error {
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	return func(r report) error {
		show := showText
		if *asJSON {
			show = showJSON
		}
		// A reader that closes the pipe, as head does, has had all that it wants.
		if err := show(r); !errors.Is(err, syscall.EPIPE) {
			return err
		}
		return nil
	}
}

func showJSON(r report) error {
	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(r); err != nil {
		return err
	}
	_, err := os.Stdout.WriteString(printableJSON(text.String()))
	return err
}

func showText(r report) error {
	out := bufio.NewWriter(os.Stdout)
	p := &page{tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)}
	r.text(p)
	_ = p.columns.Flush() // out keeps the first error.
	return out.Flush()
}

// A page is text in which consecutive rows line up as a table.
type page struct{ columns *tabwriter.Writer }

// linef writes exactly one line, whatever its arguments hold.
func (p *page) linef(format string, args ...any) {
	_, _ = fmt.Fprintln(p.columns, printable(fmt.Sprintf(format, args...)))
}

// row shows an empty cell as a dash, so that every row has as many fields.
func (p *page) row(cells ...any) {
	texts := convert(cells, func(cell any) string { return cmp.Or(printable(fmt.Sprint(cell)), "-") })
	_, _ = fmt.Fprintln(p.columns, strings.Join(texts, "\t"))
}

// printable spells out, as Go would, whatever a terminal might obey and not show: control characters, marks that
// reorder text, and bytes that are not UTF-8. All text for people passes through it, since much of it comes from other
// machines.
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

// printableJSON escapes the control characters that JSON lets stand in a string. The value stays the same.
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

// counted writes a number with its noun, which must have a regular plural.
func counted[N int | int64](n N, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}

// oneOf lists two or more words as "a, b or c".
func oneOf(words []string) string {
	last := len(words) - 1
	if last < 1 {
		return strings.Join(words, "")
	}
	return strings.Join(words[:last], ", ") + " or " + words[last]
}

// seconds returns a duration for a JSON field, to the millisecond.
func seconds(d time.Duration) float64 { return float64(d.Milliseconds()) / 1000 }

// roundedSeconds and exactMillis show the value of such a field to people.
func roundedSeconds(seconds float64) string {
	return time.Duration(seconds * float64(time.Second)).Round(100 * time.Millisecond).String()
}

func exactMillis(ms int64) string {
	return units.Duration(time.Duration(ms) * time.Millisecond).String()
}

// convert maps a list. Like orEmpty it never returns nil, which would be null in JSON, not [].
func convert[From, To any](list []From, f func(From) To) []To {
	return orEmpty(xslices.Map(list, f))
}

func orEmpty[T any](list []T) []T { return append([]T{}, list...) }
