package node

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"github.com/quire-mq/quire/internal/netserve"
)

// Bind opens a node's Thrift port, by default a free one on loopback. It
// returns the address that others are to use: advertise if that is given, else
// the listener's own, with this host's name in place of a wildcard.
func (e Env) Bind(ctx context.Context, listen, advertise string) (net.Listener, string, error) {
	if advertise != "" {
		if err := CheckAddress(advertise); err != nil {
			return nil, "", fmt.Errorf("cannot advertise: %w", err)
		}
	}
	listen = cmp.Or(listen, "127.0.0.1:0")
	listener, err := netserve.Listen(ctx, e.WithDefaults().Listen, listen)
	if err != nil {
		return nil, "", err
	}
	if advertise != "" {
		return listener, advertise, nil
	}
	bound, ok := listener.Addr().(*net.TCPAddr)
	if !ok || !bound.IP.IsUnspecified() {
		return listener, listener.Addr().String(), nil
	}
	host, err := os.Hostname()
	if err != nil {
		_ = listener.Close()
		return nil, "", fmt.Errorf("cannot tell which address to advertise: %w", err)
	}
	return listener, net.JoinHostPort(host, strconv.Itoa(bound.Port)), nil
}

// BracketIPv6 adds the brackets that an IPv6 address lacks if it has been joined to the port of
// listen with a colon, as Kubernetes does with $(POD_IP):7650. Any other address is returned as it is.
func BracketIPv6(addr, listen string) string {
	_, port, _ := net.SplitHostPort(listen)
	host, ok := strings.CutSuffix(addr, ":"+port)
	if _, err := netip.ParseAddr(host); !ok || err != nil {
		return addr
	}
	return net.JoinHostPort(host, port)
}

// CheckAddress refuses what cannot be dialled as host:port.
func CheckAddress(addr string) error {
	host, port, err := net.SplitHostPort(addr)
	number, portErr := strconv.ParseUint(port, 10, 16)
	if err != nil || portErr != nil || host == "" || number == 0 {
		return fmt.Errorf("address %q is not HOST:PORT", addr)
	}
	return nil
}
