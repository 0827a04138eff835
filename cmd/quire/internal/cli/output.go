package cli

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"text/tabwriter"

	"github.com/spf13/cobra"
)

// A report is what a command that lists or describes prints: as its own JSON, or
// as text for people.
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
	texts := make([]string, len(cells))
	for i, cell := range cells {
		texts[i] = cmp.Or(printable(fmt.Sprint(cell)), "-")
	}
	_, _ = fmt.Fprintln(p.columns, strings.Join(texts, "\t"))
}

// counted writes a number with its noun, which must have a regular plural.
func counted[N int | int64](n N, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}

// orEmpty makes a nil list read [] in JSON, not null.
func orEmpty[T any](list []T) []T {
	if list == nil {
		return []T{}
	}
	return list
}
