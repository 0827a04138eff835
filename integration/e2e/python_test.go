//go:build python

package e2e

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"syscall"
	"testing"

	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/testcluster/secrets"
	"github.com/quire-mq/quire/internal/trust"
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
	for _, name := range []string{"example.py", "group.py", "worker.py"} {
		write(t, filepath.Join(dir, name), read(t, "../../client/examples/python/"+name))
	}
	tool(t, "../..", "thrift", "--gen", "py", "-out", dir, "broker/broker.thrift")
	return func(args ...string) *procs.Command {
		cmd := procs.Binary(interpreter).Command(t, args...)
		cmd.Dir, cmd.Env = dir, os.Environ()
		return cmd
	}
}

func TestPythonExampleProducesAndConsumes(t *testing.T) {
	run, c := python(t), newServer(t).Start()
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
	run, c := python(t), newServer(t).Start()
	broker := "--broker=" + c.Brokers[0].Addr
	c.Command(t, "topic", "create", "small", "--max-message-size", "4").Output()
	wantError(t, run("example.py", broker, "small", "too long").Run(), 1, "limit")
	wantError(t, run("example.py", broker, "bad name").Run(), 1, "bad name")
	nowhere := procs.ReserveAddr(t)
	wantError(t, run("example.py", "--broker", nowhere, "t").Run(), 1, nowhere)
	wantError(t, run("group.py", "--broker", nowhere, "g", "t").Run(), 1, nowhere)
	wantError(t, run("group.py", broker, "g", "absent").Run(), 1, "absent")
}

func TestPythonExamplesTakeACAAndAToken(t *testing.T) {
	run, c := python(t), newServer(t).Secure().Start()
	broker, ca := "--broker="+c.Brokers[0].Addr, "--tls-ca="+filepath.Join(c.Secrets.Dir, trust.CAFile)
	c.Command(t, "topic", "create", "t").Output()
	secret := c.Command(t, "token", "create", "py", "--produce", "t", "--consume", "t", "--consume", "team").Output()
	for _, text := range fromWindows(secret) {
		wantParts(t, run("example.py", broker, ca, tokenFile(t, text), "t", "hello").Output(), "sent to partition 0", "b'hello'")
	}
	token := tokenFile(t, secret)
	for _, text := range fromWindows(read(t, filepath.Join(c.Secrets.Dir, trust.CAFile))) {
		run("example.py", broker, caFile(t, text), token, "t").Output()
	}
	wantParts(t, run("example.py", broker, "--tls-ca=nope", "t").Run().Stderr, "--tls-ca: nope: No such file")
	wantParts(t, run("example.py", broker, caFile(t, ""), "t").Run().Stderr, "holds no certificate")
	wantError(t, run("example.py", broker, ca, token, "other").Run(), 1, "may not")
	wantError(t, run("example.py", broker, ca, "t").Run(), 1, "needs a token")
	wantError(t, run("example.py", broker, "t").Run(), 1, "needs TLS")
	wantError(t, run("example.py", broker, "--tls-ca", filepath.Join(secrets.New(t).Dir, trust.CAFile), token, "t").Run(), 1, "certificate")

	member := run("group.py", broker, ca, token, "team", "t").Start()
	member.Await("it prints", func() bool { return member.Stdout() != "" })
	c.Command(t, "token", "revoke", "py").Output()
	wantError(t, member.Wait(), 1, "revoked")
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

func TestPythonWorkerAcksAndRetries(t *testing.T) {
	run, c := python(t), newServer(t).Start()
	broker := "--broker=" + c.Brokers[0].Addr
	wantError(t, run("worker.py", broker, "absent").Run(), 1, "absent")

	p := newQueue(t, c, "--ordered", "--max-attempts", "2", "--backoff", "1ms")
	p.produce("one\n\xff\nthree\n", "--key", "k").Output()
	py := run("worker.py", broker, p.name).Start()
	p.awaitCounts(0, 0, 0, 1)
	wantText(t, stopQuietly(t, py, syscall.SIGTERM), "partition 0 offset 0 attempt 1: 'one'\npartition 0 offset 2 attempt 1: 'three'\n")
	wantParts(t, p.deadLetters(), `{"key":"quire-dead-attempts","value":"2"}`, "UnicodeDecodeError")
}

// pythonMember starts group.py in the topic's group.
func (p topic) pythonMember() *procs.Process {
	p.t.Helper()
	return python(p.t)("group.py", "--broker", p.cluster.Brokers[0].Addr, p.name, p.name).Start()
}

// values reduces what group.py printed to what consume would have.
func values(printed string) string {
	return regexp.MustCompile(`(?m)^.*, value b'(.*)'$`).ReplaceAllString(printed, "$1")
}

func TestPythonMember(t *testing.T) {
	c := newServer(t).Start()

	t.Run("hands over to and from another and repeats nothing", func(t *testing.T) {
		p := newTopic(t, c, "--partitions", "4")
		stop, py := p.produceSteadily(), p.pythonMember()
		py.Await("it prints", func() bool { return py.Stdout() != "" })
		other := p.member().Start()
		other.Await("it prints", func() bool { return other.Stdout() != "" })
		printed := stopQuietly(t, other, syscall.SIGTERM)
		p.awaitHolders(1)
		other = p.member().Start()
		p.awaitHolders(2)
		printed += values(stopQuietly(t, py, syscall.SIGTERM))
		if d := p.group(); len(d.Members) != 1 {
			t.Errorf("it has not left: %+v", d.Members)
		}
		total := stop()
		p.awaitNoLag()
		wantEachOnce(t, printed+stopQuietly(t, other, syscall.SIGTERM), total)
	})

	t.Run("keeps each key in order across resizes", func(t *testing.T) {
		p := newTopic(t, c, "--partitions", "4")
		for i, total := range []string{"7", "2", "5", "1"} {
			p.produce(keyed(i*500, (i+1)*500), "--key-separator", "=").Output()
			p.command("topic resize", "--partitions", total).Output()
		}
		py := p.pythonMember()
		p.awaitNoLag()
		wantKeysInOrder(t, values(stopQuietly(t, py, syscall.SIGINT)), 2000)
	})

	t.Run("follows a seek and commits past a gap", func(t *testing.T) {
		p := newTopic(t, c, "--retention", "1s")
		p.produce(numbers(0, 5)).Output()
		c.Brokers[0].Await("the messages expire", func() bool {
			return decode[description](t, p.command("topic describe", "--json").Output()).Partitions[0].Start == 5
		})
		py := p.pythonMember()
		p.awaitGroup("it has a cursor", func(d groupDescription) bool { return len(d.Partitions) > 0 && d.Partitions[0].HasCursor })
		p.seek("--to", "2").Output()
		p.awaitGroup("it passes the gap", func(d groupDescription) bool { return d.Partitions[0].Committed == 5 })
		py.Signal(syscall.SIGTERM)
		wantError(t, py.Wait(), 0, "offsets 2 to 4 expired")

		p.seek("--to", "1").Output()
		wantError(t, p.member("--until-end").Run(), 0, "offsets 1 to 4 are expired")
		wantQuietEnd(t, p.member("--until-end").Start())
	})
}

// The handler's clock is a second job, whose lease nobody extends. It runs until that has expired twice.
func TestPythonWorkerExtendsItsLease(t *testing.T) {
	run, c := python(t), newServer(t).Start()
	p := newQueue(t, c, "--lease", "2s", "--backoff", "1ms")
	p.produce("slow\nclock\n").Output()
	got := run("-c", `
import argparse, sys, threading
from quire.ttypes import *
import example, worker

queue = sys.argv.pop()
args = example.parse_arguments(argparse.ArgumentParser())
stopping = threading.Event()

def outlast_the_lease(_):
    stopping.set()
    with example.Connection(args) as broker:
        attempts = {}
        while max(attempts.values(), default=0) < 3:
            for job in broker.lease(LeaseRequest(queue=queue, worker="idler", wait_ms=1000)).jobs:
                attempts[job.message.value] = job.attempt
        print(attempts)

example.run_or_exit(args, lambda broker: worker.work(broker, queue, outlast_the_lease, stopping))
`, "--broker="+c.Brokers[0].Addr, p.name).Run()
	wantText(t, got.Stderr, "")
	wantText(t, got.Stdout, "{b'clock': 3}\n")
}
