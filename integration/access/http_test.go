package access_test

import (
	"crypto/tls"
	"io"
	"maps"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/authtoken"
	process "github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/testcluster/secrets"
)

// An httpRule says who gets what from a route. The topic, the group and the queue are all named shop.orders.
type httpRule struct {
	path string
	// shows is in the answer to those allowed, and in no other.
	shows string
	// allowed names web clients. If it is empty, everybody is.
	allowed []string
	// filtered routes give other tokens an empty list, not a refusal.
	filtered bool
}

var (
	topicViewers = []string{"admin", "consumer of all", "consumer", "producer"}
	readers      = []string{"admin", "consumer of all", "consumer"}

	consoleRules = map[string]httpRule{
		"GET /{$}":                {path: "/", shows: "<title>Quire"},
		"GET /assets/{file}":      {path: "/assets/main.js", shows: "import"},
		"GET /api/cluster":        {path: "/api/cluster", shows: "127.0.0.1", allowed: []string{"admin", "consumer of all"}},
		"GET /api/topics":         {path: "/api/topics", shows: "shop.orders", allowed: topicViewers, filtered: true},
		"GET /api/topics/{topic}": {path: "/api/topics/shop.orders", shows: "127.0.0.1", allowed: topicViewers},
		"GET /api/groups":         {path: "/api/groups", shows: "shop.orders", allowed: readers, filtered: true},
		"GET /api/groups/{group}": {path: "/api/groups/shop.orders", shows: "committed", allowed: readers},
		"GET /api/queues":         {path: "/api/queues", shows: "shop.orders", allowed: readers, filtered: true},
		"GET /api/queues/{queue}": {path: "/api/queues/shop.orders", shows: "127.0.0.1", allowed: readers},

		"GET /api/queues/{queue}/jobs":                            {path: "/api/queues/shop.orders/jobs", shows: "rows", allowed: readers},
		"GET /api/topics/{topic}/partitions/{partition}":          {path: "/api/topics/shop.orders/partitions/0", shows: "127.0.0.1", allowed: topicViewers},
		"GET /api/topics/{topic}/partitions/{partition}/messages": {path: "/api/topics/shop.orders/partitions/0/messages", shows: "the contents", allowed: readers},
	}
	nodeRules = map[string]httpRule{
		"/healthz": {path: "/healthz", shows: "ok"},
		"/readyz":  {path: "/readyz", shows: "ready"},
		"/metrics": {path: "/metrics", shows: "quire_build_info", allowed: []string{"monitor", "node"}},
	}
)

func TestEveryHTTPRouteHasARule(t *testing.T) {
	t.Parallel()
	b, err := broker.Start(t.Context(), broker.Config{Metastore: []string{procs.ReserveAddr(t)}})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = b.Close() }()
	if served, ruled := b.Console().(interface{ Routes() []string }).Routes(), slices.Sorted(maps.Keys(consoleRules)); !slices.Equal(served, ruled) {
		t.Errorf("the console serves\n%q, and there are rules for\n%q", served, ruled)
	}
	if served, ruled := slices.Sorted(maps.Keys(process.Endpoints{}.Routes())), slices.Sorted(maps.Keys(nodeRules)); !slices.Equal(served, ruled) {
		t.Errorf("a node serves %q, and there are rules for %q", served, ruled)
	}
}

// A webClient makes requests with some credentials, or none.
type webClient struct {
	token string
	// known says that the token is in force.
	known bool
	cert  *tls.Certificate
	// foreign says that the certificate is another cluster's, which may fail the handshake.
	foreign bool
}

func (v webClient) request(t *testing.T, c *procs.Cluster, method string, n *procs.Node, path string) (status int, body string) {
	t.Helper()
	config := &tls.Config{RootCAs: c.Secrets.Roots}
	if v.cert != nil {
		// Unlike Certificates, this offers it whatever authorities the server asks for.
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return v.cert, nil }
	}
	request, err := http.NewRequestWithContext(t.Context(), method, "https://"+n.HTTP+path, nil)
	if err != nil {
		t.Fatal(err)
	}
	if v.token != "" {
		request.Header.Set("Authorization", "Bearer "+v.token)
	}
	response, err := (&http.Transport{TLSClientConfig: config, DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return 0, err.Error()
	}
	defer func() { _ = response.Body.Close() }()
	data, err := io.ReadAll(response.Body)
	if err != nil {
		t.Fatal(err)
	}
	return response.StatusCode, string(data)
}

func webClientsOf(t *testing.T, c *procs.Cluster) map[string]webClient {
	t.Helper()
	admin, err := client.New(client.Config{Brokers: []string{c.Brokers[0].Addr}, TLS: &tls.Config{RootCAs: c.Secrets.Roots}, Token: c.Secrets.Token})
	if err != nil {
		t.Fatal(err)
	}
	defer admin.Close()
	bearer := func(name string, settings client.TokenSettings) webClient {
		secret, err := admin.CreateToken(t.Context(), name, settings)
		if err != nil {
			t.Fatal(err)
		}
		return webClient{token: secret, known: true}
	}
	nodeCert, err := tls.LoadX509KeyPair(filepath.Join(c.Secrets.NodeDir(), "tls.crt"), filepath.Join(c.Secrets.NodeDir(), "tls.key"))
	if err != nil {
		t.Fatal(err)
	}
	revoked := bearer("revoked", client.TokenSettings{Admin: []string{""}})
	if status, body := revoked.request(t, c, http.MethodGet, c.Brokers[0], "/api/cluster"); status != http.StatusOK {
		t.Fatalf("before the revocation: got %d, %s", status, body)
	}
	if err := admin.RevokeToken(t.Context(), "revoked"); err != nil {
		t.Fatal(err)
	}
	return map[string]webClient{
		"nobody":          {},
		"wrong token":     {token: authtoken.New()},
		"revoked":         {token: revoked.token},
		"neighbour":       bearer("neighbour", client.TokenSettings{Admin: []string{"bank.*"}}),
		"producer":        bearer("producer", client.TokenSettings{Produce: []string{"shop.*"}}),
		"consumer":        bearer("consumer", client.TokenSettings{Consume: []string{"shop.*"}}),
		"consumer of all": bearer("all", client.TokenSettings{Consume: []string{""}}),
		"admin":           {token: c.Secrets.Token, known: true},
		"monitor":         {cert: &c.Secrets.MonitorCert},
		"node":            {cert: &nodeCert},
		"foreign monitor": {cert: &secrets.New(t).MonitorCert, foreign: true},
	}
}

func TestHTTPRoutesObeyCredentials(t *testing.T) {
	t.Parallel()
	quire := procs.Build(t)
	c := quire.NewCluster(t, 1, 1, 1).Secure().Start()
	c.Command(t, "topic", "create", "shop.orders", "--replicas", "1").Output()
	c.Command(t, "produce", "shop.orders").Input("the contents\n").Output()
	c.Command(t, "group", "seek", "shop.orders", "shop.orders", "--to", "earliest", "--create").Output()
	owner, err := client.New(c.ClientConfig())
	if err != nil {
		t.Fatal(err)
	}
	defer owner.Close()
	if _, err := owner.CreateQueue(t.Context(), "shop.orders", client.QueueSettings{Topic: "shop.orders"}); err != nil {
		t.Fatal(err)
	}

	for name, v := range webClientsOf(t, c) {
		try := func(n *procs.Node, rule httpRule, refusal int) {
			want := refusal
			allowed := rule.allowed == nil || slices.Contains(rule.allowed, name)
			if allowed || rule.filtered && v.known {
				want = http.StatusOK
			}
			status, body := v.request(t, c, http.MethodGet, n, rule.path)
			if (status != want || strings.Contains(body, rule.shows) != allowed) && (status != 0 || !v.foreign) {
				t.Errorf("%s at %s%s: want %d, got %d and %.300s", name, n.Args[1], rule.path, want, status, body)
			}
		}
		for _, n := range c.Nodes() {
			for _, rule := range nodeRules {
				try(n, rule, http.StatusForbidden)
			}
		}
		for _, rule := range consoleRules {
			try(c.Brokers[0], rule, map[bool]int{false: http.StatusUnauthorized, true: http.StatusForbidden}[v.known])
		}
	}

	admin := webClient{token: c.Secrets.Token}
	for _, rule := range consoleRules {
		for _, method := range []string{http.MethodPost, http.MethodPut, http.MethodDelete} {
			if status, _ := admin.request(t, c, method, c.Brokers[0], rule.path); status != http.StatusMethodNotAllowed {
				t.Errorf("%s %s: got %d", method, rule.path, status)
			}
		}
		for _, n := range []*procs.Node{c.Bookies[0], c.Metastore[0]} {
			if status, _ := admin.request(t, c, http.MethodGet, n, rule.path); status != http.StatusNotFound {
				t.Errorf("%s%s: got %d", n.Args[1], rule.path, status)
			}
		}
	}
}
