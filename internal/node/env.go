// Package node holds what the three roles share as processes: their environment, their addresses, their data
// directories and their HTTP endpoints.
package node

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"runtime/debug"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/netserve"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/trust"
)

// silenceTimeout is how long one node waits on another that sends nothing.
const silenceTimeout = 3 * time.Second

// Env is a node's access to its machine. What is left nil is the operating system's; tests fill it in to cut power and
// links, set clocks wrong and shorten timeouts.
type Env struct {
	FS   disk.FS
	Dial rpc.DialFunc
	// Listen opens the node's Thrift port.
	Listen func(ctx context.Context, network, addr string) (net.Listener, error)
	// WallClock reads the machine's date and time, which may be wrong and may jump.
	WallClock func() time.Time
	// Machine is the same for nodes that share a wall clock.
	Machine string
	// Speedup shortens the timeouts that detect failures.
	Speedup backoff.Speedup
	// Capacity is lowered only by tests.
	Capacity limits.Capacity
	// Trust is set by Secured, and is nil for a node without TLS.
	Trust *trust.Credentials
}

// Secured returns the Env of a node that has its credentials in a directory, and so dials with TLS. With no directory,
// nothing changes.
func (e Env) Secured(dir string, logger *slog.Logger) (_ Env, err error) {
	if dir == "" {
		return e, nil
	}
	if e.Trust, err = trust.Load(dir, logger); err == nil {
		e.Dial = e.Trust.Dial(e.Dial)
	}
	return e, err
}

// WithDefaults fills in what is nil.
func (e Env) WithDefaults() Env {
	if e.FS == nil {
		e.FS = disk.OS{}
	}
	if e.Dial == nil {
		e.Dial = new(net.Dialer).DialContext
	}
	if e.Listen == nil {
		e.Listen = new(net.ListenConfig).Listen
	}
	if e.WallClock == nil {
		e.WallClock = time.Now
	}
	e.Capacity = cmp.Or(e.Capacity, limits.Cluster)
	if e.Machine == "" {
		e.Machine = thisMachine()
	}
	return e
}

// thisMachine prefers the kernel's boot id, since containers have their own host names and share their host's clock.
var thisMachine = sync.OnceValue(func() string {
	host, _ := os.Hostname()
	return cmp.Or(disk.OS{}.BootID(), host)
})

// ReadClock returns the wall clock's reading, for a heartbeat.
func (e Env) ReadClock() *metaapi.ClockReading {
	e = e.WithDefaults()
	return &metaapi.ClockReading{Machine: e.Machine, WallMillis: e.WallClock().UnixMilli()}
}

// NewPool returns a pool for calls to other nodes.
func (e Env) NewPool() *rpc.Pool {
	return rpc.NewPool(e.Dial, e.Speedup.ShortenInTests(silenceTimeout)).AsPeer()
}

// Bind opens a node's Thrift port, by default a free one on loopback. It returns the address that others are to use:
// advertise if that is given, else the listener's own, with this host's name in place of a wildcard.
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

// BracketIPv6 adds the brackets that an IPv6 address lacks if it has been joined to the port of listen with a colon, as
// Kubernetes does with $(POD_IP):7650. Any other address is returned as it is.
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

// Format is the newest level of stored and replicated formats that this build understands. Nodes report it, so that a
// later level is used only once every node has it.
const Format = 2

// version is set by the linker.
var version string

// Version names this build.
func Version() string {
	if version != "" {
		return version
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "devel"
}

// NewID returns a random id for a node or a cluster.
func NewID() string {
	var id [8]byte
	_, _ = rand.Read(id[:]) // It never fails.
	return hex.EncodeToString(id[:])
}
