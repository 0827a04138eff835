package console

import (
	"context"
	"net/http"
	"slices"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
)

// topicsBudget is how many partitions are measured for one page of topics.
const topicsBudget = 2 * limits.Partitions

type topicRow struct {
	Name           string `json:"name"`
	Partitions     int32  `json:"partitions"`
	Replicas       int32  `json:"replicas"`
	Quorum         int32  `json:"quorum"`
	Buffered       bool   `json:"buffered"`
	RetentionMs    int64  `json:"retention_ms"`
	RetentionBytes int64  `json:"retention_bytes"`
	// Summary is missing if the topic was not measured. Error says why, unless that was for the budget.
	Summary *topicSummary `json:"summary,omitempty"`
	Error   string        `json:"error,omitempty"`
}

type topicReply struct {
	Topic      *topicRow          `json:"topic"`
	Partitions page[partitionRow] `json:"partitions"`
}

func newTopicRow(t *brokerapi.Topic) *topicRow {
	s := t.Settings
	return &topicRow{
		Name: t.Name, Partitions: s.Partitions, Replicas: s.Replicas, Quorum: s.Quorum,
		Buffered: s.Durability == brokerapi.Durability_BUFFERED, RetentionMs: s.RetentionMs, RetentionBytes: s.RetentionBytes,
	}
}

func (c *Console) topics(ctx context.Context, r *http.Request) (*page[*topicRow], error) {
	topics, err := c.broker.ListTopics(ctx)
	if err != nil {
		return nil, err
	}
	wanted := filterOf(r)
	topics = slices.DeleteFunc(topics, func(t *brokerapi.Topic) bool { return !wanted.matches(t.Name) })
	reply := pageOf(r, topics, listRows, newTopicRow)
	measureWithin(topicsBudget, reply.Rows, func(row *topicRow) int { return c.width(row.Name) }, func(row *topicRow) {
		if d, err := c.broker.DescribeTopic(ctx, row.Name); err != nil {
			row.Error = wordsOf(err)
		} else {
			row.Summary = summarise(d.Topic.ID, c.partitionRows(d))
		}
	})
	return &reply, nil
}

// width counts the topics' partitions, with those that a resize has removed.
func (c *Console) width(topics ...string) (partitions int) {
	c.mirror.View(func(s *meta.State) {
		for _, name := range topics {
			if t := s.TopicNamed(name); t != nil {
				partitions += int(t.Width)
			}
		}
	})
	return partitions
}

func (c *Console) topic(ctx context.Context, r *http.Request) (*topicReply, error) {
	d, err := c.broker.DescribeTopic(ctx, r.PathValue("topic"))
	if err != nil {
		return nil, err
	}
	topic, partitions := newTopicRow(d.Topic), c.partitionRows(d)
	topic.Summary = summarise(d.Topic.ID, partitions)

	wanted, troubled := filterOf(r), troubledOnly(r)
	partitions = slices.DeleteFunc(partitions, func(p partitionRow) bool {
		texts := []string{p.Owner}
		for _, b := range p.WriteSet {
			texts = append(texts, b.Address)
		}
		return troubled && !p.troubled() || !wanted.matchesPartition(p.ID, texts...)
	})
	return &topicReply{topic, pageOf(r, partitions, rows, func(p partitionRow) partitionRow { return p })}, nil
}
