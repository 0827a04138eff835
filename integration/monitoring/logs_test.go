package monitoring

import (
	"encoding/json"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/quire-mq/quire/integration/internal/procs"
)

// logOf returns a node's log, once it has said that it is ready.
func logOf(t *testing.T, n *procs.Node) string {
	t.Helper()
	n.Await("it logs that it is ready", func() bool { return strings.Contains(n.Stderr(), `"msg":"ready"`) })
	log := n.Stderr()
	for line := range strings.Lines(log) {
		var record struct {
			Time       time.Time
			Level, Msg string
		}
		if err := json.Unmarshal([]byte(line), &record); err != nil || record.Time.IsZero() || record.Level == "" || record.Msg == "" {
			t.Errorf("%q is not a record: %v", line, err)
		}
	}
	return log
}

func TestAllInOneServerLogsNothingButJSONWhenAsked(t *testing.T) {
	t.Parallel()
	n := quire.NewAllInOne(t, "--log-format", "json").Start().Brokers[0]
	logOf(t, n)
	n.Signal(syscall.SIGTERM)
	n.Wait()
	logOf(t, n)
}

func TestHealthyClusterLogsNothingOnceItHasStarted(t *testing.T) {
	t.Parallel()
	c := quire.NewCluster(t, 3, 3, 2).Secure()
	for _, n := range c.Nodes() {
		n.Args = append(n.Args, "--log-format", "json")
	}
	for _, n := range c.Brokers {
		n.Args = append(n.Args, "--ledger-size", "64KiB")
	}
	c.Start()
	started := make(map[*procs.Node]string)
	for _, n := range c.Nodes() {
		started[n] = logOf(t, n)
	}

	work(t, c, "orders")
	rolled := regexp.MustCompile(`(?m)^quire_broker_rolls_total [1-9]`)
	for _, n := range c.Brokers {
		n.Await("it has rolled", func() bool { return rolled.MatchString(scrape(t, n)) })
	}
	c.Command(t, "topic", "resize", "orders", "--partitions", "6").Output()
	c.Command(t, "consume", "orders", "--group", "audit", "--until-end").Output()
	c.Command(t, "topic", "delete", "orders", "--yes").Output()
	for _, n := range c.Bookies {
		n.Await("it has dropped the topic", func() bool { return strings.Contains(scrape(t, n), "\nquire_bookie_ledgers 0\n") })
	}

	for n, before := range started {
		if since := strings.TrimPrefix(n.Stderr(), before); since != "" {
			t.Errorf("%v logged:\n%s", n.Args[:2], since)
		}
	}
}
