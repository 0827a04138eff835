// Package trust is how nodes and clients know each other: the certificates of a
// cluster, the TLS that is spoken with them, and the form of tokens.
//
// A certificate says what its holder is, not where: every node's has the one name
// tlsconn.NodeName. So nodes may move and multiply without new certificates, and a certificate
// that the same authority issued for anything else does not make a node.
package trust

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/authtoken"
	"github.com/quire-mq/quire/internal/tlsconn"
)

const monitorName = "quire-monitor"

// The files of a node's directory. The first three are named as Kubernetes names them.
const (
	CAFile        = "ca.crt"
	certFile      = "tls.crt"
	keyFile       = "tls.key"
	adminHashFile = "admin.sha256"
)

// recheckTime is how long the files are taken to be as they were last read.
const recheckTime = time.Second

// Credentials are a node's, as its directory now has them. If that stops making sense,
// as it does in the middle of a renewal, they stay as they were.
type Credentials struct {
	dir    string
	logger *slog.Logger

	mu      sync.Mutex
	current *identity
	checked time.Time
	// complaint is the latest that was logged.
	complaint string
}

// files is the contents of a node's directory.
type files struct{ ca, cert, key, adminHash string }

// An identity is files that have been parsed and checked.
type identity struct {
	files
	roots  *x509.CertPool
	pair   tls.Certificate
	expiry time.Time
	admin  *authtoken.Hash
}

// Load reads a node's directory.
func Load(dir string, logger *slog.Logger) (*Credentials, error) {
	c := &Credentials{dir: dir, logger: logger, checked: time.Now()}
	if err := c.reload(); err != nil {
		return nil, fmt.Errorf("TLS directory %s: %w", dir, suggest(err, filepath.Join(dir, NodeDir), certFile))
	}
	return c, nil
}

// AdminHash returns the hash of the first admin token, if the directory has one.
func (c *Credentials) AdminHash() (authtoken.Hash, bool) {
	if admin := c.identity().admin; admin != nil {
		return *admin, true
	}
	return authtoken.Hash{}, false
}

// Expiry returns when the node's certificate, or one that vouches for it, expires.
func (c *Credentials) Expiry() time.Time { return c.identity().expiry }

func (c *Credentials) identity() *identity {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.checked) < recheckTime {
		return c.current
	}
	before := c.current
	c.checked = time.Now()
	if err := c.reload(); err == nil {
		c.complaint = ""
	} else if err.Error() != c.complaint {
		c.complaint = err.Error()
		c.logger.Warn("cannot reload the TLS directory; going on with what it had", "dir", c.dir, "error", err)
	}
	if c.current != before {
		c.logger.Info("reloaded the TLS directory", "dir", c.dir, "expires", c.current.expiry)
	}
	return c.current
}

func (c *Credentials) reload() error {
	f, err := readFiles(c.dir)
	if err != nil || c.current != nil && c.current.files == f {
		return err
	}
	id, err := f.parse()
	if err == nil {
		c.current = id
	}
	return err
}

func readFiles(dir string) (f files, err error) {
	read := func(name string) string {
		data, failure := readText(filepath.Join(dir, name))
		if err == nil && (name != adminHashFile || !errors.Is(failure, fs.ErrNotExist)) {
			err = failure
		}
		return string(data)
	}
	f = files{read(CAFile), read(certFile), read(keyFile), read(adminHashFile)}
	return f, err
}

func readText(path string) ([]byte, error) {
	data, err := os.ReadFile(path)
	return ASCII(data), err
}

// ASCII undoes what Windows may have done to a file of certificates, a key or a token.
func ASCII(data []byte) []byte {
	// PowerShell's > writes UTF-16, in which ASCII differs only by a zero beside each byte.
	if bytes.HasPrefix(data, []byte("\xff\xfe")) || bytes.HasPrefix(data, []byte("\xfe\xff")) {
		return bytes.ReplaceAll(data[2:], []byte{0}, nil)
	}
	return bytes.TrimPrefix(data, []byte("\ufeff"))
}

func (f files) parse() (_ *identity, err error) {
	id := &identity{files: f}
	if id.roots, err = parseRoots(CAFile, []byte(f.ca)); err != nil {
		return nil, err
	}
	if id.pair, err = tls.X509KeyPair([]byte(f.cert), []byte(f.key)); err != nil {
		return nil, fmt.Errorf("%s and %s: %w", certFile, keyFile, err)
	}
	if id.expiry, err = id.verify(); err != nil {
		return nil, fmt.Errorf("%s cannot serve a node: %w", certFile, err)
	}
	if f.adminHash != "" {
		if id.admin, err = parseHash(f.adminHash); err != nil {
			return nil, fmt.Errorf("%s: %w", adminHashFile, err)
		}
	}
	return id, nil
}

// verify holds the certificate to what other nodes will, so that a mistake is reported
// where it was made.
func (id *identity) verify() (expiry time.Time, err error) {
	if !slices.Contains(id.pair.Leaf.DNSNames, tlsconn.NodeName) {
		return expiry, fmt.Errorf("it lacks the DNS name %s", tlsconn.NodeName)
	}
	opts := x509.VerifyOptions{Roots: id.roots, Intermediates: x509.NewCertPool()}
	opts.Intermediates.AppendCertsFromPEM([]byte(id.cert))
	var chains [][]*x509.Certificate
	for _, usage := range []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth} {
		opts.KeyUsages = []x509.ExtKeyUsage{usage}
		if chains, err = id.pair.Leaf.Verify(opts); err != nil {
			return expiry, err
		}
	}
	return slices.MinFunc(chains[0], func(a, b *x509.Certificate) int { return a.NotAfter.Compare(b.NotAfter) }).NotAfter, nil
}

// Roots reads the certificates of the authorities that a client is to trust.
func Roots(path string) (*x509.CertPool, error) {
	data, err := readText(path)
	if err != nil {
		return nil, err
	}
	return parseRoots(path, data)
}

func parseRoots(name string, data []byte) (*x509.CertPool, error) {
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(data) {
		return nil, fmt.Errorf("%s holds no certificate in PEM form", name)
	}
	return roots, nil
}

// parseHash keeps the text out of its error, since it may be the token itself.
func parseHash(text string) (*authtoken.Hash, error) {
	raw, err := hex.DecodeString(strings.TrimSpace(text))
	if err != nil || len(raw) != len(authtoken.Hash{}) {
		return nil, errors.New("it should hold a token's SHA-256 hash, as 64 hexadecimal digits")
	}
	return (*authtoken.Hash)(raw), nil
}
