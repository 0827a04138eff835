package access_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/authtoken"
	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testcluster/secrets"
	"github.com/quire-mq/quire/internal/testkit"
	"github.com/quire-mq/quire/internal/trust"
)

const unauthenticated = brokerapi.ErrorCode_UNAUTHENTICATED

// The bookie cannot record the revocation either, so that only the owner can refuse the token.
func TestTheOwnerRefusesARevokedTokenThatACutOffBrokerForwards(t *testing.T) {
	f := startWith(t, testcluster.Config{Bookies: 1, ShortTimeouts: true})
	ctx := t.Context()
	app, kept := f.createToken(rights{Admin: on("")}), f.createToken(rights{Admin: on("")})
	testkit.Must(f.admin.CreateQueue(ctx, "jobs", client.QueueSettings{Topic: "orders"}))(t)
	testkit.Must(f.join(f.thriftClient(f.owner, app.secret), "ada", "orders"))(t)
	if f.State().Node(f.State().GroupNamed("team").Coordinator).Address == f.other.Addr() {
		f.owner, f.other = f.other, f.owner
		f.check(f.admin.MovePartition(ctx, "orders", 0, f.owner.Addr()))
	}
	f.check(f.send(f.producer(f.admin), 1))
	ticket := testkit.Must(f.lease(f.thriftClient(f.other, app.secret)))(t)
	testkit.Must(f.thriftClient(f.other, kept.secret).ListTokens(ctx))(t)
	behindOnePort := f.connect(client.Config{
		Brokers: on(f.other.Addr()), TLS: f.clientTLS(f.Secrets.Dir), Token: app.secret, Timeout: client.Forever,
	})
	producer := f.producer(behindOnePort)

	f.Cut(f.other, f.Metastores[0])
	f.Bookies[0].Disk.Inject(func(op disktest.Op) error {
		if op.Kind == disktest.Create && strings.Contains(op.Path, "revoked") {
			return syscall.EIO
		}
		return nil
	})
	err := f.thriftClient(f.owner, kept.secret).RevokeToken(ctx, app.name, 0)
	if !strings.Contains(fmt.Sprint(err), "1 of 1 bookies have not recorded it") {
		t.Errorf("the revocation gave %v", err)
	}
	f.Net.Cut(f.Clients, f.owner.Host)
	defer f.Net.Heal()

	send := &brokerapi.SendRequest{Topic: "orders", Messages: []*brokerapi.Message{{}}}
	seek := &brokerapi.SeekRequest{Queries: []*brokerapi.SeekQuery{{Topic: "orders"}}}
	ack := &brokerapi.SettleRequest{
		Queue: "jobs", Settlements: []*brokerapi.Settlement{{Ticket: ticket, Action: brokerapi.Action_ACK}},
	}
	beat := &brokerapi.Heartbeat{Group: "team", Member: "ada", Token: 1, Version: 1}
	for name, call := range map[string]func(api) error{
		"send":    func(b api) error { return partError(b.Send(ctx, send)) },
		"receive": func(b api) error { return partError(b.Receive(ctx, fromStart(0, "orders"))) },
		"seek":    func(b api) error { return partError(b.Seek(ctx, seek)) },
		"lease": func(b api) error {
			return errorOf(b.Lease(ctx, &brokerapi.LeaseRequest{Queue: "jobs", Worker: "ada"}))
		},
		"settle":        func(b api) error { return errorOf(b.Settle(ctx, ack)) },
		"describeQueue": func(b api) error { return errorOf(b.DescribeQueue(ctx, "jobs", false)) },
		"heartbeat":     func(b api) error { return errorOf(b.Heartbeat(ctx, beat)) },
		"submitPlan":    func(b api) error { return b.SubmitPlan(ctx, "team", 0, nil, false) },
	} {
		if err := call(f.thriftClient(f.other, app.secret)); codeOf(err) != unauthenticated {
			t.Errorf("%s with the revoked token: got %v", name, err)
		}
		if err := call(f.thriftClient(f.other, kept.secret)); err != nil {
			t.Errorf("%s with a token that is in force: got %v", name, err)
		}
	}
	f.want(f.send(producer, 1), client.ErrUnauthenticated)
}

func TestACutOffBrokerLearnsOfARevocationFromTheBookies(t *testing.T) {
	f := startWith(t, testcluster.Config{Bookies: 1, ShortTimeouts: true})
	ctx := t.Context()
	app, kept := f.createToken(rights{Admin: on("")}), f.createToken(rights{Admin: on("")})
	testkit.Must(f.thriftClient(f.owner, kept.secret).ListTokens(ctx))(t)
	f.Cut(f.owner, f.Metastores...)
	defer f.Net.Heal()
	f.check(f.Client(f.other).RevokeToken(ctx, app.name))
	b := f.thriftClient(f.owner, app.secret)
	f.Until("the broker refuses the token", func() bool { return codeOf(errorOf(b.Backup(ctx))) == unauthenticated })
	testkit.Must(f.thriftClient(f.owner, kept.secret).Backup(ctx))(t)
}

func TestABrokerThatIsCutOffWithFewBookiesStopsServingARevokedToken(t *testing.T) {
	f := startWith(t, testcluster.Config{Bookies: 3, ShortTimeouts: true})
	ctx := t.Context()
	app, kept := f.createToken(rights{Consume: on("")}), f.createToken(rights{Admin: on("")})
	f.check(f.send(f.producer(f.admin), 1))
	f.owner = f.Owner(f.orders, 0)
	f.other = f.Brokers[1-slices.Index(f.Brokers, f.owner)]
	read := func(reader token) error {
		return partError(f.thriftClient(f.owner, reader.secret).Receive(ctx, fromStart(0, "orders")))
	}
	f.Await("the token reads", func() error { return read(app) })
	f.Await("the owner knows the other token", func() error { return read(kept) })

	for _, isolated := range []*node{f.owner, f.Bookies[0]} {
		f.Cut(isolated, f.Metastores[0], f.other, f.Bookies[1], f.Bookies[2])
	}
	defer f.Net.Heal()
	f.check(f.Client(f.other).RevokeToken(ctx, app.name))
	f.Until("the broker refuses the token", func() bool {
		return strings.Contains(fmt.Sprint(read(app)), "neither the metastore nor two bookies")
	})
	if f.owner.Ready() == nil {
		t.Error("a broker that refuses every token says that it is ready")
	}

	f.Net.Heal()
	f.Cut(f.owner, f.Metastores[0], f.Bookies[2])
	f.Await("two bookies are enough to serve", func() error { return f.thriftClient(f.owner, "").Authenticate(ctx, kept.secret) })
	f.wantCode(read(app), unauthenticated)
}

func TestACutOffBrokerCountsTheBookiesThatItLastKnewAsDown(t *testing.T) {
	f := startWith(t, testcluster.Config{Bookies: 3, ShortTimeouts: true})
	ctx := t.Context()
	app, kept := f.createToken(rights{Consume: on("")}), f.createToken(rights{Admin: on("")})
	show := func(shown token) error { return f.thriftClient(f.owner, "").Authenticate(ctx, shown.secret) }
	returning := f.Bookies[1:]
	f.Kill(returning...)
	f.Until("two bookies are down", func() bool {
		live := func(n *metaapi.Node) bool { return n.Live }
		return len(slices.DeleteFunc(f.State().Nodes(metaapi.Role_BOOKIE), live)) == 2
	})
	testkit.Must(f.thriftClient(f.owner, kept.secret).ListTokens(ctx))(t)

	for _, isolated := range []*node{f.owner, f.Bookies[0]} {
		f.Cut(isolated, f.Metastores[0], f.other, returning[0], returning[1])
	}
	defer f.Net.Heal()
	for _, n := range returning {
		n.Start().AwaitReady()
	}
	f.check(f.Client(f.other).RevokeToken(ctx, app.name))
	f.Until("the broker refuses the token", func() bool { return codeOf(show(app)) == brokerapi.ErrorCode_UNAVAILABLE })

	f.Kill(f.Metastores[0], f.Bookies[0])
	f.Net.Heal()
	f.Await("the bookies that have returned are enough to serve", func() error { return show(kept) })
	f.wantCode(show(app), unauthenticated)
}

func TestARevocationIsNotConfirmedUntilMostBookiesHaveIt(t *testing.T) {
	f := startWith(t, testcluster.Config{Bookies: 3})
	app := f.createToken(rights{Consume: on("")})
	revoke := func() error { return f.thriftClient(f.owner, f.Secrets.Token).RevokeToken(t.Context(), app.name, 0) }
	f.Kill(f.Bookies[:2]...)
	if err := revoke(); !strings.Contains(fmt.Sprint(err), "2 of 3 bookies have not recorded it") {
		t.Errorf("got %v", err)
	}
	f.Bookies[0].Start().AwaitReady()
	f.check(revoke())
}

// A majority of the five would not include either bookie that the broker, which knows of three, takes its news from.
func TestBookiesThatAreAddedDoNotOutvoteThoseThatACutOffBrokerHears(t *testing.T) {
	f := startWith(t, testcluster.Config{Bookies: 3, ShortTimeouts: true})
	app := f.createToken(rights{Consume: on("")})
	for _, isolated := range []*node{f.owner, f.Bookies[0], f.Bookies[1]} {
		f.Cut(isolated, f.Metastores[0], f.other)
	}
	defer f.Net.Heal()
	for range 2 {
		f.Cut(f.owner, f.AddBookie())
	}
	err := f.thriftClient(f.other, f.Secrets.Token).RevokeToken(t.Context(), app.name, 0)
	if !strings.Contains(fmt.Sprint(err), "2 of 5 bookies have not recorded it") {
		t.Errorf("got %v", err)
	}
}

func TestAnAdminCanRevokeItsOwnToken(t *testing.T) {
	f := start(t)
	app := f.createToken(rights{Admin: on("")})
	f.check(f.thriftClient(f.owner, app.secret).RevokeToken(t.Context(), app.name, 0))
}

// backUp returns the path of a new backup.
func (f *fixture) backUp() string {
	path := filepath.Join(f.t.TempDir(), "backup")
	f.check(os.WriteFile(path, testkit.Must(f.thriftClient(f.owner, f.Secrets.Token).Backup(f.t.Context()))(f.t).Data, 0o600))
	return path
}

// loseMetastore cuts every node's power, and has the metastore's next start be a restore.
func (f *fixture) loseMetastore(backup string) {
	f.CutPower(f.Nodes()...)
	f.Metastores[0].Wipe()
	f.Metastores[0].Restore = backup
}

func (f *fixture) awaitRestore() {
	f.StartAll()
	f.Until("the restore is complete", func() bool { return !f.State().Cluster().Restoring })
}

func (f *fixture) wantRefusedEverywhere(secret string) {
	f.t.Helper()
	for _, n := range f.Brokers {
		f.Await("the broker judges the token", func() error {
			err := f.thriftClient(n, "").Authenticate(f.t.Context(), secret)
			if codeOf(err) == brokerapi.ErrorCode_UNAVAILABLE {
				return err
			}
			f.wantCode(err, unauthenticated)
			return nil
		})
	}
}

func TestARestoreDoesNotBringARevokedTokenBack(t *testing.T) {
	f := start(t)
	ctx := t.Context()
	app, kept := f.createToken(rights{Admin: on("")}), f.createToken(rights{Admin: on("")})
	backup := f.backUp()
	later := f.createToken(rights{Admin: on("")})
	f.revoke(later)
	f.revoke(app)
	f.loseMetastore(backup)

	// Until a bookie has reported, nothing can tell which of the backup's tokens were revoked.
	f.Metastores[0].Start().AwaitReady()
	f.owner.Start().AwaitReady()
	f.wantCode(f.thriftClient(f.owner, "").Authenticate(ctx, app.secret), brokerapi.ErrorCode_UNAVAILABLE)

	f.awaitRestore()
	f.wantRefusedEverywhere(app.secret)
	c := f.as(kept.secret)
	hash := authtoken.HashOf(later.secret)
	again := &brokerapi.Token{Name: later.name, Admin: on("")}
	f.wantCode(errorOf(f.thriftClient(f.owner, kept.secret).CreateToken(ctx, again, hash[:])), brokerapi.ErrorCode_INVALID)
	for _, listed := range testkit.Must(c.ListTokens(ctx))(t) {
		if listed.Name == "" || listed.Revoked != (listed.Name == app.name) {
			t.Errorf("the list has %+v", listed)
		}
	}
}

func TestARevocationOutlivesTheBookieThatFirstKeptIt(t *testing.T) {
	f := start(t)
	app := f.createToken(rights{Admin: on("")})
	backup := f.backUp()
	f.revoke(app)
	first, second := f.Bookies[0], f.AddBookie()
	f.Until("the new bookie has the revocation", func() bool {
		for _, n := range f.State().Nodes(metaapi.Role_BOOKIE) {
			if n.Address == second.Addr() {
				return len(testkit.Must(second.BookieAPI().ListRevoked(t.Context(), n.ID, 0))(t)) == 1
			}
		}
		return false
	})
	f.loseMetastore(backup)
	first.Wipe()
	f.StartAll()
	f.wantRefusedEverywhere(app.secret)
}

// replaceAdmin returns the new secret, once it has taken the place of the last.
func (f *fixture) replaceAdmin() string {
	f.check(trust.ResetAdmin(f.Secrets.Dir))
	secret := testkit.Must(secrets.Open(f.Secrets.Dir))(f.t).Token
	f.Await("the new admin token works", func() error { return errorOf(f.thriftClient(f.owner, secret).ListTokens(f.t.Context())) })
	return secret
}

func TestARestoreDoesNotBringAReplacedAdminTokenBack(t *testing.T) {
	f := start(t)
	ctx, backup := t.Context(), f.backUp()
	hashFile := filepath.Join(f.Secrets.NodeDir(), "admin.sha256")
	first, second := f.Secrets.Token, f.replaceAdmin()
	secondHash := testkit.Must(os.ReadFile(hashFile))(t)
	third := f.replaceAdmin()
	f.Until("the bookie has both revocations", func() bool {
		id := f.State().Nodes(metaapi.Role_BOOKIE)[0].ID
		return len(testkit.Must(f.Bookies[0].BookieAPI().ListRevoked(ctx, id, 0))(t)) == 2
	})
	f.loseMetastore(backup)

	// The operator must get in while the restore waits, to forget bookies that are gone.
	f.Metastores[0].Start().AwaitReady()
	f.owner.Start().AwaitReady()
	testkit.Must(f.thriftClient(f.owner, third).ClusterStatus(ctx))(t)
	f.owner.Kill()

	// The backup has never seen the second hash, and a broker with a stale file offers it.
	f.check(os.WriteFile(hashFile, secondHash, 0o600))
	f.awaitRestore()
	f.wantRefusedEverywhere(first)
	f.wantRefusedEverywhere(second)
}
