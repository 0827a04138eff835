package e2e

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/canary"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/testkit"
)

var outageLength = flag.Duration("outage", 10*time.Second, "how long the metastore is down, at the least")

const (
	busyTopic        = "orders"
	busyPartitions   = 4
	outageLedgerSize = 32 << 10
	// The canary's messages take over 24 bytes each, so this many fill a ledger.
	ledgerMessages = outageLedgerSize / 24
	// session is the members' timeout. It is half the default, and still above the 3 s after which a node is dead.
	session = 5 * time.Second
	// watchAfterOutage is long enough for a new controller to find a node dead, and for a member's session to expire.
	watchAfterOutage = session + time.Second
)

// The whole metastore is killed under load, and the producers and groups must go on regardless.
func TestProducersAndGroupsRunThroughAnOutageOfTheMetastore(t *testing.T) {
	t.Parallel()
	c := startOutageCluster(t)
	handled := c.startGroup("library", 2)
	printer := c.command("consume", busyTopic, "--group", "printer", "--session-timeout", session.String()).Start()
	printed := func() int64 { return int64(strings.Count(printer.Stdout(), "\n")) }
	c.awaitSettled("library", 2)
	c.awaitSettled("printer", 1)
	stream, err := canary.Start(t.Context(), c.client, busyTopic, 0)
	c.check(err)
	defer stream.Close()
	before := c.epochsAndGrants()

	for _, n := range c.Metastore {
		n.Kill()
	}
	began, early := time.Now(), c.stored()
	c.checkRefusals()
	c.checkNewClients()
	c.check(stream.RunFor(*outageLength - time.Since(began)))
	for c.stored() < early+2*ledgerMessages*busyPartitions {
		c.check(stream.RunFor(time.Second))
	}
	late := c.stored()
	printer.Await("both groups keep up", func() bool { return min(handled.Load(), printed()) >= late })

	lasted := time.Since(began)
	for _, n := range c.Metastore {
		n.Start()
	}
	c.Command(t, "cluster", "status", "--wait").Output()
	c.check(stream.RunFor(watchAfterOutage))
	pause := stream.LongestPause()
	total, err := stream.Finish()
	c.check(err)
	c.awaitSettled("library", 2)
	c.awaitSettled("printer", 1)

	if after := c.epochsAndGrants(); !maps.Equal(before, after) {
		t.Errorf("something changed hands\nbefore: %v\nafter:  %v", before, after)
	}
	c.checkOverdueRolls()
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
// a timeout that outlasts the test.
func (c *outageCluster) checkRefusals() {
	var refused []*procs.Process
	for _, words := range []string{
		"topic create other",
		"topic resize quiet --partitions 2",
		"topic delete quiet --yes",
		"group seek library orders --to earliest",
		"consume quiet --group newcomer",
	} {
		refused = append(refused, c.command(strings.Fields(words+" --timeout 1h")...).Start())
	}
	if _, err := c.client.CreateTopic(c.t.Context(), "other", client.TopicSettings{}); !errors.Is(err, client.ErrUnavailable) {
		c.t.Errorf("creating a topic gave %v", err)
	}
	for _, p := range refused {
		if result := p.Wait(); result.Code != 1 || !strings.Contains(result.Stderr, "cannot reach the metastore") {
			c.t.Errorf("got %+v", result)
		}
	}
	if text := c.command("group", "describe", "library").Output(); !strings.Contains(text, "commits cannot be confirmed") {
		c.t.Errorf("the group is described as:\n%s", text)
	}
}

func (c *outageCluster) checkNewClients() {
	c.command("produce", "quiet").Input("a\nb\n").Output()
	if got := c.command("consume", "quiet", "--from", "-1", "--until-end").Output(); got != "b\n" {
		c.t.Errorf("a new reader printed %q", got)
	}
}

// checkOverdueRolls requires each partition to have written far past its ledger's
// size, and to have rolled since.
func (c *outageCluster) checkOverdueRolls() {
	overdue := make(map[int32]bool)
	for l := range c.state().Ledgers() {
		if l.State == metaapi.LedgerState_CLOSED && l.Extent.Bytes > outageLedgerSize*3/2 {
			overdue[l.Partition] = true
		}
	}
	if len(overdue) != busyPartitions {
		c.t.Errorf("only the partitions %v have made a roll that was overdue", overdue)
	}
}

// An outageCluster has a busy topic and a quiet one, and a client with the defaults.
type outageCluster struct {
	*procs.Cluster
	t      *testing.T
	client *client.Client
}

func startOutageCluster(t *testing.T) *outageCluster {
	t.Helper()
	c := &outageCluster{Cluster: quire.NewCluster(t, 3, 3, 2), t: t}
	for _, n := range c.Brokers {
		n.Args = append(n.Args, "--ledger-size", fmt.Sprint(outageLedgerSize))
	}
	c.Start()
	c.command("topic", "create", busyTopic, "--partitions", fmt.Sprint(busyPartitions)).Output()
	c.command("topic", "create", "quiet").Output()
	c.client = c.Client()
	return c
}

// command differs from the cluster's in leaving --timeout at its default.
func (c *outageCluster) command(args ...string) *procs.Command {
	return quire.Command(c.t, append(args, "--brokers", procs.Addrs(c.Brokers))...)
}

// startGroup runs members until the test ends, and counts the messages that they handle.
func (c *outageCluster) startGroup(name string, members int) *atomic.Int64 {
	handled := new(atomic.Int64)
	var running sync.WaitGroup
	c.t.Cleanup(running.Wait)
	for range members {
		cfg := client.ConsumerConfig{Group: name, Topics: []string{busyTopic}, SessionTimeout: session}
		consumer, err := c.client.NewConsumer(c.t.Context(), cfg)
		c.check(err)
		running.Go(func() {
			err := consumer.Run(c.t.Context(), func(context.Context, client.Message) error {
				handled.Add(1)
				return nil
			})
			if !errors.Is(err, context.Canceled) {
				c.t.Errorf("a member of %s stopped: %v", name, err)
			}
		})
	}
	return handled
}

// awaitSettled waits until so many members hold the partitions, and have committed them to their ends.
func (c *outageCluster) awaitSettled(group string, members int) {
	c.t.Helper()
	c.Brokers[0].Await("group "+group+" has settled", func() bool {
		d, err := c.client.DescribeGroup(c.t.Context(), group)
		held := make(map[string]int)
		for _, p := range d.Partitions {
			if p.Committed == p.End {
				held[p.Member]++
			}
		}
		short := func(m client.GroupMember) bool { return held[m.ID] != busyPartitions/members }
		return err == nil && len(d.Members) == members && !slices.ContainsFunc(d.Members, short)
	})
}

// stored returns how many messages the busy topic holds.
func (c *outageCluster) stored() (messages int64) {
	c.t.Helper()
	offsets, err := c.client.Offsets(c.t.Context(), busyTopic)
	c.check(err)
	for _, o := range offsets {
		messages += o.End
	}
	return messages
}

// epochsAndGrants returns the numbers that change whenever a partition or a group gets a new
// owner, even if that is the same node or member again.
func (c *outageCluster) epochsAndGrants() map[string]int64 {
	s, numbers := c.state(), make(map[string]int64)
	for p := range s.Partitions() {
		numbers[fmt.Sprintf("epoch of %s/%d", s.Topic(p.Topic).Name, p.ID)] = p.Epoch
	}
	for _, g := range s.Groups() {
		numbers["epoch of "+g.Name] = g.Epoch
		for _, c := range s.Cursors(g.ID) {
			numbers[fmt.Sprintf("grant of %s/%d", g.Name, c.Partition)] = c.Grant
		}
	}
	return numbers
}

func (c *outageCluster) state() *meta.State {
	c.t.Helper()
	pool := node.Env{}.NewPool()
	defer pool.Close()
	ctx, cancel := context.WithTimeout(c.t.Context(), testkit.Timeout)
	defer cancel()
	metastore := meta.NewClient(pool, strings.Split(procs.Addrs(c.Metastore), ","), "")
	state, err := metastore.Load(ctx)
	c.check(err)
	return state
}

func (c *outageCluster) check(err error) {
	c.t.Helper()
	testkit.Check(c.t, err)
}
