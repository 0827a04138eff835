package conn

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"
)

func TestTheReasonsOfManyPartitionsAreSummarised(t *testing.T) {
	var told []error
	const delay = 2 * time.Second
	w := (&Client{ReportDelay: delay}).NewWaitReporter(func(reason error) { told = append(told, reason) })
	var reasons []error
	for p := range 300 {
		reasons = append(reasons, fmt.Errorf("partition %d", p))
	}
	began := time.Now()
	want := func(after time.Duration, want ...string) {
		t.Helper()
		told = nil
		w.Report(began.Add(after), reasons...)
		if !slices.EqualFunc(told, want, func(err error, text string) bool { return err.Error() == text }) {
			t.Fatalf("after %v it gave %d reasons, not %q: %q", after, len(told), want, told[:min(len(told), 5)])
		}
	}
	summary := []string{"partition 0", "partition 1", "partition 2 (and 297 more for other partitions)"}
	want(0, summary...)
	if !errors.Is(told[2], reasons[2]) {
		t.Errorf("%q does not wrap its reason", told[2])
	}
	want(delay)
	want(repeatInterval, summary...)

	reasons = append(reasons, errors.New("something new"))
	want(repeatInterval+delay, "something new")
}
