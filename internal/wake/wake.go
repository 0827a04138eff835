// Package wake is how goroutines wait for each other. The client keeps to this style throughout:
//
//   - State belongs to one goroutine, or else is under one mutex that is never held during I/O.
//   - A goroutine is a loop. It looks at the state, acts on it, and sleeps on a Signal when there is nothing to do.
//   - Whoever changes the state notifies the Signal. That never blocks, so a reply's callback may do it.
//   - What happens only once, such as the end of a task, closes a channel or ends a context.
package wake

import (
	"context"
	"sync"
)

// A Signal tells a goroutine to look at some state again. It remembers one notification, so none is lost between
// looking and sleeping. It wakes one goroutine: if several wait, the one that wakes must call Notify if there is work
// left for another.
type Signal chan struct{}

// NewSignal returns a signal that has not been notified.
func NewSignal() Signal { return make(Signal, 1) }

// Notify wakes a goroutine that waits, or else the next one to wait.
func (s Signal) Notify() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Wait sleeps until a notification or the end of ctx. It reports false if ctx has ended.
func (s Signal) Wait(ctx context.Context) bool {
	select {
	case <-s:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// WaitUnlocked is Wait for a caller that holds mu, which is released for the sleep.
func (s Signal) WaitUnlocked(ctx context.Context, mu *sync.Mutex) {
	mu.Unlock()
	defer mu.Lock()
	s.Wait(ctx)
}

// A Mailbox passes items to one goroutine and never blocks the sender. It needs no bound of its own, because it holds
// only the replies to calls that the receiver made, or messages that still count against a buffer.
type Mailbox[T any] struct {
	signal Signal
	mu     sync.Mutex
	items  []T
}

// NewMailbox returns a mailbox that notifies signal of each item.
func NewMailbox[T any](signal Signal) *Mailbox[T] { return &Mailbox[T]{signal: signal} }

// Post adds an item.
func (m *Mailbox[T]) Post(item T) {
	m.mu.Lock()
	m.items = append(m.items, item)
	m.mu.Unlock()
	m.signal.Notify()
}

// Take removes all the items, oldest first.
func (m *Mailbox[T]) Take() []T {
	m.mu.Lock()
	defer m.mu.Unlock()
	items := m.items
	m.items = nil
	return items
}

// Serve starts a goroutine that handles each item in turn. stop ends it once the items posted so far are handled.
func (m *Mailbox[T]) Serve(handle func(T)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	wg.Go(func() {
		for more := true; more; {
			more = m.signal.Wait(ctx)
			for _, item := range m.Take() {
				handle(item)
			}
		}
	})
	return func() {
		cancel()
		wg.Wait()
	}
}
