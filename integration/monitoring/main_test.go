// Package monitoring tests what an operator watches: the metrics and logs of real
// processes, and the rules, dashboard and page that name them.
package monitoring

import (
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/testkit"
)

const (
	kit       = "../../deploy/monitoring/"
	rules     = kit + "alerts.yaml"
	ruleTests = kit + "alerts_test.yaml"
	dashboard = kit + "dashboard.json"
	manual    = "../../docs/reference/metrics.md"
)

// quire is the binary under test, which TestMain sets.
var quire procs.Binary

func TestMain(m *testing.M) {
	testkit.SetParallel(8, 4)
	procs.Main(m, &quire)
}

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	testkit.Check(t, err)
	return string(data)
}

func scrape(t *testing.T, n *procs.Node) string {
	t.Helper()
	status, page := n.Get("/metrics")
	if status != http.StatusOK {
		t.Fatalf("%v: status %d: %s", n.Args, status, page)
	}
	return page
}

// work makes the topic "orders", with a queue, and has a group read what is produced to it. It
// also makes a request that fails, since a series of failures begins with the first.
func work(t *testing.T, c *procs.Cluster) {
	t.Helper()
	const topic = "orders"
	c.Command(t, "topic", "create", topic, "--partitions", "4").Output()
	admin, err := client.New(c.ClientConfig())
	testkit.Check(t, err)
	defer admin.Close()
	_, err = admin.CreateQueue(t.Context(), "emails", client.QueueSettings{Topic: topic})
	testkit.Check(t, err)
	c.Command(t, "bench", topic, "--duration", "300ms", "--rate", "5000").Output()
	c.Command(t, "consume", topic, "--group", "billing", "--until-end").Output()
	if got := c.Command(t, "topic", "describe", "missing").Run(); !strings.Contains(got.Stderr, "does not exist") {
		t.Fatalf("describing a missing topic gave %+v", got)
	}
}
