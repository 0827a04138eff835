package guarantees_test

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testkit"
)

// noRecoveryWait has recovery go on without a bookie that is down as soon as it may.
var noRecoveryWait = broker.Config{RecoveryWait: time.Millisecond}

// A blackout is a power cut just after two of three bookies have confirmed "paid" at offset 1.
type blackout struct {
	fixture
	broker *node
	// bad and sound hold the message, and behind does not.
	bad, sound, behind *node
	// before is the bad bookie's disk without the message.
	before testcluster.DiskCopy
}

func startBlackout(t *testing.T, cfg config) blackout {
	t.Helper()
	f := start(t, cfg, client.TopicSettings{})
	b := blackout{fixture: f, broker: f.owner(), bad: f.Bookies[0], sound: f.Bookies[1], behind: f.Bookies[2]}
	f.wantOffset(<-f.submit(b.broker, brokerapi.Acks_ALL, batch(0, 0, "first")), 0)
	b.before = b.bad.CopyDisk()
	f.cutRequests(b.broker, b.behind)
	f.wantOffset(f.produce(b.broker, batch(0, 0, "paid")), 1)
	f.CutPower(f.Nodes()...)
	f.Net.Heal()
	return b
}

func (b blackout) restoreOldDisk() { b.bad.RestoreDisk(b.before) }

// damageLastWrite flips so many bits of the message, and erases whatever was written after it.
func (b blackout) damageLastWrite(bits int64) {
	b.t.Helper()
	path, fsys := b.segments(b.bad)[0], b.bad.Disk.Mount()
	data := testkit.Must(disk.ReadFile(fsys, path))(b.t)
	at := bytes.Index(data, []byte("paid"))
	// The record ends one byte after its value.
	clear(data[at+len("paid")+1:])
	b.check(disk.Replace(fsys, path, data))
	for bit := range bits {
		b.check(b.bad.Disk.FlipBit(path, 8*int64(at)+bit))
	}
}

func (b blackout) startAllBut(away *node) {
	b.t.Helper()
	for _, n := range b.Nodes() {
		if n != away {
			n.Start().AwaitReady()
		}
	}
}

// awaitWaitFor waits until the owner says that it needs a bookie, and fails if it goes on without.
func (f fixture) awaitWaitFor(owner, bookie *node) {
	f.t.Helper()
	f.Await("the owner says what it waits for", func() error {
		got := f.seek(owner, nil)
		if got.Error == nil {
			f.t.Fatalf("the partition is served, up to offset %d, without %s", got.EndOffset, bookie.Name)
		}
		if !strings.Contains(got.Error.Message, bookie.Addr()) {
			return got.Error
		}
		return nil
	})
}

func TestRecoveryAfterAPowerCutWaitsForTheSoundHolder(t *testing.T) {
	t.Parallel()
	for name, damage := range map[string]func(blackout){
		"an older disk":        blackout.restoreOldDisk,
		"a garbled last write": func(b blackout) { b.damageLastWrite(5) },
	} {
		t.Run(name, func(t *testing.T) {
			b := startBlackout(t, config{ShortTimeouts: true})
			damage(b)
			b.startAllBut(b.sound)
			b.Until("the owner says that it waits without a limit", func() bool {
				return strings.HasSuffix(b.unwritable("orders"), "; bring it back, or forget it if it is gone for good")
			})
			b.awaitWaitFor(b.broker, b.sound)
			b.sound.Start()
			b.store(b.broker, batch(0, 0, "after"))
			b.wantReading("0:first", "1:paid", "2:after")
			b.awaitWhole(2, b.Bookies...)
		})
	}
}

func TestARecoveryThatWaitsSaysWhatEndsTheWait(t *testing.T) {
	t.Parallel()
	for advice, damage := range map[string]func(blackout){
		"; start it, or after 1h0m0s (--recovery-wait) the partition goes on with a gap": blackout.restoreOldDisk,
		"; bring it back, or forget it if it is gone for good":                           func(b blackout) { b.damageLastWrite(1) },
	} {
		t.Run(advice, func(t *testing.T) {
			b := startBlackout(t, config{Broker: broker.Config{RecoveryWait: time.Hour}, ShortTimeouts: true})
			damage(b)
			b.startAllBut(b.sound)
			b.Until("the owner gives the advice", func() bool { return strings.HasSuffix(b.unwritable("orders"), advice) })
		})
	}
}

func TestRecoveryThatGoesOnWithoutTheSoundHolderReusesNoOffset(t *testing.T) {
	b := startBlackout(t, config{Broker: noRecoveryWait, ShortTimeouts: true})
	b.restoreOldDisk()
	b.startAllBut(b.sound)
	after := b.store(b.broker, batch(0, 0, "after"))
	b.wantReading("0:first", fmt.Sprint("lost 1-", after), fmt.Sprint(after, ":after"))
}

func TestAfterAPowerCutABookieThatIsGoneIsForgottenAndNothingIsLost(t *testing.T) {
	b := startBlackout(t, config{ShortTimeouts: true})
	b.startAllBut(b.behind)
	b.awaitWaitFor(b.broker, b.behind)
	operator := b.Client(b.broker)
	b.check(operator.Forget(t.Context(), testkit.Must(operator.PreviewForget(t.Context(), b.behind.Addr()))(t)))
	after := b.store(b.broker, batch(0, 0, "after"))
	b.wantReading("0:first", "1:paid", fmt.Sprint("lost 2-", after), fmt.Sprint(after, ":after"))
}

func TestRecoveryNeverGoesOnWithoutAHolderThatItKnowsItNeeds(t *testing.T) {
	t.Parallel()
	for name, absent := range map[string]func(blackout){
		"it is down, and another has a flipped bit": func(b blackout) {
			b.damageLastWrite(1)
			b.startAllBut(b.sound)
		},
		"it is live, and out of the broker's reach": func(b blackout) {
			b.restoreOldDisk()
			b.Cut(b.broker, b.sound)
			b.StartAll()
		},
	} {
		t.Run(name, func(t *testing.T) {
			b := startBlackout(t, config{Broker: noRecoveryWait, ShortTimeouts: true})
			absent(b)
			b.awaitWaitFor(b.broker, b.sound)
			// The wait would have run out by the time that a node started now has been found dead.
			clock := b.AddBroker()
			id := clock.Record().ID
			b.Freeze(clock)
			b.Until("the frozen broker is found dead", func() bool {
				n := b.State().Node(id)
				return n == nil || !n.Live
			})
			b.awaitWaitFor(b.broker, b.sound)
			clock.Kill()

			b.Net.Heal()
			if !b.sound.Running() {
				b.sound.Start()
			}
			b.store(b.broker, batch(0, 0, "after"))
			b.wantReading("0:first", "1:paid", "2:after")
		})
	}
}

func TestRecoveryAfterACrashGoesOnWithoutALiveBookieWhoseDiskHasFailed(t *testing.T) {
	settings := bufferedSingle
	settings.Replicas = 3
	f := start(t, config{Broker: noRecoveryWait}, settings)
	owner, crashed, failing := f.owner(), f.Bookies[0], f.Bookies[1]
	f.awaitFirstSyncs(f.Bookies...)
	f.wantOffset(<-f.submit(owner, brokerapi.Acks_ALL, batch(0, 0, "a")), 0)
	f.Kill(owner, crashed)
	// It cannot sync the buffered entry, so it answers no fence.
	failing.Disk.Inject(disktest.Nth(1, syscall.EIO, disktest.Sync))
	crashed.Start().AwaitReady()
	owner.Start().AwaitReady()
	after := f.store(owner, batch(0, 0, "after"))
	f.wantReading("0:a", fmt.Sprint("lost 1-", after), fmt.Sprint(after, ":after"))
}

func TestRecoveryAfterAPowerCutDoesNotWaitForADiskThatWasReplaced(t *testing.T) {
	b := startBlackout(t, config{})
	b.bad.Wipe()
	b.StartAll()
	b.store(b.broker, batch(0, 0, "after"))
	b.wantReading("0:first", "1:paid", "2:after")
}

func TestFlippedBitInTheOnlyCopysLastWriteIsAGap(t *testing.T) {
	f := start(t, config{Bookies: 1}, client.TopicSettings{Replicas: 1})
	b := blackout{fixture: f, broker: f.owner(), bad: f.Bookies[0]}
	f.store(b.broker, batch(0, 0, "paid"))
	f.CutPower(f.Nodes()...)
	b.damageLastWrite(1)
	f.StartAll()
	after := f.store(b.broker, batch(0, 0, "after"))
	f.wantReading(fmt.Sprint("lost 0-", after), fmt.Sprint(after, ":after"))
}

func TestDiskPutBackWithinARunIsRepaired(t *testing.T) {
	f := start(t, config{Broker: smallLedgers}, client.TopicSettings{})
	b := f.Bookies[0]
	old := b.CopyDisk()
	f.storeClosedLedgers(3)
	b.Kill()
	b.RestoreDisk(old)
	b.Start().AwaitReady()
	if record := b.Record(); record.SureSince != record.Run {
		t.Fatalf("it has joined without noticing, as %v", record)
	}
	f.awaitWhole(3, b)
}

func TestDiskPutBackUnderAnOpenLedgerIsRepaired(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	b, owner := f.Bookies[0], f.owner()
	f.awaitLength(1, b)
	old := b.CopyDisk()
	f.storeOnEveryReplica(3)
	// The owner closes the ledger, on the word of the earlier run, only once the bookie is back.
	f.Cut(owner, f.Metastores...)
	b.Kill()
	b.RestoreDisk(old)
	b.Start().AwaitReady()
	f.Net.Heal()
	f.awaitWhole(3, b)
}

func TestDiskPutBackToBeforeARepairIsRepairedAgain(t *testing.T) {
	f := start(t, config{Broker: smallLedgers, Metastore: shortGrace}, client.TopicSettings{})
	b := f.Bookies[0]
	b.Stop()
	f.store(f.owner(), batch(0, 0, padded("0")))
	f.Until("its ledger is closed", func() bool { return len(f.closedLedgers()) == 1 })
	// Without sources, the bookie begins its run and copies nothing.
	f.Cut(b, f.Bookies...)
	b.Start().AwaitReady()
	old := b.CopyDisk()
	f.Net.Heal()
	f.awaitWhole(1, b)

	b.Stop()
	b.RestoreDisk(old)
	b.Start().AwaitReady()
	f.awaitWhole(1, b)
}

func TestLedgersThatAnOlderDiskBringsBackAreDeletedAgain(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	f.storeOnEveryReplica(2)
	b := f.Bookies[0]
	id, old := b.Record().ID, b.CopyDisk()
	f.check(f.Client().DeleteTopic(t.Context(), f.topic.Name))
	deleted := func() bool {
		return b.Metric("quire_bookie_ledgers") == 0 && len(slices.Collect(f.State().Tombstones(id))) == 0
	}
	f.Until("the ledger is deleted", deleted)
	b.Kill()
	b.RestoreDisk(old)
	b.Start().AwaitReady()
	f.Until("the ledger is deleted again", deleted)
}

// wantRefused waits until a bookie has stopped for a reason, and fails if it joins.
func (f fixture) wantRefused(b *node, reason string) {
	f.t.Helper()
	f.Until(b.Name+" is refused", func() bool {
		err := b.Ready()
		if err == nil {
			f.t.Fatalf("%s has joined", b.Name)
		}
		return strings.Contains(err.Error(), reason)
	})
	wantErrorText(f.t, b.AwaitExit(), reason)
}

func TestCopyOfALiveBookiesDirectoryIsRefused(t *testing.T) {
	t.Parallel()
	for name, since := range map[string]func(*node){
		"of the same run":   func(*node) {},
		"of an earlier run": func(b *node) { b.Stop(); b.Start().AwaitReady() },
	} {
		t.Run(name, func(t *testing.T) {
			f := start(t, config{Bookies: 1}, client.TopicSettings{Replicas: 1})
			live := f.Bookies[0]
			old := live.CopyDisk()
			since(live)
			f.store(f.owner(), batch(0, 0, "a"))
			run := live.Record().Run

			second := f.NewBookie()
			second.RestoreDisk(old)
			f.wantRefused(second.Start(), "already running at "+live.Addr())
			if record := live.Record(); record.Run != run || live.Ready() != nil {
				t.Fatalf("the live bookie is recorded as %v, and says %v", record, live.Ready())
			}
			f.wantValues("a")

			// A supervisor that keeps starting the copy must not have it join while the bookie restarts.
			live.Stop()
			f.wantRefused(second.Start(), "remove the file duplicate")
			f.check(second.Disk.Mount().Remove(second.Dir + "/duplicate"))
			second.Start().AwaitReady()
		})
	}
}

func TestCopyOfABookiesDirectoryWaitsWhileOnlyTheMetastoreHearsThatBookie(t *testing.T) {
	f := start(t, config{Bookies: 1}, client.TopicSettings{Replicas: 1})
	live, second := f.Bookies[0], f.NewBookie()
	second.RestoreDisk(live.CopyDisk())
	f.Cut(second, live)
	second.Start()
	f.Until("the copy says what it waits for", func() bool {
		err := second.Ready()
		if err == nil {
			t.Fatal("the copy has joined")
		}
		return strings.Contains(err.Error(), live.Addr())
	})
	live.Kill()
	second.AwaitReady()
}

func TestTakeoverEndsWithoutATailThatOneBookieCannotRead(t *testing.T) {
	t.Parallel()
	for name, crash := range map[string]func(fixture) []*node{
		"the broker crashed": func(f fixture) []*node { return f.Brokers },
		"every node crashed": fixture.Nodes,
	} {
		t.Run(name, func(t *testing.T) {
			f := start(t, config{}, client.TopicSettings{})
			owner, failing := f.owner(), f.Bookies[2]
			// The first segment stays readable, so that the bookie does not go offline.
			values := f.storeOnEveryReplica(40)
			f.cutRequests(owner, f.Bookies[:2]...)
			<-f.submit(owner, brokerapi.Acks_ONE, batch(0, 0, "unacknowledged"))
			f.Kill(crash(f)...)
			f.Net.Heal()
			for _, n := range slices.Concat(f.Metastores, f.Bookies) {
				if !n.Running() {
					n.Start().AwaitReady()
				}
			}
			first := f.segments(failing)[0]
			failing.Disk.Inject(func(op disktest.Op) error {
				if op.Kind == disktest.Read && strings.HasSuffix(op.Path, ".segment") && op.Path != first {
					return syscall.EIO
				}
				return nil
			})
			owner.Start().AwaitReady()
			if offset := f.store(owner, batch(0, 0, "after")); offset != int64(len(values)) {
				t.Fatalf("writing resumed at offset %d", offset)
			}
			f.wantValues(append(values, "after")...)
		})
	}
}
