// Package outage takes the whole metastore away from a cluster of real processes
// under load, and holds its producers and groups to going on regardless.
package outage

import (
	"errors"
	"flag"
	"maps"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/canary"
	"github.com/quire-mq/quire/internal/gen/metaapi"
)

var length = flag.Duration("outage", 10*time.Second, "how long the metastore is down, at the least")

const (
	topic      = "orders"
	partitions = 4
	ledgerSize = 32 << 10
	// A drill's messages take over 24 bytes each, so this many fill a ledger.
	ledgerMessages = ledgerSize / 24
	// aftermath outlasts a new controller's first verdicts, and a member's session.
	aftermath = 11 * time.Second
)

func TestProducersAndGroupsRunThroughAnOutageOfTheMetastore(t *testing.T) {
	r := newRig(t)
	handled := r.startGroup("library", 2)
	printer := r.command("consume", topic, "--group", "printer").Start()
	printed := func() int64 { return int64(strings.Count(printer.Stdout(), "\n")) }
	r.awaitSettled("library", 2)
	r.awaitSettled("printer", 1)
	stream, err := canary.Start(t.Context(), r.client, topic, 0)
	r.check(err)
	defer stream.Close()
	before := r.tenures()

	for _, n := range r.Metastore {
		n.Kill()
	}
	began, early := time.Now(), r.stored()
	r.checkRefusals()
	r.checkNewClients()
	r.check(stream.RunFor(*length - time.Since(began)))
	for r.stored() < early+2*ledgerMessages*partitions {
		r.check(stream.RunFor(time.Second))
	}
	late := r.stored()
	printer.Await("both groups keep up", func() bool { return min(handled.Load(), printed()) >= late })

	lasted := time.Since(began)
	for _, n := range r.Metastore {
		n.Start()
	}
	r.Command(t, "cluster", "status", "--wait").Output()
	r.check(stream.RunFor(aftermath))
	pause := stream.LongestPause()
	total, err := stream.Finish()
	r.check(err)
	r.awaitSettled("library", 2)
	r.awaitSettled("printer", 1)

	if after := r.tenures(); !maps.Equal(before, after) {
		t.Errorf("something changed hands\nbefore: %v\nafter:  %v", before, after)
	}
	r.checkOverdueRolls()
	if handled.Load() != total {
		t.Errorf("the library's group handled %d of %d messages", handled.Load(), total)
	}
	printer.Signal(syscall.SIGTERM)
	result := printer.Wait()
	distinct := int64(len(slices.Compact(slices.Sorted(strings.Lines(result.Stdout)))))
	if result.Code != 0 || result.Stderr != "" || printed() != total || distinct != total {
		t.Errorf("consume printed %d lines, %d distinct, of %d, and ended with %d and %q", printed(), distinct, total, result.Code, result.Stderr)
	}
	t.Logf("down for %v, with %d of the %d messages; the producer's longest pause was %v",
		lasted.Round(time.Second), late-early, total, pause.Round(time.Millisecond))
}

// checkRefusals requires what needs the metastore to say so, without waiting for
// a timeout that outlasts the test's patience.
func (r *rig) checkRefusals() {
	var refused []*procs.Process
	for _, words := range []string{
		"topic create other",
		"topic resize quiet --partitions 2",
		"topic delete quiet --yes",
		"group seek library orders --to earliest",
		"consume quiet --group newcomer",
	} {
		refused = append(refused, r.command(strings.Fields(words+" --timeout 1h")...).Start())
	}
	if _, err := r.client.CreateTopic(r.t.Context(), "other", client.TopicSettings{}); !errors.Is(err, client.ErrUnavailable) {
		r.t.Errorf("creating a topic gave %v", err)
	}
	for _, p := range refused {
		if result := p.Wait(); result.Code != 1 || !strings.Contains(result.Stderr, "cannot reach the metastore") {
			r.t.Errorf("got %+v", result)
		}
	}
	if text := r.command("group", "describe", "library").Output(); !strings.Contains(text, "commits cannot be confirmed") {
		r.t.Errorf("the group is described as:\n%s", text)
	}
}

func (r *rig) checkNewClients() {
	r.command("produce", "quiet").Input("a\nb\n").Output()
	if got := r.command("consume", "quiet", "--from", "-1", "--until-end").Output(); got != "b\n" {
		r.t.Errorf("a new reader printed %q", got)
	}
}

// checkOverdueRolls requires each partition to have written far past its ledger's
// size, and to have rolled since.
func (r *rig) checkOverdueRolls() {
	overdue := make(map[int32]bool)
	for l := range r.state().Ledgers() {
		if l.State == metaapi.LedgerState_CLOSED && l.Extent.Bytes > ledgerSize*3/2 {
			overdue[l.Partition] = true
		}
	}
	if len(overdue) != partitions {
		r.t.Errorf("only the partitions %v have made a roll that was overdue", overdue)
	}
}
