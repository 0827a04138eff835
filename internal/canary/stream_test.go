package canary

import (
	"testing"

	"github.com/quire-mq/quire/client"
)

func TestAuditTakesOnlyTheMessageDue(t *testing.T) {
	for name, c := range map[string]struct {
		offset int64
		value  string
		ok     bool
	}{
		"due":               {7, "message 7 of partition 1", true},
		"padded":            {7, "message 7 of partition 1   ", true},
		"duplicate":         {7, "message 6 of partition 1", false},
		"after a loss":      {7, "message 8 of partition 1", false},
		"at another offset": {8, "message 7 of partition 1", false},
		"misrouted":         {7, "message 7 of partition 10", false},
		"altered":           {7, "message 7 of partition 1 ! ", false},
	} {
		err := audit{0, 7}.check(client.Message{Partition: 1, Offset: c.offset, Value: []byte(c.value)})
		if (err == nil) != c.ok {
			t.Errorf("%s: got %v", name, err)
		}
	}
}
