package e2e

import (
	"fmt"
	"io"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/quire-mq/quire/integration/internal/procs"
)

func TestProduce(t *testing.T) {
	t.Parallel()
	c := quire.NewAllInOne(t).Start()

	t.Run("takes files as people save them", func(t *testing.T) {
		p := newTopic(t, c)
		long := strings.Repeat("x", 8<<20)
		file := filepath.Join(t.TempDir(), "my file.txt")
		write(t, file, "\ufeffone\r\n\r\ncaf\xe9\x00\r\n"+long+"\r\nlast")
		p.command("produce", "--file", file).Output()
		wantError(t, p.produce("\xff\xfeh\x00\xe9\x00\r\x00\n\x00").Run(), 0, "UTF-16")
		p.produce("").Output()
		wantText(t, p.contents(), "one\n\ncaf\xe9\x00\n"+long+"\nlast\nhé\n")
	})

	t.Run("finishes the lines before a bad one", func(t *testing.T) {
		p := newTopic(t, c)
		input := numbers(0, 5000) + strings.Repeat("x", 8<<20+1) + "\nafter\n"
		wantError(t, p.produce(input).Run(), 1, "line 5001", "8MiB", "5000 messages acknowledged")
		wantError(t, p.produce(`{"value":"5000"}`+"\n"+`{"user":"x"}`, "--format", "json").Run(),
			1, "line 2", `"user"`, "--format lines", "1 message acknowledged")
		wantText(t, p.contents(), numbers(0, 5001))
	})

	t.Run("keeps to the limit of its topic", func(t *testing.T) {
		p := newTopic(t, c, "--max-message-size", "1kib")
		full := strings.Repeat("x", 1024) + "\n"
		wantError(t, p.produce(full+"x"+full).Run(), 1, "line 2", "1KiB")
		wantError(t, p.produce(full, "--key", "k").Run(), 1, "line 1", "limit", "0 messages acknowledged")
		wantText(t, p.contents(), full)
	})

	t.Run("sets keys and headers", func(t *testing.T) {
		p := newTopic(t, c)
		p.produce("k:a:b\n", "--key-separator", ":", "--header", "h=1,2=3", "--header", "h=").Output()
		p.produce("v\n", "--key", "", "--compression", "none").Output()
		wantParts(t, p.contents("--json"),
			`"key":"k","value":"a:b","headers":[{"key":"h","value":"1,2=3"},{"key":"h","value":""}]}`,
			`"key":"","value":"v","headers":[]}`)
	})

	t.Run("reads back the JSON that consume writes", func(t *testing.T) {
		p := newTopic(t, c)
		messages := `"timestamp":"2001-02-03T04:05:06.789Z","key":null,"value":null,"headers":[]}
"timestamp":"1969-12-31T23:59:59.000Z","key":"","value":"","headers":[{"key":"a","value":null},{"key":"a","value":""}]}
"timestamp":"2030-01-01T00:00:00.000Z","key_base64":"/w==","value_base64":"gAo=","headers":[{"key":"é","value_base64":"/g=="}]}
`
		p.produce(regexp.MustCompile(`(?m)^"`).ReplaceAllString(messages, `{"`), "--format", "json").Output()
		p.produce(p.contents("--json"), "--format", "json").Output()
		origin := regexp.MustCompile(`(?m)^\{"topic":"[^"]+","partition":0,"offset":\d,|"append_time":"[^"]+",`)
		wantText(t, origin.ReplaceAllString(p.contents("--json"), ""), messages+messages)
	})

	t.Run("gives a true receipt for each line", func(t *testing.T) {
		p := newTopic(t, c, "--partitions", "3")
		var input strings.Builder
		for line := 1; line <= 100; line++ {
			fmt.Fprintf(&input, "%d %d\n", line, line)
		}
		receipts := p.produce(input.String(), "--receipts", "--key-separator", " ").Output()
		stored := 0
		for line := range strings.Lines(p.contents("--json")) {
			m := decode[message](t, line)
			wantParts(t, receipts, fmt.Sprintf(`{"line":%s,"partition":%d,"offset":%d}`+"\n", m.Value, m.Partition, m.Offset))
			stored++
		}
		if stored != 100 || strings.Count(receipts, "\n") != 100 {
			t.Errorf("%d messages are stored, with these receipts:\n%s", stored, receipts)
		}
	})

	t.Run("takes each level of acks", func(t *testing.T) {
		p := newTopic(t, c)
		for i, acks := range []string{"none", "one", "quorum", "all"} {
			offset := []int{-1, -1, 2, 3}[i]
			wantText(t, p.produce(acks, "--acks", acks, "--receipts").Output(), fmt.Sprintf(`{"line":1,"partition":0,"offset":%d}`+"\n", offset))
		}
		wantText(t, p.contents(), "none\none\nquorum\nall\n")
	})

	t.Run("sends as it reads", func(t *testing.T) {
		p := newTopic(t, c)
		producer, input := p.stream()
		wantText(t, p.contents(), "a\n")
		_ = input.Close()
		if result := producer.Wait(); result.Code != 0 {
			t.Errorf("got %+v", result)
		}
	})

	t.Run("says how far it got when interrupted", func(t *testing.T) {
		p := newTopic(t, c)
		producer, input := p.stream()
		_, _ = io.WriteString(input, "half a li")
		producer.Signal(syscall.SIGINT)
		wantError(t, producer.Wait(), 1, "line 2", "interrupted", "1 message acknowledged")
		wantText(t, p.contents(), "a\n")
	})

	t.Run("fails once its topic is deleted", func(t *testing.T) {
		p := newTopic(t, c)
		producer, input := p.stream()
		p.command("topic delete", "--yes").Output()
		_, _ = io.WriteString(input, "b\n")
		wantError(t, producer.Wait(), 1, "line 2", "1 message acknowledged")
	})

	t.Run("names what is missing", func(t *testing.T) {
		p := newTopic(t, c)
		wantError(t, p.produce("a\n", "--partition", "1").Run(), 1, "no partition 1")
		wantError(t, p.command("produce", "--file", "absent.txt").Run(), 1, "absent.txt")
		wantError(t, c.Command(t, "produce", "absent").Run(), 1, "quire topic create absent")
	})
}

func TestClientsGiveUpOnAServerThatHasGone(t *testing.T) {
	t.Parallel()
	p := newTopic(t, newServer(t).Start())
	producer, input := p.stream("--timeout", "2s")
	consumer := p.command("consume", "--timeout", "2s").Start()
	patient := p.command("consume", "--timeout", "0", "--count", "2").Start()
	for _, c := range []*procs.Process{consumer, patient} {
		c.Await("it has read", func() bool { return c.Stdout() == "a\n" })
	}

	p.cluster.Kill()
	_, _ = io.WriteString(input, "b\n")
	wantError(t, producer.Wait(), 1, "line 2", "gave up after 2s", "1 message acknowledged")
	wantError(t, consumer.Wait(), 1, "gave up after 2s")

	p.cluster.Start()
	p.produce("c\n").Output()
	wantText(t, patient.Wait().Stdout, "a\nc\n")
}
