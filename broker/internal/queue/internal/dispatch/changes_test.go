package dispatch

import (
	"testing"
)

func TestACommandIsBoundedBySpansAndNotByChanges(t *testing.T) {
	w := ordered(t, 1)
	w.recordAll()
	s := w.source(0)
	for offset := range int64(3 * maxCommandSpans) {
		w.finish(w.open(s, offset))
	}
	for n := range int64(maxCommandSpans) {
		w.finish(w.open(s, 4*maxCommandSpans+2*n))
	}
	first, _ := w.NextCommand()
	second, sequence := w.NextCommand()
	if spans := first.Changes[0].Spans; len(spans) != maxCommandSpans || spans[0].First != 0 || spans[0].Limit != 3*maxCommandSpans {
		t.Errorf("the first command has %d spans, from %v", len(spans), spans[0])
	}
	if spans := second.Changes[0].Spans; len(spans) != 1 || spans[0].First != 6*maxCommandSpans-2 || sequence != w.Sequence() {
		t.Errorf("the second has %v, and reaches sequence %d of %d", spans, sequence, w.Sequence())
	}
}
