package telemetry

import (
	"fmt"
	"testing"
)

func TestNamesPastTheCapShareASeriesUntilOthersAreDeleted(t *testing.T) {
	var named Named[string]
	labelOf := func(name string) *string { return named.Of(name, func(label string) *string { return &label }) }
	first := labelOf("0")
	for i := range 3 * MaxNamedSeries {
		labelOf(fmt.Sprint(i))
	}
	if n := len(named.All()); n != MaxNamedSeries+1 || labelOf("0") != first || *labelOf("late") != OtherLabel {
		t.Fatalf("there are %d series, and a late name's is %q", n, *labelOf("late"))
	}
	freed := named.Prune(func(name string) bool { return name == "0" })
	if *labelOf("fresh") != "fresh" || len(freed) != MaxNamedSeries-1 || len(named.All()) != 3 || labelOf("0") != first {
		t.Fatalf("after the deletions the series are %v", named.All())
	}
}
