package report

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

const (
	maxBuckets = 240
	minBucket  = 200 * time.Millisecond
	// The latency axis has this many powers of ten, up from a tenth of a millisecond.
	decades = 6
)

type chart struct {
	Title  string
	Levels []tick
	Lines  []line
}

type line struct{ Name, Colour, Path string }

// charts puts each write where it was sent for its latency, and where it ended for
// the rates. So a stall shows as both a hole and a peak, beneath the fault that made it.
func charts(events []history.Event, length time.Duration) []chart {
	bucket := max(minBucket, length/maxBuckets)
	count := int(length/bucket) + 1
	rates := map[history.Outcome][]float64{
		history.Succeeded: make([]float64, count), history.Failed: make([]float64, count), history.Unknown: make([]float64, count),
	}
	reads, latencies := make([]float64, count), make([][]time.Duration, count)
	for _, e := range events {
		switch {
		case e.Op == history.Write:
			rates[e.Outcome][e.End/bucket] += 1 / bucket.Seconds()
			if e.Outcome == history.Succeeded {
				latencies[e.Start/bucket] = append(latencies[e.Start/bucket], e.End-e.Start)
			}
		case e.Op == history.Read && e.Group != "":
			reads[e.End/bucket] += 1 / bucket.Seconds()
		}
	}
	step := plotWidth * float64(bucket) / float64(length)
	return []chart{
		rateChart("Writes a second", step,
			series{"succeeded", "#0072b2", rates[history.Succeeded]},
			series{"unknown", "#e69f00", rates[history.Unknown]},
			series{"failed", "#cc3311", rates[history.Failed]}),
		latencyChart(step, latencies),
		rateChart("Messages given to groups a second", step, series{"all groups", "#009e73", reads}),
	}
}

type series struct {
	name, colour string
	values       []float64
}

// plot draws a series, given each value's share of the height. NaN breaks the line.
func (s series) plot(step float64, scale func(float64) float64) line {
	var path strings.Builder
	pen := 'M'
	for i, v := range s.values {
		if math.IsNaN(v) {
			pen = 'M'
			continue
		}
		fmt.Fprintf(&path, "%c%.1f %.1f", pen, min(plotWidth, (float64(i)+0.5)*step), plotHeight*(1-min(max(scale(v), 0), 1)))
		pen = 'L'
	}
	return line{s.name, s.colour, path.String()}
}

func rateChart(title string, step float64, all ...series) chart {
	top := 10.0
	for _, s := range all {
		top = max(top, roundUp(slices.Max(s.values)))
	}
	c := chart{Title: title, Levels: []tick{{plotHeight, "0"}, {plotHeight / 2, fmt.Sprint(top / 2)}, {0, fmt.Sprint(top)}}}
	for _, s := range all {
		c.Lines = append(c.Lines, s.plot(step, func(v float64) float64 { return v / top }))
	}
	return c
}

func latencyChart(step float64, latencies [][]time.Duration) chart {
	const floor = 100 * time.Microsecond
	c := chart{Title: "Time to acknowledge, by when sent"}
	for i, level := 0, floor; i <= decades; i, level = i+1, level*10 {
		c.Levels = append(c.Levels, tick{plotHeight * (1 - float64(i)/decades), level.String()})
	}
	median, worst := series{name: "median", colour: "#0072b2"}, series{name: "worst", colour: "#882255"}
	for _, bucket := range latencies {
		middle, last := math.NaN(), math.NaN()
		slices.Sort(bucket)
		if len(bucket) > 0 {
			middle, last = float64(bucket[len(bucket)/2]), float64(bucket[len(bucket)-1])
		}
		median.values, worst.values = append(median.values, middle), append(worst.values, last)
	}
	scale := func(v float64) float64 { return math.Log10(v/float64(floor)) / decades }
	c.Lines = []line{median.plot(step, scale), worst.plot(step, scale)}
	return c
}

// roundUp returns the least of 1, 2 or 5 times a power of ten that is at least v.
func roundUp(v float64) float64 {
	power := math.Pow(10, math.Floor(math.Log10(v)))
	for _, factor := range []float64{1, 2, 5} {
		if factor*power >= v {
			return factor * power
		}
	}
	return 10 * power
}
