package access_test

import (
	"context"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/authtoken"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testcluster/secrets"
	"github.com/quire-mq/quire/internal/testkit"
	"github.com/quire-mq/quire/internal/trust"
)

func TestRevokingStopsThoseConnected(t *testing.T) {
	f := start(t)
	ctx, app := t.Context(), f.createToken(rights{Produce: on("orders"), Consume: on("orders", "team")})
	c := f.as(app.secret)
	p := f.producer(c)
	r := testkit.Must(c.NewReader(ctx, client.ReaderConfig{Topics: on("orders")}))(t)
	member := testkit.Must(c.NewConsumer(ctx, client.ConsumerConfig{Group: "team", Topics: on("orders"), Commit: client.CommitManual}))(t)
	f.check(f.send(p, 1))
	testkit.Must(r.Next(ctx))(t)
	m := testkit.Must(member.Next(ctx))(t)

	f.revoke(app)
	f.check(f.send(f.producer(f.admin), 2))
	for _, size := range []int{3, 1 << 20} {
		f.want(f.send(p, size), client.ErrUnauthenticated, client.ErrNotStored)
	}
	member.Mark(m)
	f.want(member.Commit(ctx), client.ErrUnauthenticated)
	f.want(errorOf(r.Next(ctx)), client.ErrUnauthenticated)
	f.want(errorOf(member.Next(ctx)), client.ErrUnauthenticated)
	f.want(member.Close(), client.ErrUnauthenticated)
	f.want(errorOf(c.ListTopics(ctx)), client.ErrUnauthenticated)
	if end := testkit.Must(f.admin.DescribeTopic(ctx, "orders"))(t).Partitions[0].End; end != 2 {
		t.Errorf("%d messages are stored, not 2", end)
	}
}

func TestAWaitingReadDeliversNothingOnceRevoked(t *testing.T) {
	f := start(t)
	app := f.createToken(rights{Consume: on("orders")})
	// These reads find the partition empty and wait. By the time that a later call on their
	// connection has made a consistent reading, they have had ample time to pass the guard.
	var reads sync.WaitGroup
	var fetched [2]brokerapi.BrokerFetchResult
	var received [2]brokerapi.BrokerReceiveResult
	for i, n := range f.Brokers {
		conn, done := f.conn(n, f.clientTLS(f.Secrets.Dir), app.secret), func(error) { reads.Done() }
		reads.Add(2)
		conn.Go("fetch", &brokerapi.BrokerFetchArgs{Request: fromStart(30_000, "orders")}, &fetched[i], done)
		conn.Go("receive", &brokerapi.BrokerReceiveArgs{Request: fromStart(30_000, "orders")}, &received[i], done)
		testkit.Must(brokerapi.NewBrokerClient(conn).ListTopics(t.Context()))(t)
	}
	f.revoke(app)
	f.check(f.send(f.producer(f.admin), 1))
	reads.Wait()
	for i := range f.Brokers {
		for _, refusal := range []*brokerapi.QuireError{fetched[i].Error, received[i].Error} {
			if refusal == nil || refusal.Code != brokerapi.ErrorCode_UNAUTHENTICATED {
				t.Errorf("got %v and %v", &fetched[i], &received[i])
			}
		}
	}
}

func TestARevocationEndsAPollThatIsHeld(t *testing.T) {
	f := start(t)
	app := f.createToken(rights{Consume: on("orders")})
	pool := rpc.NewPool(f.dialer(f.clientTLS(f.Secrets.Dir)), time.Minute).OfClient(1, false)
	defer pool.Close()
	pool.OnConnect("authenticate", &brokerapi.BrokerAuthenticateArgs{Token: app.secret})
	var result brokerapi.BrokerFetchResult
	var keepalives atomic.Int64
	var answered atomic.Bool
	answered.Store(true)
	// A poll is answered, and not held, if its wait ends before its partition has been taken over.
	f.Until("a poll is held", func() bool {
		if answered.Swap(false) {
			keepalives.Store(0)
			pool.Conn(f.owner.Addr()).GoPoll("fetch", &brokerapi.BrokerFetchArgs{Request: fromStart(100, "orders")}, &result,
				func() { keepalives.Add(1) }, func(error) { answered.Store(true) })
		}
		return keepalives.Load() > 0
	})
	f.revoke(app)
	limit := keepalives.Load() + 2
	f.Until("the poll is answered, or held further", func() bool { return answered.Load() || keepalives.Load() >= limit })
	if !answered.Load() || result.Error == nil || result.Error.Code != brokerapi.ErrorCode_UNAUTHENTICATED {
		t.Error("the poll has not been refused")
	}
}

func TestABrokerThatLagsIsWaitedFor(t *testing.T) {
	const lag = 200 * time.Millisecond
	f := start(t)
	ctx, near, secret := t.Context(), f.thriftClient(f.owner, f.Secrets.Token), authtoken.New()
	far, hash := f.thriftClient(f.other, ""), authtoken.HashOf(secret)
	f.Net.Delay(f.Metastores[0].Host, f.other.Host, lag)
	testkit.Must(near.CreateToken(ctx, &brokerapi.Token{Name: "app", Consume: on("")}, hash[:]))(t)
	f.check(far.Authenticate(ctx, secret))
	f.check(near.RevokeToken(ctx, "app", 0))
	f.wantCode(errorOf(far.Fetch(ctx, fromStart(0))), brokerapi.ErrorCode_UNAUTHENTICATED)
}

func TestKnownTokensWorkWithoutTheMetastore(t *testing.T) {
	f := start(t)
	ctx, app, old := t.Context(), f.createToken(rights{Admin: on("orders", "team")}), f.createToken(rights{Admin: on("")})
	f.revoke(old)
	member := f.thriftClient(f.other, app.secret)
	testkit.Must(f.join(member, "ada", "orders"))(t)
	f.Metastores[0].Kill()
	f.wantCode(f.thriftClient(f.owner, "").Authenticate(ctx, authtoken.New()), brokerapi.ErrorCode_UNAVAILABLE)
	f.wantCode(f.thriftClient(f.owner, "").Authenticate(ctx, old.secret), brokerapi.ErrorCode_UNAUTHENTICATED)
	for _, n := range f.Brokers {
		b := f.thriftClient(n, app.secret)
		f.check(partError(b.Send(ctx, &brokerapi.SendRequest{Topic: "orders", Messages: []*brokerapi.Message{{}}})))
		f.check(partError(b.Receive(ctx, fromStart(0, "orders"))))
	}
	testkit.Must(member.Heartbeat(ctx, &brokerapi.Heartbeat{Group: "team", Member: "ada", Token: 1, Version: 1}))(t)
	// A broker that is closing would wait for the metastore.
	f.Metastores[0].Start().AwaitReady()
}

// A watchedConn shows what is written to it before it sends that.
type watchedConn struct {
	net.Conn
	watch func([]byte)
}

func (c watchedConn) Write(p []byte) (int, error) {
	c.watch(p)
	return c.Conn.Write(p)
}

func TestACreateWhoseAnswerIsLostStillGivesItsSecret(t *testing.T) {
	f := start(t)
	// The request is encrypted, so only its size tells it from those that come before.
	topic := strings.Repeat("t", 240)
	var armed atomic.Bool
	cutAnswers := func(request []byte) {
		if len(request) > len(topic) && armed.Swap(false) {
			f.Net.Cut(f.owner.Host, f.Clients)
		}
	}
	c := testkit.Must(client.New(client.Config{
		Brokers: on(f.owner.Addr()), TLS: f.clientTLS(f.Secrets.Dir), Token: f.Secrets.Token,
		Dial: func(ctx context.Context, network, addr string) (net.Conn, error) {
			conn, err := f.Clients.NewProcess().Dial(ctx, network, addr)
			if err != nil {
				return nil, err
			}
			return watchedConn{conn, cutAnswers}, nil
		},
	}))(t)
	t.Cleanup(c.Close)
	testkit.Must(c.ListTokens(t.Context()))(t)
	armed.Store(true)
	var secret string
	created := make(chan error, 1)
	go func() {
		var err error
		secret, err = c.CreateToken(t.Context(), "app", rights{Consume: on("", topic)})
		created <- err
	}()
	f.Until("the token is made", func() bool { return f.State().TokenNamed("app") != nil })
	if armed.Load() {
		t.Fatal("the answer was not held back")
	}
	f.Net.Reset(f.owner.Host, f.Clients)
	f.Net.Heal()
	f.check(<-created)
	testkit.Must(f.as(secret).ListTopics(t.Context()))(t)
	f.want(errorOf(c.CreateToken(t.Context(), "app", rights{Consume: on("")})), client.ErrTokenExists)
	f.want(c.RevokeToken(t.Context(), "absent"), client.ErrTokenNotFound)
}

func TestANewHashReplacesTheAdminToken(t *testing.T) {
	f := start(t)
	ctx, lost := t.Context(), f.admin
	f.check(trust.ResetAdmin(f.Secrets.Dir))
	secret := testkit.Must(secrets.Open(f.Secrets.Dir))(t).Token
	f.Until("the old token is refused", func() bool { return errorOf(lost.ListTokens(ctx)) != nil })
	f.want(errorOf(lost.ListTokens(ctx)), client.ErrUnauthenticated)

	f.check(f.thriftClient(f.owner, secret).RevokeToken(ctx, "admin", 0))
	f.other.Stop()
	f.wantCode(f.thriftClient(f.other.Start().AwaitReady(), "").Authenticate(ctx, secret), brokerapi.ErrorCode_UNAUTHENTICATED)
}

func TestAClientThatCannotGetInIsToldAtOnce(t *testing.T) {
	f := start(t)
	ctx := t.Context()
	plain := testcluster.Start(t, testcluster.Config{Bookies: 1})
	misplaced := testkit.Must(client.New(client.Config{Brokers: testcluster.Addrs(plain.Brokers), TLS: f.clientTLS(f.Secrets.Dir), Dial: plain.Clients.NewProcess().Dial, Timeout: client.Forever}))(t)
	defer misplaced.Close()
	for c, sentinel := range map[*client.Client]error{
		f.as(""):              client.ErrUnauthenticated,
		f.as(authtoken.New()): client.ErrUnauthenticated,
		f.as(f.createToken(rights{Admin: on("payroll")}).secret):                                      client.ErrForbidden,
		f.connect(client.Config{TLS: f.clientTLS(f.otherClustersSecrets()), Timeout: client.Forever}): client.ErrTLS,
		f.connect(client.Config{Timeout: client.Forever}):                                             client.ErrTLS,
		misplaced: client.ErrTLS,
	} {
		f.want(errorOf(c.DescribeTopic(ctx, "orders")), sentinel)
		f.want(errorOf(c.NewProducer(ctx, "orders", client.ProducerConfig{})), sentinel)
		f.want(errorOf(c.NewReader(ctx, client.ReaderConfig{Topics: on("orders")})), sentinel)
		f.want(errorOf(c.NewConsumer(ctx, client.ConsumerConfig{Group: "team", Topics: on("orders")})), sentinel)
	}
	f.want(errorOf(plain.Client().CreateToken(ctx, "planted", rights{Admin: on("")})), client.ErrInvalid)

	// These tokens can find the topic, and fail only when messages are to move.
	f.want(f.send(f.producer(f.as(f.createToken(rights{Consume: on("orders"), Produce: on("payroll")}).secret)), 1), client.ErrForbidden, client.ErrNotStored)
	r := testkit.Must(f.as(f.createToken(rights{Produce: on("orders")}).secret).NewReader(ctx, client.ReaderConfig{Topics: on("orders")}))(t)
	f.want(errorOf(r.Next(ctx)), client.ErrForbidden)
}

func TestACertificateThatGoesBadIsReportedUntilItIsValidAgain(t *testing.T) {
	f := start(t)
	ctx, cfg := t.Context(), f.clientTLS(f.Secrets.Dir)
	var expired atomic.Bool
	cfg.Time = func() time.Time {
		if expired.Load() {
			return time.Now().AddDate(1000, 0, 0)
		}
		return time.Now()
	}
	c := f.connect(client.Config{TLS: cfg, Token: f.Secrets.Token, Timeout: client.Forever})
	p, r := f.producer(c), testkit.Must(c.NewReader(ctx, client.ReaderConfig{Topics: on("orders")}))(t)
	expired.Store(true)
	for _, n := range f.Brokers {
		f.Net.Reset(f.Clients, n.Host)
	}
	f.want(f.send(p, 1), client.ErrTLS, client.ErrNotStored)
	f.want(errorOf(r.Next(ctx)), client.ErrTLS)
	expired.Store(false)
	f.Await("it can send", func() error { return f.send(p, 1) })
	f.Await("it can read", func() error { return errorOf(r.Next(ctx)) })
}

func TestANameIsExactAndAStarEndsAPrefix(t *testing.T) {
	f := start(t)
	ctx := t.Context()
	testkit.Must(f.admin.CreateTopic(ctx, "orders-payroll", client.TopicSettings{Replicas: 1}))(t)
	writable := func(secret string) (topics []string) {
		for _, topic := range on("orders", "orders-payroll", "payroll") {
			request := &brokerapi.SendRequest{Topic: topic, Messages: []*brokerapi.Message{{}}}
			err := partError(f.thriftClient(f.other, secret).Send(ctx, request))
			if err == nil {
				topics = append(topics, topic)
			} else {
				f.wantCode(err, brokerapi.ErrorCode_FORBIDDEN)
			}
		}
		return topics
	}
	listed := func(name string) string {
		tokens := testkit.Must(f.admin.ListTokens(ctx))(t)
		i := slices.IndexFunc(tokens, func(t client.Token) bool { return t.Name == name })
		return strings.Join(tokens[i].Produce, ",")
	}
	for _, c := range []struct {
		right, want []string
		listed      string
	}{
		{on("orders"), on("orders"), "orders"},
		{on("orders*"), on("orders", "orders-payroll"), "orders*"},
		{on("pay*", "orders"), on("orders", "payroll"), "orders,pay*"},
		{on("*"), on("orders", "orders-payroll", "payroll"), "*"},
		{on(""), on("orders", "orders-payroll", "payroll"), "*"},
	} {
		app := f.createToken(rights{Produce: c.right})
		if got := writable(app.secret); !slices.Equal(got, c.want) || listed(app.name) != c.listed {
			t.Errorf("%q writes to %q, and is listed as %q", c.right, got, listed(app.name))
		}
	}

	// This is the call, and the record, of the last release.
	secret := authtoken.New()
	hash := authtoken.HashOf(secret)
	old := &brokerapi.Token{Name: "old", Produce: on("orders")}
	testkit.Must(f.thriftClient(f.owner, f.Secrets.Token).CreateToken(ctx, old, hash[:]))(t)
	if got := writable(secret); len(got) != 2 || listed("old") != "orders*" {
		t.Errorf("a stored prefix writes to %q, and is listed as %q", got, listed("old"))
	}
	// A broker of the last release reads only the prefixes.
	exact := f.createToken(rights{Produce: on("orders")})
	if stored := f.State().TokenNamed(exact.name); len(stored.Produce) > 0 {
		t.Errorf("an exact name is stored as the prefix %q", stored.Produce)
	}
	for _, wrong := range on("*orders", "or*ers*", "**", "..") {
		f.want(errorOf(f.admin.CreateToken(ctx, "wrong", rights{Produce: on(wrong)})), client.ErrInvalid)
	}
}

func TestAQueuesNameDoesNotCoverItsDeadLetterTopic(t *testing.T) {
	f := start(t)
	ctx, settings := t.Context(), client.QueueSettings{Topic: "orders"}
	exact := f.as(f.createToken(rights{Admin: on("jobs"), Consume: on("orders")}).secret)
	err := errorOf(exact.CreateQueue(ctx, "jobs", settings))
	f.want(err, client.ErrForbidden)
	if err == nil || !strings.Contains(err.Error(), `"jobs.dead"`) {
		t.Fatalf("the refusal does not name the topic: %v", err)
	}
	both := f.as(f.createToken(rights{Admin: on("jobs", "jobs.dead"), Consume: on("orders")}).secret)
	testkit.Must(both.CreateQueue(ctx, "jobs", settings))(t)
	f.want(errorOf(exact.DescribeTopic(ctx, "jobs.dead")), client.ErrForbidden)
	testkit.Must(exact.RedriveQueue(ctx, "jobs"))(t)
}
