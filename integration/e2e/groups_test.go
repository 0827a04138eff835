package e2e

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/quire-mq/quire/integration/internal/procs"
)

type groupDescription struct {
	Coordinator string
	Members     []struct{ ID string }
	Partitions  []groupPartition
}

type groupPartition struct {
	Topic, Member, Note            string
	Partition, Committed, End, Lag int
	LagSeconds                     float64 `json:"lag_seconds"`
	HasCursor                      bool    `json:"has_cursor"`
}

// A topic's group has the topic's name.

func (p topic) member(flags ...string) *procs.Command {
	return p.command("consume", append(flags, "--group", p.name)...)
}

func (p topic) seek(flags ...string) *procs.Command { return p.command("group seek "+p.name, flags...) }

// group describes the group, which is empty until it exists.
func (p topic) group() (d groupDescription) {
	p.t.Helper()
	if result := p.command("group describe", "--json").Run(); !strings.Contains(result.Stderr, "does not exist") {
		d = decode[groupDescription](p.t, result.Stdout)
	}
	return d
}

func (p topic) awaitGroup(what string, holds func(groupDescription) bool) {
	p.t.Helper()
	p.cluster.Brokers[0].Await(what, func() bool { return holds(p.group()) })
}

// awaitHolders waits until so many members hold all the partitions between them.
func (p topic) awaitHolders(n int) {
	p.t.Helper()
	p.awaitGroup(fmt.Sprint(n, " members share the partitions"), func(d groupDescription) bool {
		holders := map[string]bool{}
		for _, part := range d.Partitions {
			holders[part.Member] = true
		}
		return len(holders) == n && !holders[""]
	})
}

func (p topic) awaitNoLag() {
	p.t.Helper()
	p.awaitGroup("all is committed", func(d groupDescription) bool {
		return len(d.Partitions) > 0 && !slices.ContainsFunc(d.Partitions, func(part groupPartition) bool { return part.Lag != 0 })
	})
}

// keyed is numbers, each with one of a few keys, for --key-separator =.
func keyed(first, end int) string {
	var lines strings.Builder
	for i := first; i < end; i++ {
		fmt.Fprintf(&lines, "%d=%d\n", i%keys, i)
	}
	return lines.String()
}

const keys = 32

// produceSteadily produces keyed numbers from 0 until the function that it returns is called.
// That says how many there were.
func (p topic) produceSteadily() (stop func() int) {
	r, w := pipe(p.t)
	cmd := p.command("produce", "--key-separator", "=", "--receipts")
	receipts, out := pipe(p.t)
	cmd.Stdin, cmd.Stdout = r, out
	producer := cmd.Start()
	_ = out.Close()
	stopped, total := make(chan struct{}), make(chan int, 1)
	go func() {
		defer func() { _ = w.Close() }()
		// Waiting for each round's receipts keeps the load light without a clock.
		for sent, lines := 0, bufio.NewScanner(receipts); ; sent += keys {
			select {
			case <-stopped:
			case <-p.t.Context().Done():
			default:
				_, _ = io.WriteString(w, keyed(sent, sent+keys))
				for n := 0; n < keys && lines.Scan(); {
					n++
				}
				continue
			}
			total <- sent
			return
		}
	}()
	return func() int {
		p.t.Helper()
		close(stopped)
		wantQuietEnd(p.t, producer)
		return <-total
	}
}

func wantQuietEnd(t *testing.T, p *procs.Process) string {
	t.Helper()
	result := p.Wait()
	if result.Code != 0 || result.Stderr != "" {
		t.Fatalf("got exit %d and %q", result.Code, result.Stderr)
	}
	return result.Stdout
}

func stopQuietly(t *testing.T, p *procs.Process, signal os.Signal) string {
	t.Helper()
	p.Signal(signal)
	return wantQuietEnd(t, p)
}

// wantEachOnce requires the numbers below end, in any order.
func wantEachOnce(t *testing.T, got string, end int) {
	t.Helper()
	wantText(t, strings.Join(slices.Sorted(strings.Lines(got)), ""), strings.Join(slices.Sorted(strings.Lines(numbers(0, end))), ""))
}

func wantKeysInOrder(t *testing.T, got string, end int) {
	t.Helper()
	wantEachOnce(t, got, end)
	last := map[int]int{}
	for line := range strings.FieldsSeq(got) {
		n, _ := strconv.Atoi(line)
		if n < last[n%keys] {
			t.Fatalf("%d came after %d, which has the same key", n, last[n%keys])
		}
		last[n%keys] = n
	}
}

func TestConsumeInAGroup(t *testing.T) {
	t.Parallel()
	c := newServer(t).Start()

	t.Run("goes on from what it last printed", func(t *testing.T) {
		p := newTopic(t, c)
		p.produce(numbers(0, 10)).Output()
		wantError(t, p.member("--from", "11").Run(), 1, "past the end", "group seek")
		wantText(t, p.member("--from", "2", "--count", "3").Output(), numbers(2, 5))
		wantText(t, p.member("--count", "0").Output(), "")
		wantText(t, p.member("--from", "latest", "--until-end").Output(), numbers(5, 10))
		wantText(t, p.member("--until-end").Output(), "")
		wantText(t, p.contents("--group", "another"), numbers(0, 10))
		wantError(t, p.member("absent").Run(), 1, "quire topic create absent")
	})

	t.Run("commits as it goes and succeeds at a signal", func(t *testing.T) {
		p := newTopic(t, c)
		for i, signal := range []os.Signal{syscall.SIGINT, syscall.SIGTERM} {
			member := p.member("--count", "100").Start()
			p.produce(numbers(i, i+1)).Output()
			p.awaitNoLag()
			wantText(t, stopQuietly(t, member, signal), numbers(i, i+1))
		}
	})

	t.Run("stops at a signal while its reader is stuck", func(t *testing.T) {
		p := newTopic(t, c)
		p.produce(numbers(0, 100_000)).Output()
		r, w := pipe(t)
		cmd := p.member()
		cmd.Stdout = w
		member := cmd.Start()
		_ = w.Close()
		p.awaitGroup("it has printed", func(d groupDescription) bool { return len(d.Partitions) > 0 && d.Partitions[0].Committed > 0 })
		stopQuietly(t, member, syscall.SIGTERM)
		printed, _ := io.ReadAll(r)
		wantText(t, string(printed)+p.member("--until-end").Output(), numbers(0, 100_000))
	})

	t.Run("commits only what a closed pipe took", func(t *testing.T) {
		p := newTopic(t, c)
		// Each line is longer than a pipe holds, so the second cannot have got out.
		long := strings.Repeat("x", 2<<20) + "\n"
		p.produce(long + long + "last\n").Output()
		r, w := pipe(t)
		cmd := p.member()
		cmd.Stdout = w
		member := cmd.Start()
		_ = w.Close()
		_, _ = io.ReadFull(r, make([]byte, len(long)+1))
		_ = r.Close()
		wantQuietEnd(t, member)
		wantText(t, p.member("--until-end").Output(), long+"last\n")
	})

	t.Run("hands over under load and repeats nothing", func(t *testing.T) {
		p := newTopic(t, c, "--partitions", "4")
		stop, printed := p.produceSteadily(), ""
		old := p.member().Start()
		for range 3 {
			old.Await("it prints", func() bool { return old.Stdout() != "" })
			next := p.member().Start()
			next.Await("it prints", func() bool { return next.Stdout() != "" })
			printed, old = printed+stopQuietly(t, old, syscall.SIGTERM), next
		}
		total := stop()
		p.awaitNoLag()
		wantEachOnce(t, printed+stopQuietly(t, old, syscall.SIGINT), total)
	})

	t.Run("keeps the place of a fixed id until it expires", func(t *testing.T) {
		p := newTopic(t, c)
		p.produce("a\n").Output()
		wantText(t, p.member("--member", "one", "--session-timeout", "1h", "--until-end").Output(), "a\n")
		if d := p.group(); d.Partitions[0].Member != "one" {
			t.Fatalf("got %+v", d)
		}
		first := p.member("--member", "one").Start()
		p.produce("b\n").Output()
		p.awaitNoLag()
		p.member("--member", "one", "--session-timeout", "1s", "--until-end").Output()
		wantError(t, first.Wait(), 1, "one")
		p.produce("c\n").Output()
		wantText(t, p.member("--until-end").Output(), "c\n")
	})
}

func TestGroupsAreListedDescribedSoughtAndDeleted(t *testing.T) {
	t.Parallel()
	c := newServer(t).Start()
	p := topic{t, c, "orders"}
	p.command("topic create", "--partitions", "2").Output()
	p.produce(numbers(0, 10), "--partition", "0").Output()
	p.produce(numbers(10, 13), "--partition", "1").Output()
	wantText(t, c.Command(t, "group", "list", "--json").Output(), "[]\n")
	for _, cmd := range []*procs.Command{p.command("group describe"), p.command("group delete"), p.seek("--to", "0")} {
		wantError(t, cmd.Run(), 1, `group "orders" does not exist`)
	}

	wantText(t, p.seek("--to", "4", "--partition", "0", "--create", "--json").Output(), `[{"topic":"orders","partition":0,"committed":4}]`+"\n")
	wantText(t, c.Command(t, "group", "list", "--json").Output(), `[{"name":"orders","members":0,"topics":["orders"]}]`+"\n")
	wantParts(t, p.command("group describe", "--json").Output(), `"members":[]`)
	wantParts(t, p.command("group describe").Output(), "0 members", "9 messages behind", "the group has no members")
	for i, got := range p.group().Partitions {
		want := []groupPartition{{Committed: 4, End: 10, Lag: 6, HasCursor: true}, {Partition: 1, End: 3, Lag: 3}}[i]
		want.Topic, want.Note, want.LagSeconds = "orders", "the group has no members", got.LagSeconds
		if got != want || got.LagSeconds <= 0 {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
	for _, words := range []string{"group describe", "group delete", "group seek", "group seek orders", "consume t --group"} {
		wantParts(t, c.Command(t, strings.Fields("__complete "+words+" or")...).Output(), "orders\n")
	}

	wantError(t, p.seek("--to", "4").Run(), 1, "past the end", "add --partition")
	wantError(t, p.seek("--to", "0", "--partition", "2").Run(), 1, "no partition 2")
	for to, lines := range map[string]int{"earliest": 13, "latest": 0, "2": 9, "-1": 2, "1h": 13} {
		p.seek("--to", to).Output()
		if got := p.member("--until-end").Output(); strings.Count(got, "\n") != lines {
			t.Errorf("after a seek to %s, got %q", to, got)
		}
	}

	member := p.member().Start()
	p.awaitHolders(1)
	p.seek("--to", "-2", "--partition", "1").Output()
	p.awaitNoLag()
	if d := p.group(); d.Coordinator != c.Brokers[0].Addr || len(d.Members) != 1 || d.Partitions[1].LagSeconds != 0 {
		t.Errorf("got %+v", d)
	}
	wantError(t, p.command("group delete").Run(), 1, "has members")
	wantText(t, stopQuietly(t, member, syscall.SIGTERM), numbers(11, 13))
	c.Command(t, "topic", "create", "unread").Output()
	wantText(t, p.command("group delete", "--topic", "unread").Output(), "group orders had no cursors in unread\n")
	wantText(t, p.command("group delete", "--topic", "orders").Output(), "deleted the cursors of group orders in orders\n")
	p.seek("--to", "latest", "--create").Output()
	wantParts(t, p.command("group delete").Output(), "deleted group orders")
	wantEachOnce(t, p.member("--until-end").Output(), 13)
}

func TestResizedTopicKeepsEachKeyInOrder(t *testing.T) {
	t.Parallel()
	p := newTopic(t, newServer(t).Start(), "--partitions", "4")
	stop, live := p.produceSteadily(), p.member().Start()
	for _, total := range []string{"7", "2", "5"} {
		before := len(live.Stdout())
		live.Await("it prints more", func() bool { return len(live.Stdout()) > before+1000 })
		wantParts(t, p.command("topic resize", "--partitions", total).Output(), "resized", total+" partitions")
	}
	total := stop()
	p.awaitNoLag()
	wantKeysInOrder(t, stopQuietly(t, live, syscall.SIGTERM), total)
	wantKeysInOrder(t, p.contents("--group", "later"), total)

	wantParts(t, p.command("topic resize", "--partitions", "1", "--json").Output(), `"partitions":1,`)
	wantParts(t, p.command("topic describe").Output(), "1 partition,", "active", "removed")
	d := decode[struct{ Partitions []struct{ Removed bool } }](t, p.command("topic describe", "--json").Output())
	if d.Partitions[0].Removed || !d.Partitions[1].Removed {
		t.Errorf("got %+v", d)
	}
	wantError(t, p.cluster.Command(t, "topic", "resize", "absent", "--partitions", "2").Run(), 1, "quire topic create absent")
}
