package control

import (
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/liveness"
)

// If the era were used again, the broker's version would stop the metastore as one that has gone back.
func TestARestorePassesAnEraThatOnlyABrokerHasSeen(t *testing.T) {
	live := liveness.New(time.Now(), 0)
	beat := &metaapi.Heartbeat{Node: &metaapi.Node{ID: "r1", Role: metaapi.Role_BROKER}, Applied: 1<<meta.EraShift + 7}
	live.Record(beat, nil, 1, time.Now())
	if era, _ := nextEra(view{State: meta.NewState(), live: live}, nil); era != 2 {
		t.Errorf("the next era is %d", era)
	}
}
