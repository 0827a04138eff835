package trust

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"regexp"
	"slices"
	"time"
)

const (
	authorityLife = 10 * 365 * 24 * time.Hour
	// leafLife is within what browsers accept from a private authority.
	leafLife = 2 * 365 * 24 * time.Hour
	// clockSlack lets a machine whose clock is behind use a new certificate.
	clockSlack = 24 * time.Hour
)

// A keyPair is a certificate and its key, in PEM form.
type keyPair struct{ cert, key []byte }

func newAuthority() (keyPair, error) {
	return sign(&x509.Certificate{
		// The name tells one cluster's authority from another's.
		Subject:  pkix.Name{CommonName: "Quire CA " + rand.Text()[:8]},
		NotAfter: time.Now().Add(authorityLife),
		KeyUsage: x509.KeyUsageCertSign,
		IsCA:     true, MaxPathLenZero: true,
	}, nil, nil)
}

// issue makes a certificate with a name, and any host names and IP addresses beside it.
func (authority keyPair) issue(name string, hosts []string, usages ...x509.ExtKeyUsage) (keyPair, error) {
	parent, err := tls.X509KeyPair(authority.cert, authority.key)
	if err != nil {
		return keyPair{}, fmt.Errorf("%s and %s: %w", CAFile, caKeyFile, err)
	}
	template := &x509.Certificate{
		Subject:     pkix.Name{CommonName: name},
		DNSNames:    []string{name},
		NotAfter:    time.Now().Add(leafLife),
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: usages,
	}
	for _, host := range slices.Compact(slices.Sorted(slices.Values(hosts))) {
		if ip := net.ParseIP(host); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else if host != name {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	return sign(template, parent.Leaf, parent.PrivateKey)
}

// sign makes a key and its certificate, which with no parent vouches for itself.
func sign(template, parent *x509.Certificate, parentKey crypto.PrivateKey) (keyPair, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return keyPair{}, err
	}
	if parent == nil {
		parent, parentKey = template, key
	}
	template.NotBefore, template.BasicConstraintsValid = time.Now().Add(-clockSlack), true
	cert, err := x509.CreateCertificate(rand.Reader, template, parent, key.Public(), parentKey)
	if err != nil {
		return keyPair{}, err
	}
	der, err := x509.MarshalPKCS8PrivateKey(key)
	return keyPair{pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der})}, err
}

// hostsOf returns the hosts that a certificate was issued for, or none if it cannot be read.
func hostsOf(cert []byte) []string {
	block, _ := pem.Decode(cert)
	if block == nil {
		return nil
	}
	leaf, err := x509.ParseCertificate(block.Bytes)
	if err != nil {
		return nil
	}
	hosts := leaf.DNSNames
	for _, ip := range leaf.IPAddresses {
		hosts = append(hosts, ip.String())
	}
	return hosts
}

var hostName = regexp.MustCompile(`^(\*\.)?[A-Za-z0-9_-]{1,63}(\.[A-Za-z0-9_-]{1,63})*$`)

// CheckHost refuses what a certificate cannot name.
func CheckHost(host string) error {
	if net.ParseIP(host) == nil && !hostName.MatchString(host) {
		return fmt.Errorf("%q is not a host name or an IP address; leave out any port", host)
	}
	return nil
}
