// Package durability measures, on real processes, what each choice of replicas and
// durability costs. The choices take turns, so that they share the machine's moods.
package durability

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"text/tabwriter"

	"github.com/quire-mq/quire/integration/internal/procs"
)

const messageSize = 1024

// A choice is a topic's settings, and what each round has measured of them.
type choice struct {
	flags               string
	rate, latency, disk []float64
}

// figures is what quire bench prints.
type figures struct {
	Messages float64 `json:"messages"`
	Rate     float64 `json:"produce_per_second"`
	Latency  float64 `json:"ack_p50_ms"`
}

func BenchmarkCost(b *testing.B) {
	quire, err := procs.Build(b.TempDir())
	if err != nil {
		b.Fatal(err)
	}
	c := quire.NewCluster(b, 3, 3, 2)
	for _, n := range c.Bookies {
		n.Args = append(n.Args, "--segment-size", "64MiB") // the default, which tests lower
	}
	c.Start()
	choices := []*choice{
		{flags: "--replicas 3 --durability synced"},
		{flags: "--replicas 3 --durability buffered"},
		{flags: "--replicas 1 --durability synced"},
		{flags: "--replicas 1 --durability buffered"},
	}
	for b.Loop() {
		for _, choice := range choices {
			choice.measure(b, c)
		}
	}
	b.ReportMetric(0, "ns/op")

	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "\nTOPIC\tACKED/S\tLEAST\tMOST\tTO DEFAULT\tONE IN FLIGHT\tDISK/MESSAGE")
	for _, choice := range choices {
		_, _ = fmt.Fprintf(table, "%s\t%.0f\t%.0f\t%.0f\t%.2fx\t%.2f ms\t%.0f B\n",
			choice.flags, median(choice.rate), slices.Min(choice.rate), slices.Max(choice.rate),
			median(choice.rate)/median(choices[0].rate), median(choice.latency), median(choice.disk))
	}
	_ = table.Flush()
}

func (ch *choice) measure(b *testing.B, c *procs.Cluster) {
	b.Helper()
	bench := func(flags ...string) (f figures) {
		out := c.Command(b, append([]string{"bench", "cost", "--json", "--size", strconv.Itoa(messageSize)}, flags...)...).Output()
		if err := json.Unmarshal([]byte(out), &f); err != nil {
			b.Fatal(err)
		}
		return f
	}
	c.Command(b, strings.Fields("topic create cost --partitions 4 "+ch.flags)...).Output()
	ch.latency = append(ch.latency, bench("--in-flight", "1", "--duration", "2s").Latency)
	before := written(b, c)
	full := bench("--duration", "8s")
	ch.rate, ch.disk = append(ch.rate, full.Rate), append(ch.disk, (written(b, c)-before)/full.Messages)

	c.Command(b, "topic", "delete", "cost", "--yes").Output()
	for _, n := range c.Bookies {
		n.Await("it has freed the topic's space", func() bool { return metric(b, n, "ledgers") == 0 && metric(b, n, "segments") <= 3 })
	}
}

// written returns how many bytes the bookies have put in their journals.
func written(b *testing.B, c *procs.Cluster) (bytes float64) {
	b.Helper()
	for _, n := range c.Bookies {
		bytes += metric(b, n, "written_bytes_total") + metric(b, n, "unsynced_bytes")
	}
	return bytes
}

func metric(b *testing.B, bookie *procs.Node, name string) float64 {
	b.Helper()
	_, page := bookie.Get("/metrics")
	_, rest, _ := strings.Cut(page, "\nquire_bookie_"+name+" ")
	text, _, _ := strings.Cut(rest, "\n")
	value, err := strconv.ParseFloat(text, 64)
	if err != nil {
		b.Fatalf("metric %s: %v", name, err)
	}
	return value
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }
