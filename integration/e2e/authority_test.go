package e2e

import (
	"crypto/tls"
	"net/http"
	"path/filepath"
	"testing"

	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/testcluster/secrets"
	"github.com/quire-mq/quire/internal/tlsconn"
	"github.com/quire-mq/quire/internal/trust"
)

// scrape asks for the metrics as a Prometheus with the given files would. It returns
// the serial number of the server's certificate, or "" if it gets no metrics.
func scrape(t *testing.T, server *procs.Node, ca, monitorDir string) string {
	t.Helper()
	roots, err := trust.Roots(ca)
	if err != nil {
		t.Fatal(err)
	}
	cfg := &tls.Config{RootCAs: roots, ServerName: tlsconn.NodeName, Certificates: []tls.Certificate{keyPair(t, monitorDir)}}
	web := http.Client{Transport: &http.Transport{DisableKeepAlives: true, TLSClientConfig: cfg}, Timeout: procs.Patience}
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
	c := quire.NewAllInOne(t).Secure().Start()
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
