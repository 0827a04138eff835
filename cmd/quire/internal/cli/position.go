package cli

import (
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/cmd/quire/internal/units"
)

// A position is a flag that names a place in each partition.
type position struct {
	client.Position
	text string
}

// positionFlag defines a position, with its completions.
func positionFlag(cmd *cobra.Command, p *position, name, usage string) {
	cmd.Flags().Var(p, name, usage+": earliest, latest, an offset, -N for the last N, or a time")
	_ = cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions([]string{"earliest", "latest"}, cobra.ShellCompDirectiveNoFileComp))
}

func (p *position) Set(text string) error {
	p.text = text
	n, err := strconv.ParseUint(strings.TrimPrefix(text, "-"), 10, 63)
	switch {
	case strings.EqualFold(text, "earliest"):
		p.Position = client.Earliest()
	case strings.EqualFold(text, "latest"):
		p.Position = client.Latest()
	case err == nil && text[0] == '-':
		p.Position = client.BeforeEnd(int64(n))
	case err == nil:
		p.Position = client.AtOffset(int64(n))
	default:
		t, ok := parseTime(text, time.Now())
		if !ok {
			return errors.New("want earliest, latest, an offset, -N, a time such as 2026-03-01T09:00:00Z, or an age such as 15m")
		}
		p.Position = client.AtTime(t)
	}
	return nil
}

func (p *position) String() string { return p.text }

func (*position) Type() string { return "POSITION" }

// parseTime reads an age, or RFC 3339 and its everyday shortenings. A time with
// no zone is in that of now.
func parseTime(text string, now time.Time) (time.Time, bool) {
	if age := new(units.Duration); age.Set(strings.TrimPrefix(text, "-")) == nil {
		return now.Add(-time.Duration(*age)), true
	}
	text = strings.Replace(strings.ToUpper(text), " ", "T", 1)
	for _, clock := range []string{"T15:04:05", "T15:04", ""} {
		for _, zone := range []string{"Z07:00", "Z0700", ""} {
			if t, err := time.ParseInLocation(time.DateOnly+clock+zone, text, now.Location()); err == nil {
				return t, true
			}
		}
	}
	return time.Time{}, false
}
