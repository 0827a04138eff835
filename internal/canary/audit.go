package canary

import (
	"bytes"
	"fmt"

	"github.com/quire-mq/quire/client"
)

// label begins the value of a partition's nth message.
func label(partition int, n int64) []byte {
	return fmt.Appendf(nil, "message %d of partition %d", n, partition)
}

// An audit holds the number of the message that is due next in each partition.
type audit []int64

func (a audit) check(m client.Message) error {
	due := a[m.Partition]
	rest, ok := bytes.CutPrefix(m.Value, label(m.Partition, due))
	if !ok || m.Offset != due || len(rest) != bytes.Count(rest, []byte(padding)) {
		return fmt.Errorf("message %d of partition %d was due, but offset %d holds %.40q", due, m.Partition, m.Offset, m.Value)
	}
	a[m.Partition]++
	return nil
}
