package dispatch

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// withJobs returns a queue that has been empty for a day, and has just read a message for each key.
func withJobs(t *testing.T, keys ...string) *world {
	t.Helper()
	hour := time.Hour.Milliseconds()
	w := newWorld(t, metaapi.Queue{Ordered: true, LeaseMs: hour, MaxAttempts: 99, BackoffMs: hour, MaxBackoffMs: hour})
	w.wait(0)
	w.wait(24 * time.Hour)
	w.store(0, batchOf(0, keys...))
	w.readAll()
	w.wait(0)
	return w
}

// answerNext has worker x take a job, and answer for it after a while.
func (w *world) answerNext(after time.Duration, s brokerapi.Settlement) {
	s.Ticket = w.Lease(LeaseCall{Worker: "x"}, 1, w.now.UnixNano(), w.now)[0].Ticket
	w.now = w.now.Add(after)
	w.Settle(&s, w.now)
	w.Advance(w.now)
}

func TestEachCauseOfAStallIsNamed(t *testing.T) {
	ack := brokerapi.Settlement{Action: brokerapi.Action_ACK}
	failure := brokerapi.Settlement{Action: brokerapi.Action_RETRY, Reason: new("no stock")}
	for name, c := range map[string]struct {
		play func(*world)
		want string
	}{
		"a new backlog": {func(w *world) { w.wait(time.Second) }, ""},
		"no worker has come": {
			func(w *world) { w.wait(time.Minute) },
			`nothing has been finished for 1m0s: no worker is asking for jobs, and job 0:0 (key "a") is ready`,
		},
		"the workers have gone": {func(w *world) {
			w.answerNext(time.Second, ack)
			w.wait(time.Minute)
		}, "worker x was the last, 1m0s ago"},
		"a job is running": {func(w *world) {
			w.lease("x", 1)
			w.wait(20 * time.Second)
		}, ""},
		"a handler hangs": {func(w *world) {
			w.lease("x", 1)
			w.wait(time.Second)
			w.lease("y", 1)
			w.wait(time.Minute)
		}, `worker x has had job 0:0 (key "a") for 1m1s, the longest of 2 leased`},
		"jobs are known to be slow": {func(w *world) {
			w.answerNext(10*time.Minute, ack)
			w.lease("x", 1)
			w.wait(15 * time.Minute)
		}, ""},
		"workers have just come back": {func(w *world) {
			w.wait(time.Hour)
			w.lease("x", 1)
		}, ""},
		"all wait for retries": {func(w *world) {
			w.answerNext(time.Minute, failure)
			w.answerNext(time.Minute, failure)
		}, `the first of 2 is job 0:0 (key "a"), in 59m0s, whose attempt 1 failed with "no stock"`},
		"attempts fail at once and for ever": {func(w *world) {
			failure := failure
			failure.DelayMs = new(int64)
			for range 60 {
				w.answerNext(time.Second, failure)
			}
			w.Lease(LeaseCall{Worker: "x"}, 1, 1, w.now)
		}, `), by worker x, with "no stock"`},
		"jobs are handed back": {func(w *world) {
			for range 11 {
				w.answerNext(time.Second, brokerapi.Settlement{Action: brokerapi.Action_RELEASE})
			}
		}, `jobs are being handed back untried; the latest was job 0:0 (key "a"), by worker x`},
		"a letter is not written": {func(w *world) {
			w.answerNext(time.Minute, brokerapi.Settlement{Action: brokerapi.Action_REJECT})
			w.answerNext(time.Minute, failure)
		}, `job 0:0 (key "a") has yet to be dead-lettered`},
	} {
		w := withJobs(t, "a", "b", "a", "b")
		c.play(w)
		if d := w.Describe(w.now, StallTime); !strings.Contains(d.Note, c.want) || c.want == "" && d.Note != "" {
			t.Errorf("%s: the note is %q, want %q", name, d.Note, c.want)
		}
	}
}

func TestALongJobWithNothingBehindItIsNoStall(t *testing.T) {
	w := withJobs(t, "a")
	w.lease("x", 1)
	w.wait(30 * time.Minute)
	if d := w.Describe(w.now, StallTime); d.Note != "" {
		t.Errorf("the note is %q", d.Note)
	}
}

func TestALongBacklogIsNoStallWhileItsKeyMoves(t *testing.T) {
	w := withJobs(t, slices.Repeat([]string{"a"}, defaultBounds.followers+100)...)
	for range 20 {
		w.answerNext(time.Second, brokerapi.Settlement{Action: brokerapi.Action_ACK})
	}
	w.Lease(LeaseCall{Worker: "x"}, 1, 1, w.now)
	if d := w.Describe(w.now, StallTime); d.Note != "" {
		t.Errorf("the note is %q", d.Note)
	}
}

func TestAGapThatAnEarlierDispatcherSkippedCountsAsNoMessages(t *testing.T) {
	const restored = 1 << 50
	r := Progress{inherited: []metaapi.Range{{First: 5, Limit: 7}, {First: 8, Limit: restored + 3}}}
	gaps := []meta.Gap{{First: 10, Next: restored}, {First: restored + 20, Next: 2 * restored}}
	if got := r.Ahead(gaps); got != 7 {
		t.Errorf("%d messages are ahead, want 7", got)
	}
}

func TestAKeyIsStillBlockedOnceItsRetryIsDue(t *testing.T) {
	w := ordered(t, 5, "a", "a", "b")
	w.settle(w.lease("x", 1)[0].Ticket, brokerapi.Action_RETRY)
	w.wait(time.Second)
	keys := w.Describe(w.now, StallTime).BlockedKeys(w.now)
	if len(keys) != 1 || string(keys[0].Key) != "a" || keys[0].State != brokerapi.JobState_RETRYING || keys[0].Waiting != 1 {
		t.Errorf("the blocked keys are %v", keys)
	}
}

func TestAJobThatRunsUnusuallyLongIsNamedWhileOthersAreFinished(t *testing.T) {
	w := withJobs(t, "a", "b", "c")
	w.lease("hung", 1)
	w.answerNext(time.Second, brokerapi.Settlement{Action: brokerapi.Action_ACK})
	if d := w.Describe(w.now, StallTime); d.LongRunning != nil {
		t.Errorf("after a second it names %v", d.LongRunning)
	}
	w.wait(time.Minute)
	w.answerNext(time.Second, brokerapi.Settlement{Action: brokerapi.Action_ACK})
	if d := w.Describe(w.now, StallTime); d.LongRunning.GetWorker() != "hung" || d.LongRunningMs != 62_000 || d.Note != "" {
		t.Errorf("the description is %v", d)
	}
}
