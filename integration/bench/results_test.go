package bench

import (
	"bytes"
	"fmt"
	"io"
	"slices"
	"text/tabwriter"

	"github.com/dustin/go-humanize"
)

// results gathers the figures of the whole run.
var results resultSet

type resultSet []*series

// A series has a figure for each round. Of a subject's variants, the best counts.
type series struct {
	measure
	subject, variant string
	figures          []float64
}

func (s *series) median() float64 { return median(s.figures) }

func (rs *resultSet) record(m measure, subject string, figure float64) {
	rs.recordVariant(m, subject, "", figure)
}

func (rs *resultSet) recordVariant(m measure, subject, variant string, figure float64) {
	i := slices.IndexFunc(*rs, func(s *series) bool { return s.measure == m && s.subject == subject && s.variant == variant })
	if i < 0 {
		i = len(*rs)
		for at, s := range *rs {
			if s.measure == m {
				i = at + 1
			}
		}
		*rs = slices.Insert(*rs, i, &series{measure: m, subject: subject, variant: variant})
	}
	(*rs)[i].figures = append((*rs)[i].figures, figure)
}

// best returns a subject's median, or false if it was not measured.
func (rs resultSet) best(m measure, subject string) (best float64, ok bool) {
	for _, s := range rs {
		if s.measure == m && s.subject == subject && (!ok || s.median() < best == m.lower) {
			best, ok = s.median(), true
		}
	}
	return best, ok
}

// figure rounds to three significant digits.
func figure(value float64) string {
	if value == never {
		return "∞"
	}
	var rounded float64
	_, _ = fmt.Sscan(fmt.Sprintf("%.3g", value), &rounded)
	return humanize.Commaf(rounded)
}

func (rs resultSet) print(out io.Writer) {
	if len(rs) == 0 {
		return
	}
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	defer func() { _ = table.Flush() }()
	row := func(format string, args ...any) { _, _ = fmt.Fprintf(table, format+"\n", args...) }
	row("\nMEASURE\tOF\tROUNDS\tMEDIAN\tLEAST\tMOST")
	for _, s := range rs {
		row("%s\t%s %s\t%d\t%s %s\t%s\t%s", s.name, s.subject, s.variant, len(s.figures),
			figure(s.median()), s.unit, figure(slices.Min(s.figures)), figure(slices.Max(s.figures)))
	}
	row("\nMEASURE\tOF\tREACHED\tTARGET\tRESULT")
	for _, t := range targets() {
		reached, ok := rs.best(t.measure, t.subject)
		of, unit := t.subject, " "+t.unit
		if t.other != "" {
			other, measured := rs.best(t.measure, t.other)
			reached, ok, of, unit = reached/other, ok && measured, t.subject+" / "+t.other, "x"
		}
		result := "met"
		if t.lower && reached > t.bound || !t.lower && reached < t.bound {
			result = "MISSED"
		}
		if ok {
			row("%s\t%s\t%s%s\t%s%s\t%s", t.name, of, figure(reached), unit, figure(t.bound), unit, result)
		}
	}
}

// chart draws the comparison between systems, a panel of bars for each measure.
func (rs resultSet) chart() []byte {
	const width, height, bar, longest = 430, 130, 22, 220
	measures := []measure{acknowledged(kibibyte), acknowledged(100), backlog(kibibyte), backlog(100), endToEndP50, endToEndP99}
	var svg bytes.Buffer
	draw := func(format string, args ...any) { _, _ = fmt.Fprintf(&svg, format+"\n", args...) }
	draw(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13">`, 2*width, len(measures)/2*height)
	draw(`<rect width="100%%" height="100%%" fill="white"/>`)
	for i, m := range measures {
		x, y := i%2*width+10, i/2*height+20
		draw(`<text x="%d" y="%d" font-weight="bold">%s (%s is better)</text>`, x, y, m.name, map[bool]string{true: "less", false: "more"}[m.lower])
		subjects, most := []string{quire, natsSynced, natsUnsynced, ceiling}, 0.0
		for _, subject := range subjects {
			value, _ := rs.best(m, subject)
			most = max(most, value)
		}
		for _, subject := range subjects {
			value, ok := rs.best(m, subject)
			if !ok {
				continue
			}
			y += bar
			length, colour := int(value/most*longest)+1, map[bool]string{true: "#1f6feb", false: "#afb8c1"}[subject == quire]
			draw(`<text x="%d" y="%d">%s</text><rect x="%d" y="%d" width="%d" height="16" fill="%s"/><text x="%d" y="%d">%s %s</text>`,
				x, y, subject, x+110, y-13, length, colour, x+116+length, y, figure(value), m.unit)
		}
	}
	draw(`</svg>`)
	return svg.Bytes()
}

// A measure is something that is measured of several subjects.
type measure struct {
	name, unit string
	// lower says that less is better.
	lower bool
}

func acknowledged(p payloads) measure {
	return measure{"Acknowledged, " + sizeName(int(p)), "/s", false}
}
func backlog(p payloads) measure {
	return measure{"A group reading a backlog, " + sizeName(int(p)), "/s", false}
}

var (
	worked        = measure{"A queue with an ack for each, 1 KiB", "/s", false}
	workedInOrder = measure{"An ordered queue, 1 KiB", "/s", false}
	oneInFlight   = measure{"One in flight, p50", "ms", true}
	endToEndP50   = measure{"End to end at 5,000/s, p50", "ms", true}
	endToEndP99   = measure{"End to end at 5,000/s, p99", "ms", true}
	scattered     = measure{"Acknowledged, each to the next partition", "/s", false}
	creation      = measure{"Creating 10,000 partitions, or 1,000 streams", "s", true}
	idleCores     = measure{"Idle with 10,000 partitions", "cores", true}
	takeover      = measure{"10,000 partitions written to after their broker's death", "s", true}
	coldP99       = measure{"Ack at 5,000/s, p99", "ms", true}
	coldRead      = measure{"A group reading a cold backlog meanwhile", "/s", false}
	memory        = measure{"Most memory of any server", "MiB", true}
	bookieMemory  = measure{"A bookie's memory after a restart", "MiB", true}
	restart       = measure{"A killed bookie's restart", "ms", true}
	seek          = measure{"A cold seek", "ms", true}
)

// The measures of the Scale benchmarks. Their subjects give the sizes.
var (
	failedSends      = measure{"Failed sends", "", true}
	notReadBack      = measure{"Acknowledged messages that were not read back in time", "", true}
	falseDeaths      = measure{"Running nodes taken for dead", "", true}
	elections        = measure{"Elections", "", true}
	idleCluster      = measure{"Processor use of the idle cluster", "cores", true}
	busyPause        = measure{"A busy partition's longest pause", "ms", true}
	idleAnswerP50    = measure{"A write to an idle partition of that broker, p50", "ms", true}
	idleAnswerMost   = measure{"A write to an idle partition of that broker, longest", "ms", true}
	allSettled       = measure{"Until every partition is settled", "s", true}
	brokerRestart    = measure{"Until a restarted broker is ready", "s", true}
	metastoreRestart = measure{"Until a restarted metastore node is ready", "s", true}
	brokerScrape     = measure{"The slowest scrape of a broker", "ms", true}
	metastoreScrape  = measure{"The slowest scrape of a metastore node", "ms", true}
	clusterStatus    = measure{"quire cluster status", "ms", true}
	backupTime       = measure{"A backup", "s", true}
	backupPause      = measure{"The longest pause of a write during a backup", "ms", true}
	groupInBroker    = measure{"Memory for each group, in a broker", "B", true}
	groupInMetastore = measure{"Memory for each group, in a metastore node", "B", true}
	waitersServed    = measure{"Served by one broker", "", false}
	waitingCores     = measure{"Processor use of their broker", "cores", true}
	waitingMemory    = measure{"Peak memory of their broker", "MiB", true}
	allServed        = measure{"Until all are served, rounded up", "s", true}
	joinWrites       = measure{"The metastore's writes to files and sockets while they join", "MiB", true}
	joinPlans        = measure{"Plans that take effect while they join", "", true}
	allJoined        = measure{"Until each has its partitions", "s", true}
)

// The subjects that are conditions, not systems.
const (
	alone           = "alone"
	besideReader    = "beside a cold reader"
	fullLoad        = "full load"
	stalledConsumer = "a stalled consumer"
	stalledBookie   = "a stalled bookie"
)

// A target bounds a subject's figure, or its ratio to that of another.
type target struct {
	measure
	subject, other string
	bound          float64
}

func targets() []target {
	partitions, ledgers, groups := counted(fullPartitions, "partitions"), counted(fullLedgers, "ledgers"), counted(fullGroups, "idle groups")
	killed, restarted := partitions+", broker killed", partitions+", broker restarted"
	return append([]target{
		{acknowledged(kibibyte), quire, ceiling, 0.8},
		{acknowledged(kibibyte), quire, natsSynced, 4},
		{acknowledged(kibibyte), quire, natsUnsynced, 1.5},
		{acknowledged(100), quire, natsSynced, 10},
		{acknowledged(100), quire, natsUnsynced, 4},
		{oneInFlight, quire, ceiling, 1.5},
		{endToEndP50, quire, natsSynced, 0.25},
		{endToEndP99, quire, natsSynced, 0.25},
		{backlog(kibibyte), quire, natsSynced, 3},
		{backlog(100), quire, natsSynced, 8},
		{acknowledged(kibibyte), franz, quire, 0.85},
		{acknowledged(100), franz, quire, 0.85},
		{backlog(kibibyte), franz, quire, 0.85},
		{backlog(100), franz, quire, 0.85},
		{worked, quire, natsSynced, 2},
		{scattered, "1000 partitions", "4 partitions", 0.7},
		{creation, quire, natsUnsynced, 1},
		{idleCores, quire, "", 0.05},
		{takeover, quire, "", 5},
		{coldP99, besideReader, alone, 2},
		{memory, fullLoad, "", 256},
		{memory, stalledConsumer, "", 256},
		{memory, stalledBookie, "", 256},
		{bookieMemory, "10 GB", "1 GB", 1.5},
		{restart, "10 GB", "1 GB", 1.5},
		{seek, "10 GB", "1 GB", 1.5},
		{failedSends, partitions, "", 0},
		{falseDeaths, partitions, "", 0},
		{elections, partitions, "", 0},
		{idleCluster, partitions, "", 0.05},
		{memory, partitions, "", 512},
		{busyPause, killed, "", 2000},
		{idleAnswerMost, killed, "", 2000},
		{allSettled, killed, "", 60},
		{busyPause, restarted, "", 2000},
		{idleAnswerMost, restarted, "", 2000},
		{allSettled, restarted, "", 60},
		{brokerRestart, ledgers, "", 5},
		{metastoreRestart, ledgers, "", 15},
		{brokerScrape, ledgers, "", 200},
		{metastoreScrape, ledgers, "", 200},
		{clusterStatus, ledgers, "", 200},
		{backupPause, ledgers, "", 100},
		{groupInBroker, groups, "", 1000},
		{groupInMetastore, groups, "", 1000},
		{waitersServed, counted(fullWaiters/2, "waiting readers"), "", fullWaiters / 2},
		{waitersServed, counted(fullWaiters/2, "waiting workers"), "", fullWaiters / 2},
		{waitingCores, counted(fullWaiters, "waiting readers and workers"), "", 0.1},
		{memory, counted(fullLargeClients, "clients of 8 MiB messages, then reading"), "", 256},
	}, slices.Concat(queueTargets(), compactionTargets(), transactionTargets())...)
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }
