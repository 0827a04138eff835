package e2e

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/testkit"
)

type queueDescription struct {
	Ready, Leased, Waiting, Dead int
	Blocked                      []struct {
		Reason            string
		KeyBase64         []byte `json:"key_base64"`
		Failures, Waiting int
	}
}

// A topic's queue has the topic's name.

func newQueue(t *testing.T, c *procs.Cluster, flags ...string) topic {
	t.Helper()
	p := newTopic(t, c)
	p.command("queue create", append(flags, "--topic", p.name)...).Output()
	return p
}

func (p topic) worker(script string, flags ...string) *procs.Command {
	cmd := p.command("queue work", append(flags, "--", "sh", "-c", script)...)
	cmd.Env = append(cmd.Env, "PATH="+os.Getenv("PATH"))
	return cmd
}

func (p topic) queue() queueDescription {
	p.t.Helper()
	return decode[queueDescription](p.t, p.command("queue describe", "--json").Output())
}

func (p topic) awaitCounts(ready, leased, waiting, dead int) {
	p.t.Helper()
	want := [...]int{ready, leased, waiting, dead}
	p.cluster.Brokers[0].Await(fmt.Sprint("the counts are ", want), func() bool {
		d := p.queue()
		return [...]int{d.Ready, d.Leased, d.Waiting, d.Dead} == want
	})
}

func (p topic) deadLetters() string {
	p.t.Helper()
	return p.cluster.Command(p.t, "consume", p.name+".dead", "--until-end", "--json").Output()
}

func awaitOutput(p *procs.Process, want string) {
	p.Await(fmt.Sprintf("it prints %q", want), func() bool { return p.Stdout() == want })
}

// namedPipe returns a pipe that commands can wait on by its path, until the test writes a line or ends.
func namedPipe(t *testing.T) *os.File {
	t.Helper()
	path := filepath.Join(t.TempDir(), "gate")
	if err := syscall.Mkfifo(path, 0o600); err != nil {
		t.Fatal(err)
	}
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = f.Close() })
	return f
}

func TestQueueCommands(t *testing.T) {
	t.Parallel()
	c := newServer(t).Start()
	run := func(line string) procs.Result { return c.Command(t, strings.Fields(line)...).Run() }
	wantError(t, run("queue create mail --topic orders"), 1, "quire topic create orders")
	wantText(t, run("queue list --json").Stdout, "[]\n")
	run("topic create orders")
	for _, line := range []string{"describe mail", "redrive mail", "work mail -- /bin/sh"} {
		wantError(t, run("queue "+line), 1, "quire queue create mail --topic TOPIC")
	}
	for line, complaint := range map[string]string{
		"create mail": "--topic", "create mail --topic orders --lease 1ms": "lease", "create mail --topic orders --backoff 0": "more than 0",
		"create mail --topic orders --from 5": "want earliest, latest, a time", "create mail --topic orders --from 2999-01-01": "future",
		"describe a/b": "queue name", "work -- cat": "QUEUE", "work mail --": "COMMAND", "work mail cat": "after --",
		"work mail sh -c cat": "after --", "work mail --bad -- cat": "--bad",
		"create mail --topic orders --backoff 10s --max-backoff 1s": "over the max backoff", "create mail --topic orders --backoff 31d": "over 30 days",
	} {
		wantError(t, run("queue "+line), 2, complaint)
	}

	wantText(t, run("queue create mail --topic orders").Stdout,
		"created queue mail: topic orders, unordered, lease 30s, 10 attempts, backoff 1s to 5m, dead letters to mail.dead\n")
	wantError(t, run("queue create mail --topic orders"), 1, "already exists")
	run("queue create ship --topic orders --ordered --lease 90s --max-attempts 3 --backoff 500ms --max-backoff 1d --dead-letter lost")
	wantParts(t, run("queue list").Stdout, "mail.dead", "ship")
	wantParts(t, run("__complete queue work sh").Stdout, "ship\n")
	wantParts(t, run("__complete queue create q --topic or").Stdout, "orders\n")
	wantText(t, run("queue delete mail").Stdout, "deleted queue mail\n")
	wantError(t, run("queue delete mail"), 1, "does not exist")
	wantText(t, run("queue list --json").Stdout,
		`[{"name":"ship","topic":"orders","ordered":true,"lease_ms":90000,"max_attempts":3,"backoff_ms":500,"max_backoff_ms":86400000,"dead_letter":"lost","job_timeout_ms":0,"paused":false}]`+"\n")
}

func TestAnOperatorSteersAQueue(t *testing.T) {
	t.Parallel()
	c := newServer(t).Start()
	p := newQueue(t, c, "--ordered", "--backoff", "1h", "--max-attempts", "2")
	run := func(verb string, args ...string) procs.Result { return p.command("queue "+verb, args...).Run() }
	wantParts(t, run("create", "--topic", p.name, "--if-not-exists").Stdout, "already exists", "2 attempts")
	p.produce("a=1\na=2\nb=3\n", "--key-separator", "=").Output()
	p.worker(`echo "no $(cat)" >&2; exit 1`).Start()
	p.awaitCounts(0, 0, 3, 0)
	wantParts(t, run("jobs").Stdout, "0:0", "retrying", "no 1", "0:2", "no 3")
	wantParts(t, run("jobs", "--limit", "1").Stderr, "more than 1 job")

	wantParts(t, run("retry", "0:2").Stdout, "made 1 job")
	p.awaitCounts(0, 0, 2, 1)
	wantText(t, run("jobs", "--state", "dead", "--json").Stdout,
		`[{"job":"0:2","key":"b","state":"dead","failures":2,"reason":"exit status 1: no 3","worker":"","retry_in_seconds":0}]`+"\n")
	wantError(t, run("retry", "0:2"), 1, "redrive it instead")
	wantError(t, run("discard", "0:9"), 1, "does not exist")
	wantError(t, run("discard", "7"), 2, "PARTITION:OFFSET")

	run("pause")
	wantParts(t, run("describe", "--json").Stdout, `"paused":true`)
	wantParts(t, run("redrive", "0:2").Stdout, "returned 1 job")
	wantParts(t, run("discard", "0:0").Stdout, "discarded 1 job")
	p.awaitCounts(2, 0, 0, 0)
	wantError(t, run("purge"), 2, "--yes")
	run("purge", "--yes")
	p.awaitCounts(0, 0, 0, 0)
	wantParts(t, run("resume").Stdout, "resumed")

	wantParts(t, run("alter", "--job-timeout", "1m").Stdout, "2 attempts", "job timeout 1m")
	wantError(t, run("alter"), 2, "give a setting")
	wantParts(t, run("alter", "--job-timeout", "off", "--json").Stdout, `"job_timeout_ms":0`)
}

func TestQueueWork(t *testing.T) {
	t.Parallel()
	c := newServer(t).Start()

	t.Run("retries in order then dead-letters and redrives", func(t *testing.T) {
		t.Parallel()
		p := newQueue(t, c, "--ordered", "--max-attempts", "2", "--backoff", "1ms")
		p.produce("bad\ngood\n", "--key", "k").Output()
		const show = `v=$(cat); echo "$v $QUIRE_KEY $QUIRE_PARTITION $QUIRE_OFFSET $QUIRE_ATTEMPT"; `
		w := p.worker(show+`[ $v = good ] || { printf 'first\nno %s\r\n\n' $QUIRE_TOPIC >&2; exit 3; }`, "--concurrency", "2").Start()
		p.awaitCounts(0, 0, 0, 1)
		w.Signal(syscall.SIGINT)
		got := w.Wait()
		wantText(t, got.Stdout, "bad k 0 0 1\nbad k 0 0 2\ngood k 0 1 1\n")
		wantParts(t, got.Stderr, "first\n", "offset 0, attempt 2 failed: exit status 3")
		wantParts(t, p.deadLetters(), `"value":"exit status 3: no `+p.name+`"`)

		wantParts(t, p.command("queue redrive").Output(), "returned 1 dead letter to")
		awaitOutput(p.worker(show).Start(), "bad k 0 0 1\n")
		p.awaitCounts(0, 0, 0, 0)
	})

	t.Run("takes its queues in order of priority", func(t *testing.T) {
		t.Parallel()
		first := newQueue(t, c)
		first.produce("old\n").Output()
		c.Command(t, "queue", "create", "later", "--topic", first.name, "--from", "latest").Output()
		first.produce("new\n").Output()
		first.awaitCounts(2, 0, 0, 0)
		w := first.worker(`echo "$QUIRE_QUEUE $(cat)"`, "later").Start()
		awaitOutput(w, fmt.Sprintf("%[1]s old\n%[1]s new\nlater new\n", first.name))
	})

	t.Run("stops a command at the job timeout", func(t *testing.T) {
		t.Parallel()
		p := newQueue(t, c, "--job-timeout", "1s", "--max-attempts", "1")
		p.produce("hangs\n").Output()
		p.worker("read line < " + namedPipe(t).Name()).Start()
		p.awaitCounts(0, 0, 0, 1)
		wantParts(t, p.deadLetters(), "timed out after 1s")
	})

	t.Run("takes awkward keys and unread input", func(t *testing.T) {
		t.Parallel()
		p, large := newQueue(t, c), strings.Repeat("x", 200_000)
		p.produce(`{"key":"a\u0000b","value":""}`+"\n"+`{"key":"`+large+`","value":""}`+"\n"+`{"value":"`+large+`"}`, "--format", "json").Output()
		cmd := p.worker(`echo "[${QUIRE_KEY-unset}]"`)
		cmd.Env = append(cmd.Env, "QUIRE_KEY=inherited")
		w := cmd.Start()
		p.awaitCounts(0, 0, 0, 0)
		awaitOutput(w, "[unset]\n[unset]\n[]\n")
		wantParts(t, w.Stderr(), "offset 1: QUIRE_KEY is unset")
	})

	t.Run("shows blocked keys as text", func(t *testing.T) {
		t.Parallel()
		p := newQueue(t, c, "--ordered", "--backoff", "1h")
		p.produce("\x1b[2J\xff=1\n\x1b[2J\xff=2\n", "--key-separator", "=").Output()
		p.worker(`printf '\033[1m\tno' >&2; exit 1`).Start()
		p.awaitCounts(0, 0, 2, 0)
		wantParts(t, p.command("queue describe").Output(), `\x1b[2J\xff`, "retrying", `exit status 1: \x1b[1m\tno`)
		if k := p.queue().Blocked[0]; string(k.KeyBase64) != "\x1b[2J\xff" || k.Reason != "exit status 1: \x1b[1m\tno" || k.Failures != 1 || k.Waiting != 1 {
			t.Errorf("got %+v", k)
		}
	})

	t.Run("uses no attempt when no command can work", func(t *testing.T) {
		t.Parallel()
		p, script := newQueue(t, c, "--max-attempts", "1"), filepath.Join(t.TempDir(), "script")
		p.produce("job\n").Output()
		wantError(t, p.command("queue work", "--", script).Run(), 1, "cannot run", script)
		if err := os.WriteFile(script, []byte("#!/absent\n"), 0o700); err != nil {
			t.Fatal(err)
		}
		wantError(t, p.command("queue work", "--", script).Run(), 1, "cannot run", script)
		r, w := pipe(t)
		cmd := p.worker("cat")
		cmd.Stdout, _ = w, r.Close()
		wantError(t, cmd.Run(), 1, "output is closed")
		p.awaitCounts(1, 0, 0, 0)
	})

	t.Run("lets a command finish when it is stopped", func(t *testing.T) {
		t.Parallel()
		p, g := newQueue(t, c), namedPipe(t)
		p.produce("1\n").Output()
		w := p.worker(`cat; read line < ` + g.Name() + `; echo " $line"`).Start()
		awaitOutput(w, "1")
		w.Signal(syscall.SIGTERM)
		p.produce("2\n3\n").Output()
		p.awaitCounts(2, 1, 0, 0)
		write(t, g.Name(), "done\n")
		wantText(t, wantQuietEnd(t, w), "1 done\n")
		p.awaitCounts(2, 0, 0, 0)
	})

	t.Run("gives the job of a killed worker to another", func(t *testing.T) {
		t.Parallel()
		if runtime.GOOS != "linux" {
			t.Skip("only Linux ends a command with its worker")
		}
		p := newQueue(t, c, "--ordered", "--lease", "1s", "--backoff", "1ms")
		p.produce("a\nb\n", "--key", "k").Output()
		w := p.worker("cat; read line < " + namedPipe(t).Name()).Start()
		awaitOutput(w, "a")
		// This waits for the output to close, and so for the command to die too.
		w.Signal(syscall.SIGKILL)
		w.Wait()
		awaitOutput(p.worker(`echo $(cat) $QUIRE_ATTEMPT`).Start(), "a 2\nb 1\n")
	})

	t.Run("kills a command and its child at a lost lease even while stopping", func(t *testing.T) {
		t.Parallel()
		p := newQueue(t, c, "--lease", "1s", "--max-attempts", "1")
		p.produce("a\n").Output()
		r, out := pipe(t)
		cmd := p.worker("(echo; read line) < " + namedPipe(t).Name() + " & wait")
		cmd.Stdout = out
		w := cmd.Start()
		_ = out.Close()
		if _, err := r.Read(make([]byte, 1)); err != nil {
			t.Fatal(err)
		}
		w.Signal(syscall.SIGTERM)
		p.awaitCounts(0, 1, 0, 0)
		w.Signal(syscall.SIGSTOP)
		p.awaitCounts(0, 0, 0, 1)
		w.Signal(syscall.SIGCONT)
		wantError(t, w.Wait(), 0, "lease lost")
		// The output ends only once the child is gone.
		_ = r.SetReadDeadline(time.Now().Add(testkit.Timeout))
		if _, err := io.ReadAll(r); err != nil {
			t.Fatal(err)
		}
	})
}

func TestTopicDescribeNamesAQueueThatHoldsBackRetention(t *testing.T) {
	t.Parallel()
	c := newServer(t).Start()
	p := newTopic(t, c, "--retention", "1s")
	c.Command(t, "queue", "create", "forgotten", "--topic", p.name).Output()
	p.produce("one\n").Output()
	c.Brokers[0].Await("the queue is named", func() bool {
		return strings.Contains(p.command("topic describe").Output(), "queue forgotten keeps ")
	})
	type hold struct {
		Queue string `json:"queue"`
		Bytes int64  `json:"bytes"`
	}
	holds := decode[struct{ Holds []hold }](t, p.command("topic describe", "--json").Output()).Holds
	if len(holds) != 1 || holds[0].Queue != "forgotten" || holds[0].Bytes == 0 {
		t.Errorf("the holds are %+v", holds)
	}
}
