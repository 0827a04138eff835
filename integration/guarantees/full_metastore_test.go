package guarantees_test

import (
	"strings"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// The all-in-one server is one node of each role on one disk.
func TestOnASharedDiskThatIsFullNodesRestartAndATopicCanBeDeleted(t *testing.T) {
	f := start(t, config{Bookies: 1}, client.TopicSettings{Replicas: 1})
	m, bookie := f.Metastores[0], f.Bookies[0]
	m.Stop()
	for _, name := range must(m.Disk.Mount().List(m.Dir))(t) {
		fsys, path := bookie.Disk.Mount(), m.Dir+"/"+name
		f.succeed(fsys.MkdirAll(m.Dir))
		f.succeed(disk.Replace(fsys, path, must(disk.ReadFile(m.Disk.Mount(), path))(t)))
	}
	m.Disk = bookie.Disk
	m.Start().AwaitReady()
	f.store(f.owner(), batch(0, 0, "a"))

	m.Disk.SetCapacity(m.Disk.Used())
	f.Until("the disk is said to be full", func() bool { return strings.Contains(bookie.Record().ReadOnly, "full") })
	// These are refused, but go in the log, and outgrow the space that it had allocated.
	bulk := &metaapi.Topic{Name: strings.Repeat("x", 100_000)}
	for range 5 {
		f.Propose(&metaapi.Command{CreateTopic: &metaapi.CreateTopic{Topic: bulk}})
	}
	f.Kill(f.Nodes()...)
	m.Start().AwaitReady()
	bookie.Start()
	f.Brokers[0].Start().AwaitReady()
	f.succeed(f.Client().DeleteTopic(t.Context(), f.topic.Name))
}
