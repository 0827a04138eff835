package trust

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quire-mq/quire/internal/authtoken"
	"github.com/quire-mq/quire/internal/netserve"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/tlsconn"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, path ...string) []byte {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(path...))
	must(t, err)
	return data
}

// A cluster is a directory of secrets, and a node that has loaded its part.
type cluster struct {
	*Credentials
	dir string
	log *bytes.Buffer
}

func newCluster(t *testing.T, hosts ...string) cluster {
	t.Helper()
	c := cluster{dir: filepath.Join(t.TempDir(), "secrets"), log: new(bytes.Buffer)}
	must(t, Create(c.dir, hosts))
	var err error
	c.Credentials, err = Load(filepath.Join(c.dir, NodeDir), slog.New(slog.NewTextHandler(c.log, nil)))
	must(t, err)
	return c
}

// client returns the TLS settings of a client that shows the certificate in dir, if that is given.
func (c cluster) client(t *testing.T, dir string) *tls.Config {
	t.Helper()
	cfg := &tls.Config{RootCAs: c.identity().roots}
	if dir != "" {
		pair, err := tls.X509KeyPair(read(t, dir, certFile), read(t, dir, keyFile))
		must(t, err)
		// Left to itself, a client holds back a certificate that is of another authority.
		cfg.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &pair, nil }
	}
	return cfg
}

// A handshakeResult is how a handshake ended for each side.
type handshakeResult struct {
	client, server       net.Conn
	node                 bool
	clientErr, serverErr error
}

func shakeHands(t *testing.T, accept netserve.Handshake, wrap func(rpc.DialFunc) rpc.DialFunc) (m handshakeResult) {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	must(t, err)
	defer func() { _ = listener.Close() }()
	near, err := new(net.Dialer).DialContext(t.Context(), "tcp", listener.Addr().String())
	must(t, err)
	far, err := listener.Accept()
	must(t, err)
	t.Cleanup(func() { _, _ = near.Close(), far.Close() })
	served := make(chan struct{})
	go func() {
		defer close(served)
		m.server, m.node, m.serverErr = accept(t.Context(), far)
	}()
	m.client, m.clientErr = wrap(func(context.Context, string, string) (net.Conn, error) { return near, nil })(t.Context(), "tcp", "")
	<-served
	return m
}

func with(cfg *tls.Config) func(rpc.DialFunc) rpc.DialFunc {
	return func(dial rpc.DialFunc) rpc.DialFunc { return tlsconn.Dial(dial, cfg) }
}

func TestOnlyANodesCertificateMakesANode(t *testing.T) {
	c, other := newCluster(t), newCluster(t)
	for _, caller := range []struct {
		name, dir    string
		node, client bool
	}{
		{"a node", filepath.Join(c.dir, NodeDir), true, true},
		{"no certificate", "", false, true},
		{"a monitor", filepath.Join(c.dir, MonitorDir), false, true},
		{"another cluster's node", filepath.Join(other.dir, NodeDir), false, false},
	} {
		dial := with(c.client(t, caller.dir))
		if m := shakeHands(t, c.AcceptNodes(), dial); (m.serverErr == nil) != caller.node || m.node != caller.node {
			t.Errorf("%s at a port for nodes: node is %t, and the error %v", caller.name, m.node, m.serverErr)
		}
		if m := shakeHands(t, c.AcceptAll(), dial); (m.serverErr == nil) != caller.client || m.node != caller.node {
			t.Errorf("%s at a port for all: node is %t, and the error %v", caller.name, m.node, m.serverErr)
		}
	}
	if m := shakeHands(t, other.AcceptAll(), c.Dial); !errors.Is(m.clientErr, tlsconn.ErrUntrusted) {
		t.Errorf("dialling another cluster gave %v", m.clientErr)
	}
}

func TestGatheredWritesArriveWhole(t *testing.T) {
	c := newCluster(t)
	m := shakeHands(t, c.AcceptNodes(), c.Dial)
	must(t, errors.Join(m.clientErr, m.serverErr))
	var parts net.Buffers
	// Among the sizes are that of a TLS record, and more than three system calls write.
	for i, size := range []int{1, 16 << 10, 0, 7, 768<<10 + 1, 2} {
		parts = append(parts, bytes.Repeat([]byte{byte(i)}, size))
	}
	go func() {
		defer func() { _ = m.client.Close() }()
		if err := m.client.(*tlsconn.Conn).WriteBuffers(parts); err != nil {
			t.Error(err)
		}
	}()
	if got, _ := io.ReadAll(m.server); !bytes.Equal(got, slices.Concat(parts...)) {
		t.Errorf("%d bytes arrived, which are not those written", len(got))
	}
}

func TestARenewalIsTakenUpOnlyOnceItIsWhole(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t, "console.example")
		node := filepath.Join(c.dir, NodeDir)
		served := func() []byte {
			time.Sleep(reloadInterval)
			return c.serverConfig().Certificates[0].Leaf.Raw
		}
		first, expiry := served(), c.Expiry()
		oldKey := read(t, node, keyFile)
		must(t, Renew(c.dir, []string{"192.0.2.1"}))
		newKey := read(t, node, keyFile)
		must(t, save(node, keyFile, oldKey, private))
		for range 2 {
			if !bytes.Equal(served(), first) {
				t.Fatal("a certificate was taken up without its key")
			}
		}
		if n := strings.Count(c.log.String(), "cannot reload"); n != 1 {
			t.Errorf("it complained %d times: %s", n, c.log)
		}
		must(t, save(node, keyFile, newKey, private))
		if bytes.Equal(served(), first) || !c.Expiry().After(expiry) {
			t.Fatal("the new certificate was not taken up")
		}
		for _, host := range []string{tlsconn.NodeName, "localhost", "127.0.0.1", "console.example", "192.0.2.1"} {
			must(t, c.identity().pair.Leaf.VerifyHostname(host))
		}

		must(t, ResetAdmin(c.dir))
		served()
		if hash, ok := c.AdminHash(); !ok || hash != authtoken.HashOf(strings.TrimSpace(string(read(t, c.dir, AdminTokenFile)))) {
			t.Error("the new admin token was not taken up")
		}
	})
}

func TestABadDirectoryIsRefusedWithTheReason(t *testing.T) {
	other := newCluster(t)
	for want, spoil := range map[string]func(dir string) map[string][]byte{
		"holds no certificate": func(string) map[string][]byte { return map[string][]byte{CAFile: []byte("text")} },
		"unknown authority":    func(string) map[string][]byte { return map[string][]byte{CAFile: read(t, other.dir, CAFile)} },
		"does not match":       func(dir string) map[string][]byte { return map[string][]byte{keyFile: read(t, dir, caKeyFile)} },
		"64 hexadecimal": func(dir string) map[string][]byte {
			return map[string][]byte{adminHashFile: read(t, dir, AdminTokenFile)}
		},
		"lacks the DNS name": func(dir string) map[string][]byte {
			return map[string][]byte{certFile: read(t, dir, MonitorDir, certFile), keyFile: read(t, dir, MonitorDir, keyFile)}
		},
	} {
		c := newCluster(t)
		for name, data := range spoil(c.dir) {
			must(t, save(c.Credentials.dir, name, data, private))
		}
		if _, err := Load(c.Credentials.dir, c.logger); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "quire_") {
			t.Errorf("want %q and no token, and got %v", want, err)
		}
	}
}

func TestFilesSavedOnWindowsWork(t *testing.T) {
	c := newCluster(t)
	node := filepath.Join(c.dir, NodeDir)
	for _, name := range []string{CAFile, certFile, keyFile, adminHashFile} {
		must(t, save(node, name, []byte("\ufeff"+strings.ReplaceAll(string(read(t, node, name)), "\n", "\r\n")), private))
	}
	again, err := Load(node, c.logger)
	must(t, err)
	if *again.identity().admin != *c.identity().admin {
		t.Error("the admin's hash has changed")
	}
}

func TestACertificateWithOnlyCarriageReturnsWorks(t *testing.T) {
	c := newCluster(t)
	must(t, save(c.dir, CAFile, bytes.ReplaceAll(read(t, c.dir, CAFile), []byte("\n"), []byte("\r")), public))
	roots, err := Roots(filepath.Join(c.dir, CAFile))
	must(t, err)
	if !roots.Equal(c.identity().roots) {
		t.Error("the authority has changed")
	}
}

func TestSecretsArePrivateAndNeverOverwritten(t *testing.T) {
	c := newCluster(t)
	for _, name := range []string{"", caKeyFile, AdminTokenFile, NodeDir + "/" + keyFile, MonitorDir + "/" + keyFile} {
		info, err := os.Stat(filepath.Join(c.dir, name))
		if must(t, err); info.Mode()&0o077 != 0 {
			t.Errorf("%q has mode %v", name, info.Mode())
		}
	}
	key := read(t, c.dir, caKeyFile)
	if err := Create(c.dir, nil); err == nil || !bytes.Equal(read(t, c.dir, caKeyFile), key) {
		t.Errorf("a second Create gave %v", err)
	}
}
