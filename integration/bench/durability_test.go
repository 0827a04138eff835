package bench

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"text/tabwriter"
)

// A durabilityChoice is a topic's settings, and what each round has measured of them.
type durabilityChoice struct {
	flags               string
	rate, latency, disk []float64
}

// benchOutput is what quire bench prints.
type benchOutput struct {
	Messages float64 `json:"messages"`
	Rate     float64 `json:"produce_per_second"`
	Latency  float64 `json:"ack_p50_ms"`
}

// BenchmarkDurability measures what each choice of replicas and durability costs. The choices take turns.
func BenchmarkDurability(b *testing.B) {
	c := startQuire(b)
	choices := []*durabilityChoice{
		{flags: "--replicas 3 --durability synced"},
		{flags: "--replicas 3 --durability buffered"},
		{flags: "--replicas 1 --durability synced"},
		{flags: "--replicas 1 --durability buffered"},
	}
	for range *roundsFlag {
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

func (ch *durabilityChoice) measure(b *testing.B, c *quireCluster) {
	b.Helper()
	bench := func(flags ...string) (f benchOutput) {
		out := c.Command(b, append([]string{"bench", "cost", "--json", "--size", strconv.Itoa(int(kibibyte))}, flags...)...).Output()
		if err := json.Unmarshal([]byte(out), &f); err != nil {
			b.Fatal(err)
		}
		return f
	}
	c.Command(b, strings.Fields("topic create cost --partitions 4 "+ch.flags)...).Output()
	ch.latency = append(ch.latency, bench("--in-flight", "1", "--duration", "2s").Latency)
	before := c.writtenBytes()
	full := bench("--duration", "8s")
	ch.rate, ch.disk = append(ch.rate, full.Rate), append(ch.disk, (c.writtenBytes()-before)/full.Messages)

	c.Command(b, "topic", "delete", "cost", "--yes").Output()
	c.awaitSpaceFreed()
}

// writtenBytes returns how many bytes the bookies have put in their journals.
func (c *quireCluster) writtenBytes() (bytes float64) {
	for _, n := range c.Bookies {
		bytes += n.Metric("quire_bookie_written_bytes_total") + n.Metric("quire_bookie_unsynced_bytes")
	}
	return bytes
}
