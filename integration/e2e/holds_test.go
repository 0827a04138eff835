package e2e

import (
	"strings"
	"testing"
)

func TestTopicDescribeNamesAQueueThatHoldsBackRetention(t *testing.T) {
	t.Parallel()
	c := quire.NewAllInOne(t).Start()
	p := newTopic(t, c, "--retention", "1s")
	c.Command(t, "queue", "create", "forgotten", "--topic", p.name).Output()
	p.produce("one\n").Output()
	c.Brokers[0].Await("the queue is named", func() bool {
		return strings.Contains(p.command("topic describe").Output(), "queue forgotten keeps ")
	})
	type hold struct {
		Queue string `json:"queue"`
		Bytes int64  `json:"bytes"`
	}
	holds := decode[struct{ Holds []hold }](t, p.command("topic describe", "--json").Output()).Holds
	if len(holds) != 1 || holds[0].Queue != "forgotten" || holds[0].Bytes == 0 {
		t.Errorf("the holds are %+v", holds)
	}
}
