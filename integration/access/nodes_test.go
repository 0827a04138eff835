package access_test

import (
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"maps"
	"path/filepath"
	"slices"
	"testing"

	"github.com/apache/thrift/lib/go/thrift"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
	"github.com/quire-mq/quire/internal/testkit"
	"github.com/quire-mq/quire/internal/versioned"
)

// credentials are what a connection has to show.
type credentials struct {
	tls    *tls.Config
	secret string
}

// tlsWithCertificate returns the TLS of a client that shows the certificate in dir, whether
// or not the server asks for one of its issuer.
func (f *fixture) tlsWithCertificate(dir ...string) *tls.Config {
	f.t.Helper()
	path := filepath.Join(dir...)
	certificate := testkit.Must(tls.LoadX509KeyPair(filepath.Join(path, "tls.crt"), filepath.Join(path, "tls.key")))(f.t)
	cfg := f.clientTLS(f.Secrets.Dir)
	cfg.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &certificate, nil }
	return cfg
}

// outsiders are those that are not nodes and have no token.
func (f *fixture) outsiders() map[string]credentials {
	return map[string]credentials{
		"no TLS":                     {},
		"no certificate":             {tls: f.clientTLS(f.Secrets.Dir)},
		"the monitor's certificate":  {tls: f.tlsWithCertificate(f.Secrets.Dir, "monitor")},
		"another CA's node identity": {tls: f.tlsWithCertificate(f.otherClustersSecrets(), "node")},
	}
}

// answers reports whether a node answers a call without arguments, if only to refuse it.
func (f *fixture) answers(n *node, method string, v credentials) error {
	var nothing, ignored brokerapi.BrokerListTopicsArgs
	return errorOf(f.conn(n, v.tls, v.secret).Call(f.t.Context(), method, &nothing, &ignored))
}

// joinRaft opens Raft's stream as a metastore node of this cluster would.
func (f *fixture) joinRaft(receiver *metaapi.Greeting, v credentials) error {
	conn, err := f.dialer(v.tls)(f.t.Context(), "tcp", receiver.Address)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	sender := *receiver
	sender.ID, sender.Name, sender.Address = "visitor", "visitor", f.Clients.Addr()
	format := versioned.Format{Magic: [4]byte{'Q', 'R', 'F', 'T'}, Version: 1}
	sealed := format.Wrap(testkit.Must(rpc.Marshal(&metaapi.Handshake{Sender: &sender, Receiver: receiver.ID}))(f.t))
	if _, err := conn.Write(append(binary.BigEndian.AppendUint16([]byte{rpcserver.DivertByte}, uint16(len(sealed))), sealed...)); err != nil {
		return err
	}
	const welcome = 0xF8
	var answer [1]byte
	if _, err := io.ReadFull(conn, answer[:]); err != nil || answer[0] == welcome {
		return err
	}
	return fmt.Errorf("the answer begins with %#x", answer)
}

func TestOnlyANodeCanCallABookieOrTheMetastore(t *testing.T) {
	f := start(t)
	insider, outsiders := credentials{tls: f.tlsWithCertificate(f.Secrets.Dir, "node")}, f.outsiders()
	outsiders["the admin token"] = credentials{f.clientTLS(f.Secrets.Dir), f.Secrets.Token}
	walk := func(what string, try func(credentials) error) {
		if err := try(insider); err != nil {
			t.Errorf("%s with a node's certificate: %v", what, err)
		}
		for who, v := range outsiders {
			if try(v) == nil {
				t.Errorf("%s was answered with %s", what, who)
			}
		}
	}
	for n, processor := range map[*node]thrift.TProcessor{
		f.Bookies[0]:    bookieapi.NewBookieProcessor(nil),
		f.Metastores[0]: metaapi.NewPeerProcessor(nil),
	} {
		for _, method := range append(slices.Sorted(maps.Keys(processor.ProcessorMap())), "ping") {
			walk(n.Name+"'s "+method, func(v credentials) error { return f.answers(n, method, v) })
		}
	}
	greeting := testkit.Must(metaapi.NewPeerClient(f.conn(f.Metastores[0], insider.tls, "")).Hello(t.Context(), nil))(t)
	walk("Raft's stream", func(v credentials) error { return f.joinRaft(greeting, v) })
}

func TestOnlyANodesCertificateStandsInForAToken(t *testing.T) {
	f := start(t)
	backup := func(v credentials) error {
		return errorOf(brokerapi.NewBrokerClient(f.conn(f.owner, v.tls, "")).Backup(t.Context()))
	}
	f.check(backup(credentials{tls: f.tlsWithCertificate(f.Secrets.Dir, "node")}))
	for who, v := range f.outsiders() {
		if backup(v) == nil {
			t.Errorf("a backup was given for %s", who)
		}
	}
}
