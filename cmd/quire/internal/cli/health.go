package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/cmd/quire/internal/settings"
	"github.com/quire-mq/quire/internal/node"
)

const healthTimeout = 5 * time.Second

func newHealth() *cobra.Command {
	var addr string
	cmd := &cobra.Command{
		Use:   "health",
		Short: "Exit 0 if a node is ready",
		Long:  "Exit 0 if a node is ready. Beside a server, it reads the same QUIRE_HTTP as the server does.",
		Args:  takes(),
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := settings.FromEnv(without(cmd.Flags(), "help")); err != nil {
				return usageError{err}
			}
			addr = dialable(addr)
			if err := node.CheckAddress(addr); err != nil {
				return usagef("--http: %w", err)
			}
			return checkReady(cmd.Context(), addr)
		},
	}
	cmd.Flags().StringVar(&addr, "http", defaultBrokerHTTP, "the node's HTTP `ADDR`")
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

func checkReady(ctx context.Context, addr string) error {
	ctx, cancel := context.WithTimeout(ctx, healthTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+addr+"/readyz", nil)
	if err != nil {
		return err
	}
	// A bare transport takes no proxy from the environment and follows no redirect.
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		if op, ok := errors.AsType[*net.OpError](err); ok {
			err = op.Err
		}
		return fmt.Errorf("no HTTP answer from %s: %w", addr, err)
	}
	defer func() { _ = response.Body.Close() }()
	switch response.StatusCode {
	case http.StatusOK:
		_, err = fmt.Println("ready")
		return err
	case http.StatusServiceUnavailable:
		reason, _ := io.ReadAll(io.LimitReader(response.Body, 1024))
		return fmt.Errorf("%s is not ready: %s", addr, strings.TrimSpace(string(reason)))
	default:
		return fmt.Errorf("%s answered %s; is it a Quire node's --http address?", addr, response.Status)
	}
}
