package cli

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/client"
)

// unknownLag stands for the lag of a partition whose owner did not answer.
const unknownLag = -1

func newGroupDescribe() *cobra.Command {
	cmd := &cobra.Command{Use: "describe GROUP", Short: "Show a group's members, its lag, and why it is not advancing"}
	show := jsonFlag(cmd)
	connectGroup(cmd, func(ctx context.Context, c *connection, args []string) error {
		found, err := c.DescribeGroup(ctx, args[0])
		if err != nil {
			return err
		}
		d := describeGroup(found)
		if err := d.fillStarts(ctx, c); err != nil {
			return err
		}
		return show(d)
	})
	return cmd
}

type groupDescription struct {
	Name        string        `json:"name"`
	Coordinator string        `json:"coordinator"`
	Leader      string        `json:"leader"`
	Members     []groupMember `json:"members"`
	Partitions  []progress    `json:"partitions"`
}

type groupMember struct {
	ID     string   `json:"id"`
	Topics []string `json:"topics"`
}

type progress struct {
	cursor
	HasCursor  bool    `json:"has_cursor"`
	End        int64   `json:"end"`
	Lag        int64   `json:"lag"`
	LagSeconds float64 `json:"lag_seconds"`
	Member     string  `json:"member"`
	Note       string  `json:"note"`
	Skipped    int64   `json:"skipped"`
	Subscribed bool    `json:"subscribed"`
}

func describeGroup(g client.GroupDescription) groupDescription {
	d := groupDescription{g.Name, g.Coordinator, g.Leader, make([]groupMember, len(g.Members)), make([]progress, len(g.Partitions))}
	for i, m := range g.Members {
		d.Members[i] = groupMember{m.ID, orEmpty(m.Topics)}
	}
	for i, p := range g.Partitions {
		d.Partitions[i] = progress{
			cursor: cursor{p.Topic, p.Partition, p.Committed}, HasCursor: p.Committed != client.NoOffset,
			End: p.End, Lag: p.Lag, LagSeconds: float64(p.LagTime.Milliseconds()) / 1000, Member: p.Member, Note: p.Note,
			Skipped: p.Skipped, Subscribed: p.Subscribed,
		}
		if p.Lag < 0 {
			d.Partitions[i].Lag, d.Partitions[i].LagSeconds = unknownLag, unknownLag
		}
	}
	return d
}

// fillStarts gives a partition without a cursor its earliest offset, which is
// where its lag is counted from, so that a script can do sums with every row.
func (d groupDescription) fillStarts(ctx context.Context, c *connection) error {
	starts := make(map[string]map[int]int64)
	for i, p := range d.Partitions {
		if p.HasCursor {
			continue
		}
		if starts[p.Topic] == nil {
			topic, err := c.DescribeTopic(ctx, p.Topic)
			if err != nil {
				return err
			}
			starts[p.Topic] = make(map[int]int64)
			for _, part := range topic.Partitions {
				starts[p.Topic][part.ID] = part.Start
			}
		}
		start, listed := starts[p.Topic][p.Partition]
		if !listed {
			start = p.End // It was removed, and has been emptied.
		}
		d.Partitions[i].Committed = start
	}
	return nil
}

func (d groupDescription) text(p *page) {
	held, lag := make(map[string]int), int64(0)
	for _, part := range d.Partitions {
		held[part.Member]++
		if part.Subscribed {
			lag += max(part.Lag, 0)
		}
	}
	p.linef("group %s: %s, %s behind, coordinator %s", d.Name, counted(len(d.Members), "member"), counted(lag, "message"), cmp.Or(d.Coordinator, "none"))
	p.linef("")
	if len(d.Members) > 0 {
		p.row("MEMBER", "PARTITIONS", "TOPICS")
		for _, m := range d.Members {
			p.row(m.ID, held[m.ID], strings.Join(m.Topics, ","))
		}
		p.linef("")
	}
	p.row("TOPIC", "PARTITION", "MEMBER", "COMMITTED", "END", "LAG", "LAG-TIME", "NOTE")
	for _, part := range d.Partitions {
		var committed, lag, age string
		if part.HasCursor {
			committed = fmt.Sprint(part.Committed)
		}
		if part.Lag != unknownLag {
			lag, age = fmt.Sprint(part.Lag), time.Duration(part.LagSeconds*float64(time.Second)).Round(100*time.Millisecond).String()
		}
		p.row(part.Topic, part.Partition, part.Member, committed, part.End, lag, age, part.Note)
	}
}
