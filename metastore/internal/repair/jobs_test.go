package repair

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
)

func TestEntriesAreLostOnlyIfEveryBookieThatMightHaveThemSaysNot(t *testing.T) {
	l := &metaapi.Ledger{
		Extent: &metaapi.Extent{Length: 10}, Copies: []*metaapi.Copy{{Bookie: "a"}, {Bookie: "b"}},
		Lost: []*metaapi.Range{{First: 0, Limit: 1}},
	}
	damaged := func(next int64) error { return &bookieapi.BookieError{Code: bookieapi.Code_DAMAGED, Entry: next} }
	short, other := &bookieapi.BookieError{Code: bookieapi.Code_NO_ENTRY}, &bookieapi.BookieError{Code: bookieapi.Code_WRONG_BOOKIE}
	for _, c := range []struct {
		entry   int64
		answers map[string]error
		want    string
	}{
		{3, map[string]error{"a": damaged(7), "b": damaged(5), "c": short}, "3 to 5"},
		{3, map[string]error{"a": damaged(0), "b": short}, "3 to 10"},
		{3, map[string]error{"a": damaged(2), "b": short}, "3 to 4"},
		{3, map[string]error{"a": damaged(7)}, "waiting for bookie b"},
		{3, map[string]error{"a": damaged(7), "b": other}, "waiting for bookie b"},
		{3, map[string]error{"a": short, "b": short, "c": errors.New("timeout")}, "waiting for bookie c"},
		{3, map[string]error{"a": short, "b": short, "c": nil}, "bookie c has"},
		{0, map[string]error{"a": short, "b": short}, "not one to be copied"},
		{10, map[string]error{"a": short, "b": short}, "not one to be copied"},
	} {
		r := judgeMissingEntry(l, c.entry, c.answers)
		got := fmt.Sprint(r.err)
		if r.lost != nil {
			got = fmt.Sprint(r.lost.First, " to ", r.lost.Limit)
		}
		if !strings.Contains(got, c.want) || r.sourceFault != strings.HasPrefix(c.want, "waiting") {
			t.Errorf("entry %d, with %v: got %q (%+v), want %q", c.entry, c.answers, got, r, c.want)
		}
	}
}
