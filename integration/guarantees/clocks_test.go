package guarantees_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/testkit"
)

const (
	eightDays = 8 * 24 * time.Hour
	tenYears  = 10 * 365 * 24 * time.Hour
)

// storeOnTime stores a message, and checks that its append time is the true time.
func (f fixture) storeOnTime(broker *node, value string) {
	f.t.Helper()
	offset := f.store(broker, batch(0, 0, value))
	response := testkit.Must(broker.BrokerAPI().Fetch(f.t.Context(), f.fetchRequest(offset, 0)))(f.t)
	stamp := time.UnixMilli(response.Results[0].Batches[0].AppendTime)
	if off := time.Until(stamp); off.Abs() > time.Minute {
		f.t.Fatalf("the append time of %q is off by %v", value, off)
	}
}

// awaitTrim has the owner judge the chain by its clock. Each restart leaves a ledger without messages, which goes
// in the same step as whatever has expired.
func (f fixture) awaitTrim(broker *node) {
	f.t.Helper()
	for range 2 {
		broker.Stop()
		broker.Start().AwaitReady()
		f.owner()
	}
	f.Until("the empty ledgers are trimmed", func() bool {
		return !slices.ContainsFunc(f.Chain(f.topic, 0), func(l *metaapi.Ledger) bool {
			return l.Extent != nil && l.Extent.FirstOffset == l.Extent.EndOffset
		})
	})
}

func (f fixture) awaitProblem(text string) {
	f.t.Helper()
	f.Await("the status says "+text, func() error {
		if problems := strings.Join(f.Health().Problems, "; "); !strings.Contains(problems, text) {
			return fmt.Errorf("it says %q", problems)
		}
		return nil
	})
}

func TestOneWrongClockDeletesNothingStampsNothingAndIsNamed(t *testing.T) {
	t.Parallel()
	for _, role := range []string{"broker", "metastore"} {
		for offset, words := range map[time.Duration]string{eightDays: "ahead of", -tenYears: "behind"} {
			t.Run(fmt.Sprint(role, " ", words), func(t *testing.T) {
				f := start(t, config{}, client.TopicSettings{})
				b, wrong := f.owner(), f.Leader()
				if role == "broker" {
					wrong = b
				}
				f.storeOnTime(b, "before")
				wrong.SetClockOffset(offset)
				f.storeOnTime(b, "at the jump")
				f.awaitTrim(b)
				f.storeOnTime(b, "after a restart")
				f.wantValues("before", "at the jump", "after a restart")

				f.awaitProblem(fmt.Sprintf("the clock of %s %s is ", role, wrong.Addr()))
				f.awaitProblem(words + " the other machines'")
				if got := f.Leader().Metric("quire_metastore_wrong_clocks"); got != 1 {
					t.Errorf("%v clocks are counted as wrong", got)
				}
				wrong.SetClockOffset(0)
				f.AwaitHealthy()
			})
		}
	}
}

func TestClusterTimeGoesOnWithoutTheMetastore(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	b := f.owner()
	f.Metastores[0].Kill()
	b.SetClockOffset(tenYears)
	f.storeOnTime(b, "a")
	// Without a metastore to take leave of, the other nodes would be slow to stop.
	f.Metastores[0].Start().AwaitReady()
}

func TestAJumpOfEveryClockDeletesNothingStampsNothingAndIsReported(t *testing.T) {
	f := start(t, config{OneMachine: true}, client.TopicSettings{})
	b := f.owner()
	f.storeOnTime(b, "before")
	for _, n := range f.Nodes() {
		n.SetClockOffset(eightDays)
	}
	f.awaitProblem("the clock of broker " + b.Addr() + " has jumped")
	f.storeOnTime(b, "after")
	// A change of quorum rolls the ledger, and has the chain judged.
	f.alter(client.TopicSettings{Quorum: 3})
	f.Until("the ledger is closed", func() bool { return f.closedUpTo(f.topic) == 2 })
	f.storeOnTime(b, "rolled")
	f.wantValues("before", "after", "rolled")
}

func (f fixture) restartWithClocks(offset time.Duration) {
	f.t.Helper()
	for _, n := range slices.Backward(f.Nodes()) {
		n.Stop()
		n.SetClockOffset(offset)
	}
	f.StartAll()
}

func TestALoneMachineThatStartsWithAWrongClockDeletesNothing(t *testing.T) {
	f := start(t, config{OneMachine: true}, client.TopicSettings{})
	b := f.owner()
	f.store(b, batch(0, 0, "a"))
	for range 2 {
		f.restartWithClocks(eightDays)
		f.awaitTrim(b)
		f.wantValues("a")
	}
}

func TestMessagesStampedWhileOneOfTwoClocksIsBehindAreKept(t *testing.T) {
	f := start(t, config{OneMachine: true}, client.TopicSettings{})
	b := f.owner()
	b.Stop()
	b.Machine = "second"
	b.SetClockOffset(-eightDays)
	b.Start().AwaitReady()
	// Append times never go back, so only a partition that is new or has been idle can be stamped early.
	f.topic = f.CreateTopic("new", client.TopicSettings{})
	f.store(f.owner(), batch(0, 0, "a"))
	b.Stop()
	b.SetClockOffset(0)
	f.awaitTrim(b.Start())
	f.wantValues("a")
}

func TestMessagesStampedYearsAheadStillExpire(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	b := f.owner()
	f.restartWithClocks(tenYears)
	f.store(b, batch(0, 0, "a"))
	f.restartWithClocks(0)
	f.alter(client.TopicSettings{Retention: time.Second})
	f.awaitStart(1)
}
