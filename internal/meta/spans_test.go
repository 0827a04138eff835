package meta

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/testkit"
)

// A cursorModel holds, for each offset of a cursor, its span without the bounds.
type cursorModel []Span

func (m cursorModel) lay(spans ...Span) {
	for _, span := range spans {
		for offset := span.First; offset < span.Limit; offset++ {
			m[offset] = span
			m[offset].First, m[offset].Limit, m[offset].Key, m[offset].Keys = 0, 0, span.KeyAt(offset), nil
		}
	}
}

func (m cursorModel) firstUndone() int64 {
	return int64(slices.IndexFunc(m, func(s Span) bool { return s.State != Done }))
}

func modelOf(c *QueueCursor, size int) cursorModel {
	m := make(cursorModel, size)
	m.lay(Span{Limit: c.Offset, State: Done})
	m.lay(slices.Collect(c.Spans.From(0))...)
	return m
}

func randomSpan(r *rand.Rand, first, limit int64) Span {
	span := Span{First: first, Limit: limit, State: metaapi.SpanState(r.IntN(7))}
	switch n := r.Int64N(2); span.State {
	case Leased:
		span.Lease = &Lease{Number: n - 1, Worker: fmt.Sprint("w", n), Call: n << 62, EarlierTries: 2, DurationMs: 3, JobTimeoutMs: 4}
		if span.Discarded = n == 0; r.IntN(2) == 0 {
			span.Keys = &KeyRun{First: first}
			for range limit - first {
				span.Keys.Add(KeyHash(r.Uint64()))
			}
		}
	case Retrying:
		span.Failures, span.Reason, span.Due, span.Alone = int32(n), []string{"", "a", "b"}[r.IntN(3)], n*1.8e12, r.IntN(2) == 0
		span.Key = KeyHash(n) << 63
	case Parked:
		span.Key, span.Waiting, span.PurgedTo = 77, 1+n, n*9
	case DeadLettering:
		span.Origin = Origin{Known: true, Partition: int32(n), Shift: -5}
	}
	return span
}

// randomSpans returns spans in no order. They are below limit, and crowd around one offset.
func randomSpans(r *rand.Rand, limit int64) (spans []Span) {
	around, spread, longest := r.Int64N(limit), 1+r.Int64N(limit), []int64{1, 2, 3, limit / 2}[r.IntN(4)]
	for range r.Int64N(min(spread/longest, 600) + 2) {
		first := (around + r.Int64N(spread)) % limit
		spans = append(spans, randomSpan(r, first, min(first+1+r.Int64N(longest), limit)))
	}
	return spans
}

func TestAQueueCursorIsItsChangesLaidOverEachOther(t *testing.T) {
	mostBlocks := 0
	for seed := uint64(0); seed < 40; seed += uint64(testkit.Stride()) {
		r, s, size := rand.New(rand.NewPCG(seed, 0)), NewState(), []int{64, 3000}[seed%2]
		s.mergeQueueCursor(&metaapi.QueueCursor{Queue: 1})
		want := make(cursorModel, size)
		for step := range 30 {
			old, spans, before := s.QueueCursor(1, 0), randomSpans(r, int64(size-1)), slices.Clone(want)
			want.lay(spans...)
			want.lay(Span{Limit: before.firstUndone(), State: Done})
			s.mergeQueueCursor(CursorChange(1, 0, Flatten(spans), 2))

			c := s.QueueCursor(1, 0)
			if !reflect.DeepEqual(modelOf(c, size), want) || c.Offset != want.firstUndone() {
				t.Fatalf("seed %d, step %d: the cursor is not its changes", seed, step)
			}
			if !reflect.DeepEqual(modelOf(old, size), before) {
				t.Fatalf("seed %d, step %d: a published record was modified", seed, step)
			}
			if at := r.Int64N(int64(size)); c.SpanAt(at).State != want[at].State {
				t.Fatalf("seed %d, step %d: offset %d is %v", seed, step, at, c.SpanAt(at))
			}
			last := Span{Limit: c.Offset}
			for span := range c.Spans.From(0) {
				if span.First < last.Limit || span.Limit <= span.First || span.State == Untried || span.Continues(&last) {
					t.Fatalf("seed %d, step %d: %v after %v is not in its shortest form", seed, step, span, last)
				}
				last = span
			}
			mostBlocks = max(mostBlocks, len(c.Spans.blocks))
		}
	}
	if mostBlocks < 4 {
		t.Errorf("no cursor had more than %d blocks", mostBlocks)
	}
}

func TestRetriesTakeFewBytesAndComeInSmallPages(t *testing.T) {
	const retries = 100_000
	s := NewState()
	apply(s, &metaapi.Change{Cluster: &metaapi.Cluster{Format: 2}})
	apply(s, &metaapi.Change{Queue: &metaapi.Queue{ID: 1}})
	var spans []Span
	for i := range int64(retries) {
		spans = append(spans,
			Span{First: 10 * i, Limit: 10*i + 1, State: Retrying, Failures: 1, Reason: "no stock", Due: 1.8e12 + i/10, Key: HashKey(fmt.Append(nil, i))},
			Span{First: 10*i + 1, Limit: 10*i + 10, State: Done})
		if len(spans) == 100 {
			apply(s, &metaapi.Change{QueueCursor: CursorChange(1, 0, spans, 2)})
			spans = nil
		}
	}
	mirror, total := NewState(), 0
	for page := range s.Snapshot().Pages() {
		size := len(testkit.Must(rpc.Marshal(page))(t))
		if total += size; size > 1<<20 {
			t.Errorf("a page has %d bytes", size)
		}
		mirror.Merge(page)
	}
	if blocks := len(s.QueueCursor(1, 0).Spans.blocks); total > 16*retries || blocks > 2*retries/200 {
		t.Errorf("a retry takes %d bytes, and all take %d blocks", total/retries, blocks)
	}
	if !mirror.Export().Equals(s.Export()) {
		t.Error("the pages do not make the state")
	}
}

func TestTheHashOfAKeyNeverChanges(t *testing.T) {
	// These are xxHash's own test values.
	if HashKey(nil) != NoKey || HashKey([]byte{}) != 0xef46db3751d8e999 || HashKey([]byte("a")) != 0xd24ec4f1a98c6e5b {
		t.Errorf("the hashes are %x, %x and %x", HashKey(nil), HashKey([]byte{}), HashKey([]byte("a")))
	}
}

func FuzzSpansOf(f *testing.F) {
	r := rand.New(rand.NewPCG(1, 0))
	for range 20 {
		if spans := Flatten(randomSpans(r, 64)); len(spans) > 0 {
			block := packBlock(spans).data
			f.Add(block)
			f.Add(block[:len(block)/2])
		}
	}
	f.Fuzz(func(t *testing.T, block []byte) {
		spans, ok := SpansOf(&metaapi.QueueCursor{Blocks: [][]byte{block}})
		if again, stillOK := SpansOf(CursorChange(1, 0, spans, 2)); ok && (!stillOK || len(again) != len(spans)) {
			t.Errorf("%v came back as %v", spans, again)
		}
	})
}
