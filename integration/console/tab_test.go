package console

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/quire-mq/quire/internal/testkit"
)

// A tab is a browser with one page open. Its methods act as a person would, and
// wait for what they look for.
type tab struct {
	*monitor
	ctx context.Context
}

// openTab opens an address. The browser may log the texts allowed.
func openTab(t *testing.T, address string, allowed ...string) *tab {
	t.Helper()
	// The defaults turn off background networking and sync.
	options := append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.Flag("disable-component-update", true),
		chromedp.Flag("disable-domain-reliability", true),
		chromedp.Flag("no-proxy-server", true),
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
		chromedp.DisableGPU,
		// A secure cluster's authority is the test's own.
		chromedp.IgnoreCertErrors,
	)
	origin, _, _ := strings.Cut(address, "#")
	tab := &tab{monitor: &monitor{t: t, origin: origin, allowed: allowed, apiCalls: make(map[network.RequestID]float64)}}
	t.Cleanup(tab.report)
	allocator, stop := chromedp.NewExecAllocator(context.WithoutCancel(t.Context()), options...)
	t.Cleanup(stop)
	tab.ctx, stop = chromedp.NewContext(allocator, chromedp.WithListener(tab.observe))
	t.Cleanup(stop)
	if err := chromedp.Do(tab.ctx); err != nil {
		t.Fatalf("these tests need Chromium (apt-get install chromium): %v", err)
	}
	tab.do(chromedp.EmulateViewport(1280, 720), chromedp.Navigate(address))
	return tab
}

func run[T any](tab *tab, action chromedp.Action[T]) T {
	tab.t.Helper()
	ctx, cancel := context.WithTimeout(tab.ctx, testkit.Timeout)
	defer cancel()
	result, err := chromedp.Run(ctx, action)
	testkit.Check(tab.t, err)
	return result
}

func (tab *tab) do(steps ...chromedp.Action[chromedp.Void]) {
	tab.t.Helper()
	run(tab, chromedp.Steps(steps...))
}

func evaluate[T any](tab *tab, script string) T {
	tab.t.Helper()
	return run(tab, chromedp.Evaluate[T](script))
}

// literal returns a value as JavaScript.
func literal[T string | []string](value T) string {
	text, _ := json.Marshal(value) // Strings cannot fail.
	return string(text)
}

func (tab *tab) until(condition string) {
	tab.t.Helper()
	deadline := time.Now().Add(testkit.Timeout)
	for poll := time.Tick(25 * time.Millisecond); !evaluate[bool](tab, "Boolean("+condition+")"); <-poll {
		if time.Now().After(deadline) {
			tab.t.Fatalf("gave up waiting until %s, at:\n%.3000s", condition, evaluate[string](tab, `location.href + '\n' + document.body.innerText`))
		}
	}
}

func (tab *tab) see(texts ...string) {
	tab.t.Helper()
	tab.until(literal(texts) + `.every((text) => document.body.innerText.includes(text))`)
}

func (tab *tab) seeNo(text string) {
	tab.t.Helper()
	tab.until(`!document.body.innerText.includes(` + literal(text) + `)`)
}

// seeRow waits for a row that has a first cell, and each of the texts in some other.
func (tab *tab) seeRow(first string, texts ...string) {
	tab.t.Helper()
	tab.until(fmt.Sprintf(`[...document.querySelectorAll('tbody tr')].some(({cells: [first, ...rest]}) =>
		first.innerText === %s && %s.every((text) => rest.some((cell) => cell.innerText.includes(text))))`,
		literal(first), literal(append([]string{}, texts...))))
}

func (tab *tab) visit(hash string, texts ...string) {
	tab.t.Helper()
	run(tab, chromedp.Evaluate[bool](`new Promise((done) => {
		addEventListener('hashchange', () => done(true), {once: true});
		location.hash = `+literal(hash)+`;
	})`, chromedp.EvalAwaitPromise))
	if len(texts) > 0 {
		tab.see(texts...)
	}
}

func (tab *tab) reload() {
	tab.t.Helper()
	tab.do(chromedp.Reload())
}

// control returns a script that finds the first link, button or the like with a text.
func control(text string) string {
	return `[...document.querySelectorAll('a, button, label, summary')].find((e) => e.checkVisibility() && e.innerText === ` + literal(text) + `)`
}

// click waits until a pointer could reach a control, and clicks it. One script does
// both, since each reply to the page may move what is on it.
func (tab *tab) click(text string) {
	tab.t.Helper()
	tab.until(`((e) => {
		if (!e) return false;
		e.scrollIntoView({block: 'nearest'});
		const box = e.getBoundingClientRect();
		const hit = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
		return e.contains(hit) && (hit.click(), true);
	})(` + control(text) + `)`)
	tab.awaitFrame()
}

// awaitFrame lets the page hear of a change of address, so that the next step does not act on the old one.
func (tab *tab) awaitFrame() {
	tab.t.Helper()
	run(tab, chromedp.Evaluate[bool](`new Promise((done) => requestAnimationFrame(() => setTimeout(done, 0, true)))`, chromedp.EvalAwaitPromise))
}

// focus presses Tab until the control with a text has the focus.
func (tab *tab) focus(text string) {
	tab.t.Helper()
	tab.until(control(text))
	for range 200 {
		if evaluate[bool](tab, `document.activeElement === `+control(text)) {
			return
		}
		tab.do(chromedp.KeyEvent(kb.Tab))
	}
	tab.t.Fatalf("the keyboard does not reach %q", text)
}

func (tab *tab) press(keys string) {
	tab.t.Helper()
	tab.do(chromedp.KeyEvent(keys))
	tab.awaitFrame()
}

// submit types over what a field holds, and presses Enter.
func (tab *tab) submit(selector, text string) {
	tab.t.Helper()
	tab.until(`((e) => e && (e.focus(), e.select(), true))(document.querySelector(` + literal(selector) + `))`)
	tab.press(text + kb.Enter)
}

// screenshot saves the page in dark and in light, if screenshots were asked for.
func (tab *tab) screenshot(name string) {
	tab.t.Helper()
	if *shots == "" {
		return
	}
	testkit.Check(tab.t, os.MkdirAll(*shots, 0o755))
	for _, look := range []struct{ scheme, suffix string }{{"dark", "-dark.png"}, {"light", ".png"}} {
		_, err := chromedp.Call(tab.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
			Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: look.scheme}},
		})
		testkit.Check(tab.t, err)
		testkit.Check(tab.t, os.WriteFile(filepath.Join(*shots, name+look.suffix), run(tab, chromedp.FullScreenshot(100)), 0o644))
	}
}
