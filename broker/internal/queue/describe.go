package queue

import (
	"cmp"
	"fmt"
	"time"

	"github.com/quire-mq/quire/broker/internal/queue/internal/dispatch"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// A Reach is how far a queue has got in one partition.
type Reach = dispatch.Progress

// Describe returns what the coordinator knows of its queue, and where in each partition
// the messages begin that it has not read. The first reach is that of the dead letters.
func (c *Coordinator) Describe() (*brokerapi.QueueDescription, []Reach) {
	c.mu.Lock()
	defer c.mu.Unlock()
	d, reaches := c.dispatcher.Describe(time.Now())
	d.Note = cmp.Or(c.trouble(), d.Note)
	return d, reaches
}

func (c *Coordinator) trouble() string {
	switch {
	case !c.host.Mirror.Connected():
		return "nothing is leased or settled while the metastore is out of reach"
	case c.buryTrouble != "":
		return c.buryTrouble
	}
	for _, f := range c.feeds.all {
		if err := cmp.Or(f.readFault, f.rereadFault); err != nil {
			at := c.position(f, 0, 0)
			return fmt.Sprintf("partition %d of topic %s cannot be read: %s", at.Partition, at.Topic, err.Message)
		}
	}
	return ""
}
