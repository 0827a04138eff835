package wire

import (
	"net"
	"sync"

	"github.com/quire-mq/quire/internal/wake"
)

// A WriteQueue holds a connection's outgoing frames, so that all that gather during one write go out in the next.
// It has no bound of its own: its users bound what they put in it.
type WriteQueue struct {
	wake wake.Signal

	mu        sync.Mutex
	parts     net.Buffers
	callbacks []func()
	closed    bool
}

// NewWriteQueue returns a queue, which writes nothing until Run is called.
func NewWriteQueue() *WriteQueue {
	return &WriteQueue{wake: wake.NewSignal()}
}

// Put queues a frame. If written is not nil, it is called once the frame has been written or has failed to be.
func (q *WriteQueue) Put(frame net.Buffers, written func()) {
	q.mu.Lock()
	q.parts = append(q.parts, frame...)
	if written != nil {
		q.callbacks = append(q.callbacks, written)
	}
	q.mu.Unlock()
	q.wake.Notify()
}

// Close makes Run return once it has written what is queued.
func (q *WriteQueue) Close() {
	q.mu.Lock()
	q.closed = true
	q.mu.Unlock()
	q.wake.Notify()
}

// Run writes frames until the queue is closed. It reports the first error to fail, and discards frames from then on.
func (q *WriteQueue) Run(write func(net.Buffers) error, fail func(error)) {
	var err error
	for closed := false; !closed; {
		<-q.wake
		q.mu.Lock()
		parts, callbacks := q.parts, q.callbacks
		q.parts, q.callbacks = nil, nil
		closed = q.closed
		q.mu.Unlock()

		if err == nil && len(parts) > 0 {
			if err = write(parts); err != nil {
				fail(err)
			}
		}
		for _, written := range callbacks {
			written()
		}
	}
}

// WriteBuffers writes parts with writev, or lets a TLS connection, which has none, gather them in its own way.
func WriteBuffers(conn net.Conn, parts net.Buffers) error {
	if gatherer, ok := conn.(interface{ WriteBuffers(net.Buffers) error }); ok {
		return gatherer.WriteBuffers(parts)
	}
	_, err := parts.WriteTo(conn)
	return err
}
