package group_test

import (
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/client/internal/group"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/wake"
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
func holding(t *testing.T, manual bool) (*script, *group.Holding) {
	t.Helper()
	m := group.New(session, manual, wake.NewSignal())
	s := &script{Member: m, t: t, now: time.Unix(1000, 0)}
	s.assign(&brokerapi.Grant{Number: 1})
	s.Status(s.now)
	c := s.Gained()[0].Holding
	s.AckGained(c, 0)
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

func (s *script) deliver(c *group.Holding, next int64) {
	s.t.Helper()
	s.Finish()
	s.expect(s.Deliver(c, next, false, s.now), "a message can be delivered")
}

// send checks what the committer is given, and returns a function to answer it.
func (s *script) send(want ...commit) (answer func(group.Outcome)) {
	s.t.Helper()
	_, due := s.NextCommit()
	commits := s.BeginCommits(s.now)
	var got []commit
	for _, c := range commits {
		got = append(got, commit{c.Grant, c.Offset, c.Release})
	}
	if !slices.Equal(got, want) || len(want) > 0 && !due {
		s.t.Fatalf("sent %v, which was due: %v; want %v", got, due, want)
	}
	return func(o group.Outcome) {
		for i := range commits {
			commits[i].Outcome = o
		}
		s.CommitsAnswered(commits, nil)
	}
}

func complete(b *group.Barrier) bool {
	select {
	case <-b.Done:
		return true
	default:
		return false
	}
}

func TestReleaseWaitsForTheDeliveredMessageAndCarriesIt(t *testing.T) {
	s, c := holding(t, false)
	s.deliver(c, 1)
	s.revoke()
	s.send()
	s.Finish()
	s.expect(!s.Deliver(c, 2, false, s.now), "a change stops messages")
	s.send(commit{1, 1, true})
}

func TestManualReleaseWaitsForTheUserAndCarriesTheLastMark(t *testing.T) {
	s, c := holding(t, true)
	s.deliver(c, 1)
	s.deliver(c, 2)
	s.revoke()
	s.Finish()
	s.send()
	lost := s.Lost(true)
	s.Mark(c.Key, 1)
	s.Mark(c.Key, 3)
	s.AckLost(lost)
	s.MarkAll()
	s.send(commit{1, 1, true})
}

func TestReleaseWhoseAnswerIsLostIsRepeatedAndStillClean(t *testing.T) {
	s, c := holding(t, false)
	s.deliver(c, 1)
	s.Finish()
	s.revoke()
	b := s.Flush()
	answer := s.send(commit{1, 1, true})
	s.assign()
	answer(group.Unknown)
	s.expect(!complete(b) && len(s.Lost(true)) == 1 && len(s.Lost(false)) == 0, "the loss is clean, and the commit in doubt")
	s.AckLost(s.Lost(true))
	s.send(commit{1, 1, true})(group.Confirmed)
	s.expect(complete(b) && b.Lost == nil, "the commit is confirmed")
	s.send()
}

func TestReleasedGrantIsNotReadAgainWhileItIsStillListed(t *testing.T) {
	s, _ := holding(t, false)
	s.revoke()
	s.AckLost(s.Lost(true))
	s.send(commit{1, 0, true})(group.Confirmed)
	s.assign(&brokerapi.Grant{Number: 1})
	s.expect(len(s.Gained()) == 0 && len(s.Readable()) == 0, "the grant is over")
}

func TestNewGrantIsGainedOnlyAfterTheOldIsLost(t *testing.T) {
	s, c := holding(t, false)
	s.deliver(c, 1)
	s.assign(&brokerapi.Grant{Number: 2, Offset: 7})
	s.Finish()
	s.send()
	s.expect(len(s.Gained()) == 0, "the new grant waits")
	s.expect(slices.Equal(s.Flush().Lost, []group.Key{c.Key}), "the mark is reported lost")
	s.AckLost(s.Lost(false))
	s.expect(s.Gained()[0].Next == 7, "the new grant is gained")
}

func TestGrantThatEndsWhileTheUserIsBeingToldIsStillReportedLost(t *testing.T) {
	s, _ := holding(t, false)
	s.assign(&brokerapi.Grant{Number: 1}, &brokerapi.Grant{Number: 2, Partition: 1})
	gained := s.Gained()
	s.Expire()
	s.AckGained(gained[0].Holding, 0)
	s.expect(len(s.Lost(false)) == 2, "both are lost")
}

func TestCommitsArePacedUnlessAwaitedAndRetriedWithTheNewestMark(t *testing.T) {
	s, c := holding(t, false)
	s.deliver(c, 1)
	s.deliver(c, 2)
	s.send(commit{1, 1, false})(group.Confirmed)
	s.deliver(c, 3)
	due, _ := s.NextCommit()
	s.expect(due.Equal(s.now.Add(group.CommitInterval)), "the next commit waits")
	b := s.Flush()
	due, _ = s.NextCommit()
	s.expect(!due.After(s.now), "an awaited commit does not")
	s.send(commit{1, 2, false})(group.Unknown)
	s.deliver(c, 4)
	s.send(commit{1, 3, false})(group.Confirmed)
	s.expect(complete(b), "the barrier is complete")
}

func TestNothingIsDeliveredASessionAfterTheLastAnsweredHeartbeatWasSent(t *testing.T) {
	s, c := holding(t, false)
	s.now = s.now.Add(session)
	s.expect(!s.Deliver(c, 1, false, s.now) && s.Status(s.now).MayHaveExpired, "the member may have expired")
	s.Assign(&brokerapi.Assignment{Version: s.version}, s.now)
	s.deliver(c, 1)
}

func TestManualMarkTakesInTheGapsThatFollowIt(t *testing.T) {
	s, c := holding(t, true)
	s.deliver(c, 1)
	s.Finish()
	s.Deliver(c, 5, true, s.now)
	s.Finish()
	s.send()
	s.Mark(c.Key, 1)
	s.send(commit{1, 5, false})(group.Confirmed)
	s.Deliver(c, 9, true, s.now)
	s.Finish()
	s.send(commit{1, 9, false})
}

func TestLeavingCommitsADeliveredGapButNotAMessage(t *testing.T) {
	for gap, want := range map[bool]int64{true: 5, false: 1} {
		s, c := holding(t, false)
		s.deliver(c, 1)
		s.Finish()
		s.Deliver(c, 5, gap, s.now)
		s.Leave()
		s.MarkAll()
		s.send(commit{1, want, false})
	}
}

func TestLeavingReportsMarksThatWereLost(t *testing.T) {
	s, c := holding(t, false)
	s.deliver(c, 1)
	s.Finish()
	s.Expire()
	s.Leave()
	s.AckLost(s.Lost(false))
	s.expect(len(s.Flush().Lost) == 1, "the mark is reported lost")
}
