package worker

import (
	"context"
	"fmt"
	"runtime"
	"strings"
	"testing"
)

func TestAPanicsReasonNamesTheHandlersFileAndLine(t *testing.T) {
	var line int
	here := func() int { _, _, line, _ = runtime.Caller(1); return 0 }
	for name, handle := range map[string]func(context.Context, []byte) error{
		"a call of panic": func(context.Context, []byte) error { panic(here()) },
		"a runtime error": func(_ context.Context, job []byte) error { job[here()]++; return nil },
		"a library":       func(context.Context, []byte) error { return fmt.Errorf("%s", strings.Repeat("x", here()-1)) },
		"a long value":    func(context.Context, []byte) error { panic(strings.Repeat("long\n", 100+here())) },
	} {
		reason := settlementOf(nil, callHandler(t.Context(), handle, nil), false).GetReason()
		first, _, _ := strings.Cut(reason, "\n")
		want := fmt.Sprint("worker_test.go:", line)
		if !strings.HasPrefix(first, "panic: ") || !strings.Contains(first, want) {
			t.Errorf("%s: the reason %q does not name %s", name, reason, want)
		}
	}
}
