package console

import (
	"cmp"
	"context"
	"net/http"
	"slices"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/xslices"
)

const (
	// groupsBudget is how many partitions are measured for one page of groups. It is
	// less than for topics, since the age of a lag is read from a bookie.
	groupsBudget = 2000
	// namedTopics is how many of a group's topics its row names.
	namedTopics = 5
)

type groupRow struct {
	Name       string   `json:"name"`
	Members    int      `json:"members"`
	Topics     []string `json:"topics,omitempty"`
	MoreTopics int      `json:"more_topics"`
	// Summary and Error are as in a topicRow.
	Summary *groupSummary `json:"summary,omitempty"`
	Error   string        `json:"error,omitempty"`

	allTopics []string
}

type groupSummary struct {
	Lag   int64 `json:"lag,string"`
	LagMs int64 `json:"lag_ms"`
	// These count the partitions whose lag is not known, and those that have a note.
	Unknown int `json:"unknown"`
	Stalled int `json:"stalled"`
}

type groupReply struct {
	Group       *groupRow       `json:"group"`
	Coordinator string          `json:"coordinator"`
	Partitions  page[cursorRow] `json:"partitions"`
}

type cursorRow struct {
	Topic     string `json:"topic"`
	Partition int32  `json:"partition"`
	Member    string `json:"member"`
	Committed int64  `json:"committed,string"`
	End       int64  `json:"end,string"`
	Lag       int64  `json:"lag,string"`
	LagMs     int64  `json:"lag_ms"`
	Note      string `json:"note"`
}

func newGroupRow(name string, members int, topics []string) *groupRow {
	named := min(len(topics), namedTopics)
	return &groupRow{
		Name: name, Members: members, Topics: topics[:named], MoreTopics: len(topics) - named, allTopics: topics,
	}
}

func (c *Console) groups(ctx context.Context, r *http.Request) (*namePage[*groupRow], error) {
	newRow := func(g *brokerapi.GroupSummary) *groupRow { return newGroupRow(g.Name, int(g.Members), g.Topics) }
	reply, err := namePageOf(ctx, r, c.guard.ListGroups, (*brokerapi.GroupSummary).GetTopics, newRow)
	if err != nil {
		return nil, err
	}
	cost := func(row *groupRow) int { return c.countPartitions(row.allTopics...) }
	measureWithin(groupsBudget, reply.Rows, cost, func(row *groupRow) {
		if d, err := c.guard.DescribeGroup(ctx, row.Name, false); err != nil {
			row.Error = messageOf(err)
		} else {
			row.Summary = summariseGroup(d.Partitions)
		}
	})
	return reply, nil
}

func summariseGroup(partitions []*brokerapi.GroupPartition) *groupSummary {
	s := new(groupSummary)
	for _, p := range partitions {
		if p.Unsubscribed {
			continue
		}
		s.Lag += max(p.Lag, 0)
		s.LagMs = max(s.LagMs, p.LagMs)
		if p.Lag < 0 {
			s.Unknown++
		} else if p.Note != "" {
			s.Stalled++
		}
	}
	return s
}

func (c *Console) group(ctx context.Context, r *http.Request) (*groupReply, error) {
	d, err := c.guard.DescribeGroup(ctx, r.PathValue("group"), false)
	if err != nil {
		return nil, err
	}
	topics := xslices.Map(d.Partitions, (*brokerapi.GroupPartition).GetTopic)
	group := newGroupRow(d.Name, len(d.Members), slices.Compact(topics))
	group.Summary = summariseGroup(d.Partitions)

	wanted, troubled := filterOf(r), troubledOnly(r)
	partitions := slices.DeleteFunc(d.Partitions, func(p *brokerapi.GroupPartition) bool {
		return troubled && p.Note == "" || !wanted.matchesPartition(p.Partition, p.Topic, p.Member)
	})
	if r.URL.Query().Has("by_lag") {
		// An unknown lag is -1, which comes first when compared as unsigned.
		slices.SortStableFunc(partitions, func(a, b *brokerapi.GroupPartition) int {
			return cmp.Compare(uint64(b.Lag), uint64(a.Lag))
		})
	}
	return &groupReply{group, d.Coordinator, pageOf(r, partitions, pageSize, func(p *brokerapi.GroupPartition) cursorRow {
		return cursorRow{p.Topic, p.Partition, p.Member, p.Committed, p.EndOffset, p.Lag, p.LagMs, p.Note}
	})}, nil
}
