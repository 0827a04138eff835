package cli

import (
	"encoding/json"
	"errors"
	"os"
	"strings"
	"testing"
	"text/tabwriter"
	"unicode"

	"github.com/spf13/cobra"
)

func TestAReportMayBeCutShortByItsReaderButNotByAFailedWrite(t *testing.T) {
	reader, pipe, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	if err := reader.Close(); err != nil {
		t.Fatal(err)
	}
	defer func(stdout *os.File) { os.Stdout = stdout }(os.Stdout)
	os.Stdout = pipe
	want := func(want error) {
		t.Helper()
		for _, asJSON := range []string{"false", "true"} {
			cmd := &cobra.Command{}
			show := jsonFlag(cmd)
			if err := cmd.Flags().Set("json", asJSON); err != nil {
				t.Fatal(err)
			}
			if err := show(groupDescription{}); !errors.Is(err, want) {
				t.Errorf("with --json=%s: got %v, want %v", asJSON, err, want)
			}
		}
	}
	want(nil)
	if err := pipe.Close(); err != nil {
		t.Fatal(err)
	}
	want(os.ErrClosed)
}

func TestOnlyWhatATerminalMightObeyIsSpeltOut(t *testing.T) {
	for text, want := range map[string]string{
		`plain "é" 日本 😀 C:\data �`: `plain "é" 日本 😀 C:\data �`,
		"\x1b]0;title\a\x1b[2J":    `\x1b]0;title\a\x1b[2J`,
		"a\tb\r\nc\b\x00\x7f":      `a\tb\r\nc\b\x00\x7f`,
		"\u009b2J \x9b2J \xff":     `\u009b2J \x9b2J \xff`,
		"\u202egpj.exe\u2028":      `\u202egpj.exe\u2028`,
	} {
		if got := printable(text); got != want {
			t.Errorf("%q: got %q, want %q", text, got, want)
		}
	}
}

func TestCellCannotAddRowsOrColumns(t *testing.T) {
	var out strings.Builder
	p := &page{tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)}
	p.row("ID", "NOTE")
	p.row("a\tb", "c\nd")
	p.linef("  %s", "e\fhealthy")
	if err := p.columns.Flush(); err != nil {
		t.Fatal(err)
	}
	if want := "ID    NOTE\n" + `a\tb  c\nd` + "\n" + `  e\fhealthy` + "\n"; out.String() != want {
		t.Fatalf("got %q, want %q", out.String(), want)
	}
}

func TestJSONKeepsItsValueWithoutControlCharacters(t *testing.T) {
	const value = "\x1b\x7f\\\u009b\u00a0é"
	data, err := json.Marshal(value)
	if err != nil {
		t.Fatal(err)
	}
	text, got := printableJSON(string(data)), ""
	if err := json.Unmarshal([]byte(text), &got); err != nil || got != value || strings.ContainsFunc(text, unicode.IsControl) {
		t.Fatalf("%q reads as %q, %v", text, got, err)
	}
}
