package cli

import (
	"time"

	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/client"
	parser "github.com/quire-mq/quire/internal/position"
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
	parsed, err := parser.Parse(text, time.Now(), time.Local)
	switch parsed.Kind {
	case parser.Earliest:
		p.Position = client.Earliest()
	case parser.Latest:
		p.Position = client.Latest()
	case parser.AtOffset:
		p.Position = client.AtOffset(parsed.N)
	case parser.BeforeEnd:
		p.Position = client.BeforeEnd(parsed.N)
	case parser.AtTime:
		p.Position = client.AtTime(parsed.Time)
	}
	p.text = text
	return err
}

func (p *position) String() string { return p.text }

func (*position) Type() string { return "POSITION" }
