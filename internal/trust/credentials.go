// Package trust owns a cluster's certificates: the authority that issues them, a node's directory of them, and the TLS
// that a node speaks with them.
//
// A certificate says what its holder is, not where: every node's has the one name tlsconn.NodeName. So nodes may move
// and multiply without new certificates, and one that the same authority issued for anything else does not make a node.
package trust

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/authtoken"
	"github.com/quire-mq/quire/internal/tlsconn"
	"github.com/quire-mq/quire/internal/userfile"
)

// The files of a node's directory. The first three are named as Kubernetes names them.
const (
	CAFile        = "ca.crt"
	certFile      = "tls.crt"
	keyFile       = "tls.key"
	adminHashFile = "admin.sha256"
)

const (
	// monitorName is the DNS name in a monitor's certificate.
	monitorName = "quire-monitor"
	// reloadInterval is the least time between two readings of a node's directory.
	reloadInterval = time.Second
	// maxFileBytes is several times a bundle of every public authority.
	maxFileBytes = 4 << 20
)

// Credentials are a node's, as its directory now has them. While the files do not agree with each other, as in the
// middle of a renewal, the credentials stay as they were.
type Credentials struct {
	dir    string
	logger *slog.Logger

	mu       sync.Mutex
	current  *identity
	loadedAt time.Time
	// loggedError keeps the same failure to reload from being logged every second.
	loggedError string
}

// files is the contents of a node's directory.
type files struct{ ca, cert, key, adminHash string }

// An identity is a node's files, parsed and checked.
type identity struct {
	files
	roots  *x509.CertPool
	pair   tls.Certificate
	expiry time.Time
	admin  *authtoken.Hash
}

// Load reads a node's directory.
func Load(dir string, logger *slog.Logger) (*Credentials, error) {
	c := &Credentials{dir: dir, logger: logger, loadedAt: time.Now()}
	if err := c.reload(); err != nil {
		return nil, fmt.Errorf("TLS directory %s: %w", dir, suggestDir(err, filepath.Join(dir, NodeDir), certFile))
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

// Expiry returns when the first certificate in the node's chain to expire does so.
func (c *Credentials) Expiry() time.Time { return c.identity().expiry }

func (c *Credentials) identity() *identity {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.loadedAt) < reloadInterval {
		return c.current
	}
	before := c.current
	c.loadedAt = time.Now()
	if err := c.reload(); err == nil {
		c.loggedError = ""
	} else if err.Error() != c.loggedError {
		c.loggedError = err.Error()
		c.logger.Warn("cannot reload the TLS directory; going on with what it had", "dir", c.dir, "error", err)
	}
	if c.current != before {
		c.logger.Info("reloaded the TLS directory", "dir", c.dir, "expires", c.current.expiry)
	}
	return c.current
}

func (c *Credentials) reload() error {
	ca, caErr := readFile(c.dir, CAFile)
	cert, certErr := readFile(c.dir, certFile)
	key, keyErr := readFile(c.dir, keyFile)
	adminHash, adminErr := readFile(c.dir, adminHashFile)
	if errors.Is(adminErr, fs.ErrNotExist) {
		adminErr = nil
	}
	f := files{ca, cert, key, adminHash}
	if err := cmp.Or(caErr, certErr, keyErr, adminErr); err != nil || c.current != nil && c.current.files == f {
		return err
	}
	id, err := f.parse()
	if err == nil {
		c.current = id
	}
	return err
}

func readFile(path ...string) (string, error) {
	return userfile.ReadText(filepath.Join(path...), maxFileBytes)
}

func (f files) parse() (_ *identity, err error) {
	id := &identity{files: f}
	if id.roots, err = parseRoots(CAFile, f.ca); err != nil {
		return nil, err
	}
	if id.pair, err = tls.X509KeyPair([]byte(f.cert), []byte(f.key)); err != nil {
		return nil, fmt.Errorf("%s and %s: %w", certFile, keyFile, err)
	}
	if id.expiry, err = id.verify(); err != nil {
		return nil, fmt.Errorf("%s cannot serve a node: %w", certFile, err)
	}
	if f.adminHash != "" {
		// The text stays out of the error, since it may be the token itself.
		hash, err := hex.DecodeString(strings.TrimSpace(f.adminHash))
		if err != nil || len(hash) != len(authtoken.Hash{}) {
			return nil, fmt.Errorf("%s: it should hold a token's SHA-256 hash, as 64 hexadecimal digits", adminHashFile)
		}
		id.admin = (*authtoken.Hash)(hash)
	}
	return id, nil
}

// verify checks the certificate as other nodes will, so that a mistake is reported on the node that has it.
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
	first := slices.MinFunc(chains[0], func(a, b *x509.Certificate) int { return a.NotAfter.Compare(b.NotAfter) })
	return first.NotAfter, nil
}

// Roots reads the certificates of the authorities that a client is to trust.
func Roots(path string) (*x509.CertPool, error) {
	text, err := userfile.ReadText(path, maxFileBytes)
	if err != nil {
		return nil, err
	}
	return parseRoots(path, text)
}

func parseRoots(name, text string) (*x509.CertPool, error) {
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM([]byte(text)) {
		return nil, fmt.Errorf("%s holds no certificate in PEM form", name)
	}
	return roots, nil
}
