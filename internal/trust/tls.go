package trust

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/quire-mq/quire/internal/rpc"
)

// ErrUntrusted matches the error of dialling something that did not prove to be a node.
var ErrUntrusted = errors.New("not trusted")

// An untrusted does not unwrap, since it says more than its cause does.
type untrusted string

func (u untrusted) Error() string      { return string(u) }
func (untrusted) Is(target error) bool { return target == ErrUntrusted }

// Dial returns a dial that speaks TLS over another, or over the system's if that is nil.
// Unless cfg has a ServerName, it expects NodeName.
func Dial(dial rpc.DialFunc, cfg *tls.Config) rpc.DialFunc {
	cfg = cfg.Clone()
	cfg.ServerName = cmp.Or(cfg.ServerName, NodeName)
	return dialWith(dial, func() *tls.Config { return cfg })
}

// Dial is the package's Dial for a node, which proves itself too.
func (c *Credentials) Dial(dial rpc.DialFunc) rpc.DialFunc {
	return dialWith(dial, func() *tls.Config {
		id := c.identity()
		return &tls.Config{MinVersion: tls.VersionTLS13, ServerName: NodeName, RootCAs: id.roots, Certificates: []tls.Certificate{id.pair}}
	})
}

func dialWith(dial rpc.DialFunc, config func() *tls.Config) rpc.DialFunc {
	if dial == nil {
		dial = new(net.Dialer).DialContext
	}
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		raw, err := dial(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		c, err := handshake(ctx, raw, tls.Client, config())
		if refused, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
			return nil, untrusted(fmt.Sprintf("its certificate is not trusted: %v", refused.Err))
		}
		if header, ok := errors.AsType[tls.RecordHeaderError](err); ok && header.Conn != nil {
			return nil, untrusted("it does not speak TLS")
		}
		if err != nil {
			return nil, err
		}
		return c, nil
	}
}

// ServerConfig is for a port on which a certificate is optional, but must be the
// cluster's if one is shown.
func (c *Credentials) ServerConfig() *tls.Config {
	return &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return c.serverConfig(), nil }}
}

func (c *Credentials) serverConfig() *tls.Config {
	id := c.identity()
	return &tls.Config{
		MinVersion:   tls.VersionTLS13,
		Certificates: []tls.Certificate{id.pair},
		ClientAuth:   tls.VerifyClientCertIfGiven,
		ClientCAs:    id.roots,
		// A resumed session would outlive the authority that vouched for it.
		SessionTicketsDisabled: true,
	}
}

// Nodes returns a gate that lets in only nodes, or nil if there are no credentials.
func (c *Credentials) Nodes() rpc.Gate {
	return c.gate(func(cfg *tls.Config) {
		cfg.ClientAuth = tls.RequireAndVerifyClientCert
		cfg.VerifyConnection = func(state tls.ConnectionState) error {
			if !named(&state, NodeName) {
				return errors.New("the certificate is not a node's")
			}
			return nil
		}
	})
}

// NodesAndClients returns a gate that lets in anyone and tells the two apart, or nil if
// there are no credentials.
func (c *Credentials) NodesAndClients() rpc.Gate { return c.gate(func(*tls.Config) {}) }

func (c *Credentials) gate(narrow func(*tls.Config)) rpc.Gate {
	if c == nil {
		return nil
	}
	return func(ctx context.Context, raw net.Conn) (net.Conn, bool, error) {
		cfg := c.serverConfig()
		narrow(cfg)
		conn, err := handshake(ctx, raw, tls.Server, cfg)
		if err != nil {
			return nil, false, err
		}
		return conn, named(new(conn.ConnectionState()), NodeName), nil
	}
}

// MayMonitor reports whether a connection's client has shown a node's or a monitor's certificate.
func MayMonitor(state *tls.ConnectionState) bool {
	return named(state, NodeName) || named(state, monitorName)
}

func named(state *tls.ConnectionState, name string) bool {
	return state != nil && len(state.VerifiedChains) > 0 && slices.Contains(state.VerifiedChains[0][0].DNSNames, name)
}
