package e2e

import (
	"bufio"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

type message struct {
	Topic, Value      string
	Partition, Offset int
	AppendTime        time.Time `json:"append_time"`
}

func TestConsume(t *testing.T) {
	t.Parallel()
	c := quire.NewAllInOne(t).Start()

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
