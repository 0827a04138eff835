package e2e

import (
	"fmt"
	"io"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/quire-mq/quire/integration/internal/procs"
)

// openTransaction starts an atomic produce whose input stays open, and waits until its first line is stored.
func (p topic) openTransaction(flags ...string) (*procs.Process, io.WriteCloser) {
	p.t.Helper()
	r, w := pipe(p.t)
	cmd := p.command("produce", append(flags, "--atomic", "--receipts")...)
	cmd.Stdin = r
	producer := cmd.Start()
	_, _ = io.WriteString(w, "a\n")
	producer.Await("its transaction is open", p.hasOpenTransaction)
	return producer, w
}

func (p topic) hasOpenTransaction() bool {
	return strings.Contains(p.command("topic describe", "--json").Output(), `"open_transaction":{"transactional_id":"~`)
}

func TestAtomicProduce(t *testing.T) {
	t.Parallel()
	c := newServer(t).Start()

	t.Run("holds readers up until its input ends", func(t *testing.T) {
		p := newTopic(t, c)
		producer, input := p.openTransaction()
		p.produce("b\n").Output()
		wantText(t, p.contents("--group", "g")+producer.Stdout(), "")
		wantParts(t, p.command("topic describe").Output(), "partition 0 is not read from offset 0 on", "times out at 1m")
		wantParts(t, c.Command(t, "group", "describe", "g").Output(), "waiting for a transaction")
		_ = input.Close()
		wantText(t, producer.Wait().Stdout, `{"line":1,"partition":0,"offset":0}`+"\n")
		wantText(t, p.contents("--group", "g"), "a\nb\n")
	})

	t.Run("gives more receipts than it keeps in memory", func(t *testing.T) {
		p := newTopic(t, c)
		var want strings.Builder
		for i := range 60_000 {
			fmt.Fprintf(&want, `{"line":%d,"partition":0,"offset":%d}`+"\n", i+1, i)
		}
		wantText(t, p.produce(numbers(0, 60_000), "--atomic", "--receipts").Output(), want.String())
		wantText(t, p.produce("", "--atomic", "--receipts").Output(), "")
		wantText(t, p.contents(), numbers(0, 60_000))
	})

	t.Run("commits nothing after a failure", func(t *testing.T) {
		p := newTopic(t, c, "--max-message-size", "1KiB")
		full := strings.Repeat("x", 1024) + "\n"
		bad := p.produce(numbers(0, 5000)+"x"+full, "--atomic", "--receipts").Run()
		wantError(t, bad, 1, "line 5001", "1KiB", "nothing was committed")
		wantError(t, p.produce("a\n"+full, "--atomic", "--key", "k").Run(), 1, "line 2", "limit", "nothing was committed")

		producer, _ := p.openTransaction()
		producer.Signal(syscall.SIGINT)
		wantError(t, producer.Wait(), 1, "interrupted", "nothing was committed")

		producer, input := p.openTransaction("--transaction-timeout", "2s")
		producer.Await("its transaction has timed out", func() bool { return !p.hasOpenTransaction() })
		_, _ = io.WriteString(input, "b\n")
		wantError(t, producer.Wait(), 1, "timeout of 2s", "--transaction-timeout", "nothing was committed")

		p.produce("c\n").Output()
		wantText(t, bad.Stdout+p.contents(), "c\n")
	})

	t.Run("refuses what cannot be atomic", func(t *testing.T) {
		p := newTopic(t, c, "--durability", "buffered")
		wantError(t, p.produce("a\n", "--atomic").Run(), 1, "buffered", "nothing was committed")
		wantError(t, p.produce("a\n", "--atomic", "--acks", "one").Run(), 2, "--acks")
		wantError(t, p.produce("a\n", "--atomic", "--allow-duplicates").Run(), 2, "not both")
		wantError(t, p.produce("a\n", "--atomic", "--transaction-timeout", "1h").Run(), 2, "15m")
		wantError(t, p.produce("a\n", "--transaction-timeout", "1s").Run(), 2, "--atomic")
		wantError(t, c.Command(t, "transaction", "resolve", "nonsense").Run(), 2, "not a transaction's id")
		wantError(t, c.Command(t, "transaction", "resolve", "1.0@nobody").Run(), 1, "outcome unknown")
	})
}

func TestAnUnknownOutcomeNamesTheCommandThatResolvesIt(t *testing.T) {
	t.Parallel()
	p := newTopic(t, newServer(t).Start())
	producer, input := p.openTransaction("--timeout", "1s")
	// This round trip leaves time for the first line's receipt, which must not be what goes unanswered.
	p.produce("b\n").Output()
	server := p.cluster.Brokers[0]
	server.Signal(syscall.SIGSTOP)
	_ = input.Close()
	result := producer.Wait()
	server.Signal(syscall.SIGCONT)
	wantError(t, result, 1, "outcome unknown", "run: quire transaction resolve ")

	resolve := strings.Fields(regexp.MustCompile(`transaction resolve .*`).FindString(result.Stderr))
	outcome := quire.Command(t, resolve...).Output()
	wantText(t, p.contents(), map[string]string{"committed\n": "a\nb\n", "aborted\n": "b\n"}[outcome])
}
