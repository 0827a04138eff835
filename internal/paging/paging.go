// Package paging serves a long sequence to a caller that asks for one page at a time.
package paging

import (
	"iter"
	"math/rand/v2"
	"sync"
	"time"
)

// idleLimit is how long a sequence is kept for a caller that does not ask for its next page.
const idleLimit = 30 * time.Second

// Sessions holds the sequences that callers are part of the way through. Each is named by a random token, which is good
// for one page. So a call that is repeated finds nothing, and never skips a page. The zero value is empty, and it is
// safe for concurrent use.
type Sessions[T any] struct {
	mu   sync.Mutex
	open map[int64]*session[T]
}

type session[T any] struct {
	// page is the one that the token stands for.
	page   T
	next   func() (T, bool)
	stop   func()
	expiry *time.Timer
}

// Begin returns the first page of a sequence, and the token for the second. The token is 0 after the last page.
func (s *Sessions[T]) Begin(pages iter.Seq[T]) (page T, token int64) {
	begun := new(session[T])
	begun.next, begun.stop = iter.Pull(pages)
	begun.page, _ = begun.next()
	return s.advance(begun)
}

// Next returns the page that a token stands for, and the token for the one after. It reports false if the token has
// been used, or has expired.
func (s *Sessions[T]) Next(token int64) (page T, next int64, ok bool) {
	taken := s.take(token)
	if taken == nil {
		return page, 0, false
	}
	page, next = s.advance(taken)
	return page, next, true
}

func (s *Sessions[T]) advance(current *session[T]) (page T, token int64) {
	page = current.page
	var more bool
	if current.page, more = current.next(); !more {
		return page, 0
	}
	token = rand.Int64() | 1
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.open == nil {
		s.open = make(map[int64]*session[T])
	}
	s.open[token] = current
	current.expiry = time.AfterFunc(idleLimit, func() {
		if expired := s.take(token); expired != nil {
			expired.stop()
		}
	})
	return page, token
}

func (s *Sessions[T]) take(token int64) *session[T] {
	s.mu.Lock()
	defer s.mu.Unlock()
	taken := s.open[token]
	if taken != nil {
		taken.expiry.Stop()
		delete(s.open, token)
	}
	return taken
}

// Close ends every sequence. No other call may be in progress.
func (s *Sessions[T]) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, open := range s.open {
		open.expiry.Stop()
		open.stop()
	}
	clear(s.open)
}
