package e2e

import (
	"io"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/quire-mq/quire/integration/internal/procs"
)

func TestTimeSpentSuspendedCountsTowardsNoTimeout(t *testing.T) {
	t.Parallel()
	const timeout = 4 * time.Second
	limit := "--timeout=" + timeout.String()
	c := quire.NewAllInOne(t).Start()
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
