package console

import (
	"context"
	"crypto/tls"
	"fmt"
	"io/fs"
	"math"
	"net"
	"net/http"
	"net/http/httptest"
	"reflect"
	"slices"
	"sort"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

func TestWithoutTLSLoopbackAnswersOnlyToItsOwnNames(t *testing.T) {
	loopback, other := net.IPv4(127, 0, 0, 1), net.IPv4(192, 0, 2, 1)
	for _, c := range []struct {
		host    string
		arrival net.IP
		tls     *tls.ConnectionState
		want    int
	}{
		{"localhost:7680", loopback, nil, http.StatusOK},
		{"LOCALHOST", loopback, nil, http.StatusOK},
		{"quire.localhost:7680", loopback, nil, http.StatusOK},
		{"127.0.0.2:7680", loopback, nil, http.StatusOK},
		{"[::1]:7680", net.IPv6loopback, nil, http.StatusOK},
		{"site.example:7680", loopback, nil, http.StatusMisdirectedRequest},
		{"site.example", net.IPv6loopback, nil, http.StatusMisdirectedRequest},
		{"localhost.example", loopback, nil, http.StatusMisdirectedRequest},
		{"127.0.0.1.example", loopback, nil, http.StatusMisdirectedRequest},
		{"notlocalhost", loopback, nil, http.StatusMisdirectedRequest},
		{"", loopback, nil, http.StatusMisdirectedRequest},
		{"site.example", other, nil, http.StatusOK},
		{"site.example", loopback, new(tls.ConnectionState), http.StatusOK},
	} {
		ctx := context.WithValue(t.Context(), http.LocalAddrContextKey, &net.TCPAddr{IP: c.arrival})
		r, w := httptest.NewRequestWithContext(ctx, http.MethodGet, "/", nil), httptest.NewRecorder()
		r.Host, r.TLS = c.host, c.tls
		New(nil, nil, nil, nil).ServeHTTP(w, r)
		if w.Code != c.want {
			t.Errorf("%q on %v, TLS %t: got %d, want %d", c.host, c.arrival, c.tls != nil, w.Code, c.want)
		}
	}
}

func TestEveryAssetIsServedWithItsTypeAndThePolicy(t *testing.T) {
	files, err := fs.Glob(assets, "assets/*")
	if err != nil || len(files) == 0 {
		t.Fatal(files, err)
	}
	for _, file := range files {
		w := httptest.NewRecorder()
		New(nil, nil, nil, nil).ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/"+file, nil))
		if h := w.Header(); w.Code != http.StatusOK || h.Get("Content-Type") == "" || !strings.Contains(h.Get("Content-Security-Policy"), "default-src 'none'") {
			t.Errorf("%s: got %d with %v", file, w.Code, h)
		}
	}
}

func TestContentIsCutAndNeverGarbled(t *testing.T) {
	for data, want := range map[string]content{
		"":                        {},
		"12345678":                {Text: "12345678", Shown: 8, Bytes: 8},
		"123456789":               {Text: "12345678", Shown: 8, Bytes: 9},
		"12345😀":                  {Text: "12345", Shown: 5, Bytes: 9},
		"12345678\xff":            {Text: "12345678", Shown: 8, Bytes: 9},
		"a\xff":                   {Text: "61ff", Binary: true, Shown: 2, Bytes: 2},
		strings.Repeat("\x80", 9): {Text: "8080", Binary: true, Shown: 2, Bytes: 9},
	} {
		if got := contentOf([]byte(data), 8); *got != want {
			t.Errorf("%q: got %+v, want %+v", data, *got, want)
		}
	}
	if got := contentOf(nil, 8); got != nil {
		t.Errorf("null: got %+v", got)
	}
}

func TestFromFindsItsOffsetAcrossGaps(t *testing.T) {
	const far = 1 << 60
	offsets := &brokerapi.Offsets{StartOffset: 3, EndOffset: far + 10, Offset: 7}
	gaps := []*brokerapi.Gap{{FirstOffset: 100, NextOffset: 200}, {FirstOffset: 205, NextOffset: far}}
	for text, want := range map[string]int64{
		"earliest": 3, "latest": far + 10, "0": 0, fmt.Sprint(far + 1): far + 1, "2026-01-31T09:00:00.5+02:00": 7,
		"-0": far + 10, "-10": far, "-11": 205, "-12": 204, "-16": 200, "-17": 100, "-18": 99, fmt.Sprint(-math.MaxInt64): 3,
	} {
		if f, err := parseFrom(text, time.Now()); err != nil || offsetOf(f, offsets, gaps) != want {
			t.Errorf("%s: got %d and %v, want %d", text, offsetOf(f, offsets, gaps), err, want)
		}
	}
	if got := stepBack(far/2, 2, gaps); got != 204 {
		t.Errorf("from within a gap: got %d", got)
	}
	for _, text := range []string{"", "soon", "1.5", "2026-01-31", "9223372036854775808", fmt.Sprint(math.MinInt64)} {
		if _, err := parseFrom(text, time.Now()); statusOf(err) != http.StatusBadRequest {
			t.Errorf("%q: got %v", text, err)
		}
	}
}

func TestPageIsTheNearestThatExists(t *testing.T) {
	for asked, want := range map[string]page[int]{
		"2":                    {[]int{3, 4}, 2, 3, 5},
		"3":                    {[]int{5}, 3, 3, 5},
		"99999999999999999999": {[]int{5}, 3, 3, 5},
		"-1":                   {[]int{1, 2}, 1, 3, 5},
		"x":                    {[]int{1, 2}, 1, 3, 5},
	} {
		r := httptest.NewRequest(http.MethodGet, "/?page="+asked, nil)
		if got := pageOf(r, []int{1, 2, 3, 4, 5}, 2, func(n int) int { return n }); !reflect.DeepEqual(got, want) {
			t.Errorf("page %s: got %v, want %v", asked, got, want)
		}
	}
}

func TestNamePagesFindEveryMatchInBoundedSteps(t *testing.T) {
	var topics []*brokerapi.Topic
	for i := range 2*searchSize + 1 {
		topics = append(topics, &brokerapi.Topic{Name: fmt.Sprintf("%05d", i)})
	}
	list := func(_ context.Context, p *brokerapi.ListPage) ([]*brokerapi.Topic, error) {
		first := sort.Search(len(topics), func(i int) bool { return topics[i].Name > p.StartAfter })
		return topics[first:min(first+int(p.Limit), len(topics))], nil
	}
	for filter, want := range map[string]struct{ rows, pages int }{
		"": {10_001, 501}, "10000": {1, 3}, "05000": {1, 3}, "04999": {1, 3}, "099": {120, 7}, "x": {0, 3},
	} {
		var rows []string
		pages := 0
		for after := ""; pages == 0 || after != ""; pages++ {
			r := httptest.NewRequest(http.MethodGet, "/?filter="+filter+"&after="+after, nil)
			p, _ := namePageOf(t.Context(), r, list, func(*brokerapi.Topic) []string { return nil }, (*brokerapi.Topic).GetName)
			rows, after = append(rows, p.Rows...), p.Next
		}
		if len(rows) != want.rows || len(slices.Compact(rows)) != want.rows || pages != want.pages {
			t.Errorf("%q: got %d rows in %d pages, want %+v", filter, len(rows), pages, want)
		}
	}
}

func TestShortLedgersAreCountedForEachPartition(t *testing.T) {
	changes := []*metaapi.Change{{Node: &metaapi.Node{ID: "live", Live: true}}, {Node: &metaapi.Node{ID: "down"}}}
	for id, l := range []struct {
		topic     int64
		partition int32
		bookie    string
	}{{1, 0, "down"}, {1, 0, "down"}, {1, 0, "live"}, {1, 1, "live"}, {1, 2, "down"}, {2, 1, "down"}} {
		changes = append(changes, &metaapi.Change{Ledger: &metaapi.Ledger{
			ID: int64(id + 1), Topic: l.topic, Partition: l.partition, State: metaapi.LedgerState_CLOSED,
			Extent: &metaapi.Extent{Length: 1}, Copies: []*metaapi.Copy{{Bookie: l.bookie, Whole: true}},
		}})
	}
	s := meta.NewState()
	s.Merge(&metaapi.Update{Changes: changes})
	// There are fewer partitions than the placement has, and then more.
	for _, want := range [][]int{{2, 0}, {2, 0, 1, 0}} {
		indexes, got := make(map[meta.PartitionKey]int), make([]int, len(want))
		for i := range want {
			indexes[meta.PartitionKey{Topic: 1, Partition: int32(i)}] = i
		}
		if countShortLedgers(s, 1, indexes, got); !slices.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	}
}

func TestMeasuringPassesOverWhatIsBeyondTheBudget(t *testing.T) {
	partitions, measured := []int{6, 5, 4, 1}, make([]bool, 4)
	measureWithin(10, []int{0, 1, 2, 3}, func(i int) int { return partitions[i] }, func(i int) { measured[i] = true })
	if want := []bool{true, false, true, false}; !slices.Equal(measured, want) {
		t.Errorf("got %v, want %v", measured, want)
	}
}

func TestSumsAreComparableOnlyOverTheSamePartitions(t *testing.T) {
	before := summariseTopic(1, []partitionRow{{ID: 0, End: math.MaxInt64}, {ID: 1, End: math.MaxInt64 - 7}, {ID: 2, Error: "moving"}, {ID: 3, End: 5}})
	after := summariseTopic(1, []partitionRow{{ID: 0, End: math.MaxInt64}, {ID: 1, End: math.MaxInt64}, {ID: 2, End: 9, Error: "moving"}, {ID: 3, End: 8}})
	if before.Basis != after.Basis || after.Written-before.Written != 10 {
		t.Errorf("got %+v, then %+v", before, after)
	}
	if summariseTopic(1, []partitionRow{{ID: 0}, {ID: 1}, {ID: 2}, {ID: 3}}).Basis == before.Basis {
		t.Error("a partition that answers again would count as traffic")
	}
	if summariseTopic(2, []partitionRow{{ID: 0}, {ID: 1}, {ID: 3}}).Basis == before.Basis {
		t.Error("a topic would be compared with a deleted one of the same name")
	}
}
