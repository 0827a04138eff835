package settings

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v3"

	"github.com/quire-mq/quire/internal/units"
)

type sample struct {
	Data        string     `yaml:"data"`
	Rack        string     `yaml:"rack"`
	Insecure    bool       `yaml:"insecure"`
	SegmentSize units.Size `yaml:"segment-size"`
	Metastore   Addresses  `yaml:"metastore"`
	Peers       Peers      `yaml:"peers"`
}

func newSample() (*sample, *pflag.FlagSet) {
	s := &sample{Peers: Peers{}}
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.StringVar(&s.Data, "data", "", "")
	flags.StringVar(&s.Rack, "rack", "", "")
	flags.BoolVar(&s.Insecure, "insecure", false, "")
	flags.Var(&s.SegmentSize, "segment-size", "")
	flags.Var(&s.Metastore, "metastore", "")
	flags.Var(s.Peers, "peers", "")
	return s, flags
}

// fromSaved reads settings from a file with the given bytes, and leaves its path out of any error.
func fromSaved(t *testing.T, flags *pflag.FlagSet, data []byte) error {
	t.Helper()
	path := filepath.Join(t.TempDir(), "quire.yaml")
	if err := os.WriteFile(path, data, 0o600); err != nil {
		t.Fatal(err)
	}
	if err := FromFile(flags, path); err != nil {
		return errors.New(strings.TrimPrefix(err.Error(), path+": "))
	}
	return nil
}

func TestFlagBeatsVariableWhichBeatsFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "quire.yaml")
	if err := os.WriteFile(path, []byte("data: file\nrack: file\nsegment-size: 1\nmetastore: [file:1]\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	t.Setenv("QUIRE_DATA", "variable")
	t.Setenv("QUIRE_RACK", "")
	t.Setenv("QUIRE_SEGMENT_SIZE", "2")
	t.Setenv("QUIRE_METASTORE", "variable:1")
	got, flags := newSample()
	if err := flags.Parse([]string{"--data=flag"}); err != nil {
		t.Fatal(err)
	}
	if err := FromEnv(flags); err != nil {
		t.Fatal(err)
	}
	if err := FromFile(flags, path); err != nil {
		t.Fatal(err)
	}
	want := &sample{Data: "flag", Rack: "file", SegmentSize: 2, Metastore: Addresses{"variable:1"}, Peers: Peers{}}
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %+v, want %+v", got, want)
	}
}

func TestBadVariableIsNamed(t *testing.T) {
	t.Setenv("QUIRE_SEGMENT_SIZE", "big")
	_, flags := newSample()
	if err := FromEnv(flags); err == nil || !strings.HasPrefix(err.Error(), `QUIRE_SEGMENT_SIZE is "big": want a size`) {
		t.Fatalf("got %v", err)
	}
}

func TestFilesReadAsPeopleWriteThem(t *testing.T) {
	const plain = "rack: 007\ninsecure: true\nmetastore: a:1,b:2\npeers: x=a:1,y=b:2\n"
	want := &sample{Rack: "007", Insecure: true, Metastore: Addresses{"a:1", "b:2"}, Peers: Peers{"x": "a:1", "y": "b:2"}}
	for name, text := range map[string]string{
		"plain":        plain,
		"BOM and CRLF": "\ufeff" + strings.ReplaceAll(plain, "\n", "\r\n"),
		"markers":      "---\n# A comment.\n" + plain + "---\n",
		"spaces":       "rack: '007'\ninsecure: yes\nmetastore: a:1, b:2,\npeers: x = a:1, y = b:2",
		"lists":        "rack: 007\ninsecure: On\nmetastore:\n  - a:1\n  - b:2\npeers: [x=a:1, y=b:2]\n",
		"mapping":      "rack: 007\ninsecure: TRUE\nmetastore: [&a 'a:1', 'b:2']\npeers:\n  x: *a\n  y: b:2\n",
	} {
		got, flags := newSample()
		if err := fromSaved(t, flags, []byte(text)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
	}
}

func TestFilesSavedOnWindowsWorkAndTheirMistakesAreFound(t *testing.T) {
	utf16In := func(order binary.ByteOrder) func(string) []byte {
		return func(text string) []byte {
			data, _ := binary.Append(nil, order, utf16.Encode([]rune("\ufeff"+text))) // Any slice of numbers will do.
			return data
		}
	}
	const good = "# Réglages\r\ndata: D:\\quire\r\nmetastore:\r\n  - a:1\r\n"
	want := &sample{Data: `D:\quire`, Metastore: Addresses{"a:1"}, Peers: Peers{}}
	for name, save := range map[string]func(string) []byte{
		"UTF-8":          func(text string) []byte { return []byte(text) },
		"UTF-8 with BOM": func(text string) []byte { return []byte("\ufeff" + text) },
		"Windows-1252":   func(text string) []byte { return []byte(strings.ReplaceAll(text, "é", "\xe9")) },
		"UTF-16LE":       utf16In(binary.LittleEndian),
		"UTF-16BE":       utf16In(binary.BigEndian),
	} {
		got, flags := newSample()
		if err := fromSaved(t, flags, save(good)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
		_, flags = newSample()
		if err := fromSaved(t, flags, save(good+"rakc: r\r\n")); err == nil || !strings.HasPrefix(err.Error(), `line 5: unknown key "rakc"`) {
			t.Errorf("%s, misspelt: got %v", name, err)
		}
	}
}

func TestBadFilesAreRefusedByLine(t *testing.T) {
	for text, want := range map[string]string{
		"data: d\n\nsegment_size: 1": `line 3: unknown key "segment_size"; the keys are data, insecure,`,
		"data: d\ndata: e":           `line 2: key "data" was already given on line 1`,
		"data:":                      "line 1: data has no value",
		"insecure:":                  "line 1: insecure has no value",
		"data: [a, b]":               "line 1: data takes a single value",
		"metastore: [[a:1]]":         "line 1: metastore must be a list of plain values",
		"metastore: []":              "the list is empty",
		"metastore: a":               `address "a" is not HOST:PORT`,
		"peers: x=a:1,x=b:2":         `id "x" is listed twice`,
		"peers: a:1":                 `"a:1" is not ID=HOST:PORT`,
		"insecure: perhaps":          `line 1: insecure is "perhaps": want true or false`,
		"data=d":                     "line 1: want one `key: value` a line",
		"data: d\n---\nrack: r":      "line 2: a second YAML document",
		"data: d\n\track: r":         "not valid YAML: line 2",
		"peers:\n\tx: a:1":           "line 2 is indented with a tab",
		"data:\u00a0d\nrack: r":      "line 1 has a no-break space",
		"data:\u00a0d":               "line 1 has a no-break space",
		"```yaml\ndata: d\n```":      "line 1 is a Markdown fence",
		"d\x00a\x00t\x00a\x00:\x00":  "line 1 has a NUL, so save the file as UTF-8",
		"\x00d\x00a\x00t\x00a\x00:":  "line 1 has a NUL, so save the file as UTF-8",
		"data: d\nrack: z\xfcrich":   "line 2: rack is in an unknown encoding",
	} {
		_, flags := newSample()
		if err := fromSaved(t, flags, []byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", text, err, want)
		}
	}
}

func TestWrittenSettingsReadBack(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	words := []string{"", "null", "yes", "007", "1e3", " ", ": ", "#", "é", "~", "'", `"`, `C:\data`}
	text := func() string { return words[random.IntN(len(words))] + words[random.IntN(len(words))] }
	for range 300 {
		want := &sample{Data: text(), Rack: text(), Insecure: random.IntN(2) == 0, SegmentSize: units.Size(random.Int32()), Peers: Peers{}}
		for i := range 1 + random.IntN(4) {
			addr := fmt.Sprintf("[::%d]:%d", i, 1+random.IntN(65535))
			want.Metastore = append(want.Metastore, addr)
			want.Peers[fmt.Sprint(i)] = addr
		}
		data, err := yaml.Marshal(want)
		if err != nil {
			t.Fatal(err)
		}
		got, flags := newSample()
		if err := fromYAML(flags, string(data)); err != nil || !reflect.DeepEqual(got, want) {
			t.Fatalf("got %+v, %v from:\n%s", got, err, data)
		}
	}
}

func FuzzFile(f *testing.F) {
	f.Add([]byte("data: &d d\nrack: *d\ninsecure: yes\nmetastore: [a:1]\npeers:\n  x: a:1\n---\n"))
	f.Fuzz(func(t *testing.T, data []byte) {
		_, flags := newSample()
		if err := fromYAML(flags, string(data)); err != nil && strings.Contains(err.Error(), "\n") {
			t.Fatalf("the error has several lines: %q", err)
		}
	})
}
