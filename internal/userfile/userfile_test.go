package userfile

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func saved(t *testing.T, data string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	if err := Replace(path, []byte(data), Private); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestTextReadsTheSameHoweverItWasSaved(t *testing.T) {
	for name, data := range map[string]string{
		"UTF-8":          "é\nb\n",
		"UTF-8 with BOM": "\ufeffé\r\nb\r\n",
		"CR alone":       "é\rb\r",
		"UTF-16LE":       "\xff\xfe\xe9\x00\r\x00\n\x00b\x00\n\x00",
		"UTF-16BE":       "\xfe\xff\x00\xe9\x00\n\x00b\x00\n",
	} {
		if got, err := ReadText(saved(t, data), 8); err != nil || got != "é\nb\n" {
			t.Errorf("%s: got %q, %v", name, got, err)
		}
	}
}

func TestAFileOverTheLimitIsRefusedUnread(t *testing.T) {
	path := saved(t, "")
	if err := os.Truncate(path, 1<<36); err != nil {
		t.Fatal(err)
	}
	if _, err := ReadText(path, 1<<10); err == nil || !strings.Contains(err.Error(), "over the limit of 1KiB") {
		t.Errorf("got %v", err)
	}
}
