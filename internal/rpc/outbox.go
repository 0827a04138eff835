package rpc

import (
	"net"
	"sync"
)

// An outbox queues frames for a connection, so that all that gather during one
// write go out in the next. Its users bound what they put in it.
type outbox struct {
	wake chan struct{}

	mu     sync.Mutex
	parts  net.Buffers
	after  []func()
	closed bool
}

func newOutbox() *outbox {
	return &outbox{wake: make(chan struct{}, 1)}
}

// put queues a frame. If after is not nil, it is called once the frame has been
// written or has failed to be.
func (o *outbox) put(frame net.Buffers, after func()) {
	o.mu.Lock()
	o.parts = append(o.parts, frame...)
	if after != nil {
		o.after = append(o.after, after)
	}
	o.mu.Unlock()
	o.signal()
}

// close makes drain return once it has written what is queued.
func (o *outbox) close() {
	o.mu.Lock()
	o.closed = true
	o.mu.Unlock()
	o.signal()
}

func (o *outbox) signal() {
	select {
	case o.wake <- struct{}{}:
	default:
	}
}

// drain writes frames until the outbox is closed. It reports the first write
// error to fail, and discards frames from then on.
func (o *outbox) drain(write func(net.Buffers) error, fail func(error)) {
	var err error
	for closed := false; !closed; {
		<-o.wake
		o.mu.Lock()
		parts, after := o.parts, o.after
		o.parts, o.after, closed = nil, nil, o.closed
		o.mu.Unlock()

		if err == nil && len(parts) > 0 {
			if err = write(parts); err != nil {
				fail(err)
			}
		}
		for _, f := range after {
			f()
		}
	}
}

// writeBuffers lets a connection that has no writev gather the parts in its own way.
func writeBuffers(conn net.Conn, parts net.Buffers) error {
	if gatherer, ok := conn.(interface{ WriteBuffers(net.Buffers) error }); ok {
		return gatherer.WriteBuffers(parts)
	}
	_, err := parts.WriteTo(conn)
	return err
}
