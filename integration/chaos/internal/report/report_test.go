package report

import (
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

func render(t *testing.T, p Page) string {
	t.Helper()
	var page strings.Builder
	if err := p.Render(&page); err != nil {
		t.Fatal(err)
	}
	for _, bad := range []string{"NaN", "Inf", "ZgotmplZ", "src=", "href="} {
		if strings.Contains(page.String(), bad) {
			t.Errorf("the page has %q", bad)
		}
	}
	return page.String()
}

func TestPageDrawsFaultsToScaleAndEscapesText(t *testing.T) {
	page := render(t, Page{Violations: []string{"<lost>"}, Events: []history.Event{
		{Op: history.Fault, Actor: "kill", Key: "bookie1", Start: time.Second, End: 3 * time.Second},
		{Op: history.Write, Outcome: history.Succeeded, Start: 2 * time.Second, End: 4 * time.Second},
	}})
	for _, want := range []string{"FAIL", "&lt;lost&gt;", `<rect x="240" y="0" width="480"`, "kill bookie1"} {
		if !strings.Contains(page, want) {
			t.Errorf("the page lacks %q", want)
		}
	}
}

func TestEmptyHistoryStillMakesAPage(t *testing.T) { render(t, Page{}) }
