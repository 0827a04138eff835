package queues_test

// These tests act on a job whose letter has been stored, while its coordinator has yet to hear of that.

import (
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/testkit"
)

// startUnconfirmedLetter returns once job 0:1 has a letter, and the reply to that write is held until the network heals.
func startUnconfirmedLetter(t *testing.T) *rejection {
	t.Helper()
	r := startRejection(t, 0)
	r.Net.Cut(r.letterOwner.Host, r.coordinator.Host)
	r.reject()
	r.awaitLetter()
	return r
}

func TestARedriveAndAPurgeDoNotHaveAnUnconfirmedLetterWrittenAgain(t *testing.T) {
	r := startUnconfirmedLetter(t)
	testkit.Must(r.letterOwner.BrokerAPI().RedriveQueue(t.Context(), queue, 0))(t)
	r.check(r.coordinator.BrokerAPI().PurgeQueue(t.Context(), queue, 0, nil))
	r.Net.Heal()
	r.Until("the job is done", func() bool { return r.State().QueueCursor(r.State().QueueNamed(queue).ID, 0).Offset == 2 })
	if letters := r.deadLetters(); len(letters) != 1 {
		t.Errorf("the message was dead-lettered %d times", len(letters))
	}
}

func TestADiscardedJobsUnconfirmedLetterIsNeitherListedNorRedriven(t *testing.T) {
	r := startUnconfirmedLetter(t)
	ids := []*brokerapi.JobId{{Offset: 1}}
	r.check(r.coordinator.BrokerAPI().ChangeJobs(t.Context(), queue, 0, brokerapi.JobAction_DISCARD, ids))
	c := r.Client(r.letterOwner)
	if jobs := testkit.Must(c.ListJobs(t.Context(), queue, client.JobFilter{}))(t); len(jobs) > 0 {
		t.Errorf("the discarded job is listed: %+v", jobs)
	}
	if count := testkit.Must(c.RedriveQueue(t.Context(), queue))(t); count != 0 {
		t.Errorf("the redrive reports %d letters", count)
	}
	r.Net.Heal()
	r.awaitCounts(counts{})
}
