package cli

import (
	"context"
	"errors"
	"maps"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/units"
)

const (
	// noticeDelay is how long a command stays silent while it reaches no broker.
	noticeDelay = 2 * time.Second
	// A command with no more than shortPatience will soon say why it failed.
	shortPatience = 5 * time.Second
)

// A dialer opens a command's connections, and tells the user if the first is slow
// to come. Otherwise a server that is not running looks like a hang.
type dialer struct {
	patience time.Duration

	mu     sync.Mutex
	notice *time.Timer
	quiet  bool
	// faults says why each address tried has not been reached.
	faults map[string]string
}

func newDialer(patience time.Duration) *dialer {
	return &dialer{patience: patience, quiet: patience <= shortPatience, faults: make(map[string]string)}
}

func (d *dialer) dial(ctx context.Context, network, addr string) (net.Conn, error) {
	d.trying(addr)
	conn, err := new(net.Dialer).DialContext(ctx, network, addr)
	if err == nil {
		d.hush()
	} else {
		d.failed(addr, err)
	}
	return conn, err
}

// trying starts the clock at the first attempt, since a command may first wait
// for its user.
func (d *dialer) trying(addr string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.faults[addr] == "" {
		d.faults[addr] = "no answer"
	}
	if d.notice == nil {
		d.notice = time.AfterFunc(noticeDelay, d.tell)
	}
}

func (d *dialer) failed(addr string, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		d.faults[addr] = errno.Error()
	} else if lookup, ok := errors.AsType[*net.DNSError](err); ok {
		d.faults[addr] = lookup.Err
	}
}

// hush sees to it that nothing is printed once it has returned.
func (d *dialer) hush() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.quiet = true; d.notice != nil {
		d.notice.Stop()
	}
}

func (d *dialer) hushed() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.quiet
}

func (d *dialer) tell() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.quiet {
		return
	}
	var tried []string
	for _, addr := range slices.Sorted(maps.Keys(d.faults)) {
		tried = append(tried, addr+" ("+d.faults[addr]+")")
	}
	limit := ""
	if d.patience != client.Forever {
		limit = ", for up to " + units.Duration(d.patience).String()
	}
	warnf("cannot reach a broker at %s; still trying%s", oneOf(tried), limit)
}
