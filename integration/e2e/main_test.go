// Package e2e tests the quire binary as its users run it: real processes, real
// files and real signals.
package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path"
	"strings"
	"testing"

	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/testkit"
)

// quire is the binary under test, which TestMain sets.
var quire procs.Binary

func TestMain(m *testing.M) {
	testkit.SetParallel(6, 4)
	procs.Main(m, &quire)
}

// newServer prepares an all-in-one server with small segments, since one with the defaults writes 257 MB as it starts.
// The tests of serve and produce keep the defaults.
func newServer(t *testing.T, flags ...string) *procs.Cluster {
	t.Helper()
	return quire.NewAllInOne(t, append(flags, "--segment-size", "1MiB")...)
}

// wantError requires an exit code, and one line of error that holds each part.
func wantError(t *testing.T, got procs.Result, code int, parts ...string) {
	t.Helper()
	if got.Code != code || strings.Count(got.Stderr, "\n") != 1 {
		t.Errorf("want exit %d and one line, got exit %d and:\n%s", code, got.Code, got.Stderr)
	}
	wantParts(t, got.Stderr, parts...)
}

func wantParts(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%.2000s", part, text)
		}
	}
}

// wantText compares texts that may be too long to show.
func wantText(t *testing.T, got, want string) {
	t.Helper()
	if got == want {
		return
	}
	at := 0
	for at < len(got) && at < len(want) && got[at] == want[at] {
		at++
	}
	t.Fatalf("got %d bytes, want %d; from byte %d, got %.200q, want %.200q", len(got), len(want), at, got[at:], want[at:])
}

func decode[T any](t *testing.T, text string) T {
	t.Helper()
	var v T
	if err := json.Unmarshal([]byte(text), &v); err != nil {
		t.Fatalf("%v in %.2000q", err, text)
	}
	return v
}

// numbers returns the lines from first up to, not including, end.
func numbers(first, end int) string {
	var lines strings.Builder
	for i := first; i < end; i++ {
		fmt.Fprintln(&lines, i)
	}
	return lines.String()
}

// tool runs a program other than quire and returns its standard output.
func tool(t *testing.T, dir, name string, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), name, args...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v: %v\n%s%s", cmd.Args, err, out, &stderr)
	}
	return strings.TrimSpace(string(out))
}

// pipe returns a pipe that is closed with the test.
func pipe(t *testing.T) (r, w *os.File) {
	t.Helper()
	r, w, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = r.Close(), w.Close() })
	return r, w
}

func write(t *testing.T, path, text string) {
	t.Helper()
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// A topic is one test's own, on a server that it may share.
type topic struct {
	t       *testing.T
	cluster *procs.Cluster
	name    string
}

// newTopic creates a topic named after the test.
func newTopic(t *testing.T, c *procs.Cluster, flags ...string) topic {
	t.Helper()
	p := topic{t, c, path.Base(t.Name())}
	p.command("topic create", flags...).Output()
	return p
}

func (p topic) command(words string, flags ...string) *procs.Command {
	return p.cluster.Command(p.t, append(strings.Fields(words+" "+p.name), flags...)...)
}

func (p topic) produce(input string, flags ...string) *procs.Command {
	return p.command("produce", flags...).Input(input)
}

// contents returns what consume prints on its way to the end.
func (p topic) contents(flags ...string) string {
	p.t.Helper()
	return p.command("consume", append(flags, "--until-end")...).Output()
}

// stream starts a produce whose input stays open, and waits for the receipt of
// a first line.
func (p topic) stream(flags ...string) (*procs.Process, io.WriteCloser) {
	p.t.Helper()
	r, w := pipe(p.t)
	cmd := p.command("produce", append(flags, "--receipts")...)
	cmd.Stdin = r
	producer := cmd.Start()
	_, _ = io.WriteString(w, "a\n")
	producer.Await("it prints a receipt", func() bool { return producer.Stdout() == `{"line":1,"partition":0,"offset":0}`+"\n" })
	return producer, w
}
