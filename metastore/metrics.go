package metastore

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/control"
	"github.com/quire-mq/quire/metastore/internal/repair"
)

const metricsPrefix = "quire_metastore_"

// gaugeHelp describes the gauges that have no labels, by name.
var gaugeHelp = map[string]string{
	"is_leader":         "1 if this node is the leader.",
	"has_leader":        "1 if this node knows of a leader.",
	"raft_term":         "The Raft term, which grows with each election.",
	"raft_last_index":   "The index of the last entry in this node's Raft log.",
	"raft_commit_index": "The index of the last entry that this node knows a quorum to have.",
	"raft_voters":       "The nodes that have a vote, as this node's log has it.",
	"disk_free_bytes":   "Bytes that the data directory's disk can still take.",

	"metadata_version":  "The version of this node's copy of the metadata.",
	"topics":            "Topics in the metadata.",
	"partitions":        "Partitions in the metadata.",
	"groups":            "Groups in the metadata.",
	"group_members":     "Members of all groups.",
	"open_transactions": "Transactions that have begun and not ended.",
	"cursors":           "Cursors of all groups and queues.",
	"ledgers":           "Ledgers in the metadata.",
	"tombstones":        "Copies of ledgers that bookies have yet to delete.",
	"gaps":              "Ranges of retained offsets in which messages have been lost, or may have.",

	"cluster_healthy":          "1 if the cluster could lose one more node. Only on the leader.",
	"unserved_partitions":      "Partitions without a live owner, moving or in recovery. Only on the leader.",
	"under_replicated_ledgers": "Ledgers short of replicas on live bookies. Only on the leader.",
	"unreadable_ledgers":       "Ledgers of which no live bookie has a copy. Only on the leader.",
	"draining_nodes":           "Nodes that an operator is emptying. Only on the leader.",
	"repairs_running":          "Copies of ledgers that are being made whole. Only on the leader.",
	"repairs_waiting":          "Copies that have a target, and wait to be made or tried again. Only on the leader.",
	"wrong_clocks":             "Live nodes whose clocks are off from the cluster time. Only on the leader.",
}

// metrics is a prometheus.Collector. Its gauges are worked out when it is scraped, so they cost nothing otherwise.
type metrics struct {
	server   *Server
	commands *prometheus.CounterVec
	latency  prometheus.Histogram
	control  control.Metrics
	// counted holds the metrics above, which keep their own values.
	counted []prometheus.Collector

	gauges map[string]*prometheus.Desc
	nodes  *prometheus.Desc
}

func registerMetrics(server *Server) (*metrics, error) {
	m := &metrics{
		server: server,
		commands: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: metricsPrefix + "commands_total",
			Help: "Commands proposed through this node, by outcome: ok, or the code of the refusal.",
		}, []string{"outcome"}),
		latency: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name:    metricsPrefix + "propose_duration_seconds",
			Help:    "Time to commit and apply a batch of commands.",
			Buckets: prometheus.ExponentialBuckets(0.0005, 2, 14),
		}),
		gauges: make(map[string]*prometheus.Desc),
		nodes: prometheus.NewDesc(metricsPrefix+"nodes", "The cluster's nodes. Only on the leader.",
			[]string{"role", "live"}, nil),
	}
	for name, help := range gaugeHelp {
		m.gauges[name] = prometheus.NewDesc(metricsPrefix+name, help, nil, nil)
	}
	m.counted = []prometheus.Collector{m.commands, m.latency}
	counter := func(name, help string) prometheus.Counter {
		c := prometheus.NewCounter(prometheus.CounterOpts{Name: metricsPrefix + name, Help: help})
		m.counted = append(m.counted, c)
		return c
	}
	m.control = control.Metrics{
		Deaths: counter("node_failures_total",
			"Times that a node was taken for dead, and had not said that it was leaving."),
		Moves:     counter("partition_moves_total", "Moves that the controller has begun, to balance or drain brokers."),
		Overruled: counter("overruled_owners_total", "Partitions taken from owners that did not hand over in time."),
		Repair: repair.Metrics{
			Copied:      counter("repaired_copies_total", "Copies of ledgers made whole, by repair, draining or rebalancing."),
			CopiedBytes: counter("repaired_bytes_total", "The size of the copies made whole."),
			Failures:    counter("repair_failures_total", "Attempts to make a copy whole that failed."),
			Dropped:     counter("dropped_copies_total", "Copies of ledgers dropped as surplus."),
			Damaged:     counter("damaged_copies_total", "Reports of damage that were acted on."),
			Lost:        counter("lost_entries_total", "Entries that repair found every copy to lack."),
		},
	}
	if registerer := server.cfg.Metrics; registerer != nil {
		if err := registerer.Register(m); err != nil {
			return nil, fmt.Errorf("cannot register the metastore's metrics: %w", err)
		}
	}
	return m, nil
}

func (m *metrics) unregister() {
	if registerer := m.server.cfg.Metrics; registerer != nil {
		registerer.Unregister(m)
	}
}

func (m *metrics) proposed(outcomes *metaapi.Outcomes, took time.Duration) {
	m.latency.Observe(took.Seconds())
	for _, o := range outcomes.Outcomes {
		outcome := "ok"
		if o.Refusal != nil {
			outcome = strings.ToLower(o.Refusal.Code.String())
		}
		m.commands.WithLabelValues(outcome).Inc()
	}
}

func (m *metrics) Describe(out chan<- *prometheus.Desc) {
	for _, c := range m.counted {
		c.Describe(out)
	}
	for _, desc := range m.gauges {
		out <- desc
	}
	out <- m.nodes
}

func (m *metrics) Collect(out chan<- prometheus.Metric) {
	for _, c := range m.counted {
		c.Collect(out)
	}
	s, controller := m.server, m.server.controller.Load()
	values := map[string]int64{
		"is_leader": boolValue(controller != nil), "has_leader": boolValue(s.raft.Leader() != ""),
		"raft_term": int64(s.raft.Term()), "raft_last_index": int64(s.raft.LastIndex()),
		"raft_commit_index": int64(s.raft.Committed()), "raft_voters": 0,
	}
	for _, member := range s.raft.Members() {
		values["raft_voters"] += boolValue(member.Voter)
	}
	if free, err := s.cfg.Env.FS.Free(s.dir.Path); err == nil {
		values["disk_free_bytes"] = free
	}
	s.raft.Read(func(state *meta.State) { countRecords(state, values) })
	if controller != nil {
		m.collectReport(out, controller.Report(), values)
	}
	for name, value := range values {
		out <- prometheus.MustNewConstMetric(m.gauges[name], prometheus.GaugeValue, float64(value))
	}
}

func countRecords(s *meta.State, values map[string]int64) {
	t := s.Totals()
	values["metadata_version"] = s.Version()
	for name, count := range map[string]int{
		"topics": t.Topics, "partitions": t.Writable, "ledgers": t.Ledgers, "tombstones": t.Tombstones, "gaps": t.Gaps,
		"groups": t.Groups, "group_members": t.Members, "cursors": t.Cursors, "open_transactions": t.OpenTransactions,
	} {
		values[name] = int64(count)
	}
}

// collectReport sends the counts of nodes, and adds the leader's other gauges to values.
func (m *metrics) collectReport(out chan<- prometheus.Metric, report *control.Report, values map[string]int64) {
	values["cluster_healthy"] = boolValue(len(report.Problems) == 0)
	values["unserved_partitions"], values["wrong_clocks"] = int64(report.Unserved), int64(report.WrongClocks)
	values["under_replicated_ledgers"], values["unreadable_ledgers"] = report.UnderReplicated, int64(report.Unreadable)
	values["repairs_running"], values["repairs_waiting"] = int64(report.Copying), int64(report.Waiting)
	for _, n := range report.Nodes {
		values["draining_nodes"] += boolValue(n.Node.Draining)
	}
	for role := metaapi.Role_BROKER; role <= metaapi.Role_METASTORE; role++ {
		for _, live := range []bool{true, false} {
			var count int64
			for _, n := range report.Nodes {
				count += boolValue(n.Node.Role == role && n.Node.Live == live)
			}
			out <- prometheus.MustNewConstMetric(m.nodes, prometheus.GaugeValue, float64(count),
				strings.ToLower(role.String()), strconv.FormatBool(live))
		}
	}
}

func boolValue(b bool) int64 {
	if b {
		return 1
	}
	return 0
}
