package broker_test

import (
	"testing"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/testkit"
)

func TestTopicSettingsAreDefaultedCheckedAndAlteredOneByOne(t *testing.T) {
	f := start(t)
	want := brokerapi.TopicSettings{
		Partitions: 2, Replicas: 1, Quorum: 1, MaxMessageBytes: 8 << 20,
		RetentionMs: (7 * 24 * time.Hour).Milliseconds(), RetentionBytes: -1, Durability: brokerapi.Durability_SYNCED,
	}
	if *f.topic.Settings != want {
		t.Errorf("the defaults are %v", f.topic.Settings)
	}
	alter := func(s brokerapi.TopicSettings) (*brokerapi.Topic, error) {
		return f.other.AlterTopic(f.ctx, &brokerapi.AlterTopicRequest{Topic: "orders", Settings: &s})
	}
	for _, invalid := range []brokerapi.TopicSettings{
		{Partitions: -1}, {Replicas: 10}, {Quorum: 2}, {RetentionMs: 999}, {RetentionBytes: -2}, {SyncCount: 5},
	} {
		request := &brokerapi.CreateTopicRequest{Name: "new", Settings: &invalid}
		f.wantCode(errorOf(f.other.CreateTopic(f.ctx, request)), fault.Invalid)
		f.wantCode(errorOf(alter(invalid)), fault.Invalid)
	}

	testkit.Must(alter(brokerapi.TopicSettings{RetentionBytes: 1 << 30}))(t)
	altered := testkit.Must(alter(brokerapi.TopicSettings{RetentionMs: -1}))(t)
	want.RetentionBytes, want.RetentionMs = 1<<30, -1
	if *altered.Settings != want {
		t.Errorf("after two changes the settings are %v", altered.Settings)
	}
}

func TestAResizeReturnsWithItsPartitionsOpen(t *testing.T) {
	f := start(t)
	f.send(1, "a", "b")
	if resized := testkit.Must(f.other.ResizeTopic(f.ctx, "orders", f.topic.ID, 3))(t); resized.Layout != 2 {
		t.Errorf("the layout is %d", resized.Layout)
	}
	d := testkit.Must(f.owner.DescribeTopic(f.ctx, "orders"))(t)
	if len(d.Partitions) != 3 || d.Partitions[1].EndOffset != 2 || d.Partitions[2].Owner == "" {
		t.Errorf("got %v", d)
	}
}

func TestAnIDPinsATopicAgainstAnotherOfItsName(t *testing.T) {
	f := start(t)
	testkit.Check(t, f.owner.DeleteTopic(f.ctx, "orders", f.topic.ID))
	if listed := testkit.Must(f.other.ListTopics(f.ctx))(t); len(listed) != 0 {
		t.Errorf("after the deletion there are %v", listed)
	}
	second := testkit.Must(f.owner.CreateTopic(f.ctx, &brokerapi.CreateTopicRequest{Name: "orders"}))(t)

	f.wantCode(errorOf(f.other.Route(f.ctx, "orders", f.topic.ID)), fault.TopicNotFound)
	testkit.Check(t, f.other.DeleteTopic(f.ctx, "orders", f.topic.ID))
	if found := testkit.Must(f.other.Route(f.ctx, "orders", 0))(t); found.Topic.ID != second.ID {
		t.Errorf("the name is now of topic %d, not %d", found.Topic.ID, second.ID)
	}
}

func TestAChangeIsAppliedOnceAndNeverAfterALaterOne(t *testing.T) {
	f := start(t)
	admin := brokerapi.NewAdminClient(f.other.Client_())
	alter := func(bytes int32, call *brokerapi.Call) error {
		settings := &brokerapi.TopicSettings{MaxMessageBytes: bytes}
		return errorOf(admin.AlterTopic(f.ctx, &brokerapi.AlterTopicRequest{Topic: "orders", Settings: settings}, call))
	}
	begin := func(id int64) *brokerapi.Call {
		return &brokerapi.Call{ID: id, Index: testkit.Must(f.other.ChangeIndex(f.ctx))(t)}
	}
	repeated, delayed := begin(1), begin(2)
	testkit.Check(t, alter(100, repeated))
	testkit.Check(t, alter(200, begin(3)))

	testkit.Check(t, alter(100, repeated))
	f.wantCode(alter(300, delayed), fault.StaleCall)
	if got := testkit.Must(f.owner.Route(f.ctx, "orders", 0))(t).Topic.Settings.MaxMessageBytes; got != 200 {
		t.Errorf("the setting is %d, and not that of the latest change", got)
	}
}
