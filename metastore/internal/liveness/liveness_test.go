package liveness_test

import (
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/liveness"
	"github.com/quire-mq/quire/metastore/internal/simtest"
)

func TestSilenceKillsSlowlyAndAClosedConnectionQuickly(t *testing.T) {
	w := simtest.New(t, simtest.Broker("frozen"), simtest.Broker("killed"), simtest.Broker("reconnected"), simtest.Broker("well"))
	w.Freeze("frozen")
	w.Kill("killed")
	w.Kill("reconnected")
	w.Want("before the short limit", w.Pass(liveness.DisconnectLimit))
	w.Join(simtest.Broker("reconnected"))
	w.Want("at the short limit", w.Pass(simtest.Tick), "killed")
	w.Want("before the long limit", w.Pass(liveness.SilenceLimit-liveness.DisconnectLimit-2*simtest.Tick))
	w.Want("at the long limit", w.Pass(simtest.Tick), "frozen")
}

func TestAllArePunctualOnlyWhileNoNodeIsCloseToDeath(t *testing.T) {
	w := simtest.New(t, simtest.Broker("frozen"), simtest.Broker("killed"))
	want := func(when string, punctual bool) {
		t.Helper()
		if w.Live.AllPunctual(w.State.AllNodes(), w.Now) != punctual {
			t.Errorf("%s, AllPunctual is not %v", when, punctual)
		}
	}
	want("at first", true)
	w.Kill("killed")
	want("after a disconnect", false)
	w.Pass(liveness.DisconnectLimit + simtest.Tick)
	want("once it is found dead", true)
	w.Freeze("frozen")
	w.Pass(liveness.SilenceLimit - meta.HeartbeatInterval)
	want("after a silence", false)
}

func TestANewOrPausedLeaderRestartsTheTimers(t *testing.T) {
	w := simtest.New(t, simtest.Broker("frozen"), simtest.Broker("killed"))
	w.Freeze("frozen")
	w.Kill("killed")
	w.Pass(liveness.DisconnectLimit)
	w.Now = w.Now.Add(time.Hour)
	w.Want("after a pause", w.Pass(liveness.DisconnectLimit))

	w.NewLeader()
	w.Want("under a new leader", w.Pass(liveness.SilenceLimit-simtest.Tick))
	w.Want("at last", w.Pass(simtest.Tick), "frozen", "killed")
}
