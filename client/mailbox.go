package client

import "sync"

// A mailbox passes items to one goroutine and never blocks the sender, which is
// often a connection. What may be posted is bounded by the receiver: it is the
// answers to calls that it made, or batches that still count against a buffer.
type mailbox[T any] struct {
	wake  chan struct{}
	mu    sync.Mutex
	items []T
}

func newMailbox[T any]() *mailbox[T] {
	return &mailbox[T]{wake: make(chan struct{}, 1)}
}

func (m *mailbox[T]) post(item T) {
	m.mu.Lock()
	m.items = append(m.items, item)
	m.mu.Unlock()
	select {
	case m.wake <- struct{}{}:
	default:
	}
}

func (m *mailbox[T]) take() []T {
	m.mu.Lock()
	defer m.mu.Unlock()
	items := m.items
	m.items = nil
	return items
}
