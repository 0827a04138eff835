package containers

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/quire-mq/quire/integration/chaos/internal/nemesis"
	"github.com/quire-mq/quire/internal/trust"
)

// A binary that was built with integration/chaos/overlay takes the settings of its machine from this file.
const (
	machineFile = "machine"
	machineSize = 32
)

// A setting is the place in that file of a 64-bit value. The next one counts the times that the value has had an
// effect.
type setting int64

const (
	clockOffset setting = 0
	syncDelay   setting = 16
)

// set gives a setting a value until the fault is healed. It is confirmed by what follows the count.
func (s setting) set(nodes []*node, value int64, counted string) (nemesis.Effect, error) {
	before, err := s.count(nodes)
	if err != nil {
		return nil, err
	}
	return effect{
		confirm: func(context.Context) (string, error) {
			now, err := s.count(nodes)
			if err == nil && now == before {
				err = errors.New("it has had no effect, as in an image that make chaos did not build")
			}
			return fmt.Sprint(now-before, " ", counted), err
		},
		heal: func(context.Context) error { return s.write(nodes, 0) },
	}, s.write(nodes, value)
}

func (s setting) write(nodes []*node, value int64) error {
	return inParallel(nodes, func(n *node) error {
		file, err := os.OpenFile(filepath.Join(n.dir, machineFile), os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		_, err = file.WriteAt(binary.NativeEndian.AppendUint64(nil, uint64(value)), int64(s))
		return errors.Join(err, file.Close())
	})
}

func (s setting) count(nodes []*node) (sum uint64, err error) {
	for _, n := range nodes {
		content, err := os.ReadFile(filepath.Join(n.dir, machineFile))
		if err != nil {
			return 0, err
		}
		sum += binary.NativeEndian.Uint64(content[s+8:])
	}
	return sum, nil
}

// backdate makes the certificates in a directory a year old. To a node whose clock is days behind, new ones are not yet
// valid, and it would merely be cut off.
func backdate(dir string) error {
	authority, err := tls.LoadX509KeyPair(filepath.Join(dir, trust.CAFile), filepath.Join(dir, "ca.key"))
	if err != nil {
		return err
	}
	return filepath.WalkDir(dir, func(path string, _ fs.DirEntry, err error) error {
		if err != nil || filepath.Ext(path) != ".crt" {
			return err
		}
		text, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		block, _ := pem.Decode(text)
		cert, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return err
		}
		cert.NotBefore = cert.NotBefore.AddDate(-1, 0, 0)
		block.Bytes, err = x509.CreateCertificate(rand.Reader, cert, authority.Leaf, cert.PublicKey, authority.PrivateKey)
		if err != nil {
			return err
		}
		return os.WriteFile(path, pem.EncodeToMemory(block), 0o600)
	})
}
