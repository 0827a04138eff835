// Package access_test checks that a secure cluster allows only what its tokens and certificates do.
package access_test

import (
	"crypto/tls"
	"errors"
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testkit"
	"github.com/quire-mq/quire/internal/tlsconn"
	"github.com/quire-mq/quire/internal/trust"
)

func TestMain(m *testing.M) {
	testkit.SetParallel(12, 8)
	goleak.VerifyTestMain(m)
}

type (
	rights = client.TokenSettings
	node   = testcluster.Node
	api    = *brokerapi.BrokerClient
)

func on(prefixes ...string) []string { return prefixes }

// A fixture is a secure cluster of two brokers, with the topics orders and payroll.
type fixture struct {
	*testcluster.Cluster
	t               *testing.T
	admin           *client.Client
	orders, payroll client.Topic
	// owner serves orders, and other forwards to it.
	owner, other *node
	tokensMade   int
}

func start(t *testing.T) *fixture {
	t.Helper()
	return startWith(t, testcluster.Config{Bookies: 1})
}

func startWith(t *testing.T, cfg testcluster.Config) *fixture {
	t.Helper()
	t.Parallel()
	cfg.Secure, cfg.Brokers = true, 2
	c := testcluster.Start(t, cfg)
	f := &fixture{Cluster: c, t: t}
	f.admin = f.as(c.Secrets.Token)
	f.orders = testkit.Must(f.admin.CreateTopic(t.Context(), "orders", client.TopicSettings{Replicas: 1}))(t)
	f.payroll = testkit.Must(f.admin.CreateTopic(t.Context(), "payroll", client.TopicSettings{Replicas: 1}))(t)
	f.owner, f.other = c.Brokers[0], c.Brokers[1]
	f.check(f.admin.MovePartition(t.Context(), "orders", 0, f.owner.Addr()))
	return f
}

func (f *fixture) check(err error) {
	f.t.Helper()
	testkit.Check(f.t, err)
}

// want requires an error to match all the sentinels.
func (f *fixture) want(err error, sentinels ...error) {
	f.t.Helper()
	for _, sentinel := range sentinels {
		if !errors.Is(err, sentinel) {
			f.t.Errorf("got %v, want %v", err, sentinel)
		}
	}
}

// A token is a name and its secret.
type token struct{ name, secret string }

func (f *fixture) createToken(r rights) token {
	f.t.Helper()
	f.tokensMade++
	name := fmt.Sprint("token", f.tokensMade)
	return token{name, testkit.Must(f.admin.CreateToken(f.t.Context(), name, r))(f.t)}
}

func (f *fixture) revoke(t token) {
	f.t.Helper()
	f.check(f.admin.RevokeToken(f.t.Context(), t.name))
}

// clientTLS returns the TLS of a client of the cluster whose files are in dir.
func (f *fixture) clientTLS(dir string) *tls.Config {
	f.t.Helper()
	return &tls.Config{RootCAs: testkit.Must(trust.Roots(filepath.Join(dir, "ca.crt")))(f.t)}
}

// otherClustersSecrets returns the directory of another cluster's files.
func (f *fixture) otherClustersSecrets() string {
	f.t.Helper()
	dir := filepath.Join(f.t.TempDir(), "other")
	f.check(trust.Create(dir, nil))
	return dir
}

// as returns a client that has a secret. It never times out, so an error that it
// ought to report at once cannot be mistaken for one that it gave up on.
func (f *fixture) as(secret string) *client.Client {
	f.t.Helper()
	return f.connect(client.Config{TLS: f.clientTLS(f.Secrets.Dir), Token: secret, Timeout: client.Forever})
}

func (f *fixture) connect(cfg client.Config) *client.Client {
	f.t.Helper()
	cfg.Dial = f.Clients.NewProcess().Dial
	if cfg.Brokers == nil {
		cfg.Brokers = testcluster.Addrs(f.Brokers)
	}
	c := testkit.Must(client.New(cfg))(f.t)
	f.t.Cleanup(c.Close)
	return c
}

func (f *fixture) dialer(cfg *tls.Config) rpc.DialFunc {
	if cfg == nil {
		return f.Clients.NewProcess().Dial
	}
	return tlsconn.Dial(f.Clients.NewProcess().Dial, cfg)
}

// conn returns a new connection, which begins by showing the secret if there is one.
func (f *fixture) conn(n *node, cfg *tls.Config, secret string) *rpc.Conn {
	pool := rpc.NewPool(f.dialer(cfg), time.Minute)
	f.t.Cleanup(pool.Close)
	if secret != "" {
		pool.OnConnect("authenticate", &brokerapi.BrokerAuthenticateArgs{Token: secret})
	}
	return pool.Conn(n.Addr())
}

// thriftClient returns a Thrift client of a broker, each of whose calls is one attempt.
func (f *fixture) thriftClient(n *node, secret string) api {
	f.t.Helper()
	return brokerapi.NewBrokerClient(f.conn(n, f.clientTLS(f.Secrets.Dir), secret))
}

// codeOf is 0 unless a broker has refused a call.
func codeOf(err error) brokerapi.ErrorCode {
	if refusal, ok := errors.AsType[*brokerapi.QuireError](err); ok {
		return refusal.Code
	}
	return 0
}

func (f *fixture) wantCode(err error, code brokerapi.ErrorCode) {
	f.t.Helper()
	if codeOf(err) != code {
		f.t.Errorf("got %v, want %v", err, code)
	}
}

func errorOf[T any](_ T, err error) error { return err }

func (f *fixture) producer(c *client.Client) *client.Producer {
	f.t.Helper()
	return testkit.Must(c.NewProducer(f.t.Context(), "orders", client.ProducerConfig{Compression: client.CompressionNone}))(f.t)
}

func (f *fixture) send(p *client.Producer, size int) error {
	return errorOf(p.Send(f.t.Context(), client.Message{Value: make([]byte, size)}))
}

func fromStart(waitMs int32, topics ...string) *brokerapi.FetchRequest {
	request := &brokerapi.FetchRequest{WaitMs: waitMs}
	for _, topic := range topics {
		request.Positions = append(request.Positions, &brokerapi.Position{Topic: topic})
	}
	return request
}
