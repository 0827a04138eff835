package clock

import (
	"log/slog"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

const (
	day  = 24 * time.Hour
	week = 7 * day
	year = 365 * day
)

// A machine has a Clock, and a wall clock that is off from the true time by skew.
type machine struct {
	*Clock
	t            *testing.T
	uptime, skew time.Duration
}

func boot(t *testing.T, skew time.Duration) *machine {
	t.Helper()
	m := &machine{t: t, skew: skew}
	wall := func() time.Time { return m.truth().Add(m.skew) }
	m.Clock = newClock(wall, time.Time{}, func() time.Duration { return m.uptime }, slog.New(slog.DiscardHandler))
	return m
}

func (m *machine) truth() time.Time { return time.Unix(1_800_000_000, 0).Add(m.uptime) }

// tell has the leader give a time that is off by so much, now and again once span has passed.
func (m *machine) tell(agreement metaapi.Agreement, off, span time.Duration) {
	for _, wait := range []time.Duration{0, span} {
		m.uptime += wait
		m.Observe(&metaapi.ClusterTime{Millis: m.truth().Add(off).UnixMilli(), Agreement: agreement}, 0)
	}
}

func (m *machine) wantOff(want time.Duration) {
	m.t.Helper()
	if got := m.Now().Sub(m.truth()); got != want {
		m.t.Fatalf("the clock is off by %v, want %v", got, want)
	}
}

func (m *machine) wantCutoffOff(want time.Duration) {
	m.t.Helper()
	cutoff, ok := m.Cutoff(week)
	if got := cutoff.Add(week).Sub(m.truth()); !ok || got != want {
		m.t.Fatalf("the cutoff is off by %v (known: %v), want %v", got, ok, want)
	}
}

func TestTheClusterOverrulesTheWallClockEvenWhileTheMetastoreIsAway(t *testing.T) {
	m := boot(t, 10*year)
	m.tell(metaapi.Agreement_PENDING, 10*year, time.Second)
	if m.IsReady() {
		t.Fatal("the clock was set before the leader had heard enough")
	}
	m.tell(metaapi.Agreement_AGREED, 0, 0)
	m.wantOff(0)
	m.uptime, m.skew = m.uptime+day, -8*day
	m.wantOff(0)
	m.wantCutoffOff(0)
}

func TestAJumpIsFollowedOnlyOnceItHasLastedAndAgesNothing(t *testing.T) {
	m := boot(t, 0)
	m.tell(metaapi.Agreement_AGREED, 0, 0)
	for _, m.skew = range []time.Duration{10 * year, 8 * day, 0, 8 * day, -8 * day, 8 * day} {
		m.tell(metaapi.Agreement_AGREED, m.skew, 10*time.Minute)
		m.wantOff(0)
	}
	m.tell(metaapi.Agreement_AGREED, 8*day, 2*time.Minute)
	m.wantOff(8 * day)
	m.uptime += week - time.Second
	m.wantCutoffOff(0)
	// By now, all that was stamped before the step has expired.
	m.uptime += time.Second
	m.wantCutoffOff(8 * day)
}

func TestABrokerWhoseMachineWasSuspendedStampsByTheClusterTimeAtOnce(t *testing.T) {
	m := boot(t, 0)
	m.tell(metaapi.Agreement_AGREED, 0, 0)
	// The monotonic clock stood still for 8 days, while the other machines went on.
	m.skew = 8 * day
	told := &metaapi.ClusterTime{Millis: m.truth().Add(m.skew).UnixMilli(), Agreement: metaapi.Agreement_AGREED}
	told.SteadyMillis = m.skew.Milliseconds()
	m.Observe(told, 0)
	m.wantOff(8 * day)
}

func TestManyStepsTakeBoundedMemoryAndAgeNothing(t *testing.T) {
	m := boot(t, 0)
	m.tell(metaapi.Agreement_AGREED, 0, 0)
	for range 3 * maxSteps {
		m.skew += time.Hour
		m.tell(metaapi.Agreement_AGREED, m.skew, time.Minute)
		m.wantOff(m.skew)
		m.wantCutoffOff(0)
	}
	if len(m.steps) > maxSteps {
		t.Fatalf("%d steps are kept", len(m.steps))
	}
}

func TestJumpsFromBeforeTheStartAgeNothing(t *testing.T) {
	m := boot(t, 16*day)
	told := &metaapi.ClusterTime{Millis: m.Now().UnixMilli(), Agreement: metaapi.Agreement_AGREED}
	for _, to := range []time.Duration{8*day - time.Hour, 16 * day} {
		jump := &metaapi.ClockJump{ToMillis: m.truth().Add(to).UnixMilli(), SizeMillis: (8 * day).Milliseconds()}
		told.Jumps = append(told.Jumps, jump)
	}
	m.Observe(told, 0)
	m.wantCutoffOff(0)
	m.uptime += week
	m.wantCutoffOff(16 * day)
}

func TestNothingExpiresByATimeThatIsNotAgreed(t *testing.T) {
	m := boot(t, 0)
	m.Observe(nil, 0)
	if _, ok := m.Cutoff(week); ok || !m.IsReady() {
		t.Fatalf("under a metastore that gives no time, there is a cutoff: %v; the clock is set: %v", ok, m.IsReady())
	}
	m.tell(metaapi.Agreement_UNCONFIRMED, -8*day, time.Hour)
	if _, ok := m.Cutoff(week); ok {
		t.Fatal("an unconfirmed time gave a cutoff")
	}
	m.tell(metaapi.Agreement_AGREED, 0, 0)
	m.wantOff(0)
	// What was stamped 8 days behind is still kept for its week.
	m.wantCutoffOff(-8 * day)
	m.tell(metaapi.Agreement_UNCONFIRMED, -8*day, day)
	m.wantOff(0)
}

func TestALateAnswerDoesNotSetTheClockBack(t *testing.T) {
	m := boot(t, 0)
	m.uptime += time.Minute
	told := m.truth().Add(-time.Minute)
	m.Observe(&metaapi.ClusterTime{Millis: told.UnixMilli(), Agreement: metaapi.Agreement_AGREED}, time.Minute)
	m.wantOff(0)
}
