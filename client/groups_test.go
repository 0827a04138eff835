package client_test

import (
	"slices"
	"sync"
	"testing"

	"github.com/quire-mq/quire/client"
)

func TestGroupsCanBeListedDescribedSoughtAndDeleted(t *testing.T) {
	f := setUp(t, 2)
	f.fill(0, "a", "b", "c")
	_, err := f.client.DescribeGroup(f.ctx, groupName)
	wantError(t, err, client.ErrGroupNotFound)
	moved, err := f.client.SeekGroup(f.ctx, groupName, topic, client.BeforeEnd(1))
	if want := []client.Cursor{{Topic: topic, Offset: 2}, {Topic: topic, Partition: 1}}; err != nil || !slices.Equal(moved, want) {
		t.Fatalf("moved %v with the error %v, want %v", moved, err, want)
	}
	if p := f.describeGroup().Partitions[0]; p.Committed != 2 || p.End != 3 || p.Lag != 1 || p.Note == "" {
		t.Errorf("described as %+v", p)
	}
	_, err = f.client.SeekGroup(f.ctx, groupName, topic, client.Earliest(), 2)
	wantError(t, err, client.ErrInvalid)

	var events recorder[string]
	c := f.consumer(f.client, recordEvents(client.ConsumerConfig{}, &events))
	f.wantNext(c, "c")
	_, err = f.client.SeekGroup(f.ctx, groupName, topic, client.Earliest(), 0)
	f.check(err)
	f.wantNext(c, "a")
	if got := events.all(); !slices.Equal(got[len(got)-2:], []string{"lost", "gained"}) {
		t.Errorf("the callbacks saw %q", got)
	}
	groups, err := f.client.ListGroups(f.ctx)
	if err != nil || len(groups) != 1 || groups[0].Name != groupName || groups[0].Members != 1 || !slices.Equal(groups[0].Topics, []string{topic}) {
		t.Errorf("listed %+v with the error %v", groups, err)
	}
	wantError(t, f.client.DeleteGroup(f.ctx, groupName), client.ErrGroupInUse)
	f.check(c.Close())

	var once sync.Once
	f.setTap(func(fr *frame) {
		if fr.isReply("deleteGroup") {
			once.Do(func() { fr.cut = true })
		}
	})
	f.check(f.connect(client.Config{}).DeleteGroup(f.ctx, groupName))
	wantError(t, f.client.DeleteGroup(f.ctx, groupName), client.ErrGroupNotFound)
}
