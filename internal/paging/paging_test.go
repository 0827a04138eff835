package paging

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestEachTokenGivesTheNextPageOnce(t *testing.T) {
	var sessions Sessions[string]
	page, token := sessions.Begin(slices.Values([]string{"a", "b", "c"}))
	for token != 0 {
		next, following, ok := sessions.Next(token)
		if _, _, again := sessions.Next(token); !ok || again {
			t.Fatalf("after %q, the token worked: %v, and a second time: %v", page, ok, again)
		}
		page, token = page+next, following
	}
	if page != "abc" {
		t.Errorf("got %q", page)
	}
}

func TestASequenceThatIsLeftIsEnded(t *testing.T) {
	for name, leave := range map[string]func(*Sessions[int]){
		"by its caller": func(*Sessions[int]) { time.Sleep(idleLimit + time.Second) },
		"by the server": (*Sessions[int]).Close,
	} {
		synctest.Test(t, func(t *testing.T) {
			var sessions Sessions[int]
			ended := make(chan struct{})
			_, token := sessions.Begin(func(yield func(int) bool) {
				defer close(ended)
				for yield(0) {
				}
			})
			leave(&sessions)
			<-ended
			if _, _, ok := sessions.Next(token); ok {
				t.Errorf("left %s, the sequence goes on", name)
			}
		})
	}
}
