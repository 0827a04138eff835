//go:build promtool

package monitoring

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/testkit"
)

func promtool(t *testing.T, input string, args ...string) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "promtool", args...)
	cmd.Stdin = strings.NewReader(input)
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Errorf("%v: %v\n%s", cmd.Args, err, out)
	}
}

func TestPromtoolPassesTheRules(t *testing.T) {
	t.Parallel()
	promtool(t, "", "check", "rules", "--lint-fatal", rules)
	promtool(t, "", "test", "rules", ruleTests)
}

func TestPromtoolPassesEachRolesMetrics(t *testing.T) {
	t.Parallel()
	c := quire.NewCluster(t, 1, 3, 1).Secure().Start()
	work(t, c)
	for _, n := range slices.Concat(c.Nodes(), quire.NewAllInOne(t).Start().Nodes()) {
		promtool(t, scrape(t, n), "check", "metrics")
	}
}

// install copies the example configuration as its comment says to, and returns its path.
func install(t *testing.T, c *procs.Cluster) string {
	t.Helper()
	dir := t.TempDir()
	testkit.Check(t, os.CopyFS(dir, os.DirFS(kit)))
	testkit.Check(t, os.Symlink(c.Secrets.Dir, filepath.Join(dir, "tls")))
	var targets []string
	for _, n := range c.Nodes() {
		targets = append(targets, n.HTTP)
	}
	path := filepath.Join(dir, "prometheus.yaml")
	text := regexp.MustCompile(`targets: .*`).ReplaceAllString(read(t, path), "targets: ["+strings.Join(targets, ", ")+"]")
	testkit.Check(t, os.WriteFile(path, []byte(strings.ReplaceAll(text, "15s", "1s")), 0o600))
	return path
}

// query returns how many series an expression gives, or false if it cannot be evaluated.
func query(addr, expr string) (series int, ok bool) {
	response, err := http.PostForm("http://"+addr+"/api/v1/query", url.Values{"query": {expr}})
	if err != nil {
		return 0, false
	}
	defer func() { _ = response.Body.Close() }()
	var answer struct {
		Data struct{ Result []json.RawMessage }
	}
	err = json.NewDecoder(response.Body).Decode(&answer)
	return len(answer.Data.Result), err == nil && response.StatusCode == http.StatusOK
}

func TestPrometheusFillsEveryPanelAndRaisesNoAlert(t *testing.T) {
	t.Parallel()
	c := quire.NewCluster(t, 3, 3, 2).Secure().Start()
	work(t, c)
	config, addr := install(t, c), procs.ReserveAddr(t)
	promtool(t, "", "check", "config", config)
	prometheus := procs.Binary("prometheus").Command(t, "--config.file", config, "--web.listen-address", addr, "--storage.tsdb.path", t.TempDir()).Start()
	await := func(expr string) {
		t.Helper()
		prometheus.Await(expr+" has a value", func() bool {
			series, _ := query(addr, expr)
			return series > 0
		})
	}
	await(fmt.Sprint("sum(up) == ", len(c.Nodes())))

	var board struct {
		Panels []struct {
			Type, Title string
			Targets     []struct{ Expr string }
		}
	}
	testkit.Check(t, json.Unmarshal([]byte(read(t, dashboard)), &board))
	variables := strings.NewReplacer("$job", "quire", "$__rate_interval", "1m")
	for _, panel := range board.Panels {
		if panel.Type != "row" && len(panel.Targets) == 0 {
			t.Errorf("panel %q has no query", panel.Title)
		}
		for _, target := range panel.Targets {
			await(variables.Replace(target.Expr))
		}
	}
	// Pending ones do not count, since the machine's disk may really be full or slow.
	if series, ok := query(addr, `ALERTS{alertstate="firing"}`); !ok || series > 0 {
		t.Errorf("%d alerts fire; evaluated: %v", series, ok)
	}
}
