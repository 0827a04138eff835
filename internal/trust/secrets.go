package trust

import (
	"cmp"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/quire-mq/quire/internal/authtoken"
	"github.com/quire-mq/quire/internal/tlsconn"
)

// What Create puts in a cluster's directory of secrets, beside CAFile.
const (
	AdminTokenFile = "admin.token"
	NodeDir        = "node"
	MonitorDir     = "monitor"
	caKeyFile      = "ca.key"
)

const public, private fs.FileMode = 0o644, 0o600

// Create makes a cluster's authority, certificates and first admin token, in a directory
// that is missing or empty. Nodes' certificates name loopback and the hosts, for browsers.
func Create(dir string, hosts []string) error {
	if names, err := os.ReadDir(dir); len(names) > 0 {
		return fmt.Errorf("%s is not empty, and a cluster's secrets are never overwritten", dir)
	} else if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	authority, err := newAuthority()
	if err != nil {
		return err
	}
	if err := cmp.Or(save(dir, caKeyFile, authority.key, private), save(dir, CAFile, authority.cert, public)); err != nil {
		return err
	}
	if err := Renew(dir, append([]string{"localhost", "127.0.0.1", "::1"}, hosts...)); err != nil {
		return err
	}
	return ResetAdmin(dir)
}

// Renew gives nodes and monitors new keys and certificates. The nodes' names the hosts
// as well as those that it did before.
func Renew(dir string, hosts []string) error {
	cert, certErr := readText(filepath.Join(dir, CAFile))
	key, keyErr := readText(filepath.Join(dir, caKeyFile))
	if err := cmp.Or(certErr, keyErr); err != nil {
		return suggest(err, filepath.Join(dir, ".."), caKeyFile)
	}
	authority := keyPair{cert, key}
	old, _ := readText(filepath.Join(dir, NodeDir, certFile)) // A lost one is replaced too.
	node, nodeErr := authority.issue(tlsconn.NodeName, slices.Concat(hostsOf(old), hosts), x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth)
	monitor, monitorErr := authority.issue(monitorName, nil, x509.ExtKeyUsageClientAuth)
	if err := cmp.Or(nodeErr, monitorErr); err != nil {
		return err
	}
	for name, pair := range map[string]keyPair{NodeDir: node, MonitorDir: monitor} {
		to := filepath.Join(dir, name)
		if err := cmp.Or(save(to, CAFile, cert, public), save(to, keyFile, pair.key, private), save(to, certFile, pair.cert, public)); err != nil {
			return err
		}
	}
	return nil
}

// ResetAdmin makes a new admin token, and puts its hash among the nodes' files.
func ResetAdmin(dir string) error {
	if _, err := os.Stat(filepath.Join(dir, NodeDir)); err != nil {
		return suggest(err, filepath.Join(dir, ".."), filepath.Join(NodeDir, certFile))
	}
	token := authtoken.New()
	if err := save(dir, AdminTokenFile, []byte(token+"\n"), private); err != nil {
		return err
	}
	return save(filepath.Join(dir, NodeDir), adminHashFile, fmt.Appendf(nil, "%x\n", authtoken.HashOf(token)), public)
}

// suggest adds to the error of a missing file the directory that was probably meant,
// if that has the telltale file.
func suggest(err error, dir, telltale string) error {
	if _, absent := os.Stat(filepath.Join(dir, telltale)); absent != nil || !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return fmt.Errorf("%w; did you mean %s?", err, dir)
}

// save replaces a file at one stroke, since nodes may be reading it. A file keeps the
// mode that an operator has given it.
func save(dir, name string, data []byte, mode fs.FileMode) error {
	path := filepath.Join(dir, name)
	if info, err := os.Stat(path); err == nil {
		mode = info.Mode()
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	file, err := os.CreateTemp(dir, "."+name+"-")
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(file.Name()) }()
	_, err = file.Write(data)
	if err := cmp.Or(err, file.Chmod(mode), file.Sync(), file.Close()); err != nil {
		return err
	}
	return os.Rename(file.Name(), path)
}
