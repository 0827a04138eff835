package dispatch

import (
	"testing"

	"github.com/quire-mq/quire/internal/meta"
)

func TestACommandIsBoundedBySpansAndNotByChanges(t *testing.T) {
	w := ordered(t, 1)
	w.recordAll()
	s := w.source(0)
	for offset := range int64(3 * maxCommandChanges) {
		w.finish(w.open(s, offset, meta.NoKey))
	}
	for n := range int64(maxCommandChanges) {
		w.finish(w.open(s, 4*maxCommandChanges+2*n, meta.NoKey))
	}
	first, _ := w.NextCommand()
	second, sequence := w.NextCommand()
	if spans, _ := meta.SpansOf(first.Changes[0]); len(spans) != maxCommandChanges || spans[0].First != 0 || spans[0].Limit != 3*maxCommandChanges {
		t.Errorf("the first command has %d spans, from %v", len(spans), spans[0])
	}
	if spans, _ := meta.SpansOf(second.Changes[0]); len(spans) != 1 || spans[0].First != 6*maxCommandChanges-2 || sequence != w.Sequence() {
		t.Errorf("the second has %v, and reaches sequence %d of %d", spans, sequence, w.Sequence())
	}
}
