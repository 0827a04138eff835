package group_test

import (
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/client/internal/group"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

const session = 10 * time.Second

// A script plays the heartbeats, the committer and the consumer of one member.
type script struct {
	*group.Member
	t       *testing.T
	now     time.Time
	version int64
}

type commit struct {
	grant, offset int64
	release       bool
}

// holding returns a member that reads partition 0 from offset 0 under grant 1.
func holding(t *testing.T, manual bool) (*script, *group.Claim) {
	t.Helper()
	m := group.New(group.Config{Session: session, Manual: manual, WakeConsumer: func() {}, WakeCommitter: func() {}})
	s := &script{Member: m, t: t, now: time.Unix(1000, 0)}
	s.assign(&brokerapi.Grant{Number: 1})
	s.Poll(s.now)
	c := s.Arriving()[0].Claim
	s.Introduce(c, 0)
	return s, c
}

func (s *script) assign(grants ...*brokerapi.Grant) {
	s.version++
	s.Assign(&brokerapi.Assignment{Version: s.version, Grants: grants}, s.now)
}

func (s *script) revoke() { s.assign(&brokerapi.Grant{Number: 1, Revoked: true}) }

func (s *script) expect(holds bool, what string) {
	s.t.Helper()
	if !holds {
		s.t.Fatal("expected that " + what)
	}
}

func (s *script) take(c *group.Claim, next int64) {
	s.t.Helper()
	s.Finish()
	s.expect(s.Take(c, next, false, s.now), "a message can be taken")
}

// send checks what the committer is given, and returns a function to answer it.
func (s *script) send(want ...commit) (answer func(group.Outcome)) {
	s.t.Helper()
	_, due := s.Due()
	commits := s.Commits(s.now)
	var got []commit
	for _, c := range commits {
		got = append(got, commit{c.Grant, c.Offset, c.Release})
	}
	if !slices.Equal(got, want) || len(want) > 0 && !due {
		s.t.Fatalf("sent %v, which was due: %v; want %v", got, due, want)
	}
	return func(o group.Outcome) { s.Settle(commits, slices.Repeat([]group.Outcome{o}, len(commits)), nil) }
}

func lifted(b *group.Barrier) bool {
	select {
	case <-b.Done:
		return true
	default:
		return false
	}
}

func TestReleaseWaitsForTheMessageInHandAndCarriesIt(t *testing.T) {
	s, c := holding(t, false)
	s.take(c, 1)
	s.revoke()
	s.send()
	s.Finish()
	s.expect(!s.Take(c, 2, false, s.now), "news stops messages")
	s.send(commit{1, 1, true})
}

func TestManualReleaseWaitsForTheUserAndCarriesTheLastMark(t *testing.T) {
	s, c := holding(t, true)
	s.take(c, 1)
	s.take(c, 2)
	s.revoke()
	s.Finish()
	s.send()
	lost := s.Departing(true)
	s.Mark(c.Key, 1)
	s.Mark(c.Key, 3)
	s.Dismiss(lost)
	s.MarkAll()
	s.send(commit{1, 1, true})
}

func TestReleaseWhoseAnswerIsLostIsRepeatedAndStillClean(t *testing.T) {
	s, c := holding(t, false)
	s.take(c, 1)
	s.Finish()
	s.revoke()
	b := s.Flush()
	answer := s.send(commit{1, 1, true})
	s.assign()
	answer(group.Unknown)
	s.expect(!lifted(b) && len(s.Departing(true)) == 1 && len(s.Departing(false)) == 0, "the loss is clean, and the commit in doubt")
	s.Dismiss(s.Departing(true))
	s.send(commit{1, 1, true})(group.Confirmed)
	s.expect(lifted(b) && b.Lost == nil, "the commit is confirmed")
	s.send()
}

func TestReleasedGrantIsNotReadAgainWhileItIsStillListed(t *testing.T) {
	s, _ := holding(t, false)
	s.revoke()
	s.Dismiss(s.Departing(true))
	s.send(commit{1, 0, true})(group.Confirmed)
	s.assign(&brokerapi.Grant{Number: 1})
	s.expect(len(s.Arriving()) == 0 && len(s.Readable()) == 0, "the grant is over")
}

func TestNewGrantArrivesOnlyAfterTheOldHasDeparted(t *testing.T) {
	s, c := holding(t, false)
	s.take(c, 1)
	s.assign(&brokerapi.Grant{Number: 2, Offset: 7})
	s.Finish()
	s.send()
	s.expect(len(s.Arriving()) == 0, "the new grant waits")
	s.expect(slices.Equal(s.Flush().Lost, []group.Key{c.Key}), "the mark is reported lost")
	s.Dismiss(s.Departing(false))
	s.expect(s.Arriving()[0].Next == 7, "the new grant arrives")
}

func TestGrantThatEndsWhileTheUserIsBeingToldStillDeparts(t *testing.T) {
	s, _ := holding(t, false)
	s.assign(&brokerapi.Grant{Number: 1}, &brokerapi.Grant{Number: 2, Partition: 1})
	arriving := s.Arriving()
	s.Expire()
	s.Introduce(arriving[0].Claim, 0)
	s.expect(len(s.Departing(false)) == 2, "both depart")
}

func TestCommitsArePacedUnlessAwaitedAndRetriedWithTheNewestMark(t *testing.T) {
	s, c := holding(t, false)
	s.take(c, 1)
	s.take(c, 2)
	s.send(commit{1, 1, false})(group.Confirmed)
	s.take(c, 3)
	due, _ := s.Due()
	s.expect(due.Equal(s.now.Add(group.Interval)), "the next commit waits")
	b := s.Flush()
	due, _ = s.Due()
	s.expect(!due.After(s.now), "an awaited commit does not")
	s.send(commit{1, 2, false})(group.Unknown)
	s.take(c, 4)
	s.send(commit{1, 3, false})(group.Confirmed)
	s.expect(lifted(b), "the barrier is lifted")
}

func TestNothingIsTakenASessionAfterTheLastAnsweredHeartbeatWasSent(t *testing.T) {
	s, c := holding(t, false)
	s.now = s.now.Add(session)
	s.expect(!s.Take(c, 1, false, s.now) && s.Poll(s.now).Lapsed, "the member has lapsed")
	s.Assign(&brokerapi.Assignment{Version: s.version}, s.now)
	s.take(c, 1)
}

func TestManualMarkTakesInTheGapsThatFollowIt(t *testing.T) {
	s, c := holding(t, true)
	s.take(c, 1)
	s.Finish()
	s.Take(c, 5, true, s.now)
	s.Finish()
	s.send()
	s.Mark(c.Key, 1)
	s.send(commit{1, 5, false})(group.Confirmed)
	s.Take(c, 9, true, s.now)
	s.Finish()
	s.send(commit{1, 9, false})
}

func TestLeavingCommitsAGapInHandButNotAMessage(t *testing.T) {
	for gap, want := range map[bool]int64{true: 5, false: 1} {
		s, c := holding(t, false)
		s.take(c, 1)
		s.Finish()
		s.Take(c, 5, gap, s.now)
		s.Leave()
		s.MarkAll()
		s.send(commit{1, want, false})
	}
}

func TestLeavingReportsMarksThatWereLost(t *testing.T) {
	s, c := holding(t, false)
	s.take(c, 1)
	s.Finish()
	s.Expire()
	s.Leave()
	s.Dismiss(s.Departing(false))
	s.expect(len(s.Flush().Lost) == 1, "the mark is reported lost")
}
