package consensus

import (
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/disk/disktest"
)

func TestSlowSyncsLengthenTheTimeouts(t *testing.T) {
	d := disktest.New(0)
	cfg, _ := configOn(t, d)
	n := leadOn(t, cfg)

	d.SlowSyncs(150 * time.Millisecond)
	defer d.SlowSyncs(0)
	must(t, proposeBulk(t, n))
	if election := n.raft.ReloadableConfig().ElectionTimeout; election <= electionTimeout || n.Slack() <= 0 {
		t.Errorf("an election may take %v, and the slack is %v", election, n.Slack())
	}
}
