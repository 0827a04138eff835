package console

import (
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/chromedp/cdproto/log"
	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/cdproto/runtime"
)

// A monitor fails its test if the page throws, complains or asks another origin for anything.
type monitor struct {
	t      *testing.T
	origin string

	mu                           sync.Mutex
	allowed, failures, addresses []string
	// apiCalls holds the size of each call's reply.
	apiCalls map[network.RequestID]float64
}

// allow expects, from now on, the browser's messages that hold one of these texts.
func (w *monitor) allow(texts ...string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.allowed = append(w.allowed, texts...)
}

func (w *monitor) observe(event any) {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch e := event.(type) {
	case *runtime.EventExceptionThrown:
		w.failures = append(w.failures, "exception: "+e.ExceptionDetails.Exception.Description)
	case *runtime.EventConsoleAPICalled:
		w.failures = append(w.failures, "a call of console."+string(e.Type))
	case *log.EventEntryAdded:
		expected := slices.ContainsFunc(w.allowed, func(text string) bool { return strings.Contains(e.Entry.Text, text) })
		if !expected && (e.Entry.Level == "error" || e.Entry.Level == "warning") {
			w.failures = append(w.failures, e.Entry.Text+" "+e.Entry.URL)
		}
	case *network.EventRequestWillBeSent:
		w.addresses = append(w.addresses, e.Request.URL+e.Request.URLFragment)
		if !strings.HasPrefix(e.Request.URL, w.origin) || e.Request.Method != "GET" {
			w.failures = append(w.failures, "a request to "+e.Request.Method+" "+e.Request.URL)
		}
		if strings.HasPrefix(e.Request.URL, w.origin+"api/") {
			w.apiCalls[e.RequestID] = 0
		}
	case *network.EventLoadingFinished:
		if _, ok := w.apiCalls[e.RequestID]; ok {
			w.apiCalls[e.RequestID] = e.EncodedDataLength
		}
	}
}

func (w *monitor) report() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.addresses) == 0 {
		w.t.Error("no request was seen")
	}
	for _, failure := range w.failures {
		w.t.Error(failure)
	}
}

func (w *monitor) wantRepliesUnder(limit float64) {
	w.t.Helper()
	w.mu.Lock()
	defer w.mu.Unlock()
	largest := 0.0
	for _, size := range w.apiCalls {
		largest = max(largest, size)
	}
	if largest == 0 || largest > limit {
		w.t.Errorf("the largest reply had %v bytes, want up to %v", largest, limit)
	}
}

func (w *monitor) wantInNoAddress(secrets ...string) {
	w.t.Helper()
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, address := range w.addresses {
		if slices.ContainsFunc(secrets, func(secret string) bool { return strings.Contains(address, secret) }) {
			w.t.Errorf("a token is in %s", address)
		}
	}
}
