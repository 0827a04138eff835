package metastore

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/control"
)

// metrics is a prometheus.Collector. Its gauges are worked out when it is
// scraped, so they cost nothing otherwise.
type metrics struct {
	server     *Server
	registerer prometheus.Registerer
	disk       disk.FS

	commands *prometheus.CounterVec
	latency  prometheus.Histogram
	control  *control.Metrics

	leader, hasLeader, term, index, version *prometheus.Desc
	topics, partitions, ledgers, tombstones *prometheus.Desc
	healthy, nodes, unserved, short         *prometheus.Desc
	draining, copying, waiting, gaps        *prometheus.Desc
	committed, voters, free                 *prometheus.Desc
	wrongClocks                             *prometheus.Desc
	groups, members, unreadable             *prometheus.Desc
}

func registerMetrics(registerer prometheus.Registerer, server *Server, fsys disk.FS) (*metrics, error) {
	const prefix = "quire_metastore_"
	gauge := func(name, help string, labels ...string) *prometheus.Desc {
		return prometheus.NewDesc(prefix+name, help, labels, nil)
	}
	m := &metrics{
		server:     server,
		registerer: registerer,
		disk:       fsys,
		control:    control.NewMetrics(prefix),
		commands: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: prefix + "commands_total",
			Help: "Commands proposed through this node, by outcome: ok, or the code of the refusal.",
		}, []string{"outcome"}),
		latency: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name:    prefix + "propose_duration_seconds",
			Help:    "Time to commit and apply a batch of commands.",
			Buckets: prometheus.ExponentialBuckets(0.0005, 2, 14),
		}),
		leader:     gauge("is_leader", "1 if this node is the leader."),
		hasLeader:  gauge("has_leader", "1 if this node knows of a leader."),
		term:       gauge("raft_term", "The Raft term, which grows with each election."),
		index:      gauge("raft_last_index", "The index of the last entry in this node's Raft log."),
		committed:  gauge("raft_commit_index", "The index of the last entry that this node knows a quorum to have."),
		voters:     gauge("raft_voters", "The nodes that have a vote, as this node's log has it."),
		free:       gauge("disk_free_bytes", "Bytes that the data directory's disk can still take."),
		version:    gauge("metadata_version", "The version of this node's copy of the metadata."),
		topics:     gauge("topics", "Topics in the metadata."),
		partitions: gauge("partitions", "Partitions in the metadata."),
		groups:     gauge("groups", "Groups in the metadata."),
		members:    gauge("group_members", "Members of all groups."),
		ledgers:    gauge("ledgers", "Ledgers in the metadata."),
		tombstones: gauge("tombstones", "Copies of ledgers that bookies have yet to delete."),
		healthy:    gauge("cluster_healthy", "1 if the cluster could lose one more node. Only on the leader."),
		nodes:      gauge("nodes", "The cluster's nodes. Only on the leader.", "role", "live"),
		unserved:   gauge("unserved_partitions", "Partitions without a live owner, moving or in recovery. Only on the leader."),
		short:      gauge("under_replicated_ledgers", "Ledgers short of replicas on live bookies. Only on the leader."),
		unreadable: gauge("unreadable_ledgers", "Ledgers of which no live bookie has a copy. Only on the leader."),
		draining:   gauge("draining_nodes", "Nodes that an operator is emptying. Only on the leader."),
		copying:    gauge("repairs_running", "Copies of ledgers that are being made whole. Only on the leader."),
		waiting:    gauge("repairs_waiting", "Copies that have a target, and wait to be made or tried again. Only on the leader."),
		gaps:       gauge("gaps", "Ranges of retained offsets in which messages have been lost, or may have."),

		wrongClocks: gauge("wrong_clocks", "Live nodes whose clocks are off from the cluster time. Only on the leader."),
	}
	if registerer != nil {
		if err := registerer.Register(m); err != nil {
			return nil, fmt.Errorf("cannot register the metastore's metrics: %w", err)
		}
	}
	return m, nil
}

func (m *metrics) unregister() {
	if m.registerer != nil {
		m.registerer.Unregister(m)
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
	m.commands.Describe(out)
	m.latency.Describe(out)
	m.control.Describe(out)
	for _, desc := range []*prometheus.Desc{
		m.leader, m.hasLeader, m.term, m.index, m.version, m.topics, m.partitions, m.ledgers, m.tombstones,
		m.healthy, m.nodes, m.unserved, m.short, m.draining, m.copying, m.waiting, m.gaps,
		m.committed, m.voters, m.free, m.groups, m.members, m.unreadable, m.wrongClocks,
	} {
		out <- desc
	}
}

func (m *metrics) Collect(out chan<- prometheus.Metric) {
	m.commands.Collect(out)
	m.latency.Collect(out)
	m.control.Collect(out)

	raft, controller := m.server.raft, m.server.controller.Load()
	term, index := raft.Term(), raft.LastIndex()
	gauges := map[*prometheus.Desc]float64{
		m.leader: truth(controller != nil), m.hasLeader: truth(raft.Leader() != ""),
		m.term: float64(term), m.index: float64(index), m.committed: float64(raft.Committed()),
		m.partitions: 0, m.ledgers: 0, m.tombstones: 0, m.gaps: 0, m.voters: 0, m.groups: 0, m.members: 0,
	}
	for _, member := range raft.Members() {
		gauges[m.voters] += truth(member.Voter)
	}
	if free, err := m.disk.Free(m.server.dir.Path); err == nil {
		gauges[m.free] = float64(free)
	}
	raft.Read(func(s *meta.State) {
		topics := s.Topics()
		gauges[m.version], gauges[m.topics] = float64(s.Version()), float64(len(topics))
		for _, t := range topics {
			gauges[m.partitions] += float64(t.Partitions)
		}
		for p := range s.Partitions() {
			gauges[m.gaps] += float64(len(meta.Gaps(p, s.Chain(meta.KeyOf(p)))))
		}
		for _, g := range s.Groups() {
			gauges[m.groups]++
			gauges[m.members] += float64(len(g.Members))
		}
		for range s.Ledgers() {
			gauges[m.ledgers]++
		}
		for _, bookie := range s.Nodes(metaapi.Role_BOOKIE) {
			for range s.Tombstones(bookie.ID) {
				gauges[m.tombstones]++
			}
		}
	})
	if controller != nil {
		report := controller.Report()
		gauges[m.healthy] = truth(len(report.Problems) == 0)
		gauges[m.unserved], gauges[m.short] = float64(report.Unserved), float64(report.UnderReplicated)
		gauges[m.unreadable], gauges[m.wrongClocks] = float64(report.Unreadable), float64(report.WrongClocks)
		gauges[m.copying], gauges[m.waiting] = float64(report.Copying), float64(report.Waiting)
		for _, n := range report.Nodes {
			gauges[m.draining] += truth(n.Node.Draining)
		}
		m.collectNodes(out, report)
	}
	for desc, value := range gauges {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value)
	}
}

func (m *metrics) collectNodes(out chan<- prometheus.Metric, report *control.Report) {
	for role := metaapi.Role_BROKER; role <= metaapi.Role_METASTORE; role++ {
		for _, live := range []bool{true, false} {
			var count float64
			for _, n := range report.Nodes {
				count += truth(n.Node.Role == role && n.Node.Live == live)
			}
			out <- prometheus.MustNewConstMetric(m.nodes, prometheus.GaugeValue, count, strings.ToLower(role.String()), strconv.FormatBool(live))
		}
	}
}

func truth(b bool) float64 {
	if b {
		return 1
	}
	return 0
}
