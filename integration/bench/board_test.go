package bench

import (
	"bytes"
	"fmt"
	"io"
	"slices"
	"text/tabwriter"

	"github.com/dustin/go-humanize"
)

// board gathers the figures of the whole run.
var board scoreboard

type scoreboard []*series

// A series has a figure for each round. Of a subject's variants, the best counts.
type series struct {
	measure
	subject, variant string
	figures          []float64
}

func (s *series) median() float64 { return slices.Sorted(slices.Values(s.figures))[len(s.figures)/2] }

func (sb *scoreboard) record(m measure, subject string, figure float64) {
	sb.recordVariant(m, subject, "", figure)
}

func (sb *scoreboard) recordVariant(m measure, subject, variant string, figure float64) {
	i := slices.IndexFunc(*sb, func(s *series) bool { return s.measure == m && s.subject == subject && s.variant == variant })
	if i < 0 {
		i = len(*sb)
		for at, s := range *sb {
			if s.measure == m {
				i = at + 1
			}
		}
		*sb = slices.Insert(*sb, i, &series{measure: m, subject: subject, variant: variant})
	}
	(*sb)[i].figures = append((*sb)[i].figures, figure)
}

// best returns a subject's median, or false if it was not measured.
func (sb scoreboard) best(m measure, subject string) (best float64, ok bool) {
	for _, s := range sb {
		if s.measure == m && s.subject == subject && (!ok || s.median() < best == m.lower) {
			best, ok = s.median(), true
		}
	}
	return best, ok
}

// figure rounds to three significant digits.
func figure(value float64) string {
	var rounded float64
	_, _ = fmt.Sscan(fmt.Sprintf("%.3g", value), &rounded)
	return humanize.Commaf(rounded)
}

func (sb scoreboard) print(out io.Writer) {
	if len(sb) == 0 {
		return
	}
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	defer func() { _ = table.Flush() }()
	row := func(format string, args ...any) { _, _ = fmt.Fprintf(table, format+"\n", args...) }
	row("\nMEASURE\tOF\tROUNDS\tMEDIAN\tLEAST\tMOST")
	for _, s := range sb {
		row("%s\t%s %s\t%d\t%s %s\t%s\t%s", s.name, s.subject, s.variant, len(s.figures),
			figure(s.median()), s.unit, figure(slices.Min(s.figures)), figure(slices.Max(s.figures)))
	}
	row("\nMEASURE\tOF\tREACHED\tTARGET\tRESULT")
	for _, t := range targets() {
		reached, ok := sb.best(t.measure, t.subject)
		of, unit := t.subject, " "+t.unit
		if t.other != "" {
			other, measured := sb.best(t.measure, t.other)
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
func (sb scoreboard) chart() []byte {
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
			value, _ := sb.best(m, subject)
			most = max(most, value)
		}
		for _, subject := range subjects {
			value, ok := sb.best(m, subject)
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
