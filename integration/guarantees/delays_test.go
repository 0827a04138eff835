package guarantees_test

// These tests wait the longest, and tests start in the order of their files' names.

import (
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
)

func TestAMetastoreThatAnswersIn800msElectsALeaderAndReplacesABroker(t *testing.T) {
	f := start(t, config{Metastores: 3, Brokers: 2}, client.TopicSettings{})
	owner, leader := f.owner(), f.Leader()
	f.store(owner, batch(0, 0, "before"))
	for _, m := range f.Metastores {
		for _, n := range f.Nodes() {
			f.Net.Delay(m.Host, n.Host, 400*time.Millisecond)
			f.Net.Delay(n.Host, m.Host, 400*time.Millisecond)
		}
	}
	f.Kill(leader, owner)
	f.store(f.otherBroker(owner), batch(0, 0, "after"))
	f.Net.Heal()
	f.wantValues("before", "after")
}

func TestAMetastoreWhoseSyncsAreSlowElectsALeaderAndReplacesABroker(t *testing.T) {
	f := start(t, config{Metastores: 3, Brokers: 2}, client.TopicSettings{})
	owner, leader := f.owner(), f.Leader()
	f.store(owner, batch(0, 0, "before"))
	for _, m := range f.Metastores {
		m.Disk.SlowSyncs(150 * time.Millisecond)
	}
	f.Kill(leader, owner)
	f.store(f.otherBroker(owner), batch(0, 0, "after"))
	f.wantValues("before", "after")
}

func TestAdminCallsWaitForAMetastoreThatIsSlowButAnswers(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	f.owner()
	// A consistent reading is a write to the log, which takes two syncs. That is longer than an election does.
	f.Metastores[0].Disk.SlowSyncs(1100 * time.Millisecond)
	defer f.Metastores[0].Disk.SlowSyncs(0)
	if _, err := f.Brokers[0].BrokerAPI().ChangeIndex(t.Context()); err != nil {
		t.Fatal(err)
	}
}
