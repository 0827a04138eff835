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

// loggedSince requires a node's log to be all records, and returns those made after a time.
func loggedSince(t *testing.T, n *procs.Node, since time.Time) (lines []string) {
	t.Helper()
	for line := range strings.Lines(n.Stderr()) {
		var record struct {
			Time       time.Time
			Level, Msg string
		}
		if err := json.Unmarshal([]byte(line), &record); err != nil || record.Time.IsZero() || record.Level == "" || record.Msg == "" {
			t.Errorf("%q is not a record: %v", line, err)
		}
		if record.Time.After(since) {
			lines = append(lines, line)
		}
	}
	return lines
}

// awaitStartUp waits for all that starting in the worst order gives a node to say.
func awaitStartUp(t *testing.T, c *procs.Cluster) {
	t.Helper()
	for _, n := range c.Nodes() {
		n.Await("it logs that it is ready", func() bool { return strings.Contains(n.Stderr(), `"msg":"ready"`) })
	}
	for _, n := range c.Brokers {
		// A broker learns the admin token when it is first used, if not before.
		c.Command(t, "topic", "list", "--brokers", n.Addr).Output()
		n.Await("it logs the end of any wait", func() bool {
			log := n.Stderr()
			return !strings.Contains(log, "partitions_still_served") || strings.Contains(log, "reached the metastore")
		})
	}
}

func TestAllInOneServerLogsNothingButJSONWhenAsked(t *testing.T) {
	t.Parallel()
	c := quire.NewAllInOne(t, "--log-format", "json").Start()
	awaitStartUp(t, c)
	n := c.Brokers[0]
	n.Signal(syscall.SIGTERM)
	n.Wait()
	loggedSince(t, n, time.Time{})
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
	awaitStartUp(t, c.Start())
	started := time.Now()

	work(t, c)
	rolled := regexp.MustCompile(`(?m)^quire_broker_rolls_total [1-9]`)
	for _, n := range c.Brokers {
		n.Await("it has rolled", func() bool { return rolled.MatchString(scrape(t, n)) })
	}
	c.Command(t, "topic", "resize", "orders", "--partitions", "6").Output()
	c.Command(t, "consume", "orders", "--group", "audit", "--until-end").Output()
	c.Command(t, "topic", "delete", "orders", "--yes").Output()
	c.Command(t, "topic", "delete", "emails.dead", "--yes").Output()
	for _, n := range c.Bookies {
		n.Await("it has dropped the topic", func() bool { return strings.Contains(scrape(t, n), "\nquire_bookie_ledgers 0\n") })
	}

	for _, n := range c.Nodes() {
		if lines := loggedSince(t, n, started); len(lines) > 0 {
			t.Errorf("%v logged:\n%s", n.Args[:2], strings.Join(lines, ""))
		}
	}
}
