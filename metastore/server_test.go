package metastore_test

import (
	"bytes"
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testcluster/assembly"
	"github.com/quire-mq/quire/internal/testkit"
	"github.com/quire-mq/quire/metastore"
)

// wantLine checks that an error is one line, with the given parts.
func wantLine(t *testing.T, err error, parts ...string) {
	t.Helper()
	if err == nil || strings.Contains(err.Error(), "\n") {
		t.Fatalf("got %v, not an error of one line", err)
	}
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			t.Errorf("%q lacks %q", err, part)
		}
	}
}

type logWatcher struct {
	text string
	seen atomic.Bool
}

func (w *logWatcher) Write(line []byte) (int, error) {
	if bytes.Contains(line, []byte(w.text)) {
		w.seen.Store(true)
	}
	return len(line), nil
}

// startWatchingLog starts a node, and returns a function that waits until the node has logged some text.
func (c *fixture) startWatchingLog(n *testcluster.Node, text string) (await func()) {
	w := &logWatcher{text: text}
	n.Configure = func(cfg *assembly.Config) {
		cfg.Logger = slog.New(slog.NewMultiHandler(cfg.Logger.Handler(), slog.NewTextHandler(w, nil)))
	}
	n.Start()
	return func() { c.Until(fmt.Sprintf("%s logs %q", n.Name, text), w.seen.Load) }
}

func TestBadSettingsAreRefusedInOneLine(t *testing.T) {
	t.Parallel()
	c := start(t, 1)
	running := c.Metastores[0]
	three := map[string]string{"a": "a.test:1", "b": "b.test:1", "c": "c.test:1"}
	for want, cfg := range map[string]metastore.Config{
		"needs a data directory": {},
		"in use":                 {Dir: running.Dir, ID: running.Name},
		"1, 3 or 5 nodes":        {ID: "a", Peers: map[string]string{"a": "a.test:1", "b": "b.test:1"}},
		"needs an id":            {Peers: three},
		"not among its peers":    {ID: "d", Peers: three},
		"is not HOST:PORT":       {ID: "a", Peers: map[string]string{"a": "nowhere"}},
		"the same address":       {ID: "a", Peers: map[string]string{"a": "a.test:1", "b": "a.test:1", "c": "c.test:1"}},
		"use only a-z":           {ID: "a b"},
		"cannot listen":          {Dir: t.TempDir(), Listen: running.Addr()},
	} {
		_, err := metastore.Start(c.ctx, cfg)
		wantLine(t, err, want)
	}
	running.Stop()
	_, err := metastore.Start(c.ctx, metastore.Config{Dir: running.Dir, ID: "b"})
	wantLine(t, err, `belongs to metastore node "meta1", not "b"`)
}

func TestMetricsDescribeTheClusterWhileTheNodeRuns(t *testing.T) {
	t.Parallel()
	c := newFixture(t, 1)
	registry := prometheus.NewPedanticRegistry()
	only := c.Metastores[0]
	only.Configure = func(cfg *assembly.Config) { cfg.Metrics = registry }
	only.Start()
	c.JoinAs(bookie("k1"))
	c.createTopic(3, 1)

	testkit.Check(t, testutil.GatherAndCompare(registry, strings.NewReader(`
# HELP quire_metastore_commands_total Commands proposed through this node, by outcome: ok, or the code of the refusal.
# TYPE quire_metastore_commands_total counter
quire_metastore_commands_total{outcome="ok"} 1
# HELP quire_metastore_unserved_partitions Partitions without a live owner, moving or in recovery. Only on the leader.
# TYPE quire_metastore_unserved_partitions gauge
quire_metastore_unserved_partitions 3
`), "quire_metastore_commands_total", "quire_metastore_unserved_partitions"))
	if problems, err := testutil.GatherAndLint(registry); err != nil || len(problems) > 0 {
		t.Errorf("lint: %v, %v", problems, err)
	}

	only.Stop()
	only.Start()
}
