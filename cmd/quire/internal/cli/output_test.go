package cli

import (
	"errors"
	"os"
	"testing"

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
