//go:build python

package e2e

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/quire-mq/quire/integration/internal/procs"
)

// python sets the example up as its README says, in a directory of its own, and
// returns a function that runs the interpreter there.
func python(t *testing.T) func(args ...string) *procs.Command {
	t.Helper()
	interpreter, err := exec.LookPath(cmp.Or(os.Getenv("PYTHON"), "python3"))
	if err != nil {
		t.Fatal(err)
	}
	dir := t.TempDir()
	write(t, filepath.Join(dir, "example.py"), read(t, "../../client/examples/python/example.py"))
	tool(t, "../..", "thrift", "--gen", "py", "-out", dir, "broker/broker.thrift")
	return func(args ...string) *procs.Command {
		cmd := procs.Binary(interpreter).Command(t, args...)
		cmd.Dir, cmd.Env = dir, os.Environ()
		return cmd
	}
}

func TestPythonExampleProducesAndConsumes(t *testing.T) {
	run, c := python(t), quire.NewAllInOne(t).Start()
	broker := "--broker=" + c.Brokers[0].Addr
	wantText(t, run("example.py", broker, "t", "hello", "k=é").Output(), `sent to partition 0 at offset 0
sent to partition 0 at offset 1
partition 0 offset 0: key None, value b'hello'
partition 0 offset 1: key b'k', value b'\xc3\xa9'
`)
	wantText(t, c.Command(t, "consume", "t", "--until-end").Output(), "hello\né\n")

	c.Command(t, "produce", "t", "--key", "go").Input(numbers(0, 1000)).Output()
	wantParts(t, run("example.py", broker, "t").Output(), "partition 0 offset 1001: key b'go', value b'999'\n")
}

func TestPythonExampleReportsErrorsInOneLine(t *testing.T) {
	run, c := python(t), quire.NewAllInOne(t).Start()
	broker := "--broker=" + c.Brokers[0].Addr
	c.Command(t, "topic", "create", "small", "--max-message-size", "4").Output()
	wantError(t, run("example.py", broker, "small", "too long").Run(), 1, "limit")
	wantError(t, run("example.py", broker, "bad name").Run(), 1, "bad name")
	nowhere := procs.ReserveAddr(t)
	wantError(t, run("example.py", "--broker", nowhere, "t").Run(), 1, nowhere)
}

// A healthy server reports no gap, so this gives the example's reader the
// replies that the protocol describes.
func TestPythonExampleReportsAGapAndGoesOn(t *testing.T) {
	got := python(t)("-c", `
from types import SimpleNamespace
from quire.ttypes import *
import example

replies = {
    0: Received(gap=Gap(0, 7, GapReason.LOST), next_offset=7),
    7: Received(messages=[StoredMessage(offset=7)], next_offset=8),
}
broker = SimpleNamespace(
    seek=lambda request: [Offsets(start_offset=0, end_offset=8)],
    receive=lambda request: [replies[request.positions[0].offset]],
)
print([stored.offset for stored in example.read(broker, Topic(name="t", id=1), 0)])
`).Run()
	wantError(t, got, 0, "offsets 0 to 6 may have been lost")
	wantText(t, got.Stdout, "[7]\n")
}
