// Package report draws a trial as one HTML page that needs no other file: the
// verdict, and throughput and latency over the timeline of faults.
package report

import (
	"cmp"
	_ "embed" // For the page's template.
	"fmt"
	"html/template"
	"io"
	"slices"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

//go:embed page.html
var pageTemplate string

// The drawing's measures, in pixels. The template leaves margins around them.
const (
	plotWidth  = 960
	plotHeight = 150
	laneHeight = 18
)

// A Page is what to report.
type Page struct {
	Summary    string
	Violations []string
	Notes      []string
	Command    string
	Events     []history.Event
}

// A bar is a fault on the timeline.
type bar struct {
	history.Event
	X, Y, Width float64
}

type tick struct {
	At    float64
	Label string
}

type drawing struct {
	Page
	Width, Height, LanesHeight float64
	// Healed is where the faults end, if they do.
	Healed       float64
	Bars         []bar
	Lanes, Times []tick
	Charts       []chart
}

// Render writes the page.
func (p Page) Render(w io.Writer) error {
	t, err := template.New("page").Parse(pageTemplate)
	if err != nil {
		return err
	}
	return t.Execute(w, p.draw())
}

func (p Page) draw() drawing {
	length := time.Second
	if len(p.Events) > 0 {
		length = max(length, p.Events[len(p.Events)-1].End)
	}
	x := func(t time.Duration) float64 { return float64(10*plotWidth*t/length) / 10 }
	d := drawing{Page: p, Width: plotWidth, Height: plotHeight, Charts: charts(p.Events, length)}
	for _, e := range p.Events {
		switch e.Op {
		case history.Healed:
			d.Healed = x(e.End)
		case history.Fault:
			d.Bars = append(d.Bars, bar{Event: e, X: x(e.Start), Width: max(x(e.End-e.Start), 2)})
		}
	}
	slices.SortFunc(d.Bars, func(a, b bar) int { return cmp.Compare(a.Start, b.Start) })
	for i, b := range d.Bars {
		lane := slices.IndexFunc(d.Lanes, func(t tick) bool { return t.Label == b.Actor })
		if lane < 0 {
			lane = len(d.Lanes)
			d.Lanes = append(d.Lanes, tick{float64(lane * laneHeight), b.Actor})
		}
		d.Bars[i].Y = d.Lanes[lane].At
	}
	d.LanesHeight = float64(len(d.Lanes) * laneHeight)
	step := time.Duration(roundUp(length.Seconds()/12) * float64(time.Second))
	for t := time.Duration(0); t <= length; t += step {
		d.Times = append(d.Times, tick{x(t), fmt.Sprintf("%gs", t.Seconds())})
	}
	return d
}
