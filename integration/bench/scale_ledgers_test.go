package bench

import (
	"net/http"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/testkit"
)

const (
	fullLedgers = 2_000_000
	// chainLength is how many ledgers each partition has, so the full size takes 10,000 partitions.
	chainLength = 200
	// commandsPerEntry is about as many as a broker puts in one Raft entry.
	commandsPerEntry = 2000
)

// BenchmarkScaleLedgers measures what takes longer as the metadata grows.
func BenchmarkScaleLedgers(b *testing.B) {
	partitions := scaled(fullLedgers / chainLength)
	subject := counted(partitions*chainLength, "ledgers")
	eachRound(b, subject, func(c *scaleCluster) {
		c.startWithLedgers(partitions)
		serving := true
		for _, n := range c.Brokers {
			serving = serving && c.secondsUntilReady(n) != never
		}
		serving = serving && c.settle()
		if held := c.Metastore[0].Metric("quire_metastore_ledgers"); held < float64(partitions*chainLength) {
			c.b.Fatalf("only %.0f of the synthetic ledgers are left", held)
		}
		results.record(metastoreScrape, subject, largest(c.Metastore, c.millisecondsToScrape))
		results.record(metastoreRestart, subject, c.secondsToRestart(c.follower()))
		if !serving || !c.settle() {
			for _, m := range []measure{brokerScrape, clusterStatus, backupTime, backupPause, brokerRestart} {
				results.record(m, subject, never)
			}
			return
		}
		results.record(brokerScrape, subject, largest(c.Brokers, c.millisecondsToScrape))
		results.record(clusterStatus, subject, c.millisecondsForStatus())
		busy := c.startBusyPartition()
		results.record(backupPause, subject, busy.longestPause(func() {
			results.record(backupTime, subject, c.secondsToBackUp(busy.owner))
		}))
		results.record(brokerRestart, subject, c.secondsToRestart(c.Brokers[0]))
	})
}

// startWithLedgers starts every node but the brokers, and gives each of so many partitions a chain of closed ledgers.
//
// The ledgers are synthetic. The metastore makes their records from the commands that an owner would give, so they have
// the usual size and three whole copies, but no bookie has heard of them. Each has an offset and a size, so it is not
// trimmed. Each has no entries, so that neither repair nor a takeover looks for it on a bookie. The checks of health and
// repair do not count the copies of such a ledger, so they are somewhat quicker than with real ones.
func (c *scaleCluster) startWithLedgers(partitions int) {
	nodes := slices.Concat(c.Metastore, c.Bookies)
	for _, n := range nodes {
		n.Start()
	}
	for _, n := range nodes {
		n.AwaitReady()
	}
	// Until a broker starts, every partition stays at epoch 0.
	var claims []*metaapi.Claim
	for left := partitions; left > 0; left -= limits.Partitions {
		topic := &metaapi.Topic{Name: c.newName(), Partitions: int32(min(left, limits.Partitions)), Replicas: 3, Quorum: 2, MaxMessageBytes: limits.MessageBytes}
		id := c.propose([]*metaapi.Command{{CreateTopic: &metaapi.CreateTopic{Topic: topic}}})[0]
		for partition := range topic.Partitions {
			claims = append(claims, &metaapi.Claim{Topic: id, Partition: partition})
		}
	}
	last, commands := make([]int64, len(claims)), make([]*metaapi.Command, len(claims))
	for offset := range int64(chainLength) {
		for i, claim := range claims {
			commands[i] = &metaapi.Command{OpenLedger: &metaapi.OpenLedger{Claim: claim, After: last[i], OffsetLimit: offset + 1}}
		}
		last = c.propose(commands)
		now := time.Now().UnixMilli()
		extent := &metaapi.Extent{Bytes: 1024, FirstOffset: offset, EndOffset: offset + 1, FirstTime: now, LastTime: now}
		for i, claim := range claims {
			commands[i] = &metaapi.Command{CloseLedger: &metaapi.CloseLedger{Claim: claim, Ledger: last[i], Extent: extent}}
		}
		c.propose(commands)
	}
}

// propose gives commands straight to the metastore, and returns their results. A busy leader may take the bookies for
// dead for a while, so an entry is repeated until it has enough of them. Every command is safe to repeat.
func (c *scaleCluster) propose(commands []*metaapi.Command) (values []int64) {
	ctx := c.within(patience)
	short := func(o *metaapi.Outcome) bool {
		return o.Refusal != nil && o.Refusal.Code == metaapi.Code_NOT_ENOUGH_BOOKIES
	}
	for entry := range slices.Chunk(commands, commandsPerEntry) {
		send := func(api *metaapi.MetastoreClient, cluster string) (*metaapi.Outcomes, error) {
			return api.Propose(ctx, cluster, entry)
		}
		reply := testkit.Must(meta.CallLeader(ctx, c.meta, send))(c.b)
		for slices.ContainsFunc(reply.Outcomes, short) && backoff.Sleep(ctx, time.Second) {
			reply = testkit.Must(meta.CallLeader(ctx, c.meta, send))(c.b)
		}
		for _, o := range reply.Outcomes {
			if o.Refusal != nil {
				c.b.Fatalf("the metastore refused a command: %s", o.Refusal.Message)
			}
			values = append(values, o.Value)
		}
	}
	return values
}

// follower returns a metastore node whose restart needs no election.
func (c *scaleCluster) follower() *procs.Node {
	if c.Metastore[0].Metric("quire_metastore_is_leader") == 1 {
		return c.Metastore[1]
	}
	return c.Metastore[0]
}

func (c *scaleCluster) secondsToRestart(n *procs.Node) float64 {
	n.Kill()
	return c.secondsUntilReady(n)
}

func (c *scaleCluster) millisecondsToScrape(n *procs.Node) float64 {
	began := time.Now()
	if status, body := n.Get("/metrics"); status != http.StatusOK {
		return c.giveUp("a scrape", body)
	}
	return milliseconds(time.Since(began))
}

func (c *scaleCluster) millisecondsForStatus() float64 {
	command, began := c.Command(c.b, "cluster", "status"), time.Now()
	// The exit code does not count, since the command fails after it has printed the status of an unhealthy cluster.
	if result := command.Run(); result.Stdout == "" {
		return c.giveUp("cluster status", result.Stderr)
	}
	return milliseconds(time.Since(began))
}

func (c *scaleCluster) secondsToBackUp(broker *procs.Node) float64 {
	// The command keeps the file's memory out of this process, whose pauses would count as the cluster's.
	command := c.Command(c.b, "cluster", "backup", filepath.Join(c.b.TempDir(), "backup"), "--brokers", broker.Addr)
	began := time.Now()
	command.Output()
	return time.Since(began).Seconds()
}
