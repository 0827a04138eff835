package client_test

import (
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
)

func TestTopicsAreCreatedListedDescribedAndDeleted(t *testing.T) {
	f := setUp(t, 2)
	f.fill(1, "a", "b")
	other := f.create("another", client.TopicSettings{MaxMessageBytes: 99})
	if other.Partitions != 1 || other.Quorum == 0 || other.MaxMessageBytes != 99 {
		t.Errorf("created %+v", other)
	}
	_, err := f.client.CreateTopic(f.ctx, topic, client.TopicSettings{})
	wantError(t, err, client.ErrTopicExists)

	d, err := f.client.DescribeTopic(f.ctx, topic)
	f.check(err)
	if p := d.Partitions[1]; p.ID != 1 || p.End != 2 || p.Err != nil || !slices.Contains(f.brokers, p.Owner) {
		t.Errorf("partition 1 is described as %+v", p)
	}
	topics, err := f.client.ListTopics(f.ctx)
	f.check(err)
	if !slices.Equal(topics, []client.Topic{other, d.Topic}) {
		t.Errorf("listed %+v", topics)
	}
	offsets, err := f.client.Offsets(f.ctx, topic)
	f.check(err)
	if !slices.Equal(offsets, []client.Offsets{{Partition: 0}, {Partition: 1, End: 2}}) {
		t.Errorf("offsets are %+v", offsets)
	}
	status, err := f.client.ClusterStatus(f.ctx)
	f.check(err)
	if len(status.Brokers) != len(f.brokers) || !status.Bookies[0].Writable || status.Metastore[0].Address == "" {
		t.Errorf("status is %+v", status)
	}

	f.check(f.client.DeleteTopic(f.ctx, topic))
	wantError(t, f.client.DeleteTopic(f.ctx, topic), client.ErrTopicNotFound)
}

func TestCreateAndDeleteSucceedThoughTheirRepliesAreLost(t *testing.T) {
	f := setUp(t, 1)
	c := f.connect(client.Config{})
	seen := map[string]bool{}
	f.setTap(func(fr *frame) {
		if fr.isReply("createTopic") || fr.isReply("deleteTopic") {
			fr.cut, seen[fr.method] = !seen[fr.method], true
		}
	})
	_, err := c.CreateTopic(f.ctx, "once", client.TopicSettings{})
	f.check(err)
	f.check(c.DeleteTopic(f.ctx, "once"))
}

func TestRemadeTopicIsNotFoundByRunningProducersAndReaders(t *testing.T) {
	f := setUp(t, 1)
	p, r := f.producer(f.client, client.ProducerConfig{}), f.reader(f.client, client.ReaderConfig{})
	f.send(p, "old")
	f.next(r)
	f.check(f.client.DeleteTopic(f.ctx, topic))
	f.create(topic, client.TopicSettings{})
	f.fill(0, "new", "newer")
	for range 2 {
		_, err := r.Next(f.ctx)
		wantError(t, err, client.ErrTopicNotFound)
		_, err = p.Send(f.ctx, text("late"))
		wantError(t, err, client.ErrTopicNotFound, client.ErrNotStored)
	}
	f.wantValues(f.stored(), "new", "newer")
}

func TestAlterChangesOnlyWhatIsGivenAndCanLiftLimits(t *testing.T) {
	f := setUp(t, 1)
	want := f.create("logs", client.TopicSettings{})
	if want.Retention != 7*24*time.Hour || want.RetentionBytes != client.Unlimited {
		t.Errorf("the defaults are %+v", want)
	}
	alter := func(changes client.TopicSettings) {
		t.Helper()
		got, err := f.client.AlterTopic(f.ctx, "logs", changes)
		if f.check(err); got != want {
			t.Errorf("%+v gave %+v, want %+v", changes, got, want)
		}
	}
	want.RetentionBytes = 1 << 40
	alter(client.TopicSettings{RetentionBytes: 1 << 40})
	want.Retention = client.Forever
	alter(client.TopicSettings{Retention: client.Forever})
	want.Retention, want.RetentionBytes = time.Minute, client.Unlimited
	alter(want.TopicSettings)

	// The first three would reach the broker as "no limit" or "no change".
	for _, bad := range []client.TopicSettings{{Retention: -time.Millisecond}, {Retention: 60}, {RetentionBytes: -1}, {Partitions: 2}} {
		_, err := f.client.AlterTopic(f.ctx, "logs", bad)
		wantError(t, err, client.ErrInvalid)
	}
}

func TestRemovedPartitionIsListedWhileItHoldsMessages(t *testing.T) {
	f := setUp(t, 3)
	f.fill(2, "kept")
	f.resizeTo(1)
	offsets, err := f.client.Offsets(f.ctx, topic)
	f.check(err)
	if want := []client.Offsets{{Partition: 0}, {Partition: 2, End: 1}}; !slices.Equal(offsets, want) {
		t.Errorf("got the offsets %v, want %v", offsets, want)
	}
	d, err := f.client.DescribeTopic(f.ctx, topic)
	f.check(err)
	if first, last := d.Partitions[0], d.Partitions[len(d.Partitions)-1]; first.Removed || last.ID != 2 || !last.Removed {
		t.Errorf("got the partitions %+v", d.Partitions)
	}
	for _, partitions := range []int{0, 10_001} {
		_, err = f.client.ResizeTopic(f.ctx, topic, partitions)
		wantError(t, err, client.ErrInvalid)
	}
	_, err = f.client.ResizeTopic(f.ctx, "missing", 2)
	wantError(t, err, client.ErrTopicNotFound)
}
