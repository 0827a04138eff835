package trust

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"slices"

	"github.com/quire-mq/quire/internal/netserve"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/tlsconn"
)

// Dial is like tlsconn.Dial, for a node, which shows its own certificate too.
func (c *Credentials) Dial(dial rpc.DialFunc) rpc.DialFunc {
	return tlsconn.DialWith(dial, func() *tls.Config {
		id := c.identity()
		return &tls.Config{
			MinVersion:   tls.VersionTLS13,
			ServerName:   tlsconn.NodeName,
			RootCAs:      id.roots,
			Certificates: []tls.Certificate{id.pair},
		}
	})
}

// AcceptNodes returns a handshake that fails for all but nodes, or nil if there are no credentials.
func (c *Credentials) AcceptNodes() netserve.Handshake {
	return c.handshake(func(cfg *tls.Config) {
		cfg.ClientAuth = tls.RequireAndVerifyClientCert
		cfg.VerifyConnection = func(state tls.ConnectionState) error {
			if !peerHasName(&state, tlsconn.NodeName) {
				return errors.New("the certificate is not a node's")
			}
			return nil
		}
	})
}

// AcceptAll returns a handshake that lets in both nodes and clients, or nil if there are no credentials.
func (c *Credentials) AcceptAll() netserve.Handshake { return c.handshake(func(*tls.Config) {}) }

func (c *Credentials) handshake(restrict func(*tls.Config)) netserve.Handshake {
	if c == nil {
		return nil
	}
	return func(ctx context.Context, raw net.Conn) (net.Conn, bool, error) {
		cfg := c.serverConfig()
		restrict(cfg)
		conn, err := tlsconn.Handshake(ctx, raw, tls.Server, cfg)
		if err != nil {
			return nil, false, err
		}
		return conn, peerHasName(new(conn.ConnectionState()), tlsconn.NodeName), nil
	}
}

// ServerConfig is for a port on which a client's certificate is optional, but must be the cluster's if one is shown.
func (c *Credentials) ServerConfig() *tls.Config {
	current := func(*tls.ClientHelloInfo) (*tls.Config, error) { return c.serverConfig(), nil }
	return &tls.Config{GetConfigForClient: current}
}

func (c *Credentials) serverConfig() *tls.Config {
	id := c.identity()
	return &tls.Config{
		MinVersion:   tls.VersionTLS13,
		Certificates: []tls.Certificate{id.pair},
		ClientAuth:   tls.VerifyClientCertIfGiven,
		ClientCAs:    id.roots,
		// A resumed session would outlive the authority that signed its certificate.
		SessionTicketsDisabled: true,
	}
}

// MayMonitor reports whether a connection's client has shown a node's or a monitor's certificate.
func MayMonitor(state *tls.ConnectionState) bool {
	return peerHasName(state, tlsconn.NodeName) || peerHasName(state, monitorName)
}

func peerHasName(state *tls.ConnectionState, name string) bool {
	return state != nil && len(state.VerifiedChains) > 0 && slices.Contains(state.VerifiedChains[0][0].DNSNames, name)
}
