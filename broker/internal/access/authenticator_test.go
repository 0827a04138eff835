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
			ctx, cancel := context.WithTimeout(t.Context(), 10*syncSpacing)
			defer cancel()
			shared := sharedSync{lock: make(chan struct{}, 1)}
			var syncs, answers atomic.Int32
			var callers sync.WaitGroup
			for range 100 {
				callers.Go(func() {
					for ctx.Err() == nil {
						before := syncs.Load()
						if shared.do(ctx, func() bool { syncs.Add(1); return works }) {
							answers.Add(1)
							if syncs.Load() == before {
								t.Error("an answer came from a sync that began before the question")
							}
						}
					}
				})
			}
			callers.Wait()
			if syncs.Load() > 11 || works != (answers.Load() >= 500) {
				t.Errorf("where syncs work is %v, %d gave %d answers", works, syncs.Load(), answers.Load())
			}
		})
	}
}
