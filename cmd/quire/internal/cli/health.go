package cli

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/cmd/quire/internal/settings"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/tlsconn"
	"github.com/quire-mq/quire/internal/trust"
)

const healthTimeout = 5 * time.Second

func newHealth() *cobra.Command {
	var addr, ca, tlsDir string
	cmd := command("health", "Exit 0 if a node is ready")
	cmd.Long = cmd.Short + ". Beside a server, it reads the same QUIRE_HTTP and QUIRE_TLS_DIR as the server does."
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := settings.FromEnv(flagsExcept(cmd.Flags(), "help")); err != nil {
			return usageError{err}
		}
		addr = dialable(addr)
		if err := node.CheckAddress(addr); err != nil {
			return usagef("--http: %w", err)
		}
		if ca == "" && tlsDir != "" {
			ca = filepath.Join(tlsDir, trust.CAFile)
		}
		return checkReady(cmd.Context(), addr, ca)
	}
	cmd.Flags().StringVar(&addr, "http", defaultBrokerHTTP, "the node's HTTP `ADDR`")
	cmd.Flags().Var((*settings.Path)(&ca), "tls-ca", "speak TLS, and trust the certificates in `FILE`")
	cmd.Flags().Var((*settings.Path)(&tlsDir), "tls-dir", "the same, with the "+trust.CAFile+" in a node's `DIR`")
	return cmd
}

// dialable puts loopback in place of the wildcard that a server may listen on.
func dialable(addr string) string {
	host, port, err := net.SplitHostPort(addr)
	if ip, _ := netip.ParseAddr(host); err == nil && (host == "" || ip.IsUnspecified()) {
		return net.JoinHostPort("127.0.0.1", port)
	}
	return addr
}

func checkReady(ctx context.Context, addr, ca string) error {
	// A bare transport takes no proxy from the environment and follows no redirect.
	transport := &http.Transport{DisableKeepAlives: true}
	if ca != "" {
		roots, err := trust.Roots(ca)
		if err != nil {
			return usageError{err}
		}
		transport.DialContext = tlsconn.Dial(nil, &tls.Config{RootCAs: roots})
	}
	ctx, cancel := context.WithTimeout(ctx, healthTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+addr+"/readyz", nil)
	if err != nil {
		return err
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		if op, ok := errors.AsType[*net.OpError](err); ok {
			err = op.Err
		}
		return fmt.Errorf("no HTTP answer from %s: %w", addr, err)
	}
	defer func() { _ = response.Body.Close() }()
	switch response.StatusCode {
	case http.StatusOK:
		return sayf("ready")
	case http.StatusServiceUnavailable:
		reason, _ := io.ReadAll(io.LimitReader(response.Body, 1024))
		return fmt.Errorf("%s is not ready: %s", addr, strings.TrimSpace(string(reason)))
	case http.StatusBadRequest:
		return fmt.Errorf("%s answered %s; if it has TLS, give --tls-ca", addr, response.Status)
	default:
		return fmt.Errorf("%s answered %s; is it a Quire node's --http address?", addr, response.Status)
	}
}
