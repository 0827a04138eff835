package e2e

import (
	"bufio"
	"io"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/quire-mq/quire/integration/internal/procs"
)

type message struct {
	Topic, Value      string
	Partition, Offset int
	AppendTime        time.Time `json:"append_time"`
}

func TestConsume(t *testing.T) {
	t.Parallel()
	c := newServer(t).Start()

	t.Run("starts and stops where it is told", func(t *testing.T) {
		p := newTopic(t, c)
		p.produce(numbers(0, 10)).Output()
		for from, first := range map[string]int{"earliest": 0, "latest": 10, "7": 7, "10": 10, "-2": 8, "-99": 0, "1D": 0, "2999-01-01": 10} {
			wantText(t, p.contents("--from", from), numbers(first, 10))
		}
		wantText(t, p.command("consume", "--from", "3", "--count", "2").Output(), numbers(3, 5))
		wantText(t, p.command("consume", "--count", "0").Output(), "")
		wantError(t, p.command("consume", "--from", "11").Run(), 1, "11", "past the end")

		last := decode[message](t, p.contents("--from", "-1", "--json")).AppendTime
		p.produce("later\n").Output()
		wantText(t, p.contents("--from", last.Add(time.Millisecond).Format(time.RFC3339Nano)), "later\n")
	})

	t.Run("reads chosen partitions and several topics", func(t *testing.T) {
		p := newTopic(t, c, "--partitions", "2")
		other := topic{t, c, "other"}
		other.command("topic create").Output()
		p.produce("a\n", "--partition", "0").Output()
		p.produce("b\n", "--partition", "1").Output()
		other.produce("c\n").Output()
		wantText(t, p.contents("--partition", "1"), "b\n")
		wantText(t, strings.Join(slices.Sorted(strings.Lines(p.contents("other"))), ""), "a\nb\nc\n")
		wantError(t, p.command("consume", "--from", "2").Run(), 1, "past the end", "add --partition")
		wantError(t, p.command("consume", "--partition", "2").Run(), 1, "no partition 2")
		wantError(t, p.command("consume", "absent").Run(), 1, "quire topic create absent")
	})

	t.Run("prints as messages arrive until a signal", func(t *testing.T) {
		p := newTopic(t, c)
		consumer := p.command("consume").Start()
		for n := 1; n <= 2; n++ {
			p.produce(numbers(n-1, n)).Output()
			consumer.Await("it prints the message", func() bool { return consumer.Stdout() == numbers(0, n) })
		}
		consumer.Signal(syscall.SIGINT)
		if result := consumer.Wait(); result.Code != 0 || result.Stderr != "" {
			t.Errorf("got %+v", result)
		}
	})

	t.Run("fails if a signal cuts its count short", func(t *testing.T) {
		p := newTopic(t, c)
		p.produce("a\n").Output()
		consumer := p.command("consume", "--count", "2").Start()
		consumer.Await("it has read", func() bool { return consumer.Stdout() != "" })
		consumer.Signal(syscall.SIGTERM)
		wantError(t, consumer.Wait(), 1, "interrupted")
	})

	t.Run("ends quietly when head does", func(t *testing.T) {
		p := newTopic(t, c)
		// First with nothing more to write, then with more than a pipe holds.
		for _, input := range []string{"first\n", numbers(0, 100_000)} {
			p.produce(input).Output()
			r, w := pipe(t)
			cmd := p.command("consume")
			cmd.Stdout = w
			consumer := cmd.Start()
			_ = w.Close()
			line, _ := bufio.NewReader(r).ReadString('\n')
			_ = r.Close()
			if result := consumer.Wait(); line != "first\n" || result.Code != 0 || result.Stderr != "" {
				t.Errorf("read %q, then %+v", line, result)
			}
		}
	})
}

func awaitWarning(p *procs.Process, part string) {
	p.Await("it warns of "+part, func() bool { return strings.Contains(p.Stderr(), part) })
}

// loseOnlyCopy makes a topic of one copy that holds the numbers 0 to 2, and kills its
// bookie. The broker is restarted too, since its cache would hide that.
func loseOnlyCopy(t *testing.T) (p topic, holder *procs.Node) {
	t.Helper()
	c := quire.NewCluster(t, 1, 2, 1).Start()
	p = topic{t, c, "logs"}
	p.command("topic create", "--replicas", "1").Output()
	p.produce(numbers(0, 3)).Output()
	addr := decode[description](t, p.command("topic describe", "--json").Output()).Partitions[0].Bookies[0]
	holder = c.Bookies[slices.IndexFunc(c.Bookies, func(n *procs.Node) bool { return n.Addr == addr })]
	c.Brokers[0].Kill()
	holder.Kill()
	c.Brokers[0].Start()
	c.Brokers[0].AwaitReady()
	return p, holder
}

func TestConsumeSaysWhyItWaitsAndGoesOnWhenTheOnlyCopyIsBack(t *testing.T) {
	t.Parallel()
	const unreadable = "partition 0 of logs"
	p, holder := loseOnlyCopy(t)
	waiting := []*procs.Process{p.command("consume", "--until-end").Start(), p.member("--count", "3").Start()}
	for _, consumer := range waiting {
		awaitWarning(consumer, unreadable)
	}
	wantParts(t, p.group().Partitions[0].Note, unreadable)
	wantError(t, p.command("consume", "--timeout", "2s").Run(), 1, "gave up after 2s", unreadable)

	holder.Start()
	for _, consumer := range waiting {
		if result := consumer.Wait(); result.Code != 0 || result.Stdout != numbers(0, 3) || strings.Contains(result.Stderr, "gap") {
			t.Errorf("got %+v", result)
		}
	}
}

func TestConsumeWarnsOfAGapAndCommitsPastIt(t *testing.T) {
	t.Parallel()
	p, holder := loseOnlyCopy(t)
	member := p.member("--until-end").Start()
	member.Await("the bookie is forgotten", func() bool { return p.cluster.Command(t, "cluster", "forget", holder.Addr, "--yes").Run().Code == 0 })
	if result := member.Wait(); result.Code != 0 || result.Stdout != "" || !strings.Contains(result.Stderr, `gap in topic "logs" partition 0`) {
		t.Fatalf("got %+v", result)
	}
	past := p.group().Partitions[0]
	if past.End <= 3 || past.Committed != past.End || past.Lag != 0 {
		t.Fatalf("got %+v", past)
	}

	p.produce(numbers(3, 5)).Output()
	wantText(t, wantQuietEnd(t, p.command("consume", "--from", "-2", "--until-end").Start()), numbers(3, 5))
	wantText(t, wantQuietEnd(t, p.member("--until-end").Start()), numbers(3, 5))
	p.seek("--to", "earliest").Output()
	wantParts(t, p.command("group describe").Output(), "2 messages behind")
}

func TestUntilEndSaysThatItWaitsForOtherMembers(t *testing.T) {
	t.Parallel()
	c := newServer(t).Start()
	// The plan leaves an only partition with its holder, and shares out two.
	for partitions, warning := range map[string]string{"1": "yet to commit", "2": "yet to give this member its partitions"} {
		t.Run(partitions, func(t *testing.T) {
			p := newTopic(t, c, "--partitions", partitions)
			p.produce("a\nb\n", "--partition", "0").Output()
			p.member("--member", "absent", "--session-timeout", "1h", "--count", "1").Output()
			member := p.member("--until-end").Start()
			awaitWarning(member, warning)
			member.Signal(syscall.SIGTERM)
			if result := member.Wait(); result.Code != 0 || result.Stdout != "" {
				t.Errorf("got %+v", result)
			}
			if d := p.group(); len(d.Members) != 1 {
				t.Errorf("it did not leave: %+v", d)
			}
		})
	}
}

func TestConsumeSaysThatAFullServerRefusesIt(t *testing.T) {
	t.Parallel()
	p := newTopic(t, newServer(t, "--max-connections", "2").Start())
	p.produce(numbers(0, 1)).Output()
	served := p.command("consume").Start()
	served.Await("it is served", func() bool { return served.Stdout() != "" })

	for _, refused := range []*procs.Process{p.command("consume").Start(), p.member().Start()} {
		awaitWarning(refused, "waiting: "+p.cluster.Brokers[0].Addr+": too many connections")
	}
}

func TestTimeSpentSuspendedCountsTowardsNoTimeout(t *testing.T) {
	t.Parallel()
	const timeout = 2 * time.Second
	limit := "--timeout=" + timeout.String()
	c := newServer(t).Start()
	p := newQueue(t, c)
	producer, input := p.stream(limit)
	p.produce("before\n").Output()
	followers := map[string]*procs.Process{
		"consume":         p.command("consume", limit).Start(),
		"consume --group": p.member(limit).Start(),
		"queue work":      p.worker("cat", limit).Start(),
	}
	for name, follower := range followers {
		follower.Await(name+" has begun", func() bool { return strings.Contains(follower.Stdout(), "before") })
	}

	// Each is suspended while it is retrying, and finds the server back when it resumes.
	server := c.Brokers[0]
	server.Kill()
	if _, err := io.WriteString(input, "after\n"); err != nil {
		t.Fatal(err)
	}
	followers["topic describe"] = p.command("topic describe", limit).Start()
	time.Sleep(timeout / 8)
	signal := func(s syscall.Signal) {
		producer.Signal(s)
		for _, follower := range followers {
			follower.Signal(s)
		}
	}
	signal(syscall.SIGSTOP)
	passed := time.After(timeout)
	server.Start()
	server.AwaitReady()
	p.produce("meanwhile\n").Output()
	<-passed
	signal(syscall.SIGCONT)

	_ = input.Close()
	if result := producer.Wait(); result.Code != 0 {
		t.Errorf("produce ended with %+v", result)
	}
	if result := followers["topic describe"].Wait(); result.Code != 0 {
		t.Errorf("topic describe ended with %+v", result)
	}
	delete(followers, "topic describe")
	for name, follower := range followers {
		follower.Await(name+" goes on or ends", func() bool {
			return strings.Contains(follower.Stdout(), "meanwhile") || follower.Exited()
		})
		if follower.Exited() {
			t.Errorf("%s ended with %+v", name, follower.Wait())
		}
	}
}
