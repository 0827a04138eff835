// Package secrets gives tests the credentials of a secure cluster.
package secrets

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/tlsconn"
	"github.com/quire-mq/quire/internal/trust"
)

// Secrets is what "quire security init" makes. A nil one stands for a cluster that has none.
type Secrets struct {
	Dir   string
	Roots *x509.CertPool
	// Token is the first admin's.
	Token       string
	MonitorCert tls.Certificate
}

// New makes secrets that last as long as a test.
func New(tb testing.TB) *Secrets {
	tb.Helper()
	s, err := Create(tb.TempDir())
	if err != nil {
		tb.Fatal(err)
	}
	return s
}

// Create makes secrets in a directory.
func Create(dir string) (*Secrets, error) {
	if err := trust.Create(dir, nil); err != nil {
		return nil, err
	}
	return Open(dir)
}

// Open reads the secrets in a directory.
func Open(dir string) (*Secrets, error) {
	roots, rootsErr := trust.Roots(filepath.Join(dir, trust.CAFile))
	token, tokenErr := os.ReadFile(filepath.Join(dir, trust.AdminTokenFile))
	cert, certErr := tls.LoadX509KeyPair(filepath.Join(dir, trust.MonitorDir, "tls.crt"), filepath.Join(dir, trust.MonitorDir, "tls.key"))
	return &Secrets{Dir: dir, Roots: roots, Token: strings.TrimSpace(string(token)), MonitorCert: cert}, cmp.Or(rootsErr, tokenErr, certErr)
}

// NodeDir returns a server's TLS directory.
func (s *Secrets) NodeDir() string {
	if s == nil {
		return ""
	}
	return filepath.Join(s.Dir, trust.NodeDir)
}

// Admin returns a client's settings with the admin's credentials added.
func (s *Secrets) Admin(cfg client.Config) client.Config {
	if s != nil {
		cfg.TLS, cfg.Token = &tls.Config{RootCAs: s.Roots}, s.Token
	}
	return cfg
}

// Environ returns the variables that give commands the admin's credentials.
func (s *Secrets) Environ() []string {
	if s == nil {
		return nil
	}
	return []string{"QUIRE_TLS_CA=" + filepath.Join(s.Dir, trust.CAFile), "QUIRE_TOKEN_FILE=" + filepath.Join(s.Dir, trust.AdminTokenFile)}
}

// Monitor returns a dial that adds TLS, with the monitor's certificate.
func (s *Secrets) Monitor(dial rpc.DialFunc) rpc.DialFunc {
	if s == nil {
		return dial
	}
	return tlsconn.Dial(dial, &tls.Config{RootCAs: s.Roots, Certificates: []tls.Certificate{s.MonitorCert}})
}
