package guarantees_test

import (
	"errors"
	"testing"

	"github.com/quire-mq/quire/client"
)

func TestPartitionThatARestoreUndidBeginsWithAGapWhenItIsAddedAgain(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	c, ctx, topics := f.Client(), t.Context(), []string{f.topic.Name}
	must(c.SeekGroup(ctx, "billing", f.topic.Name, client.Earliest()))(t)
	undone := undoneResize{f, f.backup()}
	growAndSend := func(value string) {
		undone.resizeTo(2)
		p := must(c.NewProducer(ctx, f.topic.Name, client.ProducerConfig{}))(t)
		must(p.SendTo(ctx, 1, client.Message{Value: []byte(value)}))(t)
	}
	growAndSend("undone")
	undone.undo()
	growAndSend("after")

	reader := must(c.NewReader(ctx, client.ReaderConfig{Topics: topics, Partitions: []int{1}}))(t)
	defer reader.Close()
	_, err := reader.Next(ctx)
	want := client.Gap{Topic: f.topic.Name, Partition: 1, Next: secondEra, Reason: client.GapRestored}
	if gap, ok := errors.AsType[*client.Gap](err); !ok || *gap != want {
		t.Errorf("a new reader got %v, want %v", err, &want)
	}

	consumer := must(c.NewConsumer(ctx, client.ConsumerConfig{Group: "billing", Topics: topics}))(t)
	defer func() { f.succeed(consumer.Close()) }()
	told := false
	for _, err := range consumer.All(ctx) {
		gap, ok := errors.AsType[*client.Gap](err)
		if !ok {
			f.succeed(err)
			break
		}
		told = told || *gap == want
	}
	if !told {
		t.Error("the group got the new message, and no gap before it")
	}
}
