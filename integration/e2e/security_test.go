package e2e

import (
	"crypto/tls"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"unicode"

	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/authtoken"
	"github.com/quire-mq/quire/internal/testcluster/secrets"
	"github.com/quire-mq/quire/internal/testkit"
	"github.com/quire-mq/quire/internal/tlsconn"
	"github.com/quire-mq/quire/internal/trust"
)

// tokenFile returns the flag for a new file that has the text.
func tokenFile(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "token")
	write(t, path, text)
	return "--token-file=" + path
}

// caFile is tokenFile for --tls-ca.
func caFile(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), trust.CAFile)
	write(t, path, text)
	return "--tls-ca=" + path
}

// fromWindows returns a line as Notepad saves it, and as PowerShell does.
func fromWindows(line string) []string {
	line = strings.TrimSpace(line) + "\r\n"
	return []string{"\ufeff" + line, "\xff\xfe" + strings.Join(strings.Split(line, ""), "\x00") + "\x00"}
}

func TestTokens(t *testing.T) {
	t.Parallel()
	c := newServer(t, "--log-level", "debug").Secure().Start()
	server := c.Brokers[0]
	// said gathers all that might give a secret away.
	var said strings.Builder
	run := func(args ...string) procs.Result {
		got := c.Command(t, args...).Run()
		said.WriteString(got.Stdout + got.Stderr)
		return got
	}
	c.Command(t, "topic", "create", "orders").Output()
	secret := c.Command(t, "token", "create", "shop", "--produce", "orders", "--produce", "x*", "--consume", "*", "--produce-rate", "1mib").Output()
	shop, wrong := tokenFile(t, secret), authtoken.New()

	for _, text := range fromWindows(secret) {
		c.Command(t, "produce", "orders", tokenFile(t, text)).Input("lamp\n").Output()
	}
	for _, text := range fromWindows(read(t, filepath.Join(c.Secrets.Dir, trust.CAFile))) {
		c.Command(t, "topic", "list", caFile(t, text)).Output()
	}
	wantText(t, run("consume", "orders", "--group", "g", "--until-end", shop).Stdout, "lamp\nlamp\n")
	wantParts(t, run("token", "list", "--json").Stdout,
		`{"name":"shop","produce":["orders","x*"],"consume":["*"],"admin":[],"produce_rate":1048576,"consume_rate":0,"revoked":false}`)
	wantParts(t, run("token", "list").Stdout, "orders,x* ", " * ", "1MiB/s")

	wantError(t, run("topic", "delete", "orders", "--yes", shop), 1, `token "shop" may not administer topic "orders"`)
	wantError(t, run("topic", "list", tokenFile(t, wrong)), 1, "not one of this cluster's")
	wantError(t, run("topic", "list", "--token-file="), 1, "needs a token", "--token-file")
	wantError(t, run("topic", "list", "--token-file=", "--tls-ca="), 1, "needs TLS", "--tls-ca")
	wantError(t, run("topic", "list", "--tls-ca", filepath.Join(secrets.New(t).Dir, trust.CAFile)), 1, "not trusted", "--tls-ca")
	wantError(t, run("topic", "list", "--tls-ca="), 2, "needs --tls-ca")
	wantError(t, run("topic", "list", "--token-file", wrong), 2, "no such file")
	wantError(t, run("topic", "list", tokenFile(t, "\r\n")), 2, "empty")
	wantError(t, run("topic", "list", tokenFile(t, secret+wrong)), 2, "more than a token")
	wantError(t, run("token", "create", "idle"), 2, "--produce")
	wantError(t, run("token", "create", "shop", "--admin", "x"), 1, "already exists")
	wantError(t, run("token", "create", "wild", "--admin", "a*b"), 2, "only wildcard")
	wantError(t, run("token", "create", "two", "--admin", "a,b"), 2, "each right names one thing")
	wantError(t, run("token", "revoke", wrong), 1, "no token has that name")

	unwritable, err := os.Open(os.DevNull)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unwritable.Close() }()
	lost := c.Command(t, "token", "create", "lost", "--admin", "")
	lost.Stdout = unwritable
	wantError(t, lost.Run(), 1, "has been revoked")

	tail := c.Command(t, "consume", "orders", shop).Start()
	tail.Await("it prints", func() bool { return tail.Stdout() != "" })
	wantText(t, run("token", "revoke", "shop").Stdout, "revoked token shop\n")
	wantError(t, tail.Wait(), 1, "revoked")
	if listed := run("token", "list").Stdout; strings.Count(listed, "\n") != 2 {
		t.Errorf("only admin is left, but the list is:\n%s", listed)
	}
	wantParts(t, run("token", "list", "--all").Stdout, "lost", "shop", "revoked")

	backup := filepath.Join(t.TempDir(), "backup")
	c.Command(t, "cluster", "backup", backup).Output()
	_, metrics := server.Get("/metrics")
	wantParts(t, metrics, `quire_broker_denied_calls_total{reason="forbidden"} 1`)
	server.Signal(syscall.SIGTERM)
	places := map[string]string{"the commands' output": said.String(), "the metrics": metrics, "the log": server.Wait().Stderr, backup: read(t, backup)}
	wantParts(t, places[backup], "shop")
	err = filepath.WalkDir(server.Dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			places[path] = read(t, path)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	for place, text := range places {
		for _, secret := range []string{strings.TrimSpace(secret), wrong, c.Secrets.Token} {
			if strings.Contains(text, secret) {
				t.Errorf("a secret is in %s", place)
			}
		}
	}
}

// scrape asks for the metrics as a Prometheus with the given files would. It returns
// the serial number of the server's certificate, or "" if it gets no metrics.
func scrape(t *testing.T, server *procs.Node, ca, monitorDir string) string {
	t.Helper()
	roots, err := trust.Roots(ca)
	if err != nil {
		t.Fatal(err)
	}
	cfg := &tls.Config{RootCAs: roots, ServerName: tlsconn.NodeName, Certificates: []tls.Certificate{keyPair(t, monitorDir)}}
	web := http.Client{Transport: &http.Transport{DisableKeepAlives: true, TLSClientConfig: cfg}, Timeout: testkit.Timeout}
	response, err := web.Get("https://" + server.HTTP + "/metrics")
	if err != nil {
		return ""
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK {
		return ""
	}
	return response.TLS.PeerCertificates[0].SerialNumber.String()
}

func keyPair(t *testing.T, dir string) tls.Certificate {
	t.Helper()
	pair, err := tls.LoadX509KeyPair(filepath.Join(dir, "tls.crt"), filepath.Join(dir, "tls.key"))
	if err != nil {
		t.Fatal(err)
	}
	return pair
}

// This follows the numbered steps of docs/tasks/security.md.
func TestAuthorityIsReplacedAndRenewedWithoutARestart(t *testing.T) {
	t.Parallel()
	c := newServer(t).Secure().Start()
	server, clientCA, oldMonitor := c.Brokers[0], filepath.Join(c.Secrets.Dir, "ca.crt"), filepath.Join(c.Secrets.Dir, "monitor")
	c.Command(t, "topic", "create", "orders").Output()
	shop := tokenFile(t, c.Command(t, "token", "create", "shop", "--produce", "orders").Output())
	produce := func(line string) { c.Command(t, "produce", "orders", shop).Input(line + "\n").Output() }

	fresh := &secrets.Secrets{Dir: filepath.Join(t.TempDir(), "new")}
	newCA, newMonitor := filepath.Join(fresh.Dir, "ca.crt"), filepath.Join(fresh.Dir, "monitor")
	newAdmin := "--token-file=" + filepath.Join(fresh.Dir, "admin.token")
	install := func(names ...string) {
		for _, name := range names {
			write(t, filepath.Join(c.Secrets.NodeDir(), name), read(t, filepath.Join(fresh.NodeDir(), name)))
		}
	}
	servesTheLatest := func() bool {
		return scrape(t, server, clientCA, newMonitor) == keyPair(t, fresh.NodeDir()).Leaf.SerialNumber.String()
	}
	quire.Command(t, "security", "init", fresh.Dir).Output()

	for _, path := range []string{filepath.Join(c.Secrets.NodeDir(), "ca.crt"), clientCA} {
		write(t, path, read(t, path)+read(t, newCA))
	}
	server.Await("it trusts both authorities", func() bool {
		return scrape(t, server, clientCA, newMonitor) != "" && scrape(t, server, clientCA, oldMonitor) != ""
	})
	produce("both")

	install("tls.crt", "tls.key", "admin.sha256")
	server.Await("it serves the new certificate", servesTheLatest)
	server.Await("it takes the new admin token", func() bool { return c.Command(t, "token", "list", newAdmin).Run().Code == 0 })
	wantError(t, c.Command(t, "token", "list").Run(), 1, "revoked")
	produce("swapped")

	install("ca.crt")
	write(t, clientCA, read(t, newCA))
	server.Await("it refuses the old monitor", func() bool { return scrape(t, server, clientCA, oldMonitor) == "" })
	server.Await("it lets the new monitor in", servesTheLatest)
	produce("replaced")

	before := scrape(t, server, clientCA, newMonitor)
	quire.Command(t, "security", "renew", fresh.Dir).Output()
	install("ca.crt", "tls.crt", "tls.key", "admin.sha256")
	server.Await("it serves the renewed certificate", servesTheLatest)
	if scrape(t, server, clientCA, newMonitor) == before {
		t.Error("the renewal left the certificate as it was")
	}
	produce("renewed")
	wantText(t, c.Command(t, "consume", "orders", "--until-end", newAdmin).Output(), "both\nswapped\nreplaced\nrenewed\n")
}

// awaitCause waits until a server gives a cause both in its log and at /readyz.
func awaitCause(n *procs.Node, cause string) {
	n.Await("it says "+cause, func() bool {
		_, reason := n.Get("/readyz")
		return strings.Contains(reason, cause) && strings.Contains(n.Stderr(), cause)
	})
}

func TestNodeWithoutTLSIsToldTheFlag(t *testing.T) {
	t.Parallel()
	store := quire.NewCluster(t, 1, 0, 0).Secure().Metastore[0]
	store.Start()
	store.AwaitReady()
	nodes := []*procs.Node{quire.NewNode(t, "bookie", "--metastore", store.Addr), quire.NewNode(t, "broker", "--metastore", store.Addr)}
	for _, n := range nodes {
		n.Start()
	}
	for _, n := range nodes {
		awaitCause(n, "needs TLS: start every node with --tls-dir")
	}
}

func TestMetastoreNodeWithoutTLSGivesTheCauseAndPassesItOn(t *testing.T) {
	t.Parallel()
	nodes := quire.NewCluster(t, 3, 0, 0).Metastore
	secure, plain := nodes[0], nodes[1]
	secure.Args = append(secure.Args, "--tls-dir", secrets.New(t).NodeDir())
	secure.Start()
	plain.Start()
	awaitCause(plain, "needs TLS")
	secure.Await("it names its peer as the cause", func() bool { return strings.Contains(secure.Stderr(), "does not speak TLS") })

	broker := quire.NewNode(t, "broker", "--metastore", plain.Addr)
	broker.Start()
	awaitCause(broker, "knows of no leader: "+secure.Addr+": the port needs TLS")
}

func TestMetastoreNodeWithAnotherClustersTLSGivesTheCause(t *testing.T) {
	t.Parallel()
	nodes := quire.NewCluster(t, 3, 0, 0).Secure().Metastore
	nodes[1].Args = append(nodes[1].Args, "--tls-dir", secrets.New(t).NodeDir())
	for _, n := range nodes[:2] {
		n.Start()
	}
	awaitCause(nodes[0], "certificate is not trusted")
}

func TestEscapeSequencesReachTheTerminalOnlyAsRawMessages(t *testing.T) {
	t.Parallel()
	const trick = "\x1bc\a\u009b2J"
	wantInert := func(text, spelt string) {
		t.Helper()
		if strings.ContainsFunc(text, func(r rune) bool { return r != '\n' && unicode.IsControl(r) }) || !strings.Contains(text, spelt) {
			t.Errorf("want %s and no control character in %q", spelt, text)
		}
	}
	const inText, inJSON = `\x1bc\a\u009b2J`, `\u001bc\u0007\u009b2J`

	c := quire.NewCluster(t, 1, 1, 1).Start()
	c.Command(t, "topic", "create", "t", "--replicas", "1").Output()
	c.Command(t, "produce", "t").Input(trick + "\n").Output()
	wantText(t, c.Command(t, "consume", "t", "--until-end").Output(), trick+"\n")
	wantInert(c.Command(t, "consume", "t", "--until-end", "--json").Output(), inJSON)
	wantInert(c.Command(t, "produce", "t", "--file", trick).Run().Stderr, inText)
	c.Command(t, "topic", "delete", "t", "--yes").Output()

	// A zone may be any text, and leaves the address on loopback.
	address := "[::1%" + trick + "]:1"
	odd := quire.NewNode(t, "bookie", "--metastore", c.Metastore[0].Addr, "--advertise", address)
	odd.Start()
	odd.Await("it has joined", func() bool {
		_, reason := odd.Get("/readyz")
		return strings.Contains(reason, "has not yet reached")
	})
	wantInert(c.Command(t, "cluster", "status").Output(), inText)
	wantInert(c.Command(t, "cluster", "status", "--json").Output(), inJSON)
	wantInert(c.Command(t, "cluster", "drain", address).Output(), inText)
	wantInert(c.Metastore[0].Stderr(), inText)
}
