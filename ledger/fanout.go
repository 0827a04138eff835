package ledger

import (
	"context"
	"sync"
	"time"
)

// A fanOut runs calls side by side and hands back their results as they come.
type fanOut[T any] struct {
	ctx     context.Context
	cancel  context.CancelFunc
	results chan T
	wg      sync.WaitGroup
}

func newFanOut[T any](ctx context.Context, timeout time.Duration) *fanOut[T] {
	f := &fanOut[T]{results: make(chan T)}
	f.ctx, f.cancel = context.WithTimeout(ctx, timeout)
	return f
}

func (f *fanOut[T]) start(call func(context.Context) T) {
	f.wg.Go(func() {
		result := call(f.ctx)
		select {
		case f.results <- result:
		case <-f.ctx.Done():
		}
	})
}

// next returns a result. It reports false if enough fires, or time is up, first.
func (f *fanOut[T]) next(enough <-chan time.Time) (result T, ok bool) {
	select {
	case result = <-f.results:
		return result, true
	case <-enough:
	case <-f.ctx.Done():
	}
	return result, false
}

// close abandons the calls still out.
func (f *fanOut[T]) close() {
	f.cancel()
	f.wg.Wait()
}
