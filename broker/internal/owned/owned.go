// Package owned keeps one value for each thing that a broker owns: a partition, a group or a queue.
//
// Ownership lasts for an epoch, and so does the value that serves it. A new epoch always gets a new
// value, even on the same broker, since another broker may have been the owner in between.
package owned

import (
	"context"
	"maps"
	"slices"
	"sync"
)

// A Set holds the value that serves each owned key. Its zero value is empty, and it is safe for concurrent use.
type Set[K comparable, V any] struct {
	running sync.WaitGroup

	mu      sync.RWMutex
	entries map[K]entry[V]
}

type entry[V any] struct {
	value *V
	epoch int64
	stop  context.CancelFunc
}

// Ensure returns the value that serves a key at an epoch. If there is none, it stops that of any other
// epoch, without waiting for it, and calls start for a new value and the body of its goroutine, if it needs one.
// The context that start is given ends when the value is stopped, or with ctx. start must not call the set.
func (s *Set[K, V]) Ensure(ctx context.Context, key K, epoch int64, start func(context.Context) (*V, func())) *V {
	s.mu.Lock()
	defer s.mu.Unlock()
	if current, ok := s.entries[key]; ok {
		if current.epoch == epoch {
			return current.value
		}
		current.stop()
	}
	if s.entries == nil {
		s.entries = make(map[K]entry[V])
	}
	ctx, stop := context.WithCancel(ctx)
	value, run := start(ctx)
	s.entries[key] = entry[V]{value, epoch, stop}
	if run != nil {
		s.running.Go(run)
	}
	return value
}

// Remove stops the value that serves a key, if there is one. It does not wait for its goroutine.
func (s *Set[K, V]) Remove(key K) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if current, ok := s.entries[key]; ok {
		current.stop()
		delete(s.entries, key)
	}
}

// Retire is Remove for a value that has finished. It does nothing if another value has taken its place.
func (s *Set[K, V]) Retire(key K, value *V) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if current := s.entries[key]; current.value == value {
		current.stop()
		delete(s.entries, key)
	}
}

// Get returns the value that serves a key, or nil.
func (s *Set[K, V]) Get(key K) *V {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.entries[key].value
}

// Keys returns the keys that are owned now, in no order.
func (s *Set[K, V]) Keys() []K {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.Collect(maps.Keys(s.entries))
}

// Values returns the values that serve those keys, in no order.
func (s *Set[K, V]) Values() []*V {
	s.mu.RLock()
	defer s.mu.RUnlock()
	values := make([]*V, 0, len(s.entries))
	for _, e := range s.entries {
		values = append(values, e.value)
	}
	return values
}

// Len returns how many keys are owned.
func (s *Set[K, V]) Len() int {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return len(s.entries)
}

// Wait returns once every goroutine has ended, those of stopped values too. Call it after the last Ensure.
func (s *Set[K, V]) Wait() { s.running.Wait() }
