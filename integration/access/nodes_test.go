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
	"github.com/quire-mq/quire/internal/versioned"
)

// A visitor is what a connection has to show.
type visitor struct {
	tls    *tls.Config
	secret string
}

// holding returns the TLS of a client that shows the certificate in dir, whether
// or not the server asks for one of its issuer.
func (f *fixture) holding(dir ...string) *tls.Config {
	f.t.Helper()
	path := filepath.Join(dir...)
	certificate := must(tls.LoadX509KeyPair(filepath.Join(path, "tls.crt"), filepath.Join(path, "tls.key")))(f.t)
	cfg := f.trusting(f.Secrets.Dir)
	cfg.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &certificate, nil }
	return cfg
}

// outsiders are those that are not nodes and have no token.
func (f *fixture) outsiders() map[string]visitor {
	return map[string]visitor{
		"no TLS":                     {},
		"no certificate":             {tls: f.trusting(f.Secrets.Dir)},
		"the monitor's certificate":  {tls: f.holding(f.Secrets.Dir, "monitor")},
		"another CA's node identity": {tls: f.holding(f.elsewhere(), "node")},
	}
}

// answers reports whether a node answers a call without arguments, if only to refuse it.
func (f *fixture) answers(n *node, method string, v visitor) error {
	var nothing, ignored brokerapi.BrokerListTopicsArgs
	return only(f.conn(n, v.tls, v.secret).Call(f.t.Context(), method, &nothing, &ignored))
}

// joinRaft opens Raft's stream as a metastore node of this cluster would.
func (f *fixture) joinRaft(receiver *metaapi.Greeting, v visitor) error {
	conn, err := f.dialer(v.tls)(f.t.Context(), "tcp", receiver.Address)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	sender := *receiver
	sender.ID, sender.Name, sender.Address = "visitor", "visitor", f.Clients.Addr()
	format := versioned.Format{Magic: [4]byte{'Q', 'R', 'F', 'T'}, Version: 1}
	sealed := format.Wrap(must(rpc.Marshal(&metaapi.Handshake{Sender: &sender, Receiver: receiver.ID}))(f.t))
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
	insider, outsiders := visitor{tls: f.holding(f.Secrets.Dir, "node")}, f.outsiders()
	outsiders["the admin token"] = visitor{f.trusting(f.Secrets.Dir), f.Secrets.Token}
	walk := func(what string, try func(visitor) error) {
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
			walk(n.Name+"'s "+method, func(v visitor) error { return f.answers(n, method, v) })
		}
	}
	greeting := must(metaapi.NewPeerClient(f.conn(f.Metastores[0], insider.tls, "")).Hello(t.Context(), nil))(t)
	walk("Raft's stream", func(v visitor) error { return f.joinRaft(greeting, v) })
}

func TestOnlyANodesCertificateStandsInForAToken(t *testing.T) {
	f := start(t)
	backup := func(v visitor) error {
		return only(brokerapi.NewBrokerClient(f.conn(f.owner, v.tls, "")).Backup(t.Context()))
	}
	f.check(backup(visitor{tls: f.holding(f.Secrets.Dir, "node")}))
	for who, v := range f.outsiders() {
		if backup(v) == nil {
			t.Errorf("a backup was given for %s", who)
		}
	}
}
