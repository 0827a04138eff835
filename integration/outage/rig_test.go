package outage

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
)

// A rig is a cluster with a busy topic and a quiet one, and a client with the defaults.
type rig struct {
	*procs.Cluster
	t      *testing.T
	binary procs.Binary
	client *client.Client
}

func newRig(t *testing.T) *rig {
	t.Helper()
	r := &rig{t: t}
	var err error
	r.binary, err = procs.Build(t.TempDir())
	r.check(err)
	r.Cluster = r.binary.NewCluster(t, 3, 3, 2)
	for _, n := range r.Brokers {
		n.Args = append(n.Args, "--ledger-size", fmt.Sprint(ledgerSize))
	}
	r.Start()
	r.command("topic", "create", topic, "--partitions", fmt.Sprint(partitions)).Output()
	r.command("topic", "create", "quiet").Output()
	r.client, err = client.New(client.Config{Brokers: strings.Split(procs.Addrs(r.Brokers), ",")})
	r.check(err)
	t.Cleanup(r.client.Close)
	return r
}

// command differs from the cluster's in leaving --timeout at its default.
func (r *rig) command(args ...string) *procs.Command {
	return r.binary.Command(r.t, append(args, "--brokers", procs.Addrs(r.Brokers))...)
}

// startGroup runs members until the test ends, and counts the messages that they handle.
func (r *rig) startGroup(name string, members int) *atomic.Int64 {
	handled := new(atomic.Int64)
	var running sync.WaitGroup
	r.t.Cleanup(running.Wait)
	for range members {
		consumer, err := r.client.NewConsumer(r.t.Context(), client.ConsumerConfig{Group: name, Topics: []string{topic}})
		r.check(err)
		running.Go(func() {
			err := consumer.Run(r.t.Context(), func(context.Context, client.Message) error {
				handled.Add(1)
				return nil
			})
			if !errors.Is(err, context.Canceled) {
				r.t.Errorf("a member of %s stopped: %v", name, err)
			}
		})
	}
	return handled
}

// awaitSettled waits until so many members hold the partitions, and have committed them to their ends.
func (r *rig) awaitSettled(group string, members int) {
	r.t.Helper()
	r.Brokers[0].Await("group "+group+" has settled", func() bool {
		d, err := r.client.DescribeGroup(r.t.Context(), group)
		held := make(map[string]int)
		for _, p := range d.Partitions {
			if p.Committed == p.End {
				held[p.Member]++
			}
		}
		short := func(m client.GroupMember) bool { return held[m.ID] != partitions/members }
		return err == nil && len(d.Members) == members && !slices.ContainsFunc(d.Members, short)
	})
}

// stored returns how many messages the busy topic holds.
func (r *rig) stored() (messages int64) {
	r.t.Helper()
	offsets, err := r.client.Offsets(r.t.Context(), topic)
	r.check(err)
	for _, o := range offsets {
		messages += o.End
	}
	return messages
}

// tenures returns the numbers that change whenever a partition or a group changes
// hands, even if it comes back to the same ones.
func (r *rig) tenures() map[string]int64 {
	s, numbers := r.state(), make(map[string]int64)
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

func (r *rig) state() *meta.State {
	r.t.Helper()
	pool := node.Env{}.NewPool()
	defer pool.Close()
	ctx, cancel := context.WithTimeout(r.t.Context(), procs.Patience)
	defer cancel()
	metastore := meta.NewClient(pool, strings.Split(procs.Addrs(r.Metastore), ","), "")
	update, err := meta.Call(ctx, metastore, func(api *metaapi.MetastoreClient, _ string) (*metaapi.Update, error) {
		return api.Watch(ctx, "", 0, 0)
	})
	r.check(err)
	state := meta.NewState()
	state.Merge(update)
	return state
}

func (r *rig) check(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}
