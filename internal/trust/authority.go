package trust

import (
	"cmp"
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/authtoken"
	"github.com/quire-mq/quire/internal/tlsconn"
	"github.com/quire-mq/quire/internal/userfile"
	"github.com/quire-mq/quire/internal/xslices"
)

// What Create puts in a cluster's directory of secrets, beside CAFile.
const (
	AdminTokenFile = "admin.token"
	NodeDir        = "node"
	MonitorDir     = "monitor"
	caKeyFile      = "ca.key"
)

const public, private fs.FileMode = 0o644, userfile.Private

const (
	authorityLife = 10 * 365 * 24 * time.Hour
	// leafLife is within what browsers accept from a private authority.
	leafLife = 2 * 365 * 24 * time.Hour
	// clockSlack lets a machine whose clock is behind use a new certificate.
	clockSlack = 24 * time.Hour
)

// Create makes a cluster's certificate authority, certificates and first admin token, in a directory that is missing
// or empty. The nodes' certificate names loopback and the hosts, for browsers and Kafka clients.
func Create(dir string, hosts []string) error {
	names, err := os.ReadDir(dir)
	if len(names) > 0 {
		return fmt.Errorf("%s is not empty, and a cluster's secrets are never overwritten", dir)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	authority, err := sign(&x509.Certificate{
		// The name tells one cluster's authority from another's.
		Subject:  pkix.Name{CommonName: "Quire CA " + rand.Text()[:8]},
		NotAfter: time.Now().Add(authorityLife),
		KeyUsage: x509.KeyUsageCertSign,
		IsCA:     true, MaxPathLenZero: true,
	}, nil, nil)
	if err != nil {
		return err
	}
	if err := authority.save(dir, CAFile, caKeyFile); err != nil {
		return err
	}
	if err := Renew(dir, append([]string{"localhost", "127.0.0.1", "::1"}, hosts...)); err != nil {
		return err
	}
	return ResetAdmin(dir)
}

// Renew gives nodes and monitors new keys and certificates. The nodes' certificate names the hosts, and also those
// that it named before.
func Renew(dir string, hosts []string) error {
	cert, certErr := readFile(dir, CAFile)
	key, keyErr := readFile(dir, caKeyFile)
	if err := cmp.Or(certErr, keyErr); err != nil {
		return suggestDir(err, filepath.Join(dir, ".."), caKeyFile)
	}
	authority, err := tls.X509KeyPair([]byte(cert), []byte(key))
	if err != nil {
		return fmt.Errorf("%s and %s: %w", CAFile, caKeyFile, err)
	}
	old, _ := readFile(dir, NodeDir, certFile) // A certificate that has been lost is replaced too.
	hosts = slices.Concat(hostsOf(old), hosts)
	node, nodeErr := issue(authority, tlsconn.NodeName, hosts, x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth)
	monitor, monitorErr := issue(authority, monitorName, nil, x509.ExtKeyUsageClientAuth)
	if err := cmp.Or(nodeErr, monitorErr); err != nil {
		return err
	}
	for name, pair := range map[string]keyPair{NodeDir: node, MonitorDir: monitor} {
		to := filepath.Join(dir, name)
		if err := cmp.Or(save(to, CAFile, []byte(cert), public), pair.save(to, certFile, keyFile)); err != nil {
			return err
		}
	}
	return nil
}

// ResetAdmin makes a new admin token, and puts its hash among the nodes' files.
func ResetAdmin(dir string) error {
	if _, err := os.Stat(filepath.Join(dir, NodeDir)); err != nil {
		return suggestDir(err, filepath.Join(dir, ".."), filepath.Join(NodeDir, certFile))
	}
	token := authtoken.New()
	if err := save(dir, AdminTokenFile, []byte(token+"\n"), private); err != nil {
		return err
	}
	return save(filepath.Join(dir, NodeDir), adminHashFile, fmt.Appendf(nil, "%x\n", authtoken.HashOf(token)), public)
}

var hostName = regexp.MustCompile(`^(\*\.)?[A-Za-z0-9_-]{1,63}(\.[A-Za-z0-9_-]{1,63})*$`)

// CheckHost refuses what a certificate cannot name.
func CheckHost(host string) error {
	if net.ParseIP(host) == nil && !hostName.MatchString(host) {
		return fmt.Errorf("%q is not a host name or an IP address; leave out any port", host)
	}
	return nil
}

// A keyPair is a certificate and its key, in PEM form.
type keyPair struct{ cert, key []byte }

// issue makes a certificate for a name, and for any host names and IP addresses beside it.
func issue(authority tls.Certificate, name string, hosts []string, usages ...x509.ExtKeyUsage) (keyPair, error) {
	template := &x509.Certificate{
		Subject:     pkix.Name{CommonName: name},
		DNSNames:    []string{name},
		NotAfter:    time.Now().Add(leafLife),
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: usages,
	}
	for _, host := range xslices.Distinct(hosts) {
		if ip := net.ParseIP(host); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else if host != name {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	return sign(template, authority.Leaf, authority.PrivateKey)
}

// sign makes a key and its certificate, which is self-signed if there is no parent.
func sign(template, parent *x509.Certificate, parentKey crypto.PrivateKey) (keyPair, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return keyPair{}, err
	}
	if parent == nil {
		parent, parentKey = template, key
	}
	template.NotBefore = time.Now().Add(-clockSlack)
	template.BasicConstraintsValid = true
	certDER, certErr := x509.CreateCertificate(rand.Reader, template, parent, key.Public(), parentKey)
	keyDER, keyErr := x509.MarshalPKCS8PrivateKey(key)
	return keyPair{
		cert: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER}),
		key:  pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}),
	}, cmp.Or(certErr, keyErr)
}

// hostsOf returns the hosts that a certificate was issued for, or none if it cannot be read.
func hostsOf(cert string) []string {
	block, _ := pem.Decode([]byte(cert))
	if block == nil {
		return nil
	}
	leaf, err := x509.ParseCertificate(block.Bytes)
	if err != nil {
		return nil
	}
	return append(leaf.DNSNames, xslices.Map(leaf.IPAddresses, net.IP.String)...)
}

func (p keyPair) save(dir, certName, keyName string) error {
	return cmp.Or(save(dir, keyName, p.key, private), save(dir, certName, p.cert, public))
}

// save replaces a file atomically, since nodes may be reading it. A file keeps the mode that an operator has given it.
func save(dir, name string, data []byte, mode fs.FileMode) error {
	path := filepath.Join(dir, name)
	if info, err := os.Stat(path); err == nil {
		mode = info.Mode()
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	return userfile.Replace(path, data, mode)
}

// suggestDir adds to the error of a missing file the directory that was probably meant, if that has the named file.
func suggestDir(err error, dir, name string) error {
	if _, statErr := os.Stat(filepath.Join(dir, name)); statErr != nil || !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return fmt.Errorf("%w; did you mean %s?", err, dir)
}
