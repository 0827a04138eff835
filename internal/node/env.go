// Package node holds what the three roles share as processes: the world they
// run in, their listeners, their data directories and their HTTP endpoints.
package node

import (
	"cmp"
	"context"
	"log/slog"
	"net"
	"os"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/trust"
)

// silence is how long one node waits on another that sends nothing.
const silence = 3 * time.Second

// Env is the world that a node runs in. What is left nil is the operating
// system's; tests fill it in to cut power and links, set clocks wrong and shorten timeouts.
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
	// Trust is set by Secured, and is nil for a node without TLS.
	Trust *trust.Credentials
}

// Secured returns the world of a node that has its credentials in a directory, and so
// dials with TLS. With no directory, nothing changes.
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
	return rpc.NewPool(e.Dial, e.Speedup.Shorten(silence)).AsPeer()
}
