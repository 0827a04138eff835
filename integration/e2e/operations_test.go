package e2e

import (
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/quire-mq/quire/integration/internal/procs"
)

// These tests follow the procedures of docs/tasks.

// An operator runs commands against one cluster.
type operator struct {
	*procs.Cluster
	t *testing.T
}

func (o operator) cluster(args ...string) *procs.Command {
	return o.Command(o.t, append([]string{"cluster"}, args...)...)
}

func (o operator) status() status {
	o.t.Helper()
	return decode[status](o.t, o.cluster("status", "--json").Run().Stdout)
}

// listed returns what the cluster says of a node, or nothing. A broker that has been
// restarted shares its address for a moment with the record of its former self.
func (o operator) listed(n *procs.Node) (found nodeStatus) {
	o.t.Helper()
	s := o.status()
	for _, listed := range slices.Concat(s.Brokers, s.Bookies, s.Metastore) {
		if listed.Address == n.Addr && !found.Live {
			found = listed
		}
	}
	return found
}

// add starts a node, and waits until the cluster is healthy with it.
func (o operator) add(role string, flags ...string) *procs.Node {
	o.t.Helper()
	n := quire.NewNode(o.t, role, flags...)
	n.Start()
	n.AwaitReady()
	o.cluster("status", "--wait").Output()
	return n
}

func (o operator) addBookie() *procs.Node {
	o.t.Helper()
	return o.add("bookie", "--metastore", procs.Addrs(o.Metastore), "--segment-size", "1MiB", "--repair-rate", "64MiB")
}

// drainAndStop drains a node and stops it for good.
func (o operator) drainAndStop(n *procs.Node) {
	o.t.Helper()
	result := o.cluster("drain", n.Addr).Run()
	if result.Code != 0 {
		o.t.Fatalf("got %+v", result)
	}
	wantParts(o.t, result.Stdout, n.Addr, "safe to stop")
	wantParts(o.t, result.Stderr, "draining", n.Addr)
	wantParts(o.t, o.cluster("status").Run().Stdout, "drained, and safe to stop")
	n.Signal(syscall.SIGTERM)
	n.Wait()
}

// kill ends a node, and waits until forget gets as far as asking about it.
func (o operator) kill(n *procs.Node) {
	o.t.Helper()
	n.Kill()
	o.Brokers[0].Await("the cluster takes the node for dead", func() bool { return o.cluster("forget", n.Addr).Run().Code == 2 })
}

func replaceFlag(n *procs.Node, old, flag, value string) {
	at := slices.Index(n.Args, old)
	n.Args[at], n.Args[at+1] = flag, value
}

func (p topic) owner() string {
	p.t.Helper()
	return decode[description](p.t, p.command("topic describe", "--json").Output()).Partitions[0].Owner
}

func TestBrokersAreMovedFromAndDrained(t *testing.T) {
	t.Parallel()
	o := operator{quire.NewCluster(t, 1, 1, 2).Start(), t}
	first, second := o.Brokers[0], o.Brokers[1]
	p := newTopic(t, o.Cluster, "--replicas", "1")
	p.produce(numbers(0, 100)).Output()

	for _, to := range []*procs.Node{second, first} {
		p.command("cluster move", "0", "--to", to.Addr).Output()
		wantText(t, p.owner(), to.Addr)
	}
	wantError(t, p.command("cluster move", "1", "--to", first.Addr).Run(), 1, "no partition 1")
	wantError(t, p.command("cluster move", "0", "--to", o.Bookies[0].Addr).Run(), 1, "no live broker", first.Addr)

	o.cluster("drain", first.Addr).Output()
	if p.owner() != second.Addr || !o.listed(first).Draining {
		t.Errorf("after the drain, %s owns the partition and the status is %+v", p.owner(), o.status())
	}
	o.cluster("drain", first.Addr, "--cancel").Output()
	p.command("cluster move", "0", "--to", first.Addr).Output()

	o.drainAndStop(first)
	wantError(t, o.cluster("drain", second.Addr).Run(), 1, "broker")
	wantError(t, o.cluster("drain", "nobody").Run(), 1, "nobody")
	p.produce(numbers(100, 200)).Output()
	wantText(t, p.contents(), numbers(0, 200))
}

func TestBookiesAreReplacedAndForgotten(t *testing.T) {
	t.Parallel()
	o := operator{quire.NewCluster(t, 1, 1, 1).Start(), t}
	original := o.Bookies[0]
	p := newTopic(t, o.Cluster, "--replicas", "1")
	p.produce(numbers(0, 100)).Output()
	wantError(t, o.cluster("drain", original.Addr).Run(), 1, "bookie")
	wantError(t, o.cluster("forget", original.Addr, "--yes").Run(), 1, "live")

	replacement := o.addBookie()
	o.drainAndStop(original)
	wantText(t, p.contents(), numbers(0, 100))

	// Raising the replicas copies what is stored, so one holder can then be lost.
	last := o.addBookie()
	wantParts(t, p.command("topic alter", "--replicas", "2", "--quorum", "1").Output(), "2 replicas", "quorum 1")
	o.cluster("status", "--wait").Output()
	o.kill(replacement)
	// With a quorum of 1, the dead bookie may be alone in holding the open ledger's end.
	o.Brokers[0].Await("the owner has closed the open ledger", func() bool {
		return strings.Contains(o.cluster("forget", replacement.Addr).Run().Stdout, "no messages would be lost")
	})
	wantParts(t, o.cluster("forget", replacement.Addr, "--yes").Output(), "no messages would be lost", "forgot bookie")
	wantText(t, p.contents(), numbers(0, 100))
	wantError(t, runFailing(t, replacement, "--log-level", "warn"), 1, "forgotten", "empty its data directory")

	p.command("topic alter", "--replicas", "1").Output()
	o.kill(last)
	unconfirmed := o.cluster("forget", last.Addr).Run()
	wantError(t, unconfirmed, 2, "--yes")
	wantParts(t, unconfirmed.Stdout, "these offsets would be lost", p.name)
	o.cluster("forget", o.listed(last).ID, "--yes").Output()

	o.addBookie()
	o.Brokers[0].Kill() // Its cache still has what was lost.
	o.Brokers[0].Start()
	p.produce("afterwards\n").Output()
	result := p.command("consume", "--until-end").Run()
	wantText(t, result.Stdout, "afterwards\n")
	wantParts(t, result.Stderr, "gap", "lost")
}

func TestMetastoreNodesAreReplaced(t *testing.T) {
	t.Parallel()
	o := operator{quire.NewCluster(t, 3, 1, 1).Start(), t}
	p := newTopic(t, o.Cluster, "--replicas", "1")
	p.produce(numbers(0, 100)).Output()

	o.add("metastore", "--id", "m4", "--join", procs.Addrs(o.Metastore))
	o.drainAndStop(o.Metastore[0])

	// The leader sees a follower's connection close, whereas a new leader would have to wait out its silence.
	lost, kept := 1, 2
	if leads := o.listed(o.Metastore[lost]).Leader; leads != nil && *leads {
		lost, kept = kept, lost
	}
	names := []string{"m1", "m2", "m3"}
	o.kill(o.Metastore[lost])
	o.cluster("forget", names[lost], "--yes").Output()
	o.add("metastore", "--id", "m5", "--join", procs.Addrs(o.Metastore))

	var ids []string
	for _, n := range o.status().Metastore {
		ids = append(ids, n.ID)
	}
	wantText(t, strings.Join(slices.Sorted(slices.Values(ids)), " "), names[kept]+" m4 m5")

	// The two that joined are a majority, which the others have found unaided.
	o.Metastore[kept].Kill()
	o.Command(t, "topic", "create", "later", "--replicas", "1").Output()
	wantText(t, p.contents(), numbers(0, 100))
}

func TestRollingRestartMayChangeAddresses(t *testing.T) {
	t.Parallel()
	o := operator{quire.NewCluster(t, 3, 3, 2).Start(), t}
	p := newTopic(t, o.Cluster)
	producer, input := p.stream()
	for _, n := range slices.Concat(o.Metastore, o.Bookies, o.Brokers) {
		checkStopsCleanly(t, []*procs.Node{n})
		if n == o.Metastore[0] || n == o.Bookies[0] {
			n.Addr = procs.ReserveAddr(t)
			n.Args = append(n.Args, "--listen", n.Addr)
		}
		if n == o.Metastore[0] {
			replaceFlag(n, "--peers", "--join", o.Metastore[1].Addr)
		}
		n.Start()
		n.AwaitReady()
		o.cluster("status", "--wait").Output()
		if _, err := io.WriteString(input, "restarted\n"); err != nil || !o.listed(n).Live {
			t.Fatalf("after restarting %v: %v, %+v", n.Args, err, o.status())
		}
	}
	if err := input.Close(); err != nil || producer.Wait().Code != 0 {
		t.Fatalf("produce failed: %v, %s", err, producer.Stderr())
	}
	_, rest, _ := strings.Cut(p.contents(), "\n")
	wantText(t, rest, strings.Repeat("restarted\n", 8))
}

// wantFirst requires a report to begin with a text, and to give a reason.
func wantFirst(t *testing.T, report, first, reason string) {
	t.Helper()
	if !strings.HasPrefix(report, first) {
		t.Errorf("the report does not begin with %q:\n%s", first, report)
	}
	wantParts(t, report, reason)
}

func TestFullDiskIsFreedByDeletingATopicOrLoweringItsRetention(t *testing.T) {
	t.Parallel()
	flood := strings.Repeat(strings.Repeat("x", 1023)+"\n", 20<<10)
	for name, remedy := range map[string][]string{
		"delete": {"topic delete", "--yes"},
		"alter":  {"topic alter", "--retention-size", "1MiB"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			// Each has its own server, since a disk that is still being freed does not stay full.
			o := operator{newServer(t, "--max-disk", "16MiB").Start(), t}
			p := newTopic(t, o.Cluster)
			// The broker gives its reason only once the partition has stalled, which a short timeout would race with.
			filler := p.produce(flood, "--compression", "none").Start()
			filler.Await("the partition has stalled", func() bool {
				_, metrics := o.Brokers[0].Get("/metrics")
				return strings.Contains(metrics, "\nquire_broker_stalled_partitions 1\n")
			})
			filler.Kill()
			// The bookie may find a little more room after a stall, and the next stall then starts its time anew.
			var refused procs.Result
			o.Brokers[0].Await("a producer can store nothing", func() bool {
				refused = p.produce(flood, "--compression", "none", "--timeout", "2s").Run()
				return strings.Contains(refused.Stderr, "quire: line 1: ")
			})
			wantError(t, refused, 1, "out of space")
			report := o.cluster("status").Run().Stdout
			wantFirst(t, report, "not healthy\n  topic "+p.name+" cannot take writes: ", "read-only")
			wantFirst(t, p.command("topic describe").Output(), "no partition can take writes: ", "out of space")

			p.command(remedy[0], remedy[1:]...).Output()
			o.Brokers[0].Await("the bookie is writable", func() bool { return *o.status().Bookies[0].Writable })
			p.command("topic create", "--if-not-exists").Output()
			p.produce("again\n").Output()
		})
	}
}

func TestLostMajorityIsRestored(t *testing.T) {
	t.Parallel()
	for _, source := range []string{"backup", "survivor"} {
		t.Run(source, func(t *testing.T) {
			t.Parallel()
			o := operator{quire.NewCluster(t, 3, 1, 1).Start(), t}
			p := newTopic(t, o.Cluster, "--replicas", "1")
			p.produce(numbers(0, 100)).Output()
			o.cluster("status", "--wait").Output()

			survivor := o.Metastore[0]
			o.Metastore[1].Kill()
			o.Metastore[2].Kill()
			from := survivor.Dir
			if source == "backup" {
				from = filepath.Join(t.TempDir(), "quire.backup")
				survivor.Await("a backup comes with a warning", func() bool {
					result := o.cluster("backup", from).Run()
					return result.Code == 0 && strings.Contains(result.Stderr, "last knew")
				})
			}
			survivor.Kill()

			restored := o.add("metastore", "--id", "r1", "--restore", from, "--listen", survivor.Addr)
			joined := o.add("metastore", "--id", "r2", "--join", survivor.Addr)
			p.produce(numbers(100, 200)).Output()
			result := p.command("consume", "--until-end").Run()
			wantText(t, result.Stdout, numbers(0, 200))
			wantParts(t, result.Stderr, "gap")

			// A supervisor repeats the command line, which must not go back in time.
			restored.Kill()
			restored.Start()
			o.cluster("status", "--wait").Output()
			wantText(t, p.contents(), numbers(0, 200))

			restored.Kill()
			replaceFlag(restored, "--restore", "--join", joined.Addr)
			restored.Start()
			o.cluster("status", "--wait").Output()
		})
	}
}

func TestBackupReplacesAFileOnlyWithAGoodOne(t *testing.T) {
	t.Parallel()
	o := operator{newServer(t).Start(), t}
	dir := t.TempDir()
	path := filepath.Join(dir, "quire.backup")
	wantParts(t, o.cluster("backup", path).Output(), "0 topics")
	p := newTopic(t, o.Cluster)
	wantParts(t, o.cluster("backup", path).Output(), "1 topic,")
	good := read(t, path)
	wantParts(t, good, p.name)

	wantError(t, o.cluster("backup", dir).Run(), 1, dir, "not a regular file")
	wantError(t, o.cluster("backup", filepath.Join(dir, "absent", "b")).Run(), 1, "absent/b", "no such file")
	notes := filepath.Join(t.TempDir(), "notes.txt")
	write(t, notes, "keep me")
	wantError(t, o.cluster("backup", notes).Run(), 1, notes, "not a backup")
	wantText(t, read(t, notes), "keep me")
	o.Kill()
	wantError(t, o.cluster("backup", path, "--timeout", "2s").Run(), 1, "connection refused")
	wantText(t, read(t, path), good)
	if entries, _ := os.ReadDir(dir); len(entries) != 1 {
		t.Errorf("%s holds %v", dir, entries)
	}

	write(t, path, good[:len(good)-1])
	wantError(t, runFailing(t, quire.NewNode(t, "metastore", "--restore", path)), 1, path, "damaged")
}

func TestStaleBackupSparesANewerOne(t *testing.T) {
	t.Parallel()
	o := operator{quire.NewCluster(t, 1, 1, 2).Start(), t}
	behind, current := o.Brokers[0], o.Brokers[1]
	path := filepath.Join(t.TempDir(), "quire.backup")

	// A drained broker gets no partitions, so creating a topic does not wait for it.
	o.cluster("drain", behind.Addr).Output()
	// A frozen broker may still be sent the first change, but asks for no second.
	behind.Signal(syscall.SIGSTOP)
	for _, name := range []string{"a", "b"} {
		o.Command(t, "topic", "create", name, "--replicas", "1", "--brokers", current.Addr).Output()
	}
	o.cluster("backup", path, "--brokers", current.Addr).Output()
	newer := read(t, path)
	o.Metastore[0].Kill()
	behind.Signal(syscall.SIGCONT)

	wantError(t, o.cluster("backup", path, "--brokers", behind.Addr).Run(), 1, path, "newer")
	wantText(t, read(t, path), newer)
}

func TestAnAllInOneServerWithADamagedLogIsRestored(t *testing.T) {
	t.Parallel()
	for _, source := range []string{"backup", "directory"} {
		t.Run(source, func(t *testing.T) {
			t.Parallel()
			c := newServer(t).Start()
			server, p := c.Brokers[0], newTopic(t, c)
			p.produce(numbers(0, 3)).Output()
			aside := t.TempDir()
			c.Command(t, "cluster", "backup", filepath.Join(aside, "backup")).Output()
			c.Command(t, "topic", "create", "later").Output()
			server.Signal(syscall.SIGTERM)
			server.Wait()

			dir := filepath.Join(server.Dir, "metastore")
			log := []byte(read(t, filepath.Join(dir, "raft.log")))
			log[strings.Index(string(log), "later")] ^= 1
			write(t, filepath.Join(dir, "raft.log"), string(log))
			server.Start()
			wantError(t, server.Wait(), 1, dir, "damaged", "move the directory aside", "--restore")

			if err := os.Rename(dir, filepath.Join(aside, "directory")); err != nil {
				t.Fatal(err)
			}
			server.Args = append(server.Args, "--restore", filepath.Join(aside, source))
			server.Start()
			server.AwaitReady()
			p.produce(numbers(3, 5)).Output()
			wantText(t, p.command("consume", "--until-end").Run().Stdout, numbers(0, 5))

			// The flag may stay, and restores nothing again.
			server.Kill()
			server.Start()
			server.AwaitReady()
			wantText(t, p.command("consume", "--until-end").Run().Stdout, numbers(0, 5))
		})
	}
}
