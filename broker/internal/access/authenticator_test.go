package access

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
)

func TestUnknownTokensShareSpacedSyncs(t *testing.T) {
	for _, works := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), 10*refreshSpacing)
			defer cancel()
			shared := sharedRefresh{lock: make(chan struct{}, 1)}
			var refreshes, answers atomic.Int32
			var callers sync.WaitGroup
			for range 100 {
				callers.Go(func() {
					for ctx.Err() == nil {
						before := refreshes.Load()
						if shared.do(ctx, func() bool { refreshes.Add(1); return works }) {
							answers.Add(1)
							if refreshes.Load() == before {
								t.Error("an answer came from a refresh that began before the question")
							}
						}
					}
				})
			}
			callers.Wait()
			if refreshes.Load() > 11 || works != (answers.Load() >= 500) {
				t.Errorf("where refreshes work is %v, %d gave %d answers", works, refreshes.Load(), answers.Load())
			}
		})
	}
}
