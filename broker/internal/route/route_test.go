package route

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
)

func TestMergePutsEachAnswerWhereItsItemWas(t *testing.T) {
	split := Split[string]{}
	for i, addr := range []string{"up", "down", "up", "down"} {
		var owner Owner
		owner.Addr = addr
		split.Add(owner, i, fmt.Sprint("item ", i))
	}
	failed := func(item string, err *fault.Error) string { return item + ": " + err.Message }
	all := make([]string, 4)
	Merge(all, split["up"], []string{"first", "second"}, nil, failed)
	Merge(all, split["down"], nil, fault.New(fault.NotOwner, "gone"), failed)
	if want := []string{"first", "item 1: gone", "second", "item 3: gone"}; !slices.Equal(all, want) {
		t.Errorf("got %q, want %q", all, want)
	}
}

func TestAnOwnersRefusalIsPassedOnAndItsSilenceIsAMove(t *testing.T) {
	refusal := fault.New(fault.Forbidden, "no")
	if got := Fault(fmt.Errorf("wrapped: %w", refusal)); got != refusal {
		t.Errorf("a refusal became %v", got)
	}
	if got := Fault(errors.New("connection reset")); !fault.Is(got, fault.NotOwner) {
		t.Errorf("a broken connection became %v", got)
	}
	if got := Fault(nil); got != nil {
		t.Errorf("success became %v", got)
	}
}

func TestRetryEachRepeatsOnlyWhatFailedUntilItsTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// An item is the number of tries that it needs.
		items := []int{2, 1, math.MaxInt, 3}
		answered := make([]int, len(items))
		tries, began := 0, time.Now()
		try := func(pending []int) (done []bool) {
			tries++
			for _, needed := range pending {
				done = append(done, tries >= needed)
			}
			return done
		}
		RetryEach(t.Context(), time.Minute, items, try, func(i int, done bool) bool {
			answered[i]++
			return !done
		})
		if want := []int{2, 1, tries, 3}; !slices.Equal(answered, want) {
			t.Errorf("the items were answered %v times, want %v", answered, want)
		}
		if took := time.Since(began); took < time.Minute || took > 2*time.Minute {
			t.Errorf("it gave up after %v", took)
		}
	})
}

func TestALongPollIsForwardedAsShortOnes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for doneAfter, want := range map[int][]int32{2: {500, 500}, math.MaxInt: {500, 500, 200}} {
			var waits []int32
			Poll(time.Now().Add(1200*time.Millisecond), func(waitMs int32) bool {
				waits = append(waits, waitMs)
				time.Sleep(time.Duration(waitMs) * time.Millisecond)
				return len(waits) == doneAfter
			})
			if !slices.Equal(waits, want) {
				t.Errorf("the polls waited %v ms, want %v", waits, want)
			}
		}
	})
}
